//! The working parts of libucs.

use crate::status::status;
use crate::{abi::*, sockaddr, text};
use std::ffi::{c_char, c_void};
use std::ptr::null;
use ucs::settings::{Size, Value};

/// A table of static C strings.
#[repr(transparent)]
pub struct Names<const N: usize>(pub [*const c_char; N]);

// SAFETY: the strings are constant.
unsafe impl<const N: usize> Sync for Names<N> {}

#[unsafe(no_mangle)]
static ucs_memory_type_names: Names<12> = Names([
    c"host".as_ptr(),
    c"cuda".as_ptr(),
    c"cuda-managed".as_ptr(),
    c"rocm".as_ptr(),
    c"rocm-managed".as_ptr(),
    c"rdma".as_ptr(),
    c"ze-host".as_ptr(),
    c"ze-device".as_ptr(),
    c"ze-managed".as_ptr(),
    c"gaudi".as_ptr(),
    c"unknown".as_ptr(),
    null(),
]);

#[unsafe(no_mangle)]
static ucs_thread_mode_names: Names<3> =
    Names([c"single".as_ptr(), c"serialized".as_ptr(), c"multi".as_ptr()]);

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_sockaddr_str(
    addr: *const libc::sockaddr,
    buffer: *mut c_char,
    room: usize,
) -> *const c_char {
    let addrlen = size_of::<libc::sockaddr_in6>() as libc::socklen_t;
    // SAFETY: an address is as long as its family says, which is all that is read.
    unsafe {
        let address = sockaddr::read(ucs_sock_addr_t { addr, addrlen });
        let shown = address.map_or("<no IP address>".into(), |address| address.to_string());
        text::write(&shown, buffer, room);
    }
    buffer
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_str_to_memunits(size: *const c_char, bytes: *mut usize) -> ucs_status_t {
    const AUTO: usize = usize::MAX - 1;
    // SAFETY: the caller passes a string and a place to write.
    status(|| unsafe {
        let size = text::read(size);
        let invalid = |expected| ucs::error!(InvalidInput, "{size} is not {expected}");
        let auto = size.eq_ignore_ascii_case("auto");
        *bytes = if auto { AUTO } else { Size::parse(&size).map_err(invalid)?.0 };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucs_malloc(size: usize, _name: *const c_char) -> *mut c_void {
    // SAFETY: it takes any size.
    unsafe { libc::malloc(size) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_free(memory: *mut c_void) {
    // SAFETY: the caller gives up what `ucs_malloc` or `malloc` returned.
    unsafe { libc::free(memory) }
}

/// A JVM needs its signals back from UCX. Ferrule takes none that report errors.
#[unsafe(no_mangle)]
extern "C" fn ucs_debug_disable_signals() {}

/// Ferrule keeps no allocation statistics; neither does UCX, unless asked.
#[unsafe(no_mangle)]
extern "C" fn ucs_memtrack_allocated(_memory: *mut c_void, _size: usize, _name: *const c_char) {}

#[unsafe(no_mangle)]
extern "C" fn ucs_memtrack_releasing(_memory: *mut c_void) {}

/// This is UCX's answer when its cache is turned off. libfabric asks only to learn that.
#[unsafe(no_mangle)]
extern "C" fn ucs_memtype_cache_lookup(_: *const c_void, _: usize, _: *mut c_void) -> ucs_status_t {
    UCS_ERR_UNSUPPORTED
}

#[unsafe(no_mangle)]
extern "C" fn ucs_memtype_cache_update(_memory: *const c_void, _size: usize) {}
