//! The front end's code that a request runs.

use super::Outcome;
use std::cell::Cell;
use ucs::ErrorKind;

/// Takes the handle, the first two words and the fields of a [`Status`](super::Status), which all fit in registers.
pub type Notify = unsafe fn(*mut u8, (usize, usize), Option<ErrorKind>, (u64, usize));

/// See [`Hooks::settle`].
pub type Settle = unsafe fn(words: &[usize; 3], Settling<'_>);

/// Why the `settle` hook runs.
pub enum Settling<'a> {
    /// A receive has its first so many bytes, which end between two of the sender's elements.
    /// The hook will run again, but not before it has returned.
    Part(usize),
    /// It is about to read as complete. A send or an access that succeeds may skip this.
    End(&'a mut Outcome),
    /// The worker has ended, and no code of the client's may run.
    Abandoned,
}

/// What a front end has run when a request completes. No lock is held.
#[derive(Clone, Copy, Default)]
pub struct Hooks {
    /// Runs before the request reads as complete: for unpacking a datatype.
    pub settle: Option<Settle>,
    /// Runs afterwards, unless the request was released and muted: for the client's callback.
    pub notify: Option<Notify>,
    /// The front end's own.
    pub words: [usize; 3],
}

thread_local! {
    static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Runs the client's code for a shared worker. See [`Request::silence`](super::Request::silence).
#[inline(never)]
pub(super) fn as_callback<T>(call: impl FnOnce() -> T) -> T {
    let outer = IS_IN_CALLBACK.replace(true);
    let value = call();
    IS_IN_CALLBACK.set(outer);
    value
}

pub(super) fn is_in_callback() -> bool {
    IS_IN_CALLBACK.get()
}
