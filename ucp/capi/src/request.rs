//! Requests, as their holder sees them.

use crate::status::{guard, status, status_of};
use crate::{abi::*, handle::ucp_worker_h, text};
use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut};
use ucp::raw::{Outcome, Request, Status};
use ucs::ErrorKind;

/// The room that a request's description needs.
pub(crate) const MAX_INFO: usize = 128;

#[inline(always)]
pub fn code_of(failure: Option<ErrorKind>) -> ucs_status_t {
    failure.map_or(UCS_OK, status_of)
}

/// The request behind a handle that a call has returned, or was lent.
#[inline(always)]
unsafe fn behind(handle: *mut c_void) -> Request {
    // SAFETY: the caller's promise.
    unsafe { Request::from_handle(NonNull::new_unchecked(handle.cast())) }
}

/// The request's status. `tell` gets its outcome, once it has one.
#[inline(always)]
unsafe fn test(request: *mut c_void, tell: impl FnOnce(Status)) -> ucs_status_t {
    // SAFETY: the caller holds the request.
    unsafe { behind(request).status() }
        .inspect(|&it| tell(it))
        .map_or(UCS_INPROGRESS, |it| code_of(it.failure))
}

/// `UCS_INPROGRESS`, or how the operation ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t {
    // SAFETY: the caller holds the request.
    unsafe { test(request, drop) }
}

/// Deprecated: use `ucp_request_check_status`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_is_completed(request: *mut c_void) -> c_int {
    // SAFETY: the caller holds the request.
    unsafe { behind(request).status() }.is_some().into()
}

/// A tag receive's status and, once it has ended, the sender's tag and the message's length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    // SAFETY: the caller holds the request, and passes a place to write or null.
    unsafe {
        test(request, |Status { word, len, .. }| {
            if !info.is_null() {
                *info = ucp_tag_recv_info_t { sender_tag: word, length: len };
            }
        })
    }
}

/// Deprecated: use `ucp_tag_recv_request_test`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    // SAFETY: the same contract.
    unsafe { ucp_tag_recv_request_test(request, info) }
}

/// A stream receive's status and, once it has ended, the length received.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_request_test(
    request: *mut c_void,
    length_p: *mut usize,
) -> ucs_status_t {
    // SAFETY: the caller holds the request, and passes a place to write.
    unsafe { test(request, |status| *length_p = status.len) }
}

/// Cancels a tag receive that no message has matched, and runs its callback. Others go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_cancel(worker: ucp_worker_h, request: *mut c_void) {
    // SAFETY: the caller holds the request.
    guard(false, || unsafe {
        behind(request).status().is_none() && worker.raw.cancel_receive(behind(request))
    });
}

/// Lets go of a request. If it is pending, its operation goes on but its callback will not run.
/// If another thread is in that callback, this waits for it, unless it is called from a callback
/// itself. So hold no lock that the callback takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_free(request: *mut c_void) {
    #[inline(never)]
    unsafe extern "C" fn in_general(request: *mut c_void) {
        // SAFETY: the caller gives it up.
        guard((), || unsafe {
            behind(request).silence();
            behind(request).release(true);
        });
    }
    // SAFETY: the caller gives it up.
    unsafe {
        if !behind(request).release_now() {
            in_general(request);
        }
    }
}

/// Deprecated: like `ucp_request_free`, but the callback still runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_release(request: *mut c_void) {
    // SAFETY: the caller gives it up.
    guard((), || unsafe { behind(request).release(false) });
}

/// Deprecated: gives a request that is complete already, or null if memory is short.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_alloc(worker: ucp_worker_h) -> *mut c_void {
    guard(null_mut(), || {
        // SAFETY: the request is new.
        worker.raw.request().map_or(null_mut(), |request| unsafe {
            request.complete(Outcome::default());
            request.handle().as_ptr().cast()
        })
    })
}

/// Reports a request's attributes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_query(
    request: *mut c_void,
    attr: *mut ucp_request_attr_t,
) -> ucs_status_t {
    // SAFETY: the caller holds the request, and the mask names the fields that exist.
    status(|| unsafe {
        let ended = behind(request).status();
        set!(attr.status if UCP_REQUEST_ATTR_FIELD_STATUS => ended.map_or(UCS_INPROGRESS, |it| code_of(it.failure)));
        set!(attr.mem_type if UCP_REQUEST_ATTR_FIELD_MEM_TYPE => UCS_MEMORY_TYPE_HOST);
        if let Some(buffer) = get!(attr.debug_string if UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
            let room = require!(attr.debug_string_size if UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE);
            let description = match ended {
                None => "in progress".into(),
                Some(Status { failure: Some(kind), .. }) => format!("failed: {kind:?}"),
                Some(Status { len, .. }) => format!("complete, {len} bytes received"),
            };
            text::write(&description, buffer, room);
        }
        Ok(())
    })
}
