//! Sending tagged messages.

use crate::abi::*;
use crate::datatype::{Data, Stack};
use crate::handle::ucp_ep_h;
use crate::operation::{LAYOUT, Operation, Params, follow_up, send_copy};
use crate::status::{guard, status_in, status_ptr};
use std::ffi::c_void;
use std::ptr::null_mut;
use ucp::raw::{Buffer, Class, Label, Packer, Short};
use ucs::seldom;

/// The body of the calls that send a tagged message or stream bytes.
#[inline(never)]
pub unsafe fn send(
    ep: ucp_ep_h,
    class: Class,
    tag: ucp_tag_t,
    (buffer, count): (*const c_void, usize),
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    status_ptr(|| {
        // SAFETY: the caller passes parameters, and lends its data until the send completes.
        let (params, data) =
            unsafe { (Params::new(param), Params::new(param).data(buffer, count)) };
        let params = if class == Class::Synchronous { params.allowed_to_wait() } else { params };
        let data = data?;
        match data.contiguous() {
            Some(buffer) => send_buffer(ep, (class, tag), buffer, params),
            None => send_gathered(ep, (class, tag), data, params),
        }
    })
}

#[inline(always)]
fn send_buffer(
    ep: ucp_ep_h,
    (class, tag): (Class, ucp_tag_t),
    buffer: Buffer,
    params: Params,
) -> ucs::Result<ucs_status_ptr_t> {
    let operation = Operation::send(&ep.worker.raw, params);
    operation.conclude_on(
        &ep,
        ep.worker.raw.send(ep.id, (class, tag), params.delivery(), buffer, operation.prepare()),
    )
}

/// A short generic message is packed on the stack, and a long one leaves while it is packed.
#[inline(never)]
fn send_gathered(
    ep: ucp_ep_h,
    (class, tag): (Class, ucp_tag_t),
    data: Data,
    params: Params,
) -> ucs::Result<ucs_status_ptr_t> {
    let Some(mut packing) =
        (class != Class::Stream).then(|| data.packing()).flatten().transpose()?
    else {
        return send_buffer(ep, (class, tag), data.outgoing()?, params);
    };
    let (worker, mut stack) = (&*ep.worker.raw, Stack::EMPTY);
    if class == Class::Tag && packing.left() <= Stack::LEN {
        let bytes = packing.pack_rest(stack.room())?;
        drop(packing);
        return send_copy(ep, Label::tag(tag), bytes, params).unwrap_or_else(|| {
            send_buffer(ep, (class, tag), Buffer::owned(bytes.to_vec()), params)
        });
    }
    let operation = Operation::send(worker, params);
    if worker.would_feed(ep.id, packing.left(), params.delivery()) && params.may_wait() {
        let request = operation.request()?;
        return operation.conclude(worker.send_feeding(
            ep.id,
            (class, tag),
            Box::new(packing),
            request,
        ));
    }
    match worker.piece_len(ep.id, packing.left()).filter(|_| params.may_wait()) {
        Some(piece) => {
            let request = operation.request()?;
            operation.conclude(worker.send_packing(
                ep.id,
                (class, tag),
                params.delivery(),
                (packing, piece),
                request,
            ))
        }
        None => send_buffer(ep, (class, tag), packing.into_buffer()?, params),
    }
}

/// What `ucp_tag_send_nbx` jumps to with a datatype, or more than one cache line.
#[inline(never)]
unsafe extern "C" fn send_longer(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract as `send`.
    unsafe {
        let (worker, label, params) = (&*ep.worker.raw, Label::tag(tag), Params::new(param));
        let short = match params.bytes_to_send((buffer, count)) {
            Some(bytes) if params.has(LAYOUT) && worker.send_line(ep.id, label, bytes) => {
                Short::Done
            }
            Some(bytes) => worker.send_now(ep.id, label, bytes),
            None => Short::Declined,
        };
        follow_up(short, ep, param)
            .unwrap_or_else(|| send(ep, Class::Tag, tag, (buffer, count), param))
    }
}

/// Sends a tagged message. It is complete once the buffer may be reused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe {
        match Params::new(param).line_to_send((buffer, count)) {
            Some(bytes) if ep.worker.raw.send_line(ep.id, Label::tag(tag), bytes) => null_mut(),
            _ => {
                seldom();
                send_longer(ep, buffer, count, tag, param)
            }
        }
    }
}

/// Sends a tagged message that is complete only once a receive has matched it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe { send(ep, Class::Synchronous, tag, (buffer, count), param) }
}

/// Deprecated: use `ucp_tag_send_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let param = ucp_request_param_t::for_send(cb).with_datatype(datatype);
    // SAFETY: the same contract.
    unsafe {
        // Open MPI fills in the request after this call, by when another thread may have completed
        // it. So, as on UCX, a short message gets none.
        if ep.worker.raw.is_shared()
            && let Some(bytes) = Params::new(&param).plain_bytes((buffer.cast_mut(), count), 0)
            && guard(false, || ep.worker.raw.send_unbatched(ep.id, tag, bytes.as_span()))
        {
            return std::ptr::null_mut();
        }
        ucp_tag_send_nbx(ep, buffer, count, tag, &param)
    }
}

/// Deprecated: use `ucp_tag_send_nbx` with a request of the caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbr(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    req: *mut c_void,
) -> ucs_status_t {
    let mut param = ucp_request_param_t::NONE.with_datatype(datatype).with_request(req);
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_FAST_CMPL;
    // SAFETY: the same contract.
    status_in(unsafe { ucp_tag_send_nbx(ep, buffer, count, tag, &param) })
}

/// Deprecated: use `ucp_tag_send_sync_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let param = ucp_request_param_t::for_send(cb).with_datatype(datatype);
    // SAFETY: the same contract.
    unsafe { ucp_tag_send_sync_nbx(ep, buffer, count, tag, &param) }
}
