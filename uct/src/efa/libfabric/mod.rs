//! libfabric behind safe types. Most of its calls are inline functions in its headers, which go
//! through an object's table of operations, so only a handful of symbols are looked up.

mod device;
mod endpoint;
mod library;

pub use device::{Device, KEY_LEN, Region, Usage, locate};
pub use endpoint::Endpoint;

use std::ptr::NonNull;
use ucs::{Error, ErrorKind, Result, error, fork::Generation};

#[allow(warnings, missing_docs, unsafe_op_in_unsafe_fn, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/libfabric.rs"));
}

/// Calls `object->table->function(arguments)`. A provider may leave out what it does not support.
macro_rules! call {
    ($object:expr, $($table:ident).+ => $function:ident($($argument:expr),*)) => {
        match (*(*$object).$($table).+).$function {
            Some(function) => function($($argument),*) as isize,
            None => -(libc::ENOSYS as isize),
        }
    };
}
use call;

/// An open libfabric object. Each starts with a `fid`.
struct Object<T>(NonNull<T>, Generation);

// SAFETY: domains are opened with `FI_THREAD_SAFE`.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// Takes what `open` stores through its argument. `action` completes "cannot ...".
    ///
    /// # Safety
    /// If `open` succeeds, it must have stored an open object that nobody else closes.
    unsafe fn open(action: &str, open: impl FnOnce(*mut *mut T) -> isize) -> Result<Self> {
        let mut object = std::ptr::null_mut();
        check(action, open(&raw mut object))?;
        NonNull::new(object)
            .map(|it| Self(it, Generation::current()))
            .ok_or_else(|| error!(Io, "cannot {action}"))
    }

    fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }

    fn fid(&self) -> *mut sys::fid {
        self.raw().cast()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // A forked child would close its parent's.
        if self.1.is_current() {
            // SAFETY: the object is open, and its owner has dropped what was opened from it.
            unsafe { call!(self.fid(), ops => close(self.fid())) };
        }
    }
}

/// Turns a negative return value into an error. `action` completes "cannot ...".
fn check(action: &str, returned: isize) -> Result<()> {
    if returned < 0 { Err(failure(action, -returned as i32, "")) } else { Ok(()) }
}

#[cold]
fn failure(action: &str, code: i32, detail: &str) -> Error {
    let (kind, remedy) = match code {
        libc::ENOMEM => (ErrorKind::OutOfMemory, "; check `ulimit -l`"),
        libc::EMFILE => (ErrorKind::LimitExceeded, "; raise `ulimit -n`"),
        libc::EACCES | libc::ENOKEY | libc::EKEYREJECTED => (ErrorKind::InvalidKey, ""),
        libc::ECONNREFUSED | libc::EHOSTUNREACH => (ErrorKind::Unreachable, ""),
        libc::ECONNABORTED | libc::ECONNRESET | libc::ENOTCONN | libc::ECANCELED => {
            (ErrorKind::Disconnected, "")
        }
        _ => (ErrorKind::Io, ""),
    };
    let cause = library::Library::get().map(|library| library.describe(code)).unwrap_or_default();
    Error::new(kind, format_args!("cannot {action}: {cause}{detail}{remedy}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forked_child_closes_nothing() {
        extern "C" fn close(_: *mut sys::fid) -> i32 {
            // SAFETY: only the child comes here.
            unsafe { libc::_exit(1) }
        }
        let mut ops = sys::fi_ops { close: Some(close), ..Default::default() };
        let mut fid = sys::fid { ops: &mut ops, ..Default::default() };
        let (object, mut status) = (Object(NonNull::from(&mut fid), Generation::current()), -1);
        // SAFETY: the child takes no lock, and exits at once.
        unsafe {
            if let child @ 1.. = libc::fork() {
                std::mem::forget(object);
                libc::waitpid(child, &mut status, 0);
            } else {
                drop(object);
                libc::_exit(0);
            }
        }
        assert_eq!(status, 0);
    }
}
