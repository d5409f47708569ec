//! Receiving tagged messages.

use super::Engine;
use super::budget::charge;
use super::buffer::{Buffer, reserve};
use super::errands::Task;
use super::hub::{Event, Hub, Outcome, Waiter, would_wait};
use super::link::{Inflow, Link};
use super::matching::Node;
use super::receives::Wanted;
use super::rendezvous::{Origin, Transfer, fit};
use super::wire::{self, Offer};
use crate::raw::Request;
use ucs::{Result, Span, SpanMut, error, slab::Id};
use uct::{Lendable, Loan};
use zerocopy::little_endian::U64;

/// Unexpected messages up to this long need no allocation.
const INLINE: usize = 46;
/// No more stay in their rings, since each keeps those in memory after its sender has gone.
const MAX_LOANS: usize = 32;

/// An unexpected message.
#[derive(Default)]
pub struct Arrived {
    body: Body,
    pub since: u32,
}

enum Body {
    Short(u8, [u8; INLINE]),
    Long(Vec<u8>),
    Borrowed(Loan),
    /// Its sender waits to hear of the match.
    Synchronous(Box<(Sender, Vec<u8>)>),
    Offer(Box<(Sender, Offer)>),
}

/// What a vacant place in the queue holds, so that a short message is only copied into it.
impl Default for Body {
    fn default() -> Self {
        Self::Short(0, [0; INLINE])
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Sender {
    endpoint: Id,
    id: u64,
}

impl Arrived {
    #[inline(always)]
    pub fn len(&self) -> usize {
        match &self.body {
            Body::Offer(offer) => offer.1.len.get() as usize,
            _ => self.bytes().len(),
        }
    }

    #[inline(always)]
    fn bytes(&self) -> Span<'_> {
        match &self.body {
            Body::Short(len, bytes) => Span::from(&bytes[..]).take((*len).into()),
            Body::Long(bytes) => bytes[..].into(),
            Body::Borrowed(loan) => loan.bytes().as_span(),
            Body::Synchronous(message) => message.1[..].into(),
            Body::Offer(_) => Span::EMPTY,
        }
    }

    fn is_whole(&self) -> bool {
        !matches!(self.body, Body::Offer(_))
    }

    fn sender(&self) -> Option<Sender> {
        match &self.body {
            Body::Synchronous(message) => Some(message.0),
            Body::Offer(offer) => Some(offer.0),
            _ => None,
        }
    }
}

/// A message that a probe has taken out of matching.
pub struct Claimed(u64, Arrived);

impl Claimed {
    /// The sender's tag.
    pub fn tag(&self) -> u64 {
        self.0
    }

    /// Whether the payload has arrived, so that receiving it ends at once.
    pub fn is_whole(&self) -> bool {
        self.1.is_whole()
    }

    /// The length of the payload.
    pub fn payload_len(&self) -> usize {
        self.1.len()
    }
}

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
    /// Keeps a message, if it is short enough to need no allocation.
    #[inline(always)]
    pub fn keep_inline(&mut self, tag: u64, bytes: Span<'_>) -> bool {
        if bytes.len() > INLINE {
            return false;
        }
        let kept = self.unexpected.push(tag);
        kept.since = self.clock.now();
        if let Body::Short(len, inline) = &mut kept.body {
            *len = bytes.copy_to((&mut inline[..]).into()) as u8;
        }
        true
    }

    /// Keeps a message, if a spare vector suits it.
    #[inline(always)]
    pub fn keep_in_spare(&mut self, tag: u64, bytes: Span<'_>) -> bool {
        let Some(vector) = self.spare_bodies.take(bytes.len()) else { return false };
        let kept = self.unexpected.push(tag);
        kept.since = self.clock.now();
        // A vacant place has nothing to drop. The vector is filled where it lies, since moving one
        // just after a change to it stalls the processor.
        std::mem::forget(std::mem::replace(&mut kept.body, Body::Long(vector)));
        if let Body::Long(vector) = &mut kept.body {
            bytes.append_to(vector);
        }
        true
    }

    /// Copies out the message that a receive would match, if that is all there is to do.
    /// Returns its tag and its length.
    #[inline(always)]
    pub fn take_now(&mut self, tag: u64, mask: u64, target: SpanMut<'_>) -> Option<(u64, usize)> {
        let node = self.unexpected.find(tag, mask)?;
        self.take_at(node, target)
    }

    #[inline(always)]
    fn take_at(&mut self, node: Node, target: SpanMut<'_>) -> Option<(u64, usize)> {
        let taken = match self.unexpected.get(node)? {
            (tag, Arrived { body: Body::Short(len, bytes), .. })
                if usize::from(*len) <= target.len() =>
            {
                let taken = (*tag, Span::from(&bytes[..]).take((*len).into()).copy_to(target));
                self.unexpected.remove(node);
                taken
            }
            _ => self.take_long(node, target)?,
        };
        self.budget.refund(charge(0) + taken.1);
        Some(taken)
    }

    #[inline(always)]
    fn take_long(&mut self, node: Node, target: SpanMut<'_>) -> Option<(u64, usize)> {
        let (tag, Arrived { body: Body::Long(bytes), .. }) = self.unexpected.get(node)? else {
            return self.take_borrowed(node, target);
        };
        if bytes.len() > target.len() {
            return None;
        }
        let taken = (*tag, Span::from(&bytes[..]).copy_to(target));
        let body = &mut self.unexpected.remove(node).1.body;
        if let Body::Long(vector) = body {
            self.spare_bodies.keep(std::mem::take(vector));
            std::mem::forget(std::mem::take(body));
        }
        Some(taken)
    }

    #[inline(never)]
    fn take_borrowed(&mut self, node: Node, target: SpanMut<'_>) -> Option<(u64, usize)> {
        let (tag, Arrived { body: Body::Borrowed(loan), .. }) = self.unexpected.get(node)? else {
            return None;
        };
        let bytes = Some(loan.bytes().as_span()).filter(|bytes| bytes.len() <= target.len())?;
        let taken = (*tag, bytes.copy_to(target));
        self.unexpected.remove(node).1.body = Body::default();
        self.loans -= 1;
        Some(taken)
    }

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

    #[inline(always)]
    fn take_unexpected(&mut self, node: Node) -> Claimed {
        let (tag, arrived) = std::mem::take(self.unexpected.remove(node));
        self.budget.refund(charge(arrived.bytes().len()));
        self.loans -= usize::from(matches!(arrived.body, Body::Borrowed(_)));
        Claimed(tag, arrived)
    }
}

impl Link {
    #[inline(never)]
    fn keep(&mut self, hub: &mut Hub, tag: u64, body: Body) {
        let arrived = Arrived { body, since: hub.clock.now() };
        self.buffered(hub, arrived.bytes().len());
        *hub.unexpected.push(tag) = arrived;
    }

    #[inline(never)]
    pub fn on_tag(&mut self, hub: &mut Hub, tag: u64, bytes: Span<'_>) -> Result<()> {
        if hub.deliver(tag, bytes) {
            self.consumed(hub, bytes.len());
            return Ok(());
        }
        if hub.keep_inline(tag, bytes) || hub.keep_in_spare(tag, bytes) {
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
            hub.take_unexpected(node);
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
        self.receive_claimed(message, buffer, Waiter::Request(request))
    }

    #[inline]
    pub fn receive_claimed(
        &mut self,
        Claimed(tag, arrived): Claimed,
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
        if let Body::Long(vector) = arrived.body {
            self.state.hub.spare_bodies.keep(vector);
        }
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

    pub fn claim(&mut self, tag: u64, mask: u64) -> Option<Claimed> {
        let node = self.state.hub.unexpected.find(tag, mask)?;
        let mut message = self.state.hub.take_unexpected(node);
        // It may be kept for long, and no longer counts among the loans.
        if let Body::Borrowed(loan) = &message.1.body
            && let Ok(copy) = copy_of(loan.bytes().as_span())
        {
            message.1.body = Body::Long(copy);
        }
        Some(message)
    }

    /// Withdraws a receive that no message has matched.
    pub fn cancel_receive(&mut self, request: Request) -> bool {
        self.state.hub.posted.cancel(request)
    }
}
