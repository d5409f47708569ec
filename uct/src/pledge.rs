//! How a reader learns that what it has read from a peer's buffer was still on offer.
//!
//! Where peers share one end of a device, closing a connection cannot stop its peer's reads, and
//! a cached key outlives its exposure. So a read may find a buffer that has been given up and
//! reused. Each is therefore followed by a read of a count, which the owner raises beforehand.

use crate::Conn;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use ucs::{Result, Span, error, segment::Pages};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Connections that share a count only make each other's reads fall back to messages.
const COUNTS: usize = 1024;

/// The counts of one transport, which must be registered for peers to read. They have their page to
/// themselves, since that pins all of it, and may keep it from a forked child.
pub struct Pledges(Pages);

/// What a count must still be.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Pledge([u8; Pledge::LEN]);

impl Pledges {
    pub fn new() -> Result<Self> {
        // SAFETY: no address is asked for, so nothing is replaced.
        unsafe { Pages::map(COUNTS * Pledge::LEN, None, None) }.map(Self)
    }

    pub fn bytes(&self) -> Span<'_> {
        self.0.bytes().as_span()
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
        let first = self.0.bytes().as_ptr().cast::<u32>();
        // SAFETY: it is aligned and within the page, which is accessed only so.
        unsafe { AtomicU32::from_ptr(first.add(conn.0 as usize % COUNTS)) }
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
