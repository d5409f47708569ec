//! Lets a program or a shared library load a C library on first use, though a crate links to it.
//!
//! Each function that is called gets a stand-in, which the linker prefers to the real one and does
//! not export. What is built on a login node then starts on a host that lacks the library. And since
//! the loader resolves a preloaded library's dependencies first, a link would force the system's
//! copy on an MPI that brings a newer one, as conda's do.

use crate::{dynamic::SharedLibrary, log};
use std::ffi::CStr;

/// What a C function of this return type says when it fails.
pub trait Failure {
    /// The value.
    const FAILURE: Self;
}

impl Failure for () {
    const FAILURE: Self = ();
}

impl Failure for i32 {
    const FAILURE: Self = -1;
}

impl Failure for *mut () {
    const FAILURE: Self = std::ptr::null_mut();
}

/// Fails for want of the library.
pub fn fail<T: Failure>() -> T {
    // SAFETY: it is this thread's own.
    unsafe { *libc::__errno_location() = libc::ELIBACC };
    T::FAILURE
}

/// The function `name`, which ends with a zero, or a log line that says to install `package`.
///
/// # Safety
/// `F` must be the type of a pointer to it, and `library` fit to be loaded at any time.
pub unsafe fn find<F>(library: &'static CStr, package: &str, name: &str) -> Option<F> {
    let name = CStr::from_bytes_with_nul(name.as_bytes()).ok()?;
    // SAFETY: the caller's promise.
    let found = unsafe {
        SharedLibrary::load(library, libc::RTLD_LOCAL, package).and_then(|it| it.function(name))
    };
    found.inspect_err(|error| log!(Info, "{error}")).ok()
}

/// Defines the stand-ins for a library's functions, whose signatures must be the real ones'.
#[macro_export]
macro_rules! stand_ins {
    ($library:literal from $package:literal:
     $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)+) => {$(
        std::arch::global_asm!(concat!(".hidden ", stringify!($name)));

        #[unsafe(no_mangle)]
        #[inline(never)]
        unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            use $crate::late_binding::{fail, find};
            type Real = unsafe extern "C" fn($($type),*) $(-> $result)?;
            static REAL: std::sync::OnceLock<Option<Real>> = std::sync::OnceLock::new();
            // SAFETY: the real function has this signature, and the same contract.
            unsafe {
                match REAL.get_or_init(|| find($library, $package, concat!(stringify!($name), "\0"))) {
                    Some(real) => real($($argument),*),
                    None => fail(),
                }
            }
        }
    )+};
}
