//! Tagged messages.

use crate::handle::{Handle, ucp_ep_h, ucp_tag_message_h, ucp_worker_h};
use crate::operation::{Operation, Params};
use crate::status::{guard, status_in, status_ptr};
use crate::{abi::*, any_source};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use ucp::raw::{Buffer, Class, Request, Started, Worker};
use ucs::bail;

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
        let (worker, buffer) = (&*ep.worker.raw, data?.outgoing()?);
        let operation = Operation::send(worker, params);
        operation.conclude_on(&ep, worker.send(ep.id, class, tag, buffer, operation.prepare()))
    })
}

#[inline(always)]
unsafe fn send_tagged(
    ep: ucp_ep_h,
    tag: ucp_tag_t,
    data: (*const c_void, usize),
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract as `send`.
    unsafe {
        let bytes = Params::new(param).plain_bytes(data, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        if let Some(bytes) = bytes
            && ep.worker.raw.send_now(ep.id, tag, bytes.as_span())
        {
            return null_mut();
        }
        send(ep, Class::Tag, tag, data, param)
    }
}

#[inline(always)]
unsafe fn receive_tagged(
    worker: &Worker,
    (tag, mask): (ucp_tag_t, ucp_tag_t),
    data: (*mut c_void, usize),
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    #[inline(never)]
    unsafe fn in_general(
        worker: &Worker,
        (tag, mask): (ucp_tag_t, ucp_tag_t),
        data: (*mut c_void, usize),
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t {
        const WANTS_REQUEST: u32 = UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_REQUEST;
        // SAFETY: the same contract as `receive`.
        status_ptr(|| unsafe {
            let params = Params::new(param);
            if let Some(bytes) = params.plain_bytes((data.0, data.1), WANTS_REQUEST)
                && let Some(taken) = worker.take_now((tag, mask), bytes)
            {
                tell(params, taken);
                return Ok(null_mut());
            }
            receive(worker, data, param, |buffer, request| {
                any_source::put_off(
                    worker,
                    mask,
                    params,
                    worker.receive(tag, mask, buffer, request),
                )
            })
        })
    }
    // SAFETY: the same contract as `receive`.
    unsafe {
        let params = Params::new(param);
        let operation = Operation::tag_receive(worker, params);
        let equip = |request| operation.equip(request, None);
        let posted = params
            .plain_bytes((data.0, data.1), 0)
            .and_then(|bytes| worker.post_now((tag, mask), bytes, operation.storage(), equip));
        match posted {
            Some(request) => request.handle().as_ptr().cast(),
            None => in_general(worker, (tag, mask), data, param),
        }
    }
}

#[inline(always)]
unsafe fn receive(
    worker: &Worker,
    (buffer, count): (*mut c_void, usize),
    param: *const ucp_request_param_t,
    start: impl FnOnce(Buffer, Request) -> Started,
) -> ucs::Result<ucs_status_ptr_t> {
    // SAFETY: the caller passes parameters, and lends its buffer until the receive completes.
    unsafe {
        let params = Params::new(param);
        let operation = Operation::tag_receive(worker, params);
        let landing = params.data(buffer, count).and_then(|data| operation.landing(data));
        let (buffer, request) = landing.inspect_err(|error| note_refusal(worker, params, error))?;
        operation.conclude_with(start(buffer, request), |it| tell(params, (it.word, it.len)))
    }
}

/// Describes a message that was received at once, if the caller has asked for that.
#[inline(always)]
fn tell(params: Params, (sender_tag, length): (ucp_tag_t, usize)) {
    // SAFETY: a tag receive's parameters point to a place to write, or are null.
    if let Some(info) = params.recv_info().and_then(|it| unsafe { it.tag_info.as_mut() }) {
        *info = ucp_tag_recv_info_t { sender_tag, length };
    }
}

/// `MPI_Recv` ignores what the call returns, and looks only at the request that it has lent.
#[cold]
fn note_refusal(worker: &Worker, params: Params, error: &ucs::Error) {
    if let Some(handle) = params.request().and_then(std::ptr::NonNull::new) {
        // SAFETY: the caller lends the room before its handle, and nothing has started with it.
        unsafe { worker.external_request(handle.cast()).discard(error.clone().into()) };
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
    unsafe { send_tagged(ep, tag, (buffer, count), param) }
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

/// Receives the first message whose tag equals `tag` in the bits of `tag_mask`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe { receive_tagged(&worker.raw, (tag, tag_mask), (buffer, count), param) }
}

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
    let find = || match remove {
        0 => Some((worker.raw.probe(tag, tag_mask)?, Handle::TOKEN)),
        _ => worker
            .raw
            .claim(tag, tag_mask)
            .map(|it| ((it.tag(), it.payload_len()), Handle::new(it))),
    };
    let Some(((sender_tag, length), message)) = guard(None, find) else { return Handle::NULL };
    // SAFETY: the caller passes a place to write.
    unsafe { *info = ucp_tag_recv_info_t { sender_tag, length } };
    message
}

/// Receives a message that `ucp_tag_probe_nb` has removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    message: ucp_tag_message_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract. The message is the caller's until the receive starts.
    status_ptr(|| unsafe {
        if [Handle::NULL, Handle::TOKEN].map(Handle::as_ptr).contains(&message.as_ptr()) {
            bail!(InvalidInput, "the message must come from a probe that removed it");
        }
        receive(&worker.raw, (buffer, count), param, |buffer, request| {
            worker.raw.receive_claimed(*Box::from_raw(message.as_ptr()), buffer, request)
        })
    })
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
    unsafe { send_tagged(ep, tag, (buffer, count), &param) }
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
    let param = ucp_request_param_t::NONE.with_datatype(datatype).with_request(req);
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

/// Deprecated: use `ucp_tag_recv_nbx`. This always returns a request, and may call back first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nb(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    cb: ucp_tag_recv_callback_t,
) -> ucs_status_ptr_t {
    let param = ucp_request_param_t::for_tag_receive(cb).with_datatype(datatype);
    // SAFETY: the same contract.
    unsafe { ucp_tag_recv_nbx(worker, buffer, count, tag, tag_mask, &param) }
}

/// Deprecated: use `ucp_tag_recv_nbx` with a request of the caller's. `UCS_OK` means posted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbr(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    req: *mut c_void,
) -> ucs_status_t {
    let param =
        ucp_request_param_t::for_tag_receive(None).with_datatype(datatype).with_request(req);
    // SAFETY: the same contract.
    status_in(unsafe { ucp_tag_recv_nbx(worker, buffer, count, tag, tag_mask, &param) }).min(UCS_OK)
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
