//! Looking for tagged messages, and receiving those that a probe has removed.

use super::receive::{landing, receive, tell};
use crate::abi::*;
use crate::handle::{Handle, ucp_tag_message_h, ucp_worker_h};
use crate::operation::{Operation, Params};
use crate::status::{guard, pointer_to, status_ptr};
use std::ffi::{c_int, c_void};
use ucp::raw::{Outcome, Started, Worker};
use ucs::{bail, out_of_line};

/// Looks for a message that has arrived, and returns null if there is none. With `remove`, it is
/// taken out of matching and must go to `ucp_tag_msg_recv_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_probe_nb(
    worker: ucp_worker_h,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    remove: c_int,
    info: *mut ucp_tag_recv_info_t,
) -> ucp_tag_message_h {
    match worker.raw.probe_now(tag, tag_mask) {
        Some(None) => Handle::NULL,
        Some(Some((sender_tag, length))) if remove == 0 => {
            // SAFETY: the caller passes a place to write.
            unsafe { *info = ucp_tag_recv_info_t { sender_tag, length } };
            Handle::TOKEN
        }
        // SAFETY: the same contract.
        _ => unsafe { search(worker, tag, tag_mask, remove, info) },
    }
}

/// What `ucp_tag_probe_nb` jumps to unless a glance is enough.
#[inline(never)]
unsafe extern "C" fn search(
    worker: ucp_worker_h,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    remove: c_int,
    info: *mut ucp_tag_recv_info_t,
) -> ucp_tag_message_h {
    let find = || match remove {
        0 => Some((worker.raw.probe(tag, mask)?, Handle::TOKEN)),
        _ => claim(&worker.raw, tag, mask),
    };
    let Some(((sender_tag, length), message)) = guard(None, find) else { return Handle::NULL };
    // SAFETY: the caller passes a place to write.
    unsafe { *info = ucp_tag_recv_info_t { sender_tag, length } };
    message
}

#[inline(always)]
fn claim(worker: &Worker, tag: u64, mask: u64) -> Option<((u64, usize), ucp_tag_message_h)> {
    worker.claim(tag, mask).map(|it| ((it.tag(), it.payload_len()), it.into()))
}

/// Receives a message that `ucp_tag_probe_nb` has removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    mut message: ucp_tag_message_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract. The message is the caller's until the receive starts.
    status_ptr(|| unsafe {
        let params = Params::new(param);
        if [Handle::NULL, Handle::TOKEN].map(Handle::as_ptr).contains(&message.as_ptr()) {
            bail!(InvalidInput, "the message must come from a probe that removed it");
        }
        let (worker, operation) = (&*worker.raw, Operation::tag_receive(&worker.raw, params));
        if let Some(bytes) = params.plain_bytes((buffer, count), 0) {
            let claimed = Box::from_raw(message.as_ptr());
            match worker.take_claimed_now(claimed, bytes, operation.storage()) {
                Ok((request, taken @ (word, len))) => {
                    operation.equip(request, None);
                    let started = Started::Finished(request, Outcome { error: None, word, len });
                    return operation.conclude_with(started, |_| tell(params, taken));
                }
                Err(declined) => message = declined.into(),
            }
        }
        out_of_line(move || {
            if !params.may_wait() && !message.is_whole() {
                return Ok(pointer_to(UCS_ERR_NO_RESOURCE));
            }
            let landing = landing(worker, (buffer, count), params)?;
            // libfabric discards a message by giving it no room, and expects the end within the call.
            receive(worker, landing, (params, count > 0), |buffer, request| {
                worker.receive_claimed(Box::from_raw(message.as_ptr()), buffer, request)
            })
        })
    })
}

/// Deprecated: use `ucp_tag_msg_recv_nbx`. This always returns a request, and may call back first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nb(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    message: ucp_tag_message_h,
    cb: ucp_tag_recv_callback_t,
) -> ucs_status_ptr_t {
    let param = ucp_request_param_t::for_tag_receive(cb).with_datatype(datatype);
    // SAFETY: the same contract.
    unsafe { ucp_tag_msg_recv_nbx(worker, buffer, count, message, &param) }
}
