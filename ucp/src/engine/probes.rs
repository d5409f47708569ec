//! Looking for unexpected messages, and claiming one for a receive that is yet to come.

use super::Engine;
use super::buffer::Buffer;
use super::hub::{Outcome, Waiter};
use super::unexpected::{Arrived, Body};
use ucs::SpanMut;

/// A message that a probe has taken out of matching. One that lies in a ring stays there.
#[derive(Default)]
pub struct Claimed((u64, Arrived));

impl Claimed {
    /// The sender's tag.
    #[inline(always)]
    pub fn tag(&self) -> u64 {
        self.0.0
    }

    /// Whether the payload has arrived, so that receiving it ends at once.
    pub fn is_whole(&self) -> bool {
        self.0.1.is_whole()
    }

    /// The length of the payload.
    #[inline(always)]
    pub fn payload_len(&self) -> usize {
        self.0.1.len()
    }

    /// Whether receiving it into `room` bytes is a copy and no more.
    #[inline(always)]
    pub fn only_needs_copy(&self, room: usize) -> bool {
        self.0.1.sender().is_none() && self.payload_len() <= room
    }
}

impl Engine {
    /// The tag and length of the message that a receive would match.
    #[inline(always)]
    pub fn probe(&mut self, tag: u64, mask: u64) -> Option<(u64, usize)> {
        let unexpected = &mut self.state.hub.unexpected;
        let node = unexpected.find(tag, mask)?;
        unexpected.get(node).map(|(tag, arrived)| (*tag, arrived.len()))
    }

    /// Like [`probe`](Self::probe), unless that would take a search.
    #[inline(always)]
    pub fn probe_oldest(&self, tag: u64, mask: u64) -> Option<Option<(u64, usize)>> {
        match self.state.hub.unexpected.oldest() {
            Some((found, arrived)) if (found ^ tag) & mask == 0 => {
                Some(Some((*found, arrived.len())))
            }
            Some(_) => None,
            None => Some(None),
        }
    }

    #[inline(always)]
    pub fn claim(&mut self, tag: u64, mask: u64) -> Option<Box<Claimed>> {
        let hub = &mut self.state.hub;
        let node = hub.unexpected.find(tag, mask)?;
        let mut claimed = hub.spare_claim.take().unwrap_or_default();
        // A spare has nothing to drop.
        std::mem::forget(std::mem::replace(&mut claimed.0, hub.take_unexpected(node)));
        Some(claimed)
    }

    /// Receives a message that [only needs a copy](Claimed::only_needs_copy) into `target`.
    #[inline(always)]
    pub fn copy_claimed(&mut self, mut claimed: Box<Claimed>, target: SpanMut<'_>) -> (u64, usize) {
        let (hub, (tag, arrived)) = (&mut self.state.hub, &mut claimed.0);
        let copied = (*tag, arrived.bytes().copy_to(target));
        if !matches!(arrived.body, Body::Short(..)) {
            hub.recycle_body(std::mem::take(&mut arrived.body));
        }
        hub.spare_claim = Some(claimed);
        copied
    }

    pub fn receive_claimed(
        &mut self,
        mut claimed: Box<Claimed>,
        buffer: Buffer,
        waiter: Waiter,
    ) -> Option<Outcome> {
        let message = std::mem::take(&mut claimed.0);
        self.state.hub.spare_claim = Some(claimed);
        self.receive_taken(message, buffer, waiter)
    }
}
