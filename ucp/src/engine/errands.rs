//! What an arrival calls for, and only the transport can do.
//!
//! A sink cannot call its transport, so such things wait until the poll is over. The first is an
//! *errand*: it is run ahead of all other chores, and from no queue.

use super::Engine;
use super::hub::Hub;
use super::link::{Link, Push, Reply, Source};
use super::wire::kind;
use ucs::{Span, SpanMut, slab::Id};

#[derive(Clone, Copy)]
pub struct Errand {
    endpoint: Id,
    /// The peer's id for its request, or ours for a rendezvous.
    id: u64,
    task: Task,
}

#[derive(Clone, Copy)]
pub enum Task {
    /// To reply, with an atomic's old value.
    Reply(u64),
    /// To answer a get.
    SendBytes { region: u64, address: u64, len: usize },
    /// To [act on an offer](Link::act_on_offer) that has been matched here, or answered there.
    /// It needs no flush, since a long get waits for no burst to end.
    Rendezvous,
}

impl Task {
    /// A put has been written, a synchronous message matched, or an offer read.
    pub const ACKNOWLEDGE: Self = Self::Reply(0);
}

impl Engine {
    /// Runs it at once, or else puts it in the queue where it would have been.
    #[inline(always)]
    pub(super) fn run_errand(&mut self, Errand { endpoint, id, task }: Errand) {
        let Some((link, hub)) = self.state.link(endpoint) else { return };
        let old_value;
        let (kind, body) = match task {
            Task::Reply(old) => {
                old_value = old.to_le_bytes();
                (kind::REPLY, Span::from(&old_value[..]))
            }
            Task::SendBytes { region, address, len } => {
                let bytes = hub.regions.resolve(region, address, len, uct::Access::Read);
                (kind::DATA, bytes.map_or(Span::EMPTY, SpanMut::as_span))
            }
            Task::Rendezvous => match link.lane.filter(|_| !link.closing.is_silent) {
                Some(route) => {
                    let transport = &mut self.transports[route.transport];
                    return link.act_on_offer(hub, transport, route.conn, Id(id));
                }
                None => return link.queue_task(hub, id, task, true),
            },
        };
        let route = link.lane.filter(|_| !body.is_empty() && link.is_clear_for(body));
        let is_sent = route.is_some_and(|route| self.transports.send_now(route, kind, id, body));
        if !is_sent {
            return link.queue_task(hub, id, task, true);
        }
        link.sent += 1;
        // Or the application's next message would wait for company, as the second of a burst.
        if let Some(route) = route.filter(|_| !link.is_scheduled) {
            self.transports.boxed(route.transport).into_iter().for_each(|it| it.flush(route.conn));
        }
    }
}

impl Link {
    /// Has `task` done as soon as the transport can be called.
    #[inline(always)]
    pub fn see_to(&mut self, hub: &mut Hub, id: u64, task: Task) {
        let is_next = match task {
            Task::Rendezvous => self.to_fetch.is_empty(),
            _ => self.replies.is_empty() && self.pushes.is_empty(),
        };
        if is_next && hub.errand.is_none() {
            hub.errand = Some(Errand { endpoint: self.id, id, task });
        } else {
            self.queue_task(hub, id, task, false);
        }
    }

    /// If the errand is to answer a get of this peer's, that joins the pushes instead.
    #[inline(never)]
    pub(super) fn queue_get_errand(&mut self, hub: &mut Hub) {
        let is_one =
            |it: &mut Errand| it.endpoint == self.id && matches!(it.task, Task::SendBytes { .. });
        if let Some(Errand { id, task, .. }) = hub.errand.take_if(is_one) {
            self.queue_task(hub, id, task, true);
        }
    }

    #[inline(never)]
    fn queue_task(&mut self, hub: &mut Hub, id: u64, task: Task, is_first: bool) {
        let place = |queued| if is_first { 0 } else { queued };
        match task {
            Task::Reply(old) => {
                self.replies.insert(place(self.replies.len()), Reply::new(kind::REPLY, id, &[old]));
            }
            Task::SendBytes { region, address, len } => {
                let source = Source::Region { region, address };
                let push = Push { id, source, sent: 0, len, zero_copy: false };
                self.pushes.insert(place(self.pushes.len()), push);
                self.may_push_regions = true;
            }
            Task::Rendezvous => self.to_fetch.insert(place(self.to_fetch.len()), Id(id)),
        }
        self.schedule(hub);
    }
}
