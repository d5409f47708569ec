//! Ferrule's services: locks, the async thread, pools, settings and errors.
//!
//! **This crate is internal to Ferrule, and may change in any release.** Programs use
//! `ferrule-ucp`, which re-exports what they need from here. Those items are stable.

pub mod async_thread;
pub mod barrier;
mod copy;
pub mod dynamic;
mod error;
pub mod fork;
pub mod headroom;
pub mod host;
pub mod late_binding;
pub mod lock;
pub mod log;
pub mod pacing;
pub mod poller;
pub mod pool;
pub mod prefetch;
pub mod processor;
pub mod rcache;
pub mod request_state;
pub mod rotation;
pub mod segment;
pub mod settings;
pub mod slab;
mod span;
pub mod stopwatch;
pub mod streaming;
pub mod sync;
pub mod topology;
pub mod wildcard;

pub use error::{Error, ErrorKind, OsContext, Result};
pub use settings::Settings;
pub use span::{Span, SpanMut};

/// A number from the kernel's generator, fit for ids and keys.
pub fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    })
    .context("draw a random number")?;
    Ok(u64::from_le_bytes(bytes))
}

/// Marks its branch as seldom taken, which leaves the registers and the straight line to the other.
#[cold]
#[inline]
pub fn seldom() {}

/// Keeps `call` from taking its caller's registers and stack.
#[inline(never)]
pub fn out_of_line<T>(call: impl FnOnce() -> T) -> T {
    call()
}
