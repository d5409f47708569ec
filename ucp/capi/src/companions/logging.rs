//! The part of libucs through which clients write their own logs, or ask for UCX's.

use crate::abi::{UCS_ERR_NO_ELEM, ucs_status_t};
use crate::{status::guard, text};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io::Write;
use std::ptr::null;

/// The most arguments that a message may have. One with more is written as its bare format.
const MOST_ARGUMENTS: usize = 16;
const LEVELS: [&str; 6] = ["fatal", "error", "warning", "diagnostic", "info", "debug"];
const FATAL: c_int = 0;
const WARNING: c_int = 2;

/// As large as UCX's. Its logging macros read the level, which comes first, and a client may write it.
#[unsafe(no_mangle)]
static mut ucs_global_opts: [c_int; 112] = {
    let mut options = [0; 112];
    options[0] = WARNING;
    options
};

/// There are none to set: `ucp_config_modify` takes every setting.
#[unsafe(no_mangle)]
extern "C" fn ucs_global_opts_set_value(_: *const c_char, _: *const c_char) -> ucs_status_t {
    UCS_ERR_NO_ELEM
}

/// `$word`s and `$real`s stand for the variadic arguments, which stable Rust cannot take. On Linux
/// they are passed like fixed ones, and `snprintf` reads only those that the format names.
macro_rules! variadic {
    ($($word:ident)+; $($real:ident)+) => {
        /// Writes a message of the client's to standard output, as UCX does. The client has checked its level.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn ucs_log_dispatch(
            file: *const c_char,
            line: c_uint,
            _function: *const c_char,
            level: c_int,
            _component: *const c_void,
            format: *const c_char,
            $($word: usize,)+
            $($real: f64,)+
        ) {
            // SAFETY: the caller passes strings, and the arguments that the format names.
            guard((), || unsafe {
                let (mut message, mut room) = (text::read(format).into_owned(), [0; 2048]);
                if message.matches(['%', '*']).count() <= MOST_ARGUMENTS {
                    libc::snprintf(room.as_mut_ptr(), room.len(), format, $($word,)+ $($real,)+);
                    message = CStr::from_ptr(room.as_ptr()).to_string_lossy().into_owned();
                }
                let level = LEVELS.get(level as usize).unwrap_or(&"trace");
                let line = format!("{}:{line}: {level}: {message}\n", text::read(file));
                let _ = std::io::stdout().write_all(line.as_bytes());
            });
        }

        /// An assertion of the client's has failed, and it counts on this not returning.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn ucs_fatal_error_format(
            file: *const c_char,
            line: c_uint,
            function: *const c_char,
            format: *const c_char,
            $($word: usize,)+
            $($real: f64,)+
        ) -> ! {
            // SAFETY: the arguments are passed on as they came.
            unsafe {
                ucs_log_dispatch(file, line, function, FATAL, null(), format, $($word,)+ $($real,)+);
            }
            std::process::abort()
        }
    };
}

variadic!(w0 w1 w2 w3 w4 w5 w6 w7 w8 w9 w10 w11 w12 w13 w14 w15; r0 r1 r2 r3 r4 r5 r6 r7);

/// No handler is called: Ferrule's own logs go to standard error.
#[unsafe(no_mangle)]
extern "C" fn ucs_log_push_handler(_handler: *const c_void) {}

#[unsafe(no_mangle)]
extern "C" fn ucs_log_pop_handler() {}
