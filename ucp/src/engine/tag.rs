//! Receiving tagged messages.

use super::Engine;
use super::buffer::{Buffer, reserve};
use super::errands::Task;
use super::hub::{Event, Hub, Outcome, Waiter, would_wait};
use super::link::{Inflow, Link};
use super::matching::Node;
use super::receives::Wanted;
use super::rendezvous::{Origin, Transfer, fit};
use super::unexpected::{Arrived, Body, Sender};
use super::wire::{self, Offer};
use crate::raw::Request;
use ucs::{Result, Span, error, slab::Id};
use uct::Lendable;
use zerocopy::little_endian::U64;

/// No more stay in their rings, since each keeps those in memory after its sender has gone.
const MAX_LOANS: usize = 32;

/// Copies a whole message into its receive.
#[inline(always)]
fn copy_in(buffer: Buffer, tag: u64, bytes: Span<'_>) -> Outcome {
    #[inline(never)]
    fn copy_in_any(mut buffer: Buffer, tag: u64, bytes: Span<'_>) -> Outcome {
        let outcome = fit(&mut buffer, tag, bytes.len());
        buffer.write(0, bytes);
        outcome
    }
    match buffer.borrowed() {
        Some(target) if target.len() >= bytes.len() => {
            Outcome { error: None, word: tag, len: bytes.copy_to(target) }
        }
        _ => copy_in_any(buffer, tag, bytes),
    }
}

fn copy_of(bytes: Span<'_>) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    reserve(&mut copy, bytes.len())?;
    bytes.append_to(&mut copy);
    Ok(copy)
}

impl Hub {
    /// Hands a whole message to the receive that it matches, if there is one.
    #[inline(always)]
    fn deliver(&mut self, tag: u64, bytes: Span<'_>) -> bool {
        let Some((request, buffer)) = self.posted.take(tag) else { return false };
        match buffer.borrowed() {
            Some(target) if target.len() >= bytes.len() => {
                self.events.push_back(Event::received(request, tag, bytes.copy_to(target)));
            }
            _ => self.complete(Waiter::Request(request), copy_in(buffer, tag, bytes)),
        }
        true
    }
}

impl Link {
    #[inline(never)]
    fn keep(&mut self, hub: &mut Hub, tag: u64, body: Body) {
        let arrived = Arrived { body, since: hub.clock.now(), account: self.account };
        self.buffered(hub, arrived.bytes().len());
        *hub.unexpected.push(tag) = arrived;
    }

    #[inline(never)]
    pub fn on_tag(&mut self, hub: &mut Hub, tag: u64, bytes: Span<'_>) -> Result<()> {
        if hub.deliver(tag, bytes) {
            self.consumed(hub, bytes.len());
            return Ok(());
        }
        if hub.keep_inline(self.account, tag, bytes) || hub.keep_in_spare(self.account, tag, bytes)
        {
            self.buffered(hub, bytes.len());
        } else {
            self.keep(hub, tag, Body::Long(copy_of(bytes)?));
        }
        Ok(())
    }

    /// Returns false, having done nothing, if no more may be borrowed.
    #[inline(always)]
    pub fn on_lendable_tag(
        &mut self,
        hub: &mut Hub,
        tag: u64,
        body: Lendable<'_>,
        in_place: bool,
    ) -> bool {
        let bytes = body.bytes();
        if hub.loans == MAX_LOANS {
            return false;
        } else if hub.deliver_to_oldest(tag, bytes, in_place) || hub.deliver(tag, bytes) {
            self.consumed(hub, bytes.len());
        } else {
            hub.loans += 1;
            body.prefetch();
            self.keep(hub, tag, Body::Borrowed(body.borrow()));
        }
        true
    }

    pub fn on_tag_sync(
        &mut self,
        hub: &mut Hub,
        tag: u64,
        body: Span<'_>,
        in_place: bool,
    ) -> Result<()> {
        let (id, bytes) = wire::split::<U64>(body)?;
        if hub.deliver_to_oldest(tag, bytes, in_place) || hub.deliver(tag, bytes) {
            self.see_to(hub, id.get(), Task::ACKNOWLEDGE);
            self.consumed(hub, bytes.len());
        } else {
            let sender = Sender { endpoint: self.id, id: id.get() };
            self.keep(hub, tag, Body::Synchronous(Box::new((sender, copy_of(bytes)?))));
        }
        Ok(())
    }

    pub fn on_tag_start(&mut self, hub: &mut Hub, tag: u64, body: Span<'_>) -> Result<()> {
        let len = wire::split::<U64>(body)?.0.get() as usize;
        self.begin_inflow(|| match hub.posted.take(tag) {
            Some((request, buffer)) => Ok(Inflow::Receive(Transfer::new(
                hub,
                buffer,
                Waiter::Request(request),
                tag,
                len,
                Origin::Data,
            ))),
            // It is matched again once whole. Nothing from its sender can pass it meanwhile.
            None => {
                let mut bytes = Vec::new();
                reserve(&mut bytes, len).map(|()| Inflow::Unexpected { tag, bytes, len })
            }
        })?;
        if let Inflow::Receive(_) = self.inflow {
            self.consumed(hub, len);
        }
        Ok(())
    }

    pub fn continue_unexpected(&mut self, hub: &mut Hub, more: Span<'_>) -> Result<()> {
        let Inflow::Unexpected { tag, ref mut bytes, len } = self.inflow else { return Ok(()) };
        if more.len() > len - bytes.len() {
            return Err(wire::malformed());
        }
        more.append_to(bytes);
        if bytes.len() == len {
            let bytes = std::mem::take(bytes);
            self.inflow = Inflow::None;
            match hub.deliver(tag, bytes[..].into()) {
                true => self.consumed(hub, len),
                false => self.keep(hub, tag, Body::Long(bytes)),
            }
        }
        Ok(())
    }

    pub fn on_tag_offer(&mut self, hub: &mut Hub, tag: u64, body: Span<'_>) -> Result<()> {
        let (offer, _) = wire::split::<Offer>(body)?;
        if let Some((request, buffer)) = hub.posted.take(tag) {
            self.consumed(hub, 0);
            self.accept_offer(hub, offer, tag, buffer, Waiter::Request(request));
        } else {
            let sender = Sender { endpoint: self.id, id: offer.id.get() };
            self.keep(hub, tag, Body::Offer(Box::new((sender, offer))));
        }
        Ok(())
    }

    /// Withdraws a message that is still unmatched. A matched one is answered in its own time.
    pub fn on_cancel(&mut self, hub: &mut Hub, id: u64) {
        let sender = Some(Sender { endpoint: self.id, id });
        let found = hub.unexpected.iter().find(|(_, (_, arrived))| arrived.sender() == sender);
        if let Some(node) = found.map(|(node, _)| node) {
            let (_, withdrawn) = hub.take_unexpected(node);
            hub.recycle_body(withdrawn.body);
            self.refuse(
                hub,
                id,
                &error!(Cancelled, "the send was cancelled before it was matched"),
            );
        }
    }
}

impl Engine {
    /// Posts a receive. Returns its outcome if the message was there already.
    #[inline(always)]
    pub fn receive(
        &mut self,
        tag: u64,
        mask: u64,
        buffer: Buffer,
        request: Request,
    ) -> Option<Outcome> {
        let hub = &mut self.state.hub;
        if let Some(node) = hub.unexpected.find(tag, mask) {
            return self.receive_unexpected(node, buffer, request);
        }
        hub.posted.push(tag, mask, Wanted { buffer, request, since: hub.clock.now() });
        None
    }

    /// Like [`receive`](Self::receive), but posts nothing unless the message has arrived whole.
    pub fn receive_arrived(
        &mut self,
        (tag, mask): (u64, u64),
        buffer: Buffer,
        request: Request,
    ) -> Option<Outcome> {
        let unexpected = &mut self.state.hub.unexpected;
        let found = unexpected.find(tag, mask);
        match found.filter(|&node| unexpected.get(node).is_some_and(|(_, it)| it.is_whole())) {
            Some(node) => self.receive_unexpected(node, buffer, request),
            None => Some(would_wait().into()),
        }
    }

    #[inline(never)]
    fn receive_unexpected(
        &mut self,
        node: Node,
        buffer: Buffer,
        request: Request,
    ) -> Option<Outcome> {
        let hub = &mut self.state.hub;
        if let Some((word, len)) = buffer.borrowed().and_then(|target| hub.take_at(node, target)) {
            return Some(Outcome { error: None, word, len });
        }
        let message = hub.take_unexpected(node);
        self.receive_taken(message, buffer, Waiter::Request(request))
    }

    /// Receives a message that is out of matching.
    #[inline]
    pub fn receive_taken(
        &mut self,
        (tag, arrived): (u64, Arrived),
        buffer: Buffer,
        waiter: Waiter,
    ) -> Option<Outcome> {
        if let Body::Offer(offer) = arrived.body {
            return self.receive_offer(offer.0.endpoint, offer.1, tag, buffer, waiter);
        }
        if let Some(Sender { endpoint, id }) = arrived.sender()
            && let Some((link, hub)) = self.state.link(endpoint)
        {
            link.see_to(hub, id, Task::ACKNOWLEDGE);
        }
        let outcome = copy_in(buffer, tag, arrived.bytes());
        self.state.hub.recycle_body(arrived.body);
        Some(outcome)
    }

    pub fn receive_offer(
        &mut self,
        endpoint: Id,
        offer: Offer,
        tag: u64,
        buffer: Buffer,
        waiter: Waiter,
    ) -> Option<Outcome> {
        let Some((link, hub)) = self.state.link(endpoint) else {
            let gone = error!(Disconnected, "the sender has gone, and the payload with it");
            return Some(Outcome { word: tag, ..gone.into() });
        };
        link.accept_offer(hub, offer, tag, buffer, waiter);
        None
    }

    /// Withdraws a receive that no message has matched.
    pub fn cancel_receive(&mut self, request: Request) -> bool {
        self.state.hub.posted.cancel(request)
    }
}
