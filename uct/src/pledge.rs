//! How a reader learns that what it has read from a peer's buffer was still on offer.
//!
//! Where peers share one end of a device, closing a connection cannot stop its peer's reads, and
//! a cached key outlives its exposure. So a read may find a buffer that has been given up and
//! reused. Each is therefore followed by a read of a count, which the owner raises beforehand.

use crate::Conn;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use ucs::{Result, Span, error};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Connections that share a count only make each other's reads fall back to messages.
const COUNTS: usize = 1024;

/// It has its page to itself, since peers can read all of that.
#[repr(C, align(4096))]
struct Counts([AtomicU32; COUNTS]);

/// The counts of one transport, which must be registered for peers to read.
pub struct Pledges(Box<Counts>);

/// What a count must still be.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Pledge([u8; Pledge::LEN]);

impl Pledges {
    pub fn new() -> Self {
        Self(Box::new(Counts([const { AtomicU32::new(0) }; COUNTS])))
    }

    pub fn bytes(&self) -> Span<'_> {
        // SAFETY: they are ours, and a span allows that they change.
        unsafe { Span::new(self.0.0.as_ptr().cast(), size_of::<Counts>()) }
    }

    /// The address of the count for `conn`, and the pledge for what is exposed to it now.
    pub fn give(&self, conn: Conn) -> (u64, Pledge) {
        let count = self.count(conn);
        (count.as_ptr() as u64, Pledge(count.load(SeqCst).to_ne_bytes()))
    }

    /// Must come before the owner is told that a connection with exposures has closed.
    pub fn revoke(&self, conn: Conn) {
        self.count(conn).fetch_add(1, SeqCst);
    }

    fn count(&self, conn: Conn) -> &AtomicU32 {
        &self.0.0[conn.0 as usize % COUNTS]
    }
}

impl Pledge {
    pub const LEN: usize = size_of::<AtomicU32>();

    /// The result of a get, by the `count` that was read after it.
    pub fn judge(self, count: Span<'_>) -> Result<u64> {
        match count.array() == Some(self.0) {
            true => Ok(0),
            false => Err(error!(Cancelled, "the sender has given up a buffer that it had offered")),
        }
    }
}
