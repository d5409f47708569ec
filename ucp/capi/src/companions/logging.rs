//! The part of libucs through which clients write their own logs, or ask for UCX's.

use crate::{status::guard, text};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io::Write;

/// The most arguments that a message may have. One with more is written as its bare format.
const MOST_ARGUMENTS: usize = 16;
const LEVELS: [&str; 6] = ["fatal", "error", "warning", "diagnostic", "info", "debug"];

/// `$word`s and `$real`s stand for the variadic arguments, which stable Rust cannot take. On Linux
/// they are passed like fixed ones, and `snprintf` reads only those that the format names.
macro_rules! log_dispatch {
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
    };
}

log_dispatch!(w0 w1 w2 w3 w4 w5 w6 w7 w8 w9 w10 w11 w12 w13 w14 w15; r0 r1 r2 r3 r4 r5 r6 r7);

/// No handler is called: Ferrule's own logs go to standard error.
#[unsafe(no_mangle)]
extern "C" fn ucs_log_push_handler(_handler: *const c_void) {}

#[unsafe(no_mangle)]
extern "C" fn ucs_log_pop_handler() {}
