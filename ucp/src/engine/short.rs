//! The short paths, which pass the queues by. Each does the whole of its job or nothing at all,
//! and whatever it declines takes the general way.

use super::Engine;
use super::budget::charge;
use super::hub::{Event, Hub};
use super::link::Link;
use super::receives::Wanted;
use super::rma::Action;
use super::wire::{self, kind};
use crate::memory::RemoteKey;
use crate::raw::Request;
use ucs::{Span, SpanMut, slab::Id};
use uct::{Arrival, Message, Sent};
use zerocopy::IntoBytes;

/// What became of a try at the short path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Short {
    Done,
    /// It has gone, but is done only when [`Engine::await_posted`] says so.
    Posted,
    /// Nothing happened.
    Declined,
}

impl Engine {
    /// Sends a few bytes that need no request, by [`uct::Transport::send_now`].
    #[inline(always)]
    pub fn send_now(&mut self, id: Id, kind: u8, word: u64, bytes: Span<'_>) -> bool {
        let Some((link, _)) = self.state.link(id) else { return false };
        if bytes.len() < link.short_limit
            && link.backlog.is_empty()
            && link.credit > 0
            && let Some(route) = link.lane
            && let Some(carrier) = self.carriers.get_mut(route.transport)
            && carrier.transport.send_now(route.conn, kind, word, bytes)
        {
            link.sent += 1;
            link.credit -= (charge(0) + bytes.len()) as i64;
            return true;
        }
        false
    }

    /// Posts a receive while no message waits, with the request that `prepare` may give.
    #[inline(always)]
    pub fn post_now(
        &mut self,
        filter: (u64, u64),
        bytes: SpanMut<'static>,
        prepare: impl FnOnce() -> Option<Request>,
    ) -> Option<Request> {
        let hub = &mut self.state.hub;
        if !hub.unexpected.is_empty() {
            return None;
        }
        let since = hub.clock.now();
        hub.posted.push_plain(filter, || Some(Wanted { buffer: bytes, request: prepare()?, since }))
    }

    /// Sends one message past the queues, if they are empty and `admit` agrees.
    #[inline(always)]
    fn send_past(
        &mut self,
        id: Id,
        message: &Message<'_>,
        admit: impl FnOnce(&Link) -> bool,
    ) -> Option<(&mut Link, Short)> {
        let link = self.state.endpoints.get_mut(id)?.link.as_deref_mut()?;
        let route = link.lane?;
        if message.payload.len() >= link.short_limit || !link.backlog.is_empty() || !admit(link) {
            return None;
        }
        let short =
            match self.carriers.get_mut(route.transport)?.transport.send(route.conn, message) {
                Sent::Done => Short::Done,
                Sent::Retry => return None,
                Sent::Posted => {
                    link.posted.0 += 1;
                    link.unsettle(&mut self.state.hub);
                    Short::Posted
                }
            };
        link.sent += 1;
        Some((link, short))
    }

    /// The short path of a tagged message, an active message or stream bytes.
    #[inline(always)]
    pub fn send_short(&mut self, id: Id, message: &Message<'_>) -> Short {
        let Some((link, short)) = self.send_past(id, message, |link| link.credit > 0) else {
            return Short::Declined;
        };
        link.credit -= charge(message.body_len()) as i64;
        short
    }

    /// The short path of a put or an atomic that wants no answer.
    #[inline]
    pub fn write_short(
        &mut self,
        id: Id,
        action: Action,
        key: &RemoteKey,
        address: u64,
        bytes: Span<'_>,
    ) -> Short {
        let admit = |link: &Link| link.ordering.allows(action, false);
        let sent = match action {
            _ if key.has_device_keys() => None,
            Action::Put { confirmed: false } => {
                let extent = wire::Extent {
                    id: 0.into(),
                    address: address.into(),
                    len: (bytes.len() as u64).into(),
                };
                self.send_past(
                    id,
                    &Message::new(kind::PUT, key.region(), extent.as_bytes(), bytes),
                    admit,
                )
            }
            Action::Atomic { op, width, fetch: false } => {
                let request = wire::Atomic::new(0, address, op, width);
                self.send_past(
                    id,
                    &Message::new(kind::ATOMIC, key.region(), request.as_bytes(), Span::EMPTY),
                    admit,
                )
            }
            _ => None,
        };
        let Some((_, short)) = sent else { return Short::Declined };
        if let Some((link, hub)) = self.state.link(id) {
            link.ordering.count_write(matches!(action, Action::Atomic { .. }));
            link.unsettle(hub);
        }
        short
    }

    /// Whether nothing on the endpoint must come before a direct access. It must be connected,
    /// since a mapping outlives its owner and only the connection tells of that death.
    #[inline(always)]
    pub fn may_access_directly(&self, id: Id, action: Action, key: &RemoteKey) -> bool {
        let Some(link) = self.state.endpoints.get(id).and_then(|it| it.link.as_ref()) else {
            return false;
        };
        link.backlog.is_empty()
            && link.ordering.allows(action, true)
            && link.peer_context == key.owner()
    }
}

impl Link {
    /// Takes messages for as long as they are of the commonest sorts, and returns the rest.
    #[inline(always)]
    pub fn take_run<'a, 'b>(
        &mut self,
        hub: &mut Hub,
        mut arrivals: &'a [Arrival<'b>],
        in_place: bool,
    ) -> &'a [Arrival<'b>] {
        let (count, mut credit) = (arrivals.len(), 0);
        while let [Arrival { kind, word, body }, rest @ ..] = arrivals {
            let cost = charge(0) + body.len();
            let is_in_turn = *kind == kind::TAG && hub.deliver_to_oldest(*word, *body, in_place);
            if !is_in_turn && !self.take_out_of_turn(hub, *kind, *word, *body) {
                break;
            }
            (arrivals, credit) = (rest, credit + cost);
        }
        self.received += (count - arrivals.len()) as u64;
        self.owe(hub, credit);
        arrivals
    }

    /// Buffers a message where that needs no allocation, or else finds the receive that it matches.
    #[inline(never)]
    fn take_out_of_turn(&mut self, hub: &mut Hub, kind: u8, word: u64, body: Span<'_>) -> bool {
        let is_buffered = match kind {
            kind::TAG => hub.keep_short(word, body),
            kind::ACTIVE => hub.announce_short(self.id, word, body),
            _ => false,
        };
        if is_buffered {
            self.has_buffered = true;
            hub.budget.used += charge(body.len());
        }
        is_buffered || (kind == kind::TAG && hub.deliver(word, body))
    }
}

impl Hub {
    /// Copies a message into the oldest receive, if that matches and is one run with room for it.
    ///
    /// With `in_place`, a request that has no callback to run and nothing to wait behind is
    /// completed here, which spares it the queue of events.
    #[inline(always)]
    fn deliver_to_oldest(&mut self, tag: u64, bytes: Span<'_>, in_place: bool) -> bool {
        let len = bytes.len();
        let Some(Wanted { buffer, request, .. }) = self.posted.take_plain(tag, len) else {
            return false;
        };
        bytes.copy_to(buffer);
        if !(in_place && self.events.is_empty() && request.complete_in_place(tag, len)) {
            self.events.push_back(Event::Received(request, tag, len));
        }
        true
    }
}
