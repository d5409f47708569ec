//! Mapped memory and its keys.

use crate::handle::{Handle, ucp_context_h, ucp_ep_h, ucp_mem_h, ucp_rkey_h, ucp_worker_h};
use crate::operation::check_memory_type;
use crate::status::{guard, status};
use crate::{abi::*, text};
use libc::FILE;
use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use ucp::{RemoteKey, raw::Region};
use ucs::settings::{Size, Value};
use ucs::{Result, SpanMut, bail, error};
use uct::Access;

fn page_size() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

unsafe fn map(context: ucp_context_h, params: *const ucp_mem_map_params_t) -> Result<Region> {
    // SAFETY: the mask names the fields that exist. The caller lends the memory until it unmaps
    // it, and with FIXED has asked for what is there to be replaced.
    unsafe {
        if has!(params, UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER) {
            bail!(Unsupported, "exported memory handles are not supported");
        }
        get!(params.memory_type if UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE)
            .map_or(Ok(()), check_memory_type)?;
        let len = require!(params.length if UCP_MEM_MAP_PARAM_FIELD_LENGTH);
        let at = get!(params.address if UCP_MEM_MAP_PARAM_FIELD_ADDRESS).unwrap_or_default();
        let flags = get!(params.flags if UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let access = match get!(params.prot if UCP_MEM_MAP_PARAM_FIELD_PROT) {
            Some(prot) if prot & UCP_MEM_MAP_PROT_REMOTE_WRITE == 0 => Access::Read,
            _ => Access::ReadWrite,
        };
        let is_page = !at.is_null() && at.addr().is_multiple_of(page_size());
        match (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0) {
            _ if isize::try_from(len).is_err() || at.addr().checked_add(len).is_none() => {
                bail!(InvalidInput, "{len} bytes at {at:p} exceed the address space")
            }
            (true, false) => Region::allocate(&context.raw, len, None, access),
            (true, true) if is_page => Region::allocate(&context.raw, len, Some(at.cast()), access),
            (_, true) => bail!(
                InvalidInput,
                "UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and the address of a page"
            ),
            _ if at.is_null() && len > 0 => {
                bail!(InvalidInput, "mapping {len} bytes needs an address or UCP_MEM_MAP_ALLOCATE")
            }
            _ => Region::map(&context.raw, SpanMut::new(at.cast(), len), access),
        }
    }
}

/// Lets peers access the caller's memory, or allocates some, which peers on this host then reach
/// directly.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_map(
    context: ucp_context_h,
    params: *const ucp_mem_map_params_t,
    memh_p: *mut ucp_mem_h,
) -> ucs_status_t {
    // SAFETY: the caller passes parameters and a place to write.
    status(|| unsafe { map(context, params).map(|region| *memh_p = Handle::new(region)) })
}

/// Ends peers' access, and frees the memory if it was allocated. Later accesses fail, unless an RDMA
/// device has given the key out again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_unmap(_context: ucp_context_h, memh: ucp_mem_h) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller gives it up.
        drop(unsafe { memh.take() });
        Ok(())
    })
}

/// Reports where a region is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_query(memh: ucp_mem_h, attr: *mut ucp_mem_attr_t) -> ucs_status_t {
    let bytes = memh.bytes();
    let start = if bytes.is_empty() { std::ptr::null_mut() } else { bytes.as_ptr() };
    // SAFETY: the mask names the fields that exist.
    unsafe {
        set!(attr.address if UCP_MEM_ATTR_FIELD_ADDRESS => start.cast());
        set!(attr.length if UCP_MEM_ATTR_FIELD_LENGTH => bytes.len());
        set!(attr.mem_type if UCP_MEM_ATTR_FIELD_MEM_TYPE => UCS_MEMORY_TYPE_HOST);
    }
    UCS_OK
}

/// Tells the kernel how part of a region will be used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_advise(
    _context: ucp_context_h,
    memh: ucp_mem_h,
    params: *mut ucp_mem_advise_params_t,
) -> ucs_status_t {
    // SAFETY: the mask names the fields that exist, and neither advice changes any byte.
    status(|| unsafe {
        let at = require!(params.address if UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS);
        let len = require!(params.length if UCP_MEM_ADVISE_PARAM_FIELD_LENGTH);
        let advice = match require!(params.advice if UCP_MEM_ADVISE_PARAM_FIELD_ADVICE) {
            UCP_MADV_NORMAL => libc::MADV_NORMAL,
            UCP_MADV_WILLNEED => libc::MADV_WILLNEED,
            other => bail!(InvalidInput, "advice {other} is neither normal nor will-need"),
        };
        let (start, size) = (memh.bytes().as_ptr(), memh.bytes().len());
        let rest = at.addr().checked_sub(start.addr()).and_then(|offset| size.checked_sub(offset));
        if len > 0 && rest.is_none_or(|rest| rest < len) {
            bail!(InvalidInput, "{len} bytes at {at:p} are outside the {size} bytes at {start:p}");
        }
        // It is only a hint, so the kernel's refusal does not matter.
        let slack = at.addr() % page_size();
        libc::madvise(at.wrapping_byte_sub(slack), len + slack, advice);
        Ok(())
    })
}

/// Allocates a region of the size that `mem_spec` gives, such as `1M`, and describes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_print_info(
    mem_spec: *const c_char,
    context: ucp_context_h,
    stream: *mut FILE,
) {
    let describe = |spec: &str| {
        let (size, memory_type) = spec.split_once(',').unwrap_or((spec, "host"));
        if memory_type != "host" {
            bail!(Unsupported, "only host memory is supported, not {memory_type}");
        }
        let Size(len) =
            Size::parse(size).map_err(|it| error!(InvalidInput, "{size} is not {it}"))?;
        // SAFETY: no address is given, so nothing is replaced.
        let region = unsafe { Region::allocate(&context.raw, len, None, Access::ReadWrite)? };
        let (start, key) = (region.bytes().as_ptr(), region.pack_key().len());
        Ok(format!("allocated {len} bytes at {start:p}; the packed key has {key} bytes"))
    };
    // SAFETY: the caller passes a string and an open stream.
    guard((), || unsafe {
        let description = describe(&text::read(mem_spec));
        text::print_as_comment(stream, &description.unwrap_or_else(|error| error.to_string()));
    });
}

/// Packs the key that lets peers access a region. It must go to `ucp_memh_buffer_release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_memh_pack(
    memh: ucp_mem_h,
    params: *const ucp_memh_pack_params_t,
    buffer_p: *mut *mut c_void,
    buffer_size_p: *mut usize,
) -> ucs_status_t {
    // SAFETY: the mask names the fields that exist, and the caller passes two places to write.
    status(|| unsafe {
        let flags = get!(params.flags if UCP_MEMH_PACK_PARAM_FIELD_FLAGS).unwrap_or(0);
        if flags & UCP_MEMH_PACK_FLAG_EXPORT != 0 {
            bail!(Unsupported, "exported memory handles are not supported");
        }
        let key = memh.pack_key();
        (*buffer_p, *buffer_size_p) = (text::duplicate(&key, 0)?.cast(), key.len());
        Ok(())
    })
}

/// Frees a packed key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_memh_buffer_release(
    buffer: *mut c_void,
    _params: *const ucp_memh_buffer_release_params_t,
) {
    // SAFETY: it came from `ucp_memh_pack`.
    unsafe { libc::free(buffer) }
}

/// Deprecated: use `ucp_memh_pack`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_pack(
    _context: ucp_context_h,
    memh: ucp_mem_h,
    rkey_buffer_p: *mut *mut c_void,
    size_p: *mut usize,
) -> ucs_status_t {
    // SAFETY: the same contract.
    unsafe { ucp_memh_pack(memh, std::ptr::null(), rkey_buffer_p, size_p) }
}

/// Deprecated: use `ucp_memh_buffer_release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_buffer_release(rkey_buffer: *mut c_void) {
    // SAFETY: the same contract.
    unsafe { ucp_memh_buffer_release(rkey_buffer, std::ptr::null()) }
}

/// Unpacks a peer's key. It is good with any endpoint to that peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_rkey_unpack(
    ep: ucp_ep_h,
    rkey_buffer: *const c_void,
    rkey_p: *mut ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: a packed key begins with its length, and the caller passes a place to write.
    status(|| unsafe {
        let len = RemoteKey::packed_len(rkey_buffer.cast::<[u8; 4]>().read())?;
        let packed = std::slice::from_raw_parts(rkey_buffer.cast(), len);
        *rkey_p = Handle::new(ep.worker.raw.context().unpack_key(packed)?);
        Ok(())
    })
}

static HAS_GIVEN_POINTERS: AtomicBool = AtomicBool::new(false);

/// Whether `ucp_rkey_ptr` has ever succeeded.
pub fn has_given_pointers() -> bool {
    HAS_GIVEN_POINTERS.load(Relaxed)
}

/// Gives a local pointer to a peer's memory, if that was allocated on this host.
/// Otherwise this returns `UCS_ERR_UNREACHABLE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_ptr(
    rkey: ucp_rkey_h,
    raddr: u64,
    addr_p: *mut *mut c_void,
) -> ucs_status_t {
    let find = || rkey.pointer(raddr.wrapping_sub(rkey.address()) as usize);
    guard(None, find).map_or(UCS_ERR_UNREACHABLE, |pointer| {
        HAS_GIVEN_POINTERS.store(true, Relaxed);
        // SAFETY: the caller passes a place to write.
        unsafe { *addr_p = pointer.cast() };
        UCS_OK
    })
}

/// Orders two keys. The result is zero exactly if they are to the same region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_compare(
    _worker: ucp_worker_h,
    rkey1: ucp_rkey_h,
    rkey2: ucp_rkey_h,
    _params: *const ucp_rkey_compare_params_t,
    result: *mut c_int,
) -> ucs_status_t {
    // SAFETY: the caller passes a place to write.
    unsafe { *result = rkey1.region().cmp(&rkey2.region()) as c_int };
    UCS_OK
}

/// Frees a key. Operations that have started with it go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_destroy(rkey: ucp_rkey_h) {
    // SAFETY: the caller gives it up.
    guard((), || drop(unsafe { rkey.take() }));
}
