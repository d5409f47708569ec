//! An endpoint's stream of bytes.

use crate::handle::{ucp_ep_h, ucp_worker_h};
use crate::operation::{Operation, Params};
use crate::status::{guard, status_ptr};
use crate::{abi::*, datatype, tag};
use libc::ssize_t;
use std::ffi::{c_uint, c_void};
use std::sync::atomic::Ordering::Relaxed;
use ucp::raw::{Class, Fill};

/// Before lent data stands the length of its whole block. This much keeps the data aligned.
const HEADROOM: usize = 16;

/// Appends to the endpoint's stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe { tag::send(ep, Class::Stream, 0, (buffer, count), param) }
}

/// Receives some whole elements, or all of them with `UCP_STREAM_RECV_FLAG_WAITALL`.
/// If this returns null, `length` says how many bytes that made.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_nbx(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    length: *mut usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller passes parameters and a place to write, and lends its buffer.
    status_ptr(|| unsafe {
        let (worker, params) = (&*ep.worker.raw, Params::new(param));
        let fill = match params.flags() & UCP_STREAM_RECV_FLAG_WAITALL {
            0 => Fill::Elements(params.datatype().and_then(datatype::element_size).unwrap_or(1)),
            _ => Fill::All,
        };
        let operation = Operation::receive(worker, params);
        let (buffer, mut unpacking) = params.data(buffer, count)?.incoming()?;
        unpacking.iter_mut().for_each(|it| it.is_of_stream = true);
        let request = operation.request_with(unpacking)?;
        let started = worker.receive_stream(ep.id, buffer, (fill, params.may_wait()), request);
        operation.conclude_with(started, |outcome| {
            if !length.is_null() {
                *length = outcome.len;
            }
        })
    })
}

/// Lends whatever has arrived, until `ucp_stream_data_release`. Null if nothing has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_data_nb(
    ep: ucp_ep_h,
    length: *mut usize,
) -> ucs_status_ptr_t {
    status_ptr(|| {
        let Some(block) = ep.worker.raw.take_stream_between_callbacks(ep.id, HEADROOM)? else {
            return Ok(std::ptr::null_mut());
        };
        let block = Box::into_raw(block.into_boxed_slice());
        // SAFETY: the block begins with the headroom, and the caller passes a place to write.
        unsafe {
            block.cast::<usize>().write_unaligned(block.len());
            *length = block.len() - HEADROOM;
            Ok(block.cast::<c_void>().byte_add(HEADROOM))
        }
    })
}

/// Gives back what `ucp_stream_recv_data_nb` has lent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_data_release(_ep: ucp_ep_h, data: *mut c_void) {
    // SAFETY: this undoes `ucp_stream_recv_data_nb`.
    unsafe {
        let start = data.cast::<u8>().sub(HEADROOM);
        let len = start.cast::<usize>().read_unaligned();
        drop(Box::from_raw(std::ptr::slice_from_raw_parts_mut(start, len)));
    }
}

/// Lists up to `max_eps` endpoints whose streams have got data, and returns how many.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_worker_poll(
    worker: ucp_worker_h,
    poll_eps: *mut ucp_stream_poll_ep_t,
    max_eps: usize,
    _flags: c_uint,
) -> ssize_t {
    guard(UCS_ERR_IO_ERROR.into(), || {
        let readable = std::iter::from_fn(|| worker.raw.next_readable());
        let mut count = 0;
        for ep in readable.filter_map(|id| worker.audience().endpoints.find(id)).take(max_eps) {
            let user_data = ep.user_data.load(Relaxed);
            let entry = ucp_stream_poll_ep_t { ep, user_data, flags: 0, reserved: [0; 16] };
            // SAFETY: the caller has room for that many.
            unsafe { poll_eps.offset(count).write(entry) };
            count += 1;
        }
        count
    })
}

/// Deprecated: use `ucp_stream_send_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_send_callback_t,
    _flags: c_uint,
) -> ucs_status_ptr_t {
    let param = ucp_request_param_t::for_send(cb).with_datatype(datatype);
    // SAFETY: the same contract.
    unsafe { ucp_stream_send_nbx(ep, buffer, count, &param) }
}

/// Deprecated: use `ucp_stream_recv_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_nb(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_stream_recv_callback_t,
    length: *mut usize,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let param = ucp_request_param_t::for_stream_receive(cb).with_datatype(datatype);
    // SAFETY: the same contract.
    unsafe { ucp_stream_recv_nbx(ep, buffer, count, length, &param.with_flags(flags)) }
}
