//! A message's bytes, borrowed where they lie in a ring.

use super::ring::LINE;
use std::sync::Arc;
use std::sync::atomic::{Ordering::Acquire, fence};
use ucs::{Span, SpanMut, prefetch, segment::Segment};

/// A longer copy soon has the processor's own prefetcher running ahead of it.
const MAX_PREFETCH: usize = 8 << 10;

/// One ring's hold on its segment. Every loan shares it, which is how they are counted.
pub struct Lease(Arc<Hold>);

struct Hold(Arc<Segment>);

impl Lease {
    pub fn new(segment: Arc<Segment>) -> Self {
        Self(Arc::new(Hold(segment)))
    }

    /// Another hold on the segment, which is no loan.
    pub fn separate(&self) -> Self {
        Self::new(self.0.0.clone())
    }

    /// If not, whatever the borrowers did has happened before.
    #[inline(always)]
    pub fn has_loans(&self) -> bool {
        let count = Arc::strong_count(&self.0);
        fence(Acquire);
        count > 1
    }
}

/// The body of a message that need not be copied out during the call that brings it.
#[derive(Clone, Copy)]
pub struct Lendable<'a> {
    pub(super) body: Span<'a>,
    pub(super) lease: &'a Lease,
    /// See [`Tactics::fetches_loans`](super::ring::Tactics::fetches_loans).
    pub(super) is_worth_fetching: bool,
}

impl<'a> Lendable<'a> {
    /// The body, for the time of the call.
    #[inline(always)]
    pub fn bytes(self) -> Span<'a> {
        self.body
    }

    /// Starts to fetch the body, for a borrower that will probably read it soon.
    #[inline(always)]
    pub fn prefetch(self) {
        if self.is_worth_fetching {
            let line = |at| prefetch::to_read(self.body.as_ptr().wrapping_add(at));
            (0..self.body.len().min(MAX_PREFETCH)).step_by(LINE).for_each(line);
        }
    }

    /// The body, for any time.
    #[inline(always)]
    pub fn borrow(self) -> Loan {
        let hold = self.lease.0.clone();
        let start = self.body.as_ptr().addr() - hold.0.bytes().as_ptr().addr();
        Loan { hold, start: start as u32, len: self.body.len() as u32 }
    }
}

/// Bytes that the ring's writer goes round until this is dropped, so that nobody waits for it.
/// It outlasts its connection, and keeps both rings in memory until then.
pub struct Loan {
    hold: Arc<Hold>,
    start: u32,
    len: u32,
}

impl Loan {
    /// The borrower may write them too.
    #[inline(always)]
    pub fn bytes(&self) -> SpanMut<'_> {
        self.hold.0.bytes().skip(self.start as usize).take(self.len as usize)
    }
}
