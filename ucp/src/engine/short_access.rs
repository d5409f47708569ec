//! The short paths of puts, gets and atomics that no mapping serves, at their origin.
//!
//! A request goes out before it is noted, so that the noting overlaps its flight.

use super::Engine;
use super::hub::{Hub, Outcome, Waiter};
use super::link::{Awaited, Link};
use super::ordering::Path;
use super::rendezvous::{Origin, Transfer};
use super::rma::{Action, access_directly};
use super::short::Short;
use super::wire::{self, Extent, kind};
use crate::memory::RemoteKey;
use ucs::{Span, SpanMut, slab::Id};
use uct::{Conn, Message, Remote, Transport, registry::Reach};
use zerocopy::IntoBytes;

/// An endpoint on which nothing must come before an access.
struct Way<'a> {
    link: &'a mut Link,
    hub: &'a mut Hub,
    transport: &'a mut dyn Transport,
    conn: Conn,
    /// The place, if the device is to do it.
    by_device: Option<Remote<'a>>,
}

impl Engine {
    #[inline(always)]
    fn way<'a>(
        &'a mut self,
        id: Id,
        action: Action,
        (key, address): (&'a RemoteKey, u64),
        bytes: Span<'_>,
    ) -> Option<Way<'a>> {
        let (link, hub) = self.state.link(id)?;
        let payload = if matches!(action, Action::Put { .. }) { bytes } else { Span::EMPTY };
        let route = link.lane.filter(|_| link.is_clear_for(payload))?;
        let device_key = || key.device_key(link.lane_kind);
        let device_key = match action {
            Action::Atomic { .. } if key.has_device_atomics() => Some(device_key()?),
            Action::Atomic { .. } => None,
            _ => device_key(),
        };
        let by_device = device_key.map(|it| Remote { address, base: key.address(), key: it });
        let path = if by_device.is_some() { Path::Device } else { Path::Message };
        let is_clear = link.peer_context == key.owner()
            && link.ordering.allows(action, path, (address, bytes.len()));
        let transport = &mut self.transports[route.transport];
        is_clear.then_some(Way { link, hub, transport, conn: route.conn, by_device })
    }

    /// Does an access here and now if the endpoint leads to this very worker, and all earlier ones
    /// have ended. Whatever would be refused goes by message, and is refused there.
    #[inline(never)]
    pub fn access_own(
        &mut self,
        id: Id,
        action: Action,
        (key, address): (&RemoteKey, u64),
        bytes: SpanMut<'static>,
    ) -> Option<Outcome> {
        let (link, hub) = self.state.link(id)?;
        let is_clear = hub.routes[link.lane?.transport].kind.reach == Reach::Worker
            && link.may_access(action, Path::Mapping, (key, address), bytes.len())
            && link.ordering.is_settled()
            && !(matches!(action, Action::Atomic { .. }) && key.has_device_atomics());
        let (buffer, start) = (bytes.into(), bytes.as_ptr() as u64);
        let (len, needed) = action.extent(&buffer);
        if !is_clear || start.abs_diff(address) < len as u64 {
            return None;
        }
        let place = hub.regions.resolve(key.region(), address, len, needed).ok()?;
        Some(access_directly(action, place, &buffer))
    }

    /// The short path of a put or an atomic that goes by message and wants no answer. It asks for
    /// one all the same if a flush is likely to follow, which then needs no message of its own.
    #[inline(always)]
    pub fn write_short(
        &mut self,
        id: Id,
        action: Action,
        (key, address): (&RemoteKey, u64),
        bytes: Span<'_>,
    ) -> Short {
        let Some(Way { link, hub, transport, conn, by_device }) =
            self.way(id, action, (key, address), bytes)
        else {
            return Short::Declined;
        };
        if by_device.is_none() && link.may_attach(action, (address, bytes.len())) {
            let to = (address, key.witness());
            // SAFETY: an access is checked against its key when it starts.
            if link.attach((transport, conn), bytes.len(), move |it| unsafe { it.write(bytes, to) })
            {
                return Short::Done;
            }
        }
        let asks = link.ordering.message_cadence.expects_wait();
        let token = if asks { link.awaited.next_id().0 } else { 0 };
        let mut send = |kind, header: &[u8], bytes| {
            link.send_past(hub, transport, conn, &Message::new(kind, key.region(), header, bytes))
        };
        let short = match (action, by_device) {
            (Action::Put { .. }, None) => {
                send(kind::PUT, Extent::new(token, address, bytes.len()).as_bytes(), bytes)
            }
            (Action::Atomic { op, width, .. }, None) => send(
                kind::ATOMIC,
                wire::Atomic::new(token, address, op, width).as_bytes(),
                Span::EMPTY,
            ),
            _ => Short::Declined,
        };
        if short != Short::Declined {
            link.ordering.count_write(action, address);
            link.ordering.message_cadence.note_put();
            if let Action::Put { .. } = action {
                link.rely_on_target(hub, bytes.len());
            }
            if asks {
                link.expect_confirmation(Waiter::Nobody, SpanMut::EMPTY);
            }
            link.unsettle(hub);
        }
        short
    }

    /// The short path of an access that `waiter` is to hear the end of.
    ///
    /// If the worker `is_polled`, the inlined transport may do a get here and now while no other
    /// access is under way. It counts as one until the next poll, so the rest of a window goes by
    /// message, which is quicker for those.
    #[inline(always)]
    pub fn start_short(
        &mut self,
        id: Id,
        action: Action,
        (key, address): (&RemoteKey, u64),
        bytes: SpanMut<'static>,
        (waiter, is_polled): (Waiter, bool),
    ) -> bool {
        let Some(Way { link, hub, transport, conn, by_device }) =
            self.way(id, action, (key, address), bytes.as_span())
        else {
            return false;
        };
        let token = link.awaited.next_id().0;
        let is_got = matches!(action, Action::Get)
            && conn == link.inlined
            && by_device.is_none()
            && is_polled
            && link.ordering.is_settled()
            && transport.get_now(conn, bytes, (address, key.witness()), token);
        let region = key.region();
        match (action, by_device) {
            (_, Some(at)) => {
                // SAFETY: the access ends only on `completed`, or once the connection has closed.
                if unsafe { action.start(transport, conn, bytes, at, token) }.is_err() {
                    return false;
                }
                link.await_device(waiter, bytes.into(), action.old_value(bytes));
            }
            (Action::Get, None) if is_got => drop(link.await_device(waiter, bytes.into(), None)),
            (Action::Get, None) if link.may_attach(action, (address, bytes.len())) => return false,
            (Action::Get, None) => {
                let request = Extent::new(token, address, bytes.len());
                if !link.ask(hub, transport, conn, (kind::GET, region), request.as_bytes()) {
                    return false;
                }
                link.awaited.insert_with(|| {
                    Awaited::Transfer(Transfer {
                        buffer: bytes.into(),
                        waiter,
                        outcome: Outcome { len: bytes.len(), ..Outcome::default() },
                        received: 0,
                        expected: bytes.len(),
                        origin: Origin::Get,
                        since: hub.clock.now(),
                    })
                });
                link.ordering.count_read((address, bytes.len()));
                link.rely_on_target(hub, bytes.len());
            }
            (Action::Atomic { op, width, fetch: true }, None) => {
                let request = wire::Atomic::new(token, address, op, width);
                if !link.ask(hub, transport, conn, (kind::ATOMIC, region), request.as_bytes()) {
                    return false;
                }
                link.ordering.count_write(action, address);
                link.expect_confirmation(waiter, bytes);
            }
            _ => return false,
        }
        link.unsettle(hub);
        true
    }
}

impl Link {
    /// Sends a request past the queues, the cheaper way if the transport has one.
    #[inline(always)]
    fn ask(
        &mut self,
        hub: &mut Hub,
        transport: &mut dyn Transport,
        conn: Conn,
        (kind, word): (u8, u64),
        request: &[u8],
    ) -> bool {
        if transport.send_now(conn, kind, word, request.into()) {
            self.sent += 1;
            return true;
        }
        let message = Message::new(kind, word, request, Span::EMPTY);
        self.send_past(hub, transport, conn, &message) != Short::Declined
    }

    /// Ends a get, if `bytes` are all of it.
    #[inline(always)]
    pub fn end_short_get(
        &mut self,
        hub: &mut Hub,
        id: Id,
        bytes: Span<'_>,
        in_place: bool,
    ) -> bool {
        let Some(Awaited::Transfer(get)) = self.awaited.get(id) else { return false };
        let is_whole = get.is_get() && get.received == 0 && get.expected == bytes.len();
        let Some(target) = get.buffer.borrowed().filter(|_| is_whole) else { return false };
        let waiter = get.waiter;
        self.awaited.forget(id);
        hub.succeed(waiter, (0, bytes.copy_to(target)), in_place);
        self.ordering.reads -= 1;
        self.note_access_ended(hub, in_place);
        true
    }
}
