//! Tagged messages.

use crate::datatype::{Data, Stack};
use crate::handle::{Handle, ucp_ep_h, ucp_tag_message_h, ucp_worker_h};
use crate::operation::{LAYOUT, Operation, Params, follow_up, send_copy};
use crate::status::{guard, pointer_to, status_in, status_ptr};
use crate::{abi::*, any_source};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use ucp::raw::{Buffer, Class, Label, Outcome, Packer, Request, Short, Started, Worker};
use ucs::{bail, seldom};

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

/// The options that a plain receive does without, and those behind `MPI_Irecv` and `MPI_Recv`.
const NOT_IN_PLAIN: u32 = NOT_IN_IRECV | NOT_IN_RECV;
const NOT_IN_IRECV: u32 = LAYOUT | AT_ONCE | UCP_OP_ATTR_FIELD_REQUEST;
const NOT_IN_RECV: u32 = LAYOUT | AT_ONCE | UCP_OP_ATTR_FIELD_CALLBACK;
const AT_ONCE: u32 = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;

/// Posts a receive that has none of the options in `ABSENT`. Each copy is a function of its own, so
/// that it saves only the registers that it needs.
#[inline(never)]
unsafe extern "C" fn receive_without<const ABSENT: u32, const MAY_BE_SHARED: bool>(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract as `receive`.
    unsafe {
        let params = Params::new(param).lacking(ABSENT);
        let operation = Operation::tag_receive(&worker.raw, params);
        let equip = |request| operation.equip(request, None);
        if let Some(bytes) = params.plain_bytes((buffer, count), AT_ONCE)
            && let Some(handle) =
                worker.raw.post_now::<MAY_BE_SHARED>((tag, mask), bytes, operation.storage(), equip)
        {
            return handle.as_ptr().cast();
        }
        seldom();
        if !MAY_BE_SHARED && worker.raw.is_shared() {
            return receive_without::<0, true>(worker, buffer, count, tag, mask, param);
        }
        receive_waiting(worker, buffer, count, tag, mask, param)
    }
}

/// What `ucp_tag_recv_nbx` jumps to when a message may be waiting.
#[inline(never)]
unsafe extern "C" fn receive_waiting(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract as `receive`.
    status_ptr(|| unsafe {
        let params = Params::new(param);
        if let Some(bytes) = params.plain_bytes((buffer, count), UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
            && let Some(taken @ (word, len)) = worker.raw.take_now((tag, mask), bytes)
        {
            note_outcome(&worker.raw, params, Outcome { error: None, word, len });
            tell(params, taken);
            return Ok(null_mut());
        }
        receive_any(&worker.raw, (tag, mask), (buffer, count), param)
    })
}

#[inline(never)]
unsafe fn receive_any(
    worker: &Worker,
    (tag, mask): (ucp_tag_t, ucp_tag_t),
    data: (*mut c_void, usize),
    param: *const ucp_request_param_t,
) -> ucs::Result<ucs_status_ptr_t> {
    // SAFETY: the same contract as `receive`.
    unsafe {
        receive(worker, data, (param, true), |buffer, request| {
            let params = Params::new(param);
            if !params.may_wait() {
                return worker.receive_arrived((tag, mask), buffer, request);
            }
            any_source::put_off(worker, mask, params, worker.receive(tag, mask, buffer, request))
        })
    }
}

#[inline(always)]
unsafe fn receive(
    worker: &Worker,
    (buffer, count): (*mut c_void, usize),
    (param, takes_its_turn): (*const ucp_request_param_t, bool),
    start: impl FnOnce(Buffer, Request) -> Started,
) -> ucs::Result<ucs_status_ptr_t> {
    // SAFETY: the caller passes parameters, and lends its buffer until the receive completes.
    unsafe {
        let params = Params::new(param);
        let operation = Operation::tag_receive(worker, params);
        let landing = params.data(buffer, count).and_then(|data| operation.landing(data));
        let (buffer, request) =
            landing.inspect_err(|error| note_outcome(worker, params, error.clone().into()))?;
        let started = start(buffer, request);
        let takes_its_turn = takes_its_turn && params.may_wait();
        let started = if takes_its_turn { worker.after_earlier_events(started) } else { started };
        operation.conclude_with(started, |it| tell(params, (it.word, it.len)))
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
#[inline(always)]
fn note_outcome(worker: &Worker, params: Params, outcome: Outcome) {
    if let Some(handle) = params.request().and_then(std::ptr::NonNull::new) {
        // SAFETY: the caller lends the room before its handle, and nothing has started with it.
        unsafe { worker.external_request(handle.cast()).discard(outcome) };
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
    unsafe {
        let params = Params::new(param);
        if !params.has(NOT_IN_PLAIN) {
            receive_without::<NOT_IN_PLAIN, false>(worker, buffer, count, tag, tag_mask, param)
        } else if !params.has(NOT_IN_IRECV) {
            receive_without::<NOT_IN_IRECV, false>(worker, buffer, count, tag, tag_mask, param)
        } else if !params.has(NOT_IN_RECV) {
            receive_without::<NOT_IN_RECV, false>(worker, buffer, count, tag, tag_mask, param)
        } else {
            receive_without::<0, false>(worker, buffer, count, tag, tag_mask, param)
        }
    }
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

fn claim(worker: &Worker, tag: u64, mask: u64) -> Option<((u64, usize), ucp_tag_message_h)> {
    worker.claim(tag, mask).map(|it| ((it.tag(), it.payload_len()), Handle::new(it)))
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
        } else if !Params::new(param).may_wait() && !message.is_whole() {
            return Ok(pointer_to(UCS_ERR_NO_RESOURCE));
        }
        // libfabric discards a message by giving it no room, and expects the end within the call.
        receive(&worker.raw, (buffer, count), (param, count > 0), |buffer, request| {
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
