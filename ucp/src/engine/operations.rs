//! Starting and cancelling operations.

use super::Engine;
use super::endpoints::gone;
use super::hub::{Outcome, Waiter};
use super::lane::Lane;
use super::link::{Link, Op};
use super::passed_flushes::count_passed;
use super::send::{Outgoing, Stage};
use super::wire::kind;
use crate::raw::Request;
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
        // A fence or a close cannot be refused, so there must be room for those too.
        link.backlog
            .try_reserve(4)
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

    /// Has the endpoint's posted messages leave now, as far as they can.
    pub fn end_burst(&mut self, id: Id) {
        if let Some(route) = self.state.link(id).and_then(|(link, _)| link.lane) {
            self.transports[route.transport].flush(route.conn);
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
            link.reconsider(hub);
            return hub.complete(waiter, error!(Cancelled, "the operation was cancelled").into());
        }
        let foremost = count_passed(&link.backlog);
        if let Some(Op::Send(send)) =
            link.backlog.get_mut(foremost).filter(|op| op.waiter() == waiter)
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
}
