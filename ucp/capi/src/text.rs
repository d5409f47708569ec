//! C strings and streams.

use crate::abi::UCP_ENTITY_NAME_MAX;
use libc::FILE;
use std::borrow::Cow;
use std::ffi::{CStr, c_char};

/// The name of a context, a worker or an endpoint, as queries return it.
pub type Name = [c_char; UCP_ENTITY_NAME_MAX];

/// Reads a C string. Null reads as empty.
pub unsafe fn read<'a>(text: *const c_char) -> Cow<'a, str> {
    if text.is_null() {
        return "".into();
    }
    // SAFETY: the caller passes a terminated string.
    unsafe { CStr::from_ptr(text) }.to_string_lossy()
}

/// Stores as much of `text` as fits in `room` bytes, with a terminator.
pub unsafe fn write(text: &str, buffer: *mut c_char, room: usize) {
    let Some(longest) = room.checked_sub(1) else { return };
    let len = text.len().min(longest);
    // SAFETY: the caller's buffer has `room` bytes, and `len` is less.
    unsafe {
        buffer.copy_from(text.as_ptr().cast(), len);
        buffer.add(len).write(0);
    }
}

/// The name that the caller chose, or else `fallback`.
pub unsafe fn name(chosen: Option<*const c_char>, fallback: &str) -> Name {
    let mut name = [0; UCP_ENTITY_NAME_MAX];
    // SAFETY: the caller passes a terminated string, and `name` has that much room.
    unsafe {
        let chosen = chosen.map(|chosen| read(chosen)).filter(|chosen| !chosen.is_empty());
        write(chosen.as_deref().unwrap_or(fallback), name.as_mut_ptr(), name.len());
    }
    name
}

/// Writes `text` to the caller's open stream.
pub unsafe fn print(stream: *mut FILE, text: &str) {
    // SAFETY: the caller passes an open stream.
    unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) };
}

/// Writes `text` with a `#` before each line, as UCX's descriptions have.
pub unsafe fn print_as_comment(stream: *mut FILE, text: &str) {
    // SAFETY: the caller passes an open stream.
    text.lines().for_each(|line| unsafe { print(stream, &format!("# {line}\n")) });
}

/// A copy of `bytes` for `free`, padded with zeroes to at least `room`.
pub fn duplicate(bytes: &[u8], room: usize) -> ucs::Result<*mut u8> {
    let room = room.max(bytes.len());
    // SAFETY: the block is checked, and is long enough.
    unsafe {
        let copy = libc::calloc(room, 1).cast::<u8>();
        if copy.is_null() {
            ucs::bail!(OutOfMemory, "cannot allocate {room} bytes");
        }
        copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        Ok(copy)
    }
}
