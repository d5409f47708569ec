//! The short paths, which pass the queues by. Each does the whole of its job or nothing at all,
//! and whatever it declines takes the general way.

use super::Engine;
use super::budget::charge;
use super::link::Link;
use super::receives::Vacancy;
use super::rma::Action;
use super::wire::{self, Envelope, kind};
use crate::memory::RemoteKey;
use ucs::{Span, slab::Id};
use uct::{LineSent, Message, Sent};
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
    #[inline(always)]
    pub fn send_line(&mut self, id: Id, Label { kind, word }: Label, bytes: Span<'_>) -> LineSent {
        let Some((link, _)) = self.state.link(id) else { return LineSent::No };
        let Some(inlined) = self.transports.inlined.as_mut().filter(|_| link.may_send(bytes))
        else {
            return LineSent::No;
        };
        let sent = inlined.send_line(link.inlined, kind, word, bytes);
        if sent != LineSent::No {
            link.spend(bytes.len());
        }
        sent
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

    /// Sends a message that needs no request, by [`uct::Transport::send_now`].
    #[inline(always)]
    pub fn send_now(&mut self, id: Id, Label { kind, word }: Label, bytes: Span<'_>) -> bool {
        if let Some((link, _)) = self.state.link(id)
            && link.may_send(bytes)
            && let Some(route) = link.lane
            && self.transports.send_now(route, kind, word, bytes)
        {
            link.spend(bytes.len());
            return true;
        }
        false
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
        if !link.is_clear_for(message.payload) || !admit(link) {
            return None;
        }
        let short = match self.transports[route.transport].send(route.conn, message) {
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
    /// Whether `payload` goes in one message, and nothing waits to go before it.
    #[inline(always)]
    fn is_clear_for(&self, payload: Span<'_>) -> bool {
        payload.len() < self.short_limit && self.backlog.is_empty()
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
