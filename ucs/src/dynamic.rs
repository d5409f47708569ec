//! C libraries that are loaded at run time, so that Ferrule starts without them.

use crate::{Result, bail};
use std::ffi::{CStr, c_char, c_int, c_void};

/// A shared library. It is never unloaded.
pub struct SharedLibrary {
    handle: *mut c_void,
    name: &'static CStr,
}

impl SharedLibrary {
    /// Loads `name`, with `scope` as `RTLD_LOCAL` or `RTLD_GLOBAL`. An error says to install `package`.
    ///
    /// # Safety
    /// This runs the library's constructors.
    pub unsafe fn load(name: &'static CStr, scope: c_int, package: &str) -> Result<Self> {
        // SAFETY: the caller's promise, and `dlerror` returns a C string or null.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_NOW | scope);
            if handle.is_null() {
                let cause = text(libc::dlerror());
                bail!(NoDevice, "cannot load {cause}; install {package}, or set LD_LIBRARY_PATH");
            }
            Ok(Self { handle, name })
        }
    }

    /// The function called `name`.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to it.
    pub unsafe fn function<F>(&self, name: &CStr) -> Result<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: the handle is open, and the caller vouches for the type.
        unsafe {
            let address = libc::dlsym(self.handle, name.as_ptr());
            if address.is_null() {
                bail!(NoDevice, "{:?} has no {name:?}; install a later version", self.name);
            }
            Ok(std::mem::transmute_copy(&address))
        }
    }
}

/// A copy of a string that a library returned. Null reads as empty.
///
/// # Safety
/// `string` must be null or a C string.
pub unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let string = (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) });
    string.unwrap_or_default().to_string_lossy().into_owned()
}
