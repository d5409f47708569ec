//! Loads libibverbs and libhwloc on first use, instead of with this library.
//!
//! The loader resolves a preloaded library's dependencies before those of the program's own
//! libraries. Linking to these two would force the system's copies on an MPI that brings newer
//! ones, as conda's do, and it would not start. So each function that the layers below call has a
//! stand-in here, which the linker prefers to the real one and does not export.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use ucs::{dynamic::SharedLibrary, log};

type Pointer = *mut c_void;

/// What a C function of this return type says when it fails.
trait Failure {
    const FAILURE: Self;
}

impl Failure for () {
    const FAILURE: Self = ();
}

impl Failure for c_int {
    const FAILURE: Self = -1;
}

impl Failure for Pointer {
    const FAILURE: Self = std::ptr::null_mut();
}

/// # Safety
/// `F` must be the type of a pointer to the function `name`.
unsafe fn find<F>(library: &'static CStr, package: &str, name: &str) -> Option<F> {
    let name = CStr::from_bytes_with_nul(name.as_bytes()).ok()?;
    // SAFETY: these libraries may be loaded at any time, and the caller vouches for the type.
    let found = unsafe {
        SharedLibrary::load(library, libc::RTLD_LOCAL, package).and_then(|it| it.function(name))
    };
    found.inspect_err(|error| log!(Info, "{error}")).ok()
}

macro_rules! stand_ins {
    ($library:literal from $package:literal:
     $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)+) => {$(
        std::arch::global_asm!(concat!(".hidden ", stringify!($name)));

        #[unsafe(no_mangle)]
        #[inline(never)]
        unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            static REAL: OnceLock<Option<unsafe extern "C" fn($($type),*) $(-> $result)?>> =
                OnceLock::new();
            // SAFETY: the real function has this signature, and the same contract.
            unsafe {
                match REAL.get_or_init(|| find($library, $package, concat!(stringify!($name), "\0"))) {
                    Some(real) => real($($argument),*),
                    None => {
                        *libc::__errno_location() = libc::ENOSYS;
                        Failure::FAILURE
                    }
                }
            }
        }
    )+};
}

#[cfg(feature = "hwloc")]
stand_ins! {
    c"libhwloc.so.15" from "libhwloc15":
    fn hwloc_bitmap_free(bitmap: Pointer);
    fn hwloc_bitmap_next(bitmap: Pointer, previous: c_int) -> c_int;
    fn hwloc_get_nbobjs_by_depth(topology: Pointer, depth: c_int) -> c_int;
    fn hwloc_get_obj_by_depth(topology: Pointer, depth: c_int, index: u32) -> Pointer;
    fn hwloc_topology_destroy(topology: Pointer);
    fn hwloc_topology_get_depth(topology: Pointer) -> c_int;
    fn hwloc_topology_get_support(topology: Pointer) -> Pointer;
    fn hwloc_topology_init(topology: Pointer) -> c_int;
    fn hwloc_topology_load(topology: Pointer) -> c_int;
    fn hwloc_topology_set_flags(topology: Pointer, flags: u64) -> c_int;
}

#[cfg(feature = "verbs")]
stand_ins! {
    c"libibverbs.so.1" from "libibverbs1":
    fn ibv_ack_async_event(event: Pointer);
    fn ibv_ack_cq_events(cq: Pointer, count: u32);
    fn ibv_alloc_pd(context: Pointer) -> Pointer;
    fn ibv_close_device(context: Pointer) -> c_int;
    fn ibv_create_ah(pd: Pointer, attributes: Pointer) -> Pointer;
    fn ibv_create_comp_channel(context: Pointer) -> Pointer;
    fn ibv_create_cq(context: Pointer, size: c_int, tag: Pointer, channel: Pointer, vector: c_int)
        -> Pointer;
    fn ibv_create_qp(pd: Pointer, attributes: Pointer) -> Pointer;
    fn ibv_create_srq(pd: Pointer, attributes: Pointer) -> Pointer;
    fn ibv_dealloc_pd(pd: Pointer) -> c_int;
    fn ibv_dereg_mr(mr: Pointer) -> c_int;
    fn ibv_destroy_ah(ah: Pointer) -> c_int;
    fn ibv_destroy_comp_channel(channel: Pointer) -> c_int;
    fn ibv_destroy_cq(cq: Pointer) -> c_int;
    fn ibv_destroy_qp(qp: Pointer) -> c_int;
    fn ibv_destroy_srq(srq: Pointer) -> c_int;
    fn ibv_event_type_str(event: u32) -> Pointer;
    fn ibv_fork_init() -> c_int;
    fn ibv_free_device_list(list: Pointer);
    fn ibv_get_async_event(context: Pointer, event: Pointer) -> c_int;
    fn ibv_get_cq_event(channel: Pointer, cq: Pointer, tag: Pointer) -> c_int;
    fn ibv_get_device_list(count: Pointer) -> Pointer;
    fn ibv_get_device_name(device: Pointer) -> Pointer;
    fn ibv_modify_qp(qp: Pointer, attributes: Pointer, mask: c_int) -> c_int;
    fn ibv_open_device(device: Pointer) -> Pointer;
    fn ibv_qp_to_qp_ex(qp: Pointer) -> Pointer;
    fn ibv_query_device(context: Pointer, attributes: Pointer) -> c_int;
    fn ibv_query_gid(context: Pointer, port: u8, index: c_int, gid: Pointer) -> c_int;
    fn ibv_query_pkey(context: Pointer, port: u8, index: c_int, key: Pointer) -> c_int;
    fn ibv_query_port(context: Pointer, port: u8, attributes: Pointer) -> c_int;
    fn ibv_reg_mr(pd: Pointer, start: Pointer, len: usize, access: c_int) -> Pointer;
}
