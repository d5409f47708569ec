//! How an endpoint ends: by close or by failure.
//!
//! Closing is local: it completes when what was queued has gone. The connection lasts until both
//! sides have said that they are done, since the peer may still be sending on it, or matching
//! our offers. Operations are failed only once the transport has let go of their buffers.

use super::Engine;
use super::deadlines::Timer;
use super::endpoints::{CLIENT_SERVER, State};
use super::hub::{Event, Hub, Route, Waiter};
use super::link::{Awaited, Inflow, Link, Op};
use super::notice::Notice;
use super::passed_flushes::marks_of;
use super::send::Class;
use super::wire::kind;
use ucs::{Error, ErrorKind, error, log, slab::Id};
use uct::Ending;

#[derive(Default)]
pub struct Closing {
    /// Whether the lane has been made ready for use.
    pub is_open: bool,
    /// It takes no new operations: the application has closed it, or it follows a peer that has.
    pub is_released: bool,
    /// And all that it had queued has gone.
    pub is_flushed: bool,
    pub is_forced: bool,
    /// Somebody has learnt how its close ended.
    pub is_heard: bool,
    /// The worker is ending.
    pub is_silent: bool,
    /// How many of the pushes a worker that is ending still waits for.
    pub pushes_owed: usize,
    pub has_withdrawn: bool,
    pub said_done: bool,
    pub heard_done: bool,
    /// It has failed by a fault of this side, and what the transport had taken has yet to leave.
    pub is_draining: bool,
    pub heard_goodbye: bool,
    /// An access was refused, never left or was never answered, and is not merely unconfirmed.
    pub has_lost_access: bool,
    pub failure: Option<Error>,
    /// The lane's connections, from when they are told to close until they have.
    pub open: Vec<Route>,
    /// Whether the operations have been failed.
    pub is_over: bool,
    pub notice: Notice,
    pub timer: Timer,
}

impl Closing {
    pub fn has_begun(&self) -> bool {
        self.is_released || self.heard_done
    }

    /// Whether the worker's flush need not report an access that it has lost.
    fn is_accounted_for(&self) -> bool {
        self.is_forced || self.is_heard || self.is_excused()
    }

    /// Whether the peer has ended in good order, and may have had all that was sent to it.
    fn is_excused(&self) -> bool {
        self.heard_goodbye && !self.has_lost_access
    }

    pub fn is_ending(&self) -> bool {
        self.is_released || self.failure.is_some()
    }
}

fn closed_by_peer() -> Error {
    error!(Disconnected, "the peer has closed its endpoint")
}

fn is_close(op: &Op) -> bool {
    matches!(op, Op::Close(_))
}

impl Link {
    /// Why no more stream bytes will come, if none will.
    pub fn end_of_stream(&self) -> Option<Error> {
        self.stream.ending.clone().or_else(|| self.closing.failure.clone())
    }

    /// Refuses new operations with `error`, and has the connections closed.
    pub fn shut(&mut self, hub: &mut Hub, ending: Ending, error: Error) {
        self.closing.failure.get_or_insert(error);
        self.closing.is_draining = false;
        self.closing.timer.restart();
        (self.short_limit, self.peer_context) = (0, 0);
        let (lane, inbound) = (self.lane.take(), self.inbound.take());
        self.closing.open.extend(lane.into_iter().chain(inbound.filter(|_| inbound != lane)));
        hub.to_close.extend(self.closing.open.iter().map(|&route| (route, ending)));
        self.wireup.introduction = None;
        self.wireup.stop_dialling(hub, None);
        self.schedule(hub);
    }

    /// Fails it, but gives completed sends as long to leave as a close would.
    pub fn fail_gently(&mut self, hub: &mut Hub, error: Error) {
        if self.closing.failure.is_none() {
            self.shut(hub, Ending::Drain, error);
            self.closing.is_draining = true;
            self.start_timer(hub);
        }
    }

    /// Stops touching the application's buffers, but for the accesses that a device has been given,
    /// and sends only answers and a goodbye.
    pub fn fall_silent(&mut self, hub: &mut Hub) {
        // A connection that is draining may still hold sends that have completed.
        if self.closing.failure.is_some() {
            return;
        }
        let Some(lane) = self.lane else {
            return self.shut(hub, Ending::Abort, error!(Cancelled, "the worker has ended"));
        };
        self.closing.is_silent = true;
        self.short_limit = 0;
        self.inbound
            .take()
            .filter(|&inbound| inbound != lane)
            .into_iter()
            .for_each(|echo| hub.discard(echo));
        // The peer must learn of the lane before it can hear anything on it.
        if let Some(Op::Notice(notice)) =
            self.backlog.pop_front_if(|op| matches!(op, Op::Notice(_)))
        {
            self.reply(hub, notice, 0, &[]);
        }
        let is_stream = |op: &Op| matches!(op, Op::Send(send) if send.class == Class::Stream);
        self.reply(hub, kind::GOODBYE, self.backlog.iter().any(is_stream).into(), &[]);
    }

    /// Asks for every unmatched send back, and takes no new ones. Returns false if it has before.
    fn withdraw_all(&mut self, hub: &mut Hub) -> bool {
        if std::mem::replace(&mut self.closing.has_withdrawn, true) {
            return false;
        }
        (self.closing.is_released, self.short_limit) = (true, 0);
        for id in self.awaited.ids_where(Awaited::can_be_withdrawn) {
            self.reply(hub, kind::CANCEL, id.0, &[]);
        }
        self.start_timer(hub);
        true
    }

    /// Ends a close that has nothing left to wait for.
    pub(super) fn finish_close(&mut self, hub: &mut Hub, waiter: Waiter) {
        self.closing.is_flushed = true;
        if !self.awaited.is_empty() {
            self.reply(hub, kind::STREAM_END, 0, &[]);
        }
        self.closing.is_heard |= hub.is_heard(waiter);
        self.ordering.report_to(hub, waiter);
        if let Some(why) = &self.ordering.unreported {
            // The program may never flush the worker.
            log!(Warn, "an access of an endpoint that was dropped failed: {why}");
        }
    }

    pub(super) fn has_unfinished_close(&self) -> bool {
        self.closing.is_released && self.backlog.iter().rev().any(is_close)
    }

    /// Lets a close end before the operations whose buffers the transport still has.
    pub(super) fn give_up_waiting(&mut self, hub: &mut Hub) {
        if let Some(Op::Close(waiter)) = self.backlog.iter_mut().rfind(|op| is_close(op)) {
            let error = error!(
                TimedOut,
                "the peer is stopped amid a transfer, whose request ends when it goes on or dies"
            );
            self.closing.is_heard |= hub.is_heard(*waiter);
            hub.complete(std::mem::replace(waiter, Waiter::Nobody), error.into());
        }
        // If those are all receives, neither what is queued nor a flush need wait for them.
        if let Some(error) = self.closing.failure.clone().filter(|_| self.has_nothing_outstanding())
        {
            self.fail_backlog(hub, &error, false);
            self.ordering.unreported.take_if(|_| self.closing.is_accounted_for());
        }
        self.backlog.retain(|op| !is_close(op));
    }

    fn has_operation(&self, waiter: Waiter) -> bool {
        self.backlog.iter().any(|op| op.waiter() == waiter)
            || self.awaited.iter().any(|(_, awaited)| awaited.waiter() == waiter)
            || self.waiting_for_posted.iter().any(|&(_, it)| it == waiter)
            || self.pushes.iter().chain(&self.unfed).any(|push| push.waiter() == waiter)
            || matches!(&self.inflow, Inflow::Receive(transfer) if transfer.waiter == waiter)
    }

    /// Whether no operation has a buffer or a request, though writes may be unconfirmed.
    fn holds_nothing(&self) -> bool {
        let is_confirmation = |it: &Awaited| match it {
            Awaited::Reply { waiter: Waiter::Nobody, old_value, .. } => old_value.is_empty(),
            _ => false,
        };
        self.backlog.is_empty()
            && self.pushes.is_empty()
            && self.waiting_for_posted.is_empty()
            && self.awaited.iter().all(|(_, it)| is_confirmation(it))
            && !matches!(self.inflow, Inflow::Receive(_))
    }

    /// Ends every operation, and returns how many have failed.
    fn fail_all(&mut self, hub: &mut Hub, error: &Error) -> usize {
        self.end_passed(hub);
        let before = hub.events.len();
        if let Inflow::Receive(transfer) = std::mem::take(&mut self.inflow) {
            transfer.finish(hub, Some(error.clone()));
        }
        for id in self.awaited.ids_where(|_| true) {
            match self.awaited.remove(id) {
                Some(Awaited::Transfer(transfer)) => transfer.finish(hub, Some(error.clone())),
                Some(other) => hub.complete(other.waiter(), error.clone().into()),
                None => {}
            }
        }
        let had_posted = !self.waiting_for_posted.is_empty();
        let posted = self.waiting_for_posted.drain(..).map(|(_, waiter)| waiter);
        let pushed = self.pushes.drain(..).chain(self.unfed.drain(..)).map(|push| push.waiter());
        posted.chain(pushed).for_each(|waiter| hub.complete(waiter, error.clone().into()));
        self.fail_backlog(hub, error, had_posted);
        (self.replies, self.to_fetch) = Default::default();
        let failed = hub.events.range(before..).filter(|event| event.is_failure()).count();
        self.stream.fail_reads(hub, &self.end_of_stream().unwrap_or_else(|| error.clone()));
        failed
    }

    fn fail_backlog(&mut self, hub: &mut Hub, error: &Error, had_posted: bool) {
        for why in self.backlog.iter_mut().map_while(marks_of).filter_map(|it| it.failure.take()) {
            self.ordering.fail_next_flush(&why);
        }
        // Accesses that nobody waits for are reported by a flush: one that is queued, or the next.
        let is_unsettled = !self.ordering.is_settled();
        let (mut is_unreported, mut is_any_lost) = (is_unsettled, is_unsettled || had_posted);
        let refusal = self.ordering.unreported.take();
        self.closing.has_lost_access |= self.ordering.holds_buffers()
            || refusal.as_ref().is_some_and(|why| why.kind() != ErrorKind::Disconnected)
            || self.backlog.iter().any(|op| matches!(op, Op::Access(_)));
        for mut op in std::mem::take(&mut self.backlog) {
            let (waiter, mut succeeds, mut why) = (op.waiter(), false, error);
            match op {
                Op::Access(_) => (is_any_lost, is_unreported) = (true, true),
                Op::Send(_) => is_any_lost = true,
                Op::Flush(_) | Op::PassedFlush(..) => {
                    // A dead peer fails the worker's flush only if it has lost something.
                    succeeds = matches!(waiter, Waiter::Group(_)) && !is_any_lost;
                    is_unreported &= !hub.is_heard(waiter);
                    is_unreported |=
                        is_unsettled && marks_of(&mut op).is_some_and(|it| it.is_overtaken);
                }
                // It has got what it wanted if it was forced, or the peer has left in good order.
                Op::Close(_) => {
                    succeeds = self.closing.is_excused()
                        || (self.closing.heard_done && !is_unreported)
                        || error.kind() == ErrorKind::Cancelled;
                    why = refusal.as_ref().unwrap_or(error);
                    self.closing.is_heard |= hub.is_heard(waiter);
                    is_any_lost &= !self.closing.is_accounted_for();
                }
                Op::Notice(_) | Op::Answers | Op::Fence => {}
            }
            hub.complete(waiter, if succeeds { Ok(()) } else { Err(why.clone()) }.into());
        }
        self.ordering.unreported = is_unreported.then(|| refusal.unwrap_or_else(|| error.clone()));
    }
}

impl State {
    pub fn abort(&mut self, id: Id, error: Error) {
        if let Some((link, hub)) = self.link(id) {
            link.shut(hub, Ending::Abort, error);
        }
    }

    /// Fails the endpoint that has `waiter`'s operation.
    pub fn abort_for(&mut self, waiter: Waiter, error: &Error) {
        let has_it = |link: &Link| link.has_operation(waiter);
        for id in self.endpoints.ids_where(|endpoint| endpoint.link.as_deref().is_some_and(has_it))
        {
            self.abort(id, error.clone());
        }
    }

    pub fn on_lane_closed(&mut self, id: Id, route: Route, cause: Option<Error>) {
        let Some(peer) = self.endpoints.get(id).map(|endpoint| endpoint.peer.worker) else {
            return;
        };
        let Some((link, hub)) = self.link(id) else { return };
        if link.closing.failure.is_none() {
            let error = match cause {
                _ if link.closing.heard_done => closed_by_peer(),
                Some(cause) if !link.closing.heard_goodbye => {
                    let kind = if cause.kind() == ErrorKind::Protocol {
                        cause.kind()
                    } else {
                        ErrorKind::Disconnected
                    };
                    Error::new(kind, format_args!("lost worker {peer:016x}: {cause}"))
                }
                _ => error!(Disconnected, "worker {peer:016x} has ended"),
            };
            link.shut(hub, Ending::Abort, error);
            hub.to_close.retain(|&(other, _)| other != route);
        }
        link.closing.open.retain(|&other| other != route);
        if link.closing.heard_goodbye {
            self.pairings.note_ended(peer);
        }
    }

    /// Closes an endpoint for the application. `waiter` hears when its queue has gone.
    pub fn release(&mut self, id: Id, force: bool, mut waiter: Waiter) {
        let Some(endpoint) = self.endpoints.get_mut(id) else {
            return self.hub.complete(waiter, Ok(()).into());
        };
        (endpoint.is_created, endpoint.is_watched) = (false, false);
        let Some((link, hub)) = self.link(id) else {
            self.remove(id);
            return self.hub.complete(waiter, Ok(()).into());
        };
        let cancelled = || error!(Cancelled, "the endpoint was closed");
        link.closing.is_released = true;
        link.closing.is_forced |= force;
        link.stream.discard(hub);
        if !link.stream.reads.is_empty() {
            link.stream.fail_reads(hub, &cancelled());
        }
        link.schedule(hub);
        // A connection that the peer has not begun to use is not worth waiting for.
        let is_needless = link.is_connecting() && link.backlog.is_empty();
        if link.closing.is_over || (is_needless && !force) {
            link.closing.is_flushed = true;
            link.wireup.is_blank |= is_needless;
            if link.closing.is_accounted_for() {
                link.ordering.unreported = None;
            }
            link.closing.is_heard |= hub.is_heard(waiter);
            return link.ordering.report_to(hub, waiter);
        }
        if force && link.holds_nothing() {
            hub.complete(std::mem::replace(&mut waiter, Waiter::Nobody), Ok(()).into());
        }
        link.enqueue(hub, Op::Close(waiter));
        link.start_timer(hub);
        if force {
            link.shut(hub, Ending::Abort, cancelled());
        }
    }

    /// Says "done" once that is true, and closes once both have. Returns whether to pump again.
    pub fn wind_down(&mut self, id: Id) -> bool {
        let Some(endpoint) = self.endpoints.get_mut(id) else { return false };
        let (Some(link), hub) = (endpoint.link.as_deref_mut(), &mut self.hub) else { return false };
        let met_by_listener = endpoint.peer.pairing & CLIENT_SERVER != 0;
        // Such a peer has hung up, and may never receive what would keep this end waiting.
        if met_by_listener
            && link.closing.heard_done
            && !link.has_backlog()
            && link.withdraw_all(hub)
        {
            return true;
        }
        let follows_peer = !endpoint.is_created || met_by_listener;
        let closing = &link.closing;
        let is_through = closing.is_flushed || (closing.heard_done && follows_peer);
        if !is_through || link.is_busy() || link.lane.is_none() {
            return false;
        } else if link.ask_about_writes(hub) {
            // A later flush of the worker could learn nothing of them.
            return true;
        } else if !link.closing.said_done {
            link.closing.said_done = true;
            link.closing.is_released = true;
            link.short_limit = 0;
            link.reply(hub, kind::DONE, 0, &[]);
            return true;
        } else if link.closing.heard_done && link.has_sent_all() {
            link.shut(hub, Ending::Drain, closed_by_peer());
        }
        false
    }
}

impl Engine {
    /// Fails a shut endpoint's operations once its connections have closed, and frees it once
    /// the application has no more use for it.
    pub fn bury(&mut self, id: Id) {
        let state = &mut self.state;
        let Some(endpoint) = state.endpoints.get_mut(id) else { return };
        let (Some(link), hub) = (endpoint.link.as_deref_mut(), &mut state.hub) else { return };
        let Some(error) = link.closing.failure.clone().filter(|_| link.closing.open.is_empty())
        else {
            return;
        };
        let late_callers = std::mem::take(&mut link.wireup.accepted);
        if !std::mem::replace(&mut link.closing.is_over, true) {
            let failed = link.fail_all(hub, &error);
            link.note_unread(hub);
            if endpoint.is_watched {
                hub.events.push_back(Event::EndpointFailed(id));
            }
            match error.kind() {
                _ if failed == 0 || state.is_ending => log!(Debug, "{error}"),
                ErrorKind::Cancelled => {}
                _ if state.logs_failures && !endpoint.is_watched => log!(Error, "{error}"),
                _ => log!(Info, "{error}"),
            }
            if let Some(transport) = link.wireup.transport {
                let counts = &mut self.carriers[transport].retired_counts;
                *counts = (counts.0 + link.sent, counts.1 + link.received);
            }
        }
        if !(endpoint.is_created || link.closing.is_accounted_for()) && hub.unreported.is_none() {
            hub.unreported = link.ordering.unreported.take();
        }
        let (is_created, has_unread) = (endpoint.is_created, !link.stream.bytes.is_empty());
        if is_created || !has_unread {
            state.unpair(id);
        }
        late_callers.into_iter().for_each(|route| state.rehome(id, route));
        if !is_created && !has_unread {
            state.remove(id);
        }
    }
}
