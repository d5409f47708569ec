//! Starting, ordering and cancelling operations.

use super::Engine;
use super::endpoints::{Endpoint, State, gone};
use super::hub::{Group, Outcome, Purpose, Waiter};
use super::lane::Lane;
use super::link::{Link, Op};
use super::send::{Outgoing, Stage};
use super::wire::kind;
use crate::raw::{Context, Request};
use ucs::{Result, Span, error, slab::Id};

impl Engine {
    /// Has `waiter` hear when the endpoint's posted messages have left. False if they have.
    #[inline(always)]
    pub fn await_posted(&mut self, id: Id, waiter: Waiter) -> Result<bool> {
        let (link, _) = self.state.link(id).ok_or_else(gone)?;
        match &link.closing.failure {
            Some(failure) if link.closing.is_over && link.has_posted() => Err(failure.clone()),
            _ => Ok(link.wait_until_sent(waiter)),
        }
    }

    pub fn submit(&mut self, id: Id, op: Op) -> Result<()> {
        let (link, hub) = self.state.usable(id)?;
        link.backlog
            .try_reserve(1)
            .map_err(|_| error!(OutOfMemory, "cannot queue an operation"))?;
        link.enqueue(hub, op);
        Ok(())
    }

    /// Submits a send, which passes the queues by as far as it can if they are empty.
    #[inline(always)]
    pub fn submit_send(&mut self, id: Id, mut send: Outgoing) -> Result<()> {
        let clear = self.state.link(id).filter(|(link, _)| link.has_nothing_to_send());
        if let Some((link, hub)) = clear
            && let Some(route) = link.lane
        {
            let mut lane =
                Lane::new(route, &self.carriers, &mut self.transports, &mut self.scratch);
            link.busy_since = hub.clock.now();
            link.unsettle(hub);
            if link.advance_send(hub, &mut lane, &mut send).is_err() {
                link.enqueue(hub, Op::Send(send));
            }
            return Ok(());
        }
        self.submit(id, Op::Send(send))
    }

    pub fn flush(&mut self, id: Id, waiter: Waiter) -> Result<()> {
        match self.state.link(id) {
            // It fails behind the others, once the transport has let go of their buffers.
            Some((link, hub)) if link.closing.failure.is_some() && !link.closing.is_over => {
                link.enqueue(hub, Op::Flush(waiter));
                Ok(())
            }
            _ => self.submit(id, Op::Flush(waiter)),
        }
    }

    /// Notes a flush of the endpoint, and says whether it has nothing to wait for.
    #[inline]
    pub fn is_flushed(&mut self, id: Id) -> bool {
        self.state.endpoints.get_mut(id).is_some_and(|endpoint| {
            endpoint.link.as_mut().is_none_or(|link| {
                link.ordering.note_wait(true);
                link.lane.is_some() && link.is_settled()
            })
        })
    }

    /// Notes a flush or a fence of the worker. Drops the endpoints that have nothing outstanding
    /// from the list, and says if any are left.
    pub fn has_unsettled(&mut self, is_flush: bool) -> bool {
        let endpoints = &mut self.state.endpoints;
        self.state.hub.unsettled.retain(|&id| {
            endpoints.get_mut(id).and_then(|endpoint| endpoint.link.as_mut()).is_some_and(|link| {
                link.ordering.note_wait(is_flush);
                link.is_unsettled = match link.closing.is_over {
                    true => link.ordering.unreported.is_some(),
                    false => !link.is_settled(),
                };
                link.is_unsettled
            })
        });
        !self.state.hub.unsettled.is_empty() || self.state.hub.unreported.is_some()
    }

    pub fn flush_all(&mut self, request: Request) {
        self.flush_for(Purpose::Flush, self.state.hub.unsettled.clone(), request);
    }

    pub fn flush_for(&mut self, purpose: Purpose, endpoints: Vec<Id>, request: Request) {
        let group = self.state.hub.groups.insert(Group { purpose, ..Group::new(request, 1) });
        for id in endpoints {
            let is_queued = self.flush_by_waiting(id, Waiter::Group(group));
            let Some((link, hub)) = self.state.link(id) else { continue };
            hub.groups.get_mut(group).into_iter().for_each(|group| group.left += 1);
            if link.closing.is_over {
                hub.leave_group(
                    group,
                    link.ordering.unreported.take_if(|_| purpose == Purpose::Flush),
                );
            } else if !is_queued {
                link.enqueue(hub, Op::Flush(Waiter::Group(group)));
            }
        }
        self.state.hub.leave_group(group, None);
    }

    pub fn fence(&mut self) {
        self.has_unsettled(false);
        for index in 0..self.state.hub.unsettled.len() {
            if let Some((link, hub)) = self.state.link(self.state.hub.unsettled[index])
                && link.closing.failure.is_none()
                && !(link.backlog.is_empty() && link.ordering.pass_fence().is_ok())
            {
                link.enqueue(hub, Op::Fence);
            }
        }
    }

    /// The unsettled endpoints to memory that this process can store to: its own context's, and if
    /// it `has_pointers`, any on this host. Only the async thread could serve another worker of ours.
    pub fn passable_by_stores(&self, has_pointers: bool) -> Vec<Id> {
        let State { endpoints, hub, worker, .. } = &self.state;
        let is_passable = |endpoint: &Endpoint| {
            let (peer, lane) =
                (endpoint.peer.worker, endpoint.link.as_ref().and_then(|it| it.lane));
            match Context::number_of(peer) == Context::number_of(*worker) {
                true => peer == *worker || self.settings.async_progress,
                false => {
                    has_pointers
                        && lane.is_none_or(|it| !self.carriers[it.transport].kind.is_network())
                }
            }
        };
        hub.unsettled
            .iter()
            .copied()
            .filter(|&id| endpoints.get(id).is_some_and(is_passable))
            .collect()
    }

    /// Has the endpoint's posted messages leave now, as far as they can.
    pub fn end_burst(&mut self, id: Id) {
        if let Some(route) = self.state.link(id).and_then(|(link, _)| link.lane) {
            self.transports[route.transport].flush();
        }
    }

    /// Withdraws an operation that the peer has seen nothing of, or asks the peer to give back a
    /// message that it has not matched. Either way the request then completes, one way only.
    pub fn cancel_on_endpoint(&mut self, request: Request) {
        let waiter = Waiter::Request(request);
        let Some((link, hub)) = self.state.link(Id(request.place())) else { return };
        let is_untouched = |op: &Op| match op {
            Op::Send(send) => send.stage == Stage::Fresh,
            Op::Access(access) => access.flowing.is_none(),
            _ => false,
        };
        let queued = link.backlog.iter().position(|op| op.waiter() == waiter && is_untouched(op));
        if queued.and_then(|index| link.backlog.remove(index)).is_some() {
            return hub.complete(waiter, error!(Cancelled, "the operation was cancelled").into());
        }
        if let Some(Op::Send(send)) = link.backlog.front_mut().filter(|op| op.waiter() == waiter)
            && let Stage::Exposing(exposure) = send.stage
        {
            send.stage = Stage::Withdrawn(exposure);
            return link.schedule(hub);
        }
        if let Some(index) = link.stream.reads.iter().position(|read| read.waiter == waiter) {
            return link.stream.cancel(hub, index);
        }
        let at_peer =
            link.awaited.iter().find(|(_, it)| it.waiter() == waiter && it.can_be_withdrawn());
        if let Some((id, _)) = at_peer {
            link.reply(hub, kind::CANCEL, id.0, &[]);
        }
    }

    /// Takes the completion of `request` back out of the queue, if starting it put it there.
    pub fn take_own_outcome(&mut self, request: Request, queued_before: usize) -> Option<Outcome> {
        use super::hub::Event::Completed;
        let events = &mut self.state.hub.events;
        let is_own =
            |&index: &usize| matches!(events[index], Completed(done, _) if done == request);
        match (queued_before..events.len()).find(is_own).and_then(|index| events.remove(index)) {
            Some(Completed(_, outcome)) => Some(outcome),
            _ => None,
        }
    }
}

impl Link {
    #[inline(always)]
    fn has_nothing_to_send(&self) -> bool {
        self.is_clear_for(Span::EMPTY) && !self.is_scheduled && !self.closing.is_released
    }

    fn is_settled(&self) -> bool {
        self.backlog.is_empty() && self.has_nothing_outstanding()
    }

    #[inline(always)]
    pub(super) fn has_nothing_outstanding(&self) -> bool {
        self.ordering.is_settled() && !self.has_posted()
    }
}
