//! Put, get, flush and fence.
//!
//! MPICH takes a deprecated put that ends within its call to mean that no earlier access needs its
//! buffer any more, and skips `MPI_Win_flush_local`. So those puts end at once only if that is true
//! of the puts and gets with the same key.

use crate::handle::{ucp_ep_h, ucp_rkey_h, ucp_worker_h};
use crate::operation::{Operation, Params, finish, follow_up};
use crate::status::{guard, report, status, status_ptr};
use crate::{abi::*, memory};
use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;
use ucp::raw::{Action, Buffer, Started};
use ucs::{Result, SpanMut, bail};

/// A put is complete when its buffer is free. The next flush reports the target's refusal.
const PUT: Action = Action::Put { confirmed: false };

const fn action<const IS_GET: bool>() -> Action {
    if IS_GET { Action::Get } else { PUT }
}

const REMOTE_LAYOUT: u32 = UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE;

#[inline(always)]
unsafe fn access(
    ep: ucp_ep_h,
    action: Action,
    data: (*const c_void, usize),
    (key, address): (ucp_rkey_h, u64),
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract as `access_in_general`.
    unsafe {
        let bytes =
            Params::new(param).plain_bytes(data, REMOTE_LAYOUT | UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        match (bytes.filter(|bytes| !bytes.is_empty()), action) {
            (Some(bytes), _)
                if ep.worker.raw.copy_now::<false>(ep.id, action, (&key, address), bytes) =>
            {
                null_mut()
            }
            (Some(bytes), Action::Get) if key.has_device_key() => {
                start_unmapped::<true, true>(ep, bytes.as_ptr(), bytes.len(), address, key, param)
            }
            (Some(bytes), Action::Get) => {
                start_unmapped::<true, false>(ep, bytes.as_ptr(), bytes.len(), address, key, param)
            }
            (Some(bytes), _) if key.has_device_key() => {
                put_by_device(ep, bytes, (key, address), param)
            }
            (Some(bytes), _) => access_plainly::<false>(ep, bytes, (key, address), param),
            (None, Action::Get) => access_in_general::<true>(ep, data, (key, address), param),
            (None, _) => access_in_general::<false>(ep, data, (key, address), param),
        }
    }
}

#[inline(never)]
unsafe fn put_by_device(
    ep: ucp_ep_h,
    bytes: SpanMut<'static>,
    (key, address): (ucp_rkey_h, u64),
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe {
        match ep.worker.raw.put_by_device(ep.id, (&key, address), bytes.as_span()) {
            Some(short) => follow_up(short, ep, param).unwrap_or_else(|| {
                start_unmapped::<false, true>(ep, bytes.as_ptr(), bytes.len(), address, key, param)
            }),
            None => access_plainly::<false>(ep, bytes, (key, address), param),
        }
    }
}

/// It has the arguments of `ucp_get_nbx`, which jumps to it.
#[inline(never)]
unsafe extern "C" fn start_unmapped<const IS_GET: bool, const BY_DEVICE: bool>(
    ep: ucp_ep_h,
    start: *mut u8,
    len: usize,
    address: u64,
    key: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe {
        let (worker, params) = (&*ep.worker.raw, Params::new(param));
        let (bytes, at) = (SpanMut::new(start, len), (&*key, address));
        let operation = Operation::send(worker, params);
        let (action, storage) = (action::<IS_GET>(), operation.storage());
        let equip = |request| operation.equip(request, None);
        if params.may_wait()
            && let Some(handle) =
                worker.start_access_now::<BY_DEVICE>(ep.id, action, at, bytes, storage, equip)
        {
            return handle.as_ptr().cast();
        }
        access_plainly::<IS_GET>(ep, bytes, (key, address), param)
    }
}

/// Compiled once for each action, and for one run of bytes, which leaves few questions to ask.
#[inline(never)]
unsafe fn access_plainly<const IS_GET: bool>(
    ep: ucp_ep_h,
    bytes: SpanMut<'static>,
    at: (ucp_rkey_h, u64),
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller passes parameters.
    let params = unsafe { Params::new(param) }.lacking(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    status_ptr(|| start(ep, action::<IS_GET>(), bytes.into(), at, params))
}

#[inline(always)]
fn start(
    ep: ucp_ep_h,
    action: Action,
    buffer: Buffer,
    (key, address): (ucp_rkey_h, u64),
    params: Params,
) -> Result<ucs_status_ptr_t> {
    let (worker, operation) = (&*ep.worker.raw, Operation::send(&ep.worker.raw, params));
    let started = worker.access(ep.id, action, (&key, address), buffer, operation.prepare());
    operation.conclude_on(&ep, started)
}

#[inline(never)]
unsafe fn access_in_general<const IS_GET: bool>(
    ep: ucp_ep_h,
    (buffer, count): (*const c_void, usize),
    (key, address): (ucp_rkey_h, u64),
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller passes parameters, and lends its buffer until the access completes.
    status_ptr(|| unsafe {
        let params = Params::new(param);
        if params.has(REMOTE_LAYOUT) {
            bail!(Unsupported, "the remote side of a put or a get must be contiguous");
        }
        let buffer = params.data(buffer, count)?.in_place()?;
        if buffer.is_empty() {
            // As on UCX, it needs no key.
            return Operation::send(&ep.worker.raw, params).conclude(Started::Done(0));
        }
        start(ep, action::<IS_GET>(), buffer, (key, address), params)
    })
}

/// An access that only a flush tells the end of.
#[inline(always)]
unsafe fn access_implicitly<const IS_GET: bool>(
    ep: ucp_ep_h,
    (buffer, len): (*const c_void, usize),
    (key, address): (ucp_rkey_h, u64),
) -> ucs_status_t {
    // SAFETY: the caller lends its buffer until it has flushed.
    unsafe {
        let bytes = SpanMut::new(buffer.cast_mut().cast(), len);
        if len == 0
            || ep.worker.raw.copy_now::<true>(ep.id, action::<IS_GET>(), (&key, address), bytes)
        {
            return UCS_OK;
        }
        start_implicitly::<IS_GET>(ep, bytes.as_ptr(), len, address, key)
    }
}

/// It has the arguments of `ucp_get_nbi`, which jumps to it.
#[inline(never)]
unsafe extern "C" fn start_implicitly<const IS_GET: bool>(
    ep: ucp_ep_h,
    start: *mut u8,
    len: usize,
    address: u64,
    key: ucp_rkey_h,
) -> ucs_status_t {
    guard(UCS_ERR_IO_ERROR, || {
        // SAFETY: the same contract.
        let buffer = unsafe { Buffer::new(start, len) };
        match ep.worker.raw.access_detached(ep.id, action::<IS_GET>(), (&key, address), buffer) {
            Ok(true) if IS_GET || !ep.worker.raw.holds_buffers(ep.id) => UCS_OK,
            Ok(_) => UCS_INPROGRESS,
            Err(error) => report(&error),
        }
    })
}

pub unsafe fn access_and_wait(
    ep: ucp_ep_h,
    action: Action,
    (buffer, len): (*const c_void, usize),
    (key, address): (ucp_rkey_h, u64),
) -> ucs_status_t {
    if len == 0 {
        return UCS_OK;
    }
    // SAFETY: the caller's buffer outlasts the call.
    let (worker, buffer) = (&*ep.worker.raw, unsafe { Buffer::new(buffer.cast(), len) });
    let prepare = || worker.request();
    status(|| finish(worker, worker.access(ep.id, action, (&key, address), buffer, prepare)))
}

/// Writes to a peer's memory. Completion frees the buffer; a flush tells that the bytes are there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe { access(ep, PUT, (buffer, count), (rkey, remote_addr), param) }
}

/// Deprecated: use `ucp_put_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe {
        let param = ucp_request_param_t::for_send(cb);
        let request = ucp_put_nbx(ep, buffer, length, remote_addr, rkey, &param);
        let is_early = request.is_null() && guard(false, || ep.worker.raw.holds_buffers(ep.id));
        if is_early { ucp_ep_flush_nbx(ep, &param) } else { request }
    }
}

/// Deprecated: a put with no request. After `UCS_INPROGRESS`, the buffer is in use until a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nbi(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: the same contract.
    unsafe { access_implicitly::<false>(ep, (buffer, length), (rkey, remote_addr)) }
}

/// Deprecated: a put that blocks until it is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: the same contract.
    unsafe {
        match access_and_wait(ep, PUT, (buffer, length), (rkey, remote_addr)) {
            UCS_OK if guard(false, || ep.worker.raw.holds_buffers(ep.id)) => ucp_ep_flush(ep),
            status => status,
        }
    }
}

/// Reads from a peer's memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nbx(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe { access(ep, Action::Get, (buffer, count), (rkey, remote_addr), param) }
}

/// Deprecated: use `ucp_get_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nb(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe {
        ucp_get_nbx(ep, buffer, length, remote_addr, rkey, &ucp_request_param_t::for_send(cb))
    }
}

/// Deprecated: a get with no request. After `UCS_INPROGRESS`, the buffer is in use until a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nbi(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: the same contract.
    unsafe { access_implicitly::<true>(ep, (buffer, length), (rkey, remote_addr)) }
}

/// Deprecated: a get that blocks until it is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: the same contract.
    unsafe { access_and_wait(ep, Action::Get, (buffer, length), (rkey, remote_addr)) }
}

/// Completes once the endpoint's earlier accesses are complete at the target and its earlier
/// sends have left. It reports a refusal that no request has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller passes parameters.
    let operation = Operation::send(&ep.worker.raw, unsafe { Params::new(param) });
    status_ptr(|| operation.conclude(ep.worker.raw.flush(ep.id, || operation.request())?))
}

/// Deprecated: use `ucp_ep_flush_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush_nb(
    ep: ucp_ep_h,
    _flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe { ucp_ep_flush_nbx(ep, &ucp_request_param_t::for_send(cb)) }
}

/// Deprecated: flushes an endpoint, and blocks until that is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush(ep: ucp_ep_h) -> ucs_status_t {
    let worker = &*ep.worker.raw;
    status(|| finish(worker, worker.flush(ep.id, || worker.request())))
}

/// Flushes all of a worker's endpoints.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush_nbx(
    worker: ucp_worker_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller passes parameters.
    let operation = Operation::send(&worker.raw, unsafe { Params::new(param) });
    status_ptr(|| operation.conclude(worker.raw.flush_all(|| operation.request())?))
}

/// Deprecated: use `ucp_worker_flush_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush_nb(
    worker: ucp_worker_h,
    _flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the same contract.
    unsafe { ucp_worker_flush_nbx(worker, &ucp_request_param_t::for_send(cb)) }
}

/// Deprecated: flushes all of a worker's endpoints, and blocks until that is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush(worker: ucp_worker_h) -> ucs_status_t {
    let worker = &*worker.raw;
    status(|| finish(worker, worker.flush_all(|| worker.request())))
}

/// Holds each endpoint's later operations until its earlier accesses are complete. It blocks like a
/// flush if the program could pass one with a store, to its own memory or through `ucp_rkey_ptr`,
/// and for an endpoint that has thousands queued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_fence(worker: ucp_worker_h) -> ucs_status_t {
    let worker = &*worker.raw;
    status(|| finish(worker, worker.fence_for_stores(memory::has_given_pointers())))
}
