//! Errors and panics become status codes at the boundary.

use crate::abi::*;
use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use ucs::{Error, ErrorKind, Result, log};

/// The code that UCX's clients expect for `kind`.
pub fn status_of(kind: ErrorKind) -> ucs_status_t {
    match kind {
        ErrorKind::InvalidInput | ErrorKind::InvalidKey => UCS_ERR_INVALID_PARAM,
        ErrorKind::InvalidAddress | ErrorKind::AccessDenied => UCS_ERR_INVALID_ADDR,
        ErrorKind::OutOfRange => UCS_ERR_OUT_OF_RANGE,
        ErrorKind::Truncated => UCS_ERR_MESSAGE_TRUNCATED,
        ErrorKind::Cancelled => UCS_ERR_CANCELED,
        ErrorKind::Unreachable => UCS_ERR_UNREACHABLE,
        ErrorKind::Rejected => UCS_ERR_REJECTED,
        ErrorKind::Disconnected | ErrorKind::EndOfStream => UCS_ERR_CONNECTION_RESET,
        ErrorKind::TimedOut => UCS_ERR_ENDPOINT_TIMEOUT,
        ErrorKind::NoDevice => UCS_ERR_NO_DEVICE,
        ErrorKind::InUse => UCS_ERR_BUSY,
        ErrorKind::OutOfMemory => UCS_ERR_NO_MEMORY,
        ErrorKind::LimitExceeded => UCS_ERR_EXCEEDS_LIMIT,
        ErrorKind::Unsupported => UCS_ERR_UNSUPPORTED,
        _ => UCS_ERR_IO_ERROR,
    }
}

/// A status is one byte, so the message that names the cause goes to the log.
#[cold]
pub fn report(error: &Error) -> ucs_status_t {
    use ErrorKind::{Cancelled, Disconnected, EndOfStream, Rejected, Truncated};
    match error.kind() {
        // Correct programs meet these, and the status says it all.
        Cancelled | Truncated | Disconnected | EndOfStream | Rejected => log!(Debug, "{error}"),
        _ => log!(Error, "{error}"),
    }
    status_of(error.kind())
}

/// Runs the body of an exported function. If it panics, the caller gets `fallback`.
///
/// The short paths go without, since they read no input that could fail them: `send_line`,
/// `put_by_device`, and those whose names end in `_now`.
#[inline(always)]
pub fn guard<T>(fallback: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(fallback)
}

/// Runs the body of a function that returns a status.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result<()>) -> ucs_status_t {
    guard(UCS_ERR_IO_ERROR, || body().map_or_else(|error| report(&error), |()| UCS_OK))
}

/// Runs the body of a function that returns a status pointer.
#[inline(always)]
pub fn status_ptr(body: impl FnOnce() -> Result<ucs_status_ptr_t>) -> ucs_status_ptr_t {
    guard(pointer_to(UCS_ERR_IO_ERROR), || {
        body().unwrap_or_else(|error| pointer_to(report(&error)))
    })
}

/// `UCS_STATUS_PTR`.
#[inline(always)]
pub fn pointer_to(status: ucs_status_t) -> ucs_status_ptr_t {
    std::ptr::without_provenance_mut(status as usize)
}

/// `UCS_PTR_STATUS`.
#[inline(always)]
pub fn status_in(pointer: ucs_status_ptr_t) -> ucs_status_t {
    match ucs_status_t::try_from(pointer.addr() as isize) {
        Ok(status @ UCS_ERR_LAST..=UCS_OK) => status,
        _ => UCS_INPROGRESS,
    }
}

/// Describes a status in a few words.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_status_string(status: ucs_status_t) -> *const c_char {
    describe(status).as_ptr()
}

fn describe(status: ucs_status_t) -> &'static CStr {
    match status {
        UCS_OK => c"Success",
        UCS_INPROGRESS => c"Still in progress",
        UCS_ERR_NO_MESSAGE => c"No message is waiting",
        UCS_ERR_NO_RESOURCE => c"Cannot be done at once",
        UCS_ERR_IO_ERROR => c"Input/output error",
        UCS_ERR_NO_MEMORY => c"Out of memory",
        UCS_ERR_INVALID_PARAM => c"Invalid parameter",
        UCS_ERR_UNREACHABLE => c"The peer is unreachable",
        UCS_ERR_INVALID_ADDR => c"Invalid address",
        UCS_ERR_NOT_IMPLEMENTED => c"Not implemented",
        UCS_ERR_MESSAGE_TRUNCATED => c"Message truncated",
        UCS_ERR_NO_PROGRESS => c"No progress",
        UCS_ERR_BUFFER_TOO_SMALL => c"The buffer is too small",
        UCS_ERR_NO_ELEM => c"No such element",
        UCS_ERR_SOME_CONNECTS_FAILED => c"Some connections failed",
        UCS_ERR_NO_DEVICE => c"No such device",
        UCS_ERR_BUSY => c"Busy",
        UCS_ERR_CANCELED => c"Canceled",
        UCS_ERR_SHMEM_SEGMENT => c"Shared memory error",
        UCS_ERR_ALREADY_EXISTS => c"Already exists",
        UCS_ERR_OUT_OF_RANGE => c"Out of range",
        UCS_ERR_TIMED_OUT => c"Timed out",
        UCS_ERR_EXCEEDS_LIMIT => c"A limit was exceeded",
        UCS_ERR_UNSUPPORTED => c"Not supported",
        UCS_ERR_REJECTED => c"Rejected by the peer",
        UCS_ERR_NOT_CONNECTED => c"Not connected",
        UCS_ERR_CONNECTION_RESET => c"The peer has closed or exited",
        UCS_ERR_ENDPOINT_TIMEOUT => c"The peer did not answer in time",
        _ => c"Unknown status",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(status(|| panic!("a bug")), UCS_ERR_IO_ERROR);
        assert_eq!(status_in(status_ptr(|| panic!("a bug"))), UCS_ERR_IO_ERROR);
    }

    #[test]
    fn every_status_survives_its_pointer() {
        for status in UCS_ERR_LAST..=UCS_OK {
            assert_eq!(status_in(pointer_to(status)), status);
        }
        assert_eq!(status_in(std::ptr::from_mut(&mut 0u8).cast()), UCS_INPROGRESS);
    }
}
