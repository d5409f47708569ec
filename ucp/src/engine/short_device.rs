//! The shortest paths through a device: a put, a get, and the flush that follows them.

use super::Engine;
use super::hub::{Hub, Waiter};
use super::link::{Link, Op};
use super::ordering::Path;
use super::rma::Action;
use super::short::Short;
use crate::memory::RemoteKey;
use ucs::{Span, SpanMut, slab::Id};
use uct::{Conn, Put, Remote, Transport};

/// An endpoint whose device may access a place now.
struct Way<'a> {
    link: &'a mut Link,
    hub: &'a mut Hub,
    transport: &'a mut dyn Transport,
    conn: Conn,
    place: Remote<'a>,
}

impl Engine {
    #[inline(always)]
    fn device_way<'a>(
        &'a mut self,
        id: Id,
        (key, address): (&'a RemoteKey, u64),
        len: usize,
    ) -> Option<Way<'a>> {
        let (link, hub) = self.state.link(id)?;
        let is_clear = link.is_clear_for(Span::EMPTY)
            && link.may_access(Action::Get, Path::Device, (key, address), len);
        let route = link.lane.filter(|_| is_clear)?;
        let place = Remote { address, base: key.address(), key: key.device_key(link.lane_kind)? };
        let transport = self.transports.boxed(route.transport)?;
        Some(Way { link, hub, transport, conn: route.conn, place })
    }

    /// Has the device put a copy of `bytes`, by [`Transport::put_now`]. `None` if
    /// the endpoint has no device that may access the place now.
    #[inline(always)]
    pub fn put_by_device(
        &mut self,
        id: Id,
        at: (&RemoteKey, u64),
        bytes: Span<'_>,
    ) -> Option<Short> {
        let Way { link, hub, transport, conn, place } = self.device_way(id, at, bytes.len())?;
        let put = transport.put_now(conn, bytes, place, link.ordering.cadence.expects_wait());
        if put == Put::Declined {
            return Some(Short::Declined);
        }
        link.ordering.count_device_put(put);
        if let Put::Posted | Put::Joined = put {
            return Some(link.note_posted(hub));
        }
        link.unsettle(hub);
        Some(Short::Done)
    }

    /// Has posted puts leave now.
    pub fn hasten_puts(&mut self, id: Id) {
        if self.state.link(id).is_some_and(|(link, _)| link.ordering.device_accesses > 0) {
            self.end_burst(id);
        }
    }

    /// Has the device start a put or a get.
    #[inline(always)]
    pub fn start_by_device(
        &mut self,
        id: Id,
        action: Action,
        at: (&RemoteKey, u64),
        bytes: SpanMut<'static>,
        waiter: Waiter,
    ) -> bool {
        let Some(Way { link, hub, transport, conn, place }) = self.device_way(id, at, bytes.len())
        else {
            return false;
        };
        link.unsettle(hub);
        let token = link.await_device(waiter, bytes.into(), None);
        // SAFETY: the access ends only on `completed`, or once the connection has closed.
        if let Err(error) = unsafe { action.start(transport, conn, bytes, place, token.0) } {
            link.refuse_device_access(hub, token, error);
        }
        true
    }

    /// Queues a flush that has only to wait. Its endpoint needs no turn before an access ends.
    #[inline(always)]
    pub fn flush_by_waiting(&mut self, id: Id, waiter: Waiter) -> bool {
        let Some((link, hub)) = self.state.link(id) else { return false };
        let is_plain = link.is_clear_for(Span::EMPTY) && link.ordering.will_settle_unasked();
        let Some(route) = link.lane.filter(|_| is_plain) else { return false };
        link.ordering.ask_about_puts(&mut self.transports[route.transport], route.conn);
        link.busy_since = hub.clock.now();
        link.backlog.push_back(Op::Flush(waiter));
        true
    }
}

impl Link {
    #[inline(always)]
    pub fn on_puts_arrived(&mut self, hub: &mut Hub, in_place: bool) {
        self.ordering.count_put_report();
        self.note_access_ended(hub, in_place);
    }

    /// Ends the flushes that waited for nothing else.
    #[inline(always)]
    pub fn note_access_ended(&mut self, hub: &mut Hub, in_place: bool) {
        self.end_passed(hub);
        if let Some(&Op::Flush(waiter)) = self.backlog.front()
            && self.has_nothing_outstanding()
        {
            // It owns nothing, and is spared the move and the drop.
            std::mem::forget(self.backlog.pop_front());
            self.flushed_up_to = None;
            hub.succeed(waiter, (0, 0), in_place);
        }
        self.reconsider(hub);
    }
}
