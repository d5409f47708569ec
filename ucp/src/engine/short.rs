//! The short paths, which pass the queues by. Each does the whole of its job or nothing at all,
//! and whatever it declines takes the general way.

use super::Engine;
use super::budget::charge;
use super::hub::{Hub, Waiter};
use super::link::Link;
use super::ordering::Path;
use super::receives::Vacancy;
use super::rma::Action;
use super::wire::{Envelope, kind};
use crate::memory::RemoteKey;
use ucs::{Span, slab::Id};
use uct::{Conn, LineSent, Message, Sent, Transport};

/// What became of a try at the short path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Short {
    /// It has gone, and needs no request.
    Done,
    /// It is copied, and done once [`Worker::await_posted`](crate::raw::Worker::await_posted) says so.
    Posted,
    /// Nothing happened.
    Declined,
}

/// What a short message is, besides its bytes.
#[derive(Clone, Copy)]
pub struct Label {
    kind: u8,
    word: u64,
}

impl Label {
    /// A tagged message.
    #[inline(always)]
    pub fn tag(tag: u64) -> Self {
        Self { kind: kind::TAG, word: tag }
    }

    /// An active message that has no header.
    #[inline(always)]
    pub fn active(id: u16, flags: u16) -> Self {
        Self { kind: kind::ACTIVE, word: Envelope { id, flags, header_len: 0 }.word() }
    }
}

impl Engine {
    /// Sends what fits one cache line over the inlined transport. It calls nothing.
    ///
    /// The id comes back, so that no register is spent on keeping it for [`Self::rouse`].
    #[inline(always)]
    pub fn send_line(&mut self, id: Id, label: Label, bytes: Span<'_>) -> (LineSent, Id) {
        let Some(inlined) = &mut self.transports.inlined else { return (LineSent::No, id) };
        let Some((link, _)) = self.state.link(id).filter(|(link, _)| link.may_send(bytes)) else {
            return (LineSent::No, id);
        };
        let sent = inlined.send_line(link.inlined, label.kind, label.word, bytes);
        if sent != LineSent::No {
            link.spend(bytes.len());
        }
        (sent, link.id)
    }

    /// Follows [`LineSent::Unnoticed`].
    pub fn rouse(&mut self, id: Id) {
        if let Some(((link, _), inlined)) =
            self.state.link(id).zip(self.transports.inlined.as_mut())
            && link.lane.is_some()
        {
            inlined.rouse(link.inlined);
        }
    }

    /// Sends a message by [`Transport::send_now`], or amid a burst by [`Transport::append`].
    #[inline(always)]
    pub fn send_now(&mut self, id: Id, Label { kind, word }: Label, bytes: Span<'_>) -> Short {
        let link = self.state.link(id).filter(|(link, _)| link.may_send(bytes));
        let Some((link, hub)) = link else { return Short::Declined };
        let Some(route) = link.lane else { return Short::Declined };
        let short = if !link.has_posted() {
            if !self.transports.send_now(route, kind, word, bytes) {
                return Short::Declined;
            }
            Short::Done
        } else {
            let transport = self.transports.boxed(route.transport);
            if !transport.is_some_and(|it| it.append(route.conn, kind, word, bytes)) {
                return Short::Declined;
            }
            link.note_posted(hub)
        };
        link.spend(bytes.len());
        short
    }

    /// Room for a receive to be posted in, while no message waits.
    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<Vacancy<'_>> {
        let hub = &mut self.state.hub;
        if !hub.unexpected.is_empty() {
            return None;
        }
        hub.posted.recent.vacancy(&hub.clock)
    }

    /// The short path of a tagged message, an active message or stream bytes.
    #[inline(always)]
    pub fn send_short(&mut self, id: Id, message: &Message<'_>) -> Short {
        let Some((link, hub)) = self.state.link(id) else { return Short::Declined };
        let Some(route) = link.lane.filter(|_| link.may_send(message.payload)) else {
            return Short::Declined;
        };
        let short = link.send_past(hub, &mut self.transports[route.transport], route.conn, message);
        if short != Short::Declined {
            link.credit -= charge(message.body_len()) as i64;
        }
        short
    }

    /// Sends a tagged message by the short path, and ends the burst if that leaves it posted.
    pub fn send_unbatched(&mut self, id: Id, tag: u64, bytes: Span<'_>) -> bool {
        let short = self.send_short(id, &Message::new(kind::TAG, tag, &[], bytes));
        if short == Short::Posted {
            self.end_burst(id);
        }
        short != Short::Declined
    }

    /// The short path of a synchronous message, whose match `waiter` is to hear of.
    #[inline(always)]
    pub fn send_synchronous(&mut self, id: Id, tag: u64, bytes: Span<'_>, waiter: Waiter) -> bool {
        let Some((link, hub)) = self.state.link(id) else { return false };
        let Some(route) = link.lane.filter(|_| link.may_send(bytes)) else { return false };
        let token = link.awaited.next_id().0.to_le_bytes();
        let (transport, message) = (
            &mut self.transports[route.transport],
            Message::new(kind::TAG_SYNC, tag, &token, bytes),
        );
        if link.send_past(hub, transport, route.conn, &message) == Short::Declined {
            return false;
        }
        link.credit -= charge(bytes.len()) as i64;
        link.expect_match(waiter, (tag, bytes.len()), hub.clock.now());
        true
    }

    /// Whether nothing on the endpoint must come before an access to `len` mapped bytes. It must be
    /// connected, since a mapping outlives its owner and only the connection tells of that death.
    #[inline(always)]
    pub fn may_access_directly(
        &self,
        id: Id,
        action: Action,
        at: (&RemoteKey, u64),
        len: usize,
    ) -> bool {
        let link = self.state.endpoints.get(id).and_then(|it| it.link.as_ref());
        link.is_some_and(|link| link.may_access(action, Path::Mapping, at, len))
    }

    /// Whether an access of the endpoint's that has started still uses its caller's buffer.
    #[inline(always)]
    pub fn holds_buffers(&self, id: Id) -> bool {
        let link = self.state.endpoints.get(id).and_then(|it| it.link.as_ref());
        link.is_some_and(|link| link.ordering.holds_buffers())
    }
}

impl Link {
    #[inline(always)]
    pub(super) fn may_access(
        &self,
        action: Action,
        path: Path,
        (key, address): (&RemoteKey, u64),
        len: usize,
    ) -> bool {
        self.backlog.is_empty()
            && self.ordering.allows(action, path, (address, len))
            && self.peer_context == key.owner()
    }

    /// Whether `payload` goes in one message, and nothing waits to go before it.
    #[inline(always)]
    pub(super) fn is_clear_for(&self, payload: Span<'_>) -> bool {
        payload.len() < self.short_limit && self.backlog.is_empty()
    }

    /// Sends one message past the queues, which must be clear for it.
    #[inline(always)]
    pub(super) fn send_past(
        &mut self,
        hub: &mut Hub,
        transport: &mut dyn Transport,
        conn: Conn,
        message: &Message<'_>,
    ) -> Short {
        let short = match transport.send(conn, message) {
            Sent::Done => Short::Done,
            Sent::Retry => return Short::Declined,
            Sent::Posted => self.note_posted(hub),
        };
        self.sent += 1;
        short
    }

    #[inline(always)]
    pub(super) fn note_posted(&mut self, hub: &mut Hub) -> Short {
        self.posted.0 += 1;
        self.unsettle(hub);
        Short::Posted
    }

    #[inline(always)]
    fn may_send(&self, payload: Span<'_>) -> bool {
        self.is_clear_for(payload) && self.credit > 0
    }

    #[inline(always)]
    fn spend(&mut self, len: usize) {
        self.sent += 1;
        self.credit -= (charge(0) + len) as i64;
    }
}
