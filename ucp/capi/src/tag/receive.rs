//! Receiving tagged messages.

use crate::datatype::{Data, Landing};
use crate::handle::ucp_worker_h;
use crate::operation::{LAYOUT, Operation, Params};
use crate::status::{status_in, status_ptr};
use crate::{abi::*, any_source};
use std::ffi::c_void;
use std::ptr::null_mut;
use ucp::raw::{Buffer, Outcome, Request, Started, Worker};
use ucs::{out_of_line, seldom};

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
        if params.is_generic() {
            return receive_generic(worker, buffer, count, tag, mask, param);
        } else if !MAY_BE_SHARED && worker.raw.is_shared() {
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
    filter: (ucp_tag_t, ucp_tag_t),
    data: (*mut c_void, usize),
    param: *const ucp_request_param_t,
) -> ucs::Result<ucs_status_ptr_t> {
    // SAFETY: the same contract as `receive`.
    unsafe {
        let params = Params::new(param);
        post(worker, filter, landing(worker, data, params)?, params)
    }
}

#[inline(always)]
fn post(
    worker: &Worker,
    (tag, mask): (ucp_tag_t, ucp_tag_t),
    landing: Landing,
    params: Params,
) -> ucs::Result<ucs_status_ptr_t> {
    receive(worker, landing, (params, true), |buffer, request| {
        if !params.may_wait() {
            return worker.receive_arrived((tag, mask), buffer, request);
        }
        any_source::put_off(worker, mask, params, worker.receive(tag, mask, buffer, request))
    })
}

/// What `ucp_tag_recv_nbx` jumps to with a generic type. Its staging buffer is posted like any other.
#[inline(never)]
unsafe extern "C" fn receive_generic(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract as `receive`.
    status_ptr(|| unsafe {
        let (worker, params) = (&*worker.raw, Params::new(param));
        let Some(landing) = params.data(buffer, count)?.unpacking() else {
            return receive_any(worker, (tag, mask), (buffer, count), param);
        };
        let (staging, mut unpacking) =
            landing.inspect_err(|error| note_outcome(worker, params, error.clone().into()))?;
        let operation = Operation::tag_receive(worker, params);
        if let Some(bytes) = staging.borrowed()
            && let Some(handle) = worker.post_now::<true>(
                (tag, mask),
                bytes,
                operation.storage(),
                #[inline(always)]
                |request| operation.equip_staged(request, unpacking.take()),
            )
        {
            return Ok(handle.as_ptr().cast());
        }
        out_of_line(move || post(worker, (tag, mask), (staging, unpacking), params))
    })
}

/// Where to receive. The caller lends its buffer until the receive completes.
#[inline(always)]
pub unsafe fn landing(
    worker: &Worker,
    (buffer, count): (*mut c_void, usize),
    params: Params,
) -> ucs::Result<Landing> {
    // SAFETY: the caller's promise.
    let landing = unsafe { params.data(buffer, count) }.and_then(Data::incoming);
    landing.inspect_err(|error| note_outcome(worker, params, error.clone().into()))
}

#[inline(always)]
pub fn receive(
    worker: &Worker,
    (buffer, unpacking): Landing,
    (params, takes_its_turn): (Params, bool),
    start: impl FnOnce(Buffer, Request) -> Started,
) -> ucs::Result<ucs_status_ptr_t> {
    let operation = Operation::tag_receive(worker, params);
    let started = start(buffer, operation.request_with(unpacking)?);
    let takes_its_turn = takes_its_turn && params.may_wait();
    let started = if takes_its_turn { worker.after_earlier_events(started) } else { started };
    operation.conclude_with(started, |it| tell(params, (it.word, it.len)))
}

/// Describes a message that was received at once, if the caller has asked for that.
#[inline(always)]
pub fn tell(params: Params, (sender_tag, length): (ucp_tag_t, usize)) {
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
