//! Atomics on a peer's memory.

use crate::handle::{ucp_ep_h, ucp_rkey_h};
use crate::operation::{Operation, Params};
use crate::status::{status, status_ptr};
use crate::{abi::*, datatype, rma::access_and_wait};
use std::ffi::c_void;
use std::ptr::null_mut;
use ucp::raw::{Action, Buffer, Started};
use ucs::{Result, SpanMut, bail};
use uct::AtomicOp::{self, Add, And, CompareSwap, Or, Swap, Xor};

/// Reads a word of four or eight bytes.
#[inline(always)]
unsafe fn load(word: *const c_void, width: usize) -> Result<u64> {
    // SAFETY: the caller passes a word of that width.
    unsafe {
        match width {
            4 => Ok(word.cast::<u32>().read_unaligned().into()),
            8 => Ok(word.cast::<u64>().read_unaligned()),
            _ => bail!(InvalidInput, "an atomic works on 4 or 8 bytes, not {width}"),
        }
    }
}

/// Starts an atomic with no request. Only a flush tells of its end.
#[inline(always)]
fn post(ep: ucp_ep_h, op: AtomicOp, width: usize, (key, address): (ucp_rkey_h, u64)) -> Result<()> {
    let action = Action::Atomic { op, width, fetch: false };
    ep.worker.raw.access_detached(ep.id, action, (&key, address), Buffer::EMPTY).map(drop)
}

/// Starts an atomic that fetches if `params` has a reply buffer.
#[inline(always)]
unsafe fn start(
    ep: ucp_ep_h,
    (opcode, operand, width): (ucp_atomic_op_t, u64, usize),
    (key, address): (ucp_rkey_h, u64),
    params: Params,
) -> Result<ucs_status_ptr_t> {
    let reply = params.reply_buffer();
    let op = match (opcode, reply) {
        (UCP_ATOMIC_OP_ADD, _) => Add(operand),
        (UCP_ATOMIC_OP_AND, _) => And(operand),
        (UCP_ATOMIC_OP_OR, _) => Or(operand),
        (UCP_ATOMIC_OP_XOR, _) => Xor(operand),
        (UCP_ATOMIC_OP_SWAP, _) => Swap(operand),
        (UCP_ATOMIC_OP_CSWAP, Some(new)) => {
            // SAFETY: the reply buffer brings the new value in.
            CompareSwap { expected: operand, new: unsafe { load(new, width)? } }
        }
        (UCP_ATOMIC_OP_CSWAP, None) => bail!(InvalidInput, "compare-swap needs a reply buffer"),
        _ => bail!(InvalidInput, "there is no atomic operation {opcode}"),
    };
    // SAFETY: the caller lends the reply buffer until the atomic completes.
    let reply = reply.map_or(SpanMut::EMPTY, |reply| unsafe { SpanMut::new(reply.cast(), width) });
    if !params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
        && ep.worker.raw.atomic_now(ep.id, (&key, address), (op, width), reply).is_some()
    {
        return Ok(null_mut());
    }
    start_unmapped(ep, (op, width), (key, address), reply, params)
}

#[inline(never)]
fn start_unmapped(
    ep: ucp_ep_h,
    (op, width): (AtomicOp, usize),
    (key, address): (ucp_rkey_h, u64),
    reply: SpanMut<'static>,
    params: Params,
) -> Result<ucs_status_ptr_t> {
    let (worker, operation) =
        (&*ep.worker.raw, Operation::send(&ep.worker.raw, params.allowed_to_wait()));
    if params.reply_buffer().is_none() {
        // OpenSHMEM neither waits for such a request nor frees it.
        post(ep, op, width, (key, address))?;
        return operation.conclude(Started::Done(0));
    }
    let action = Action::Atomic { op, width, fetch: true };
    let started = worker.access(ep.id, action, (&key, address), reply.into(), operation.prepare());
    operation.conclude_on(&ep, started)
}

unsafe fn fetch_and_wait<T>(
    ep: ucp_ep_h,
    op: AtomicOp,
    at: (ucp_rkey_h, u64),
    old: *mut T,
) -> ucs_status_t {
    let width = size_of::<T>();
    // SAFETY: the caller passes a place to write.
    unsafe {
        access_and_wait(ep, Action::Atomic { op, width, fetch: true }, (old.cast(), width), at)
    }
}

/// Changes one word of 4 or 8 bytes. The operand in `buffer` is copied. A reply buffer gets the old
/// value; for compare-swap the operand is the comparand, and the reply buffer brings the new value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_op_nbx(
    ep: ucp_ep_h,
    opcode: ucp_atomic_op_t,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller passes parameters, and an operand of its datatype.
    status_ptr(|| unsafe {
        let params = Params::new(param);
        params.check_memory_type()?;
        let (Some(width), 1) = (params.datatype().and_then(datatype::element_size), count) else {
            bail!(InvalidInput, "an atomic needs a count of 1 and a contiguous datatype");
        };
        start(ep, (opcode, load(buffer, width)?, width), (rkey, remote_addr), params)
    })
}

/// Deprecated: use `ucp_atomic_op_nbx` with no reply buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_post(
    ep: ucp_ep_h,
    opcode: ucp_atomic_post_op_t,
    value: u64,
    op_size: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    status(|| {
        let op = match opcode {
            UCP_ATOMIC_POST_OP_ADD => Add(value),
            UCP_ATOMIC_POST_OP_AND => And(value),
            UCP_ATOMIC_POST_OP_OR => Or(value),
            UCP_ATOMIC_POST_OP_XOR => Xor(value),
            _ => bail!(InvalidInput, "there is no posted atomic operation {opcode}"),
        };
        post(ep, op, op_size, (rkey, remote_addr))
    })
}

/// Deprecated: use `ucp_atomic_op_nbx` with a reply buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fetch_nb(
    ep: ucp_ep_h,
    opcode: ucp_atomic_fetch_op_t,
    value: u64,
    result: *mut c_void,
    op_size: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let param = ucp_request_param_t { reply_buffer: result, ..ucp_request_param_t::for_send(cb) }
        .with(UCP_OP_ATTR_FIELD_REPLY_BUFFER);
    // SAFETY: the same contract. The two kinds of opcode have the same numbers.
    status_ptr(|| unsafe {
        start(ep, (opcode, value, op_size), (rkey, remote_addr), Params::new(&param))
    })
}

/// Deprecated: adds to a 32-bit word. A flush tells that it is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_add32(
    ep: ucp_ep_h,
    add: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    status(|| post(ep, Add(add.into()), 4, (rkey, remote_addr)))
}

/// Deprecated: adds to a 32-bit word, and blocks until it has the old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fadd32(
    ep: ucp_ep_h,
    add: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    // SAFETY: the same contract.
    unsafe { fetch_and_wait(ep, Add(add.into()), (rkey, remote_addr), result) }
}

/// Deprecated: replaces a 32-bit word, and blocks until it has the old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_swap32(
    ep: ucp_ep_h,
    swap: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    // SAFETY: the same contract.
    unsafe { fetch_and_wait(ep, Swap(swap.into()), (rkey, remote_addr), result) }
}

/// Deprecated: compares and swaps a 32-bit word, and blocks until it has the old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_cswap32(
    ep: ucp_ep_h,
    compare: u32,
    swap: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    let op = CompareSwap { expected: compare.into(), new: swap.into() };
    // SAFETY: the same contract.
    unsafe { fetch_and_wait(ep, op, (rkey, remote_addr), result) }
}

/// Deprecated: adds to a 64-bit word. A flush tells that it is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_add64(
    ep: ucp_ep_h,
    add: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    status(|| post(ep, Add(add), 8, (rkey, remote_addr)))
}

/// Deprecated: adds to a 64-bit word, and blocks until it has the old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fadd64(
    ep: ucp_ep_h,
    add: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    // SAFETY: the same contract.
    unsafe { fetch_and_wait(ep, Add(add), (rkey, remote_addr), result) }
}

/// Deprecated: replaces a 64-bit word, and blocks until it has the old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_swap64(
    ep: ucp_ep_h,
    swap: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    // SAFETY: the same contract.
    unsafe { fetch_and_wait(ep, Swap(swap), (rkey, remote_addr), result) }
}

/// Deprecated: compares and swaps a 64-bit word, and blocks until it has the old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_cswap64(
    ep: ucp_ep_h,
    compare: u64,
    swap: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    let op = CompareSwap { expected: compare, new: swap };
    // SAFETY: the same contract.
    unsafe { fetch_and_wait(ep, op, (rkey, remote_addr), result) }
}
