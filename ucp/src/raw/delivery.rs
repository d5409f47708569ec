//! Progress: polling under the lock, and delivering events outside it.

use super::company::PACER;
use super::worker::Core;
use super::{ActiveMessage, ConnectionRequest, Id, Notify, Passer, Worker};
use crate::engine::{Event, LonePasser, Passing};
use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};
use std::time::Instant;
use ucs::pacing::{self, Rest, Yielded};
use ucs::{Error, error, lock::Guard, seldom, sync::thread_number};
use uct::Sighting;

/// A front end's ear for the events that are not completions. It is called by progress, in
/// order, with no lock held, and may call the worker.
pub trait Handler: Send + Sync {
    /// The message must go back: as the result, or later through [`Worker::release_active`] or
    /// [`Worker::receive_active`].
    fn active_message(&self, worker: &Worker, message: ActiveMessage) -> Option<ActiveMessage>;

    /// The request must be accepted or rejected.
    fn connection_request(&self, worker: &Worker, request: ConnectionRequest);

    /// A [watched](Worker::watch) endpoint has failed, and all its operations with it.
    fn endpoint_failed(&self, _worker: &Worker, _endpoint: Id, _error: Error) {}
}

/// What a front end brings to a call of progress, so that messages reach it with no call through
/// a table. It stands in for [`Handler::active_message`].
pub trait FrontEnd: Copy {
    /// Whether it is offered messages that cannot be kept.
    const TAKES_PASSING: bool = false;
    /// The `notify` hook of every receive that it [posts at once](Worker::post_now) with one.
    const NOTIFY_POSTED: Option<Notify> = None;

    /// Returns false, having done nothing, if it needs a message that can be kept.
    fn passing_message(self, _message: Passer<'_>) -> bool {
        false
    }

    /// As [`Handler::active_message`].
    fn active_message(self, message: ActiveMessage) -> Option<ActiveMessage>;
}

impl FrontEnd for &Worker {
    fn active_message(self, message: ActiveMessage) -> Option<ActiveMessage> {
        self.handler.active_message(self, message)
    }
}

/// In place of a thread's number in [`Worker::deliverer`].
pub(super) const NOBODY: u64 = 0;
/// Beside that number, while a callback has called progress.
const NESTED: u64 = 1 << 63;

/// Marks the time in which a thread runs callbacks. A lone passing message is spared
/// that: whatever its handler waits for is delivered under the mark, and so nests no deeper.
pub(super) struct Delivering<'a> {
    mark: &'a AtomicU64,
    outer: u64,
}

impl<'a> Delivering<'a> {
    #[inline(always)]
    pub(super) fn begin(worker: &'a Worker) -> Self {
        let mark = &worker.deliverer;
        let outer = mark.load(Relaxed);
        mark.store(thread_number() | if outer == NOBODY { 0 } else { NESTED }, Relaxed);
        Self { mark, outer }
    }

    /// For a callback that a call runs by itself. That is no wait, so it does not count as nested.
    pub(super) fn join(worker: &'a Worker) -> Self {
        match worker.deliverer.load(Relaxed) {
            NOBODY => Self::begin(worker),
            outer => Self { mark: &worker.deliverer, outer },
        }
    }
}

impl Drop for Delivering<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.mark.store(self.outer, Release);
    }
}

impl Core {
    /// Such a call does not count as the owner's activity, so the async thread ends a slow burst.
    #[inline(always)]
    fn spares_poll(&mut self) -> bool {
        let hub = &self.engine.state.hub;
        self.alternation.spares_poll() && !hub.has_chores() && hub.events.is_empty()
    }

    /// Follows a poll by the worker's one thread that was not empty.
    #[inline(always)]
    fn note_work(&mut self) {
        self.pacer.found_work();
        (self.has_news, self.is_armed, self.is_primed) = (false, false, false);
    }
}

impl Worker {
    /// Moves data and delivers events. Returns zero if it has found nothing to do. Amid a run of
    /// [detached accesses](Self::access_detached) it may not have looked, nor at all of a crowd of
    /// stalled endpoints. [Arming](Self::arm) misses nothing.
    #[inline(always)]
    pub fn progress(&self) -> usize {
        self.progress_for(self)
    }

    /// [`progress`](Self::progress), for a front end of its own.
    #[inline(always)]
    pub fn progress_for<F: FrontEnd>(&self, front_end: F) -> usize {
        if self.has_sleepers.load(Relaxed) {
            seldom();
            return self.progress_in_company();
        }
        let Some(mut core) = self.enter_now() else { return self.progress_in_company() };
        if core.alternation.follows_access() {
            seldom();
            if core.spares_poll() && self.context().settings().values().async_progress {
                let rest = core.pacer.found_nothing();
                return self
                    .idle::<false>(core, if rest == Rest::Yield { rest } else { Rest::None });
            }
        }
        self.deputy.note_activity();
        if !core.pacer.is_waiting() || core.has_news {
            return self.poll_and_deliver(core, front_end);
        }
        let mut passer = LonePasser::vacant();
        match core.engine.watch(F::TAKES_PASSING.then_some(&mut passer)) {
            Sighting::Nothing => {
                let rest = core.pacer.found_nothing();
                return self.idle::<false>(core, rest);
            }
            Sighting::Much => return self.poll_and_deliver(core, front_end),
            Sighting::Done => core.note_work(),
        }
        let mut events = core.engine.state.hub.events.len();
        drop(core);
        if let Some(lone) = passer.get()
            && !front_end.passing_message(lone)
        {
            seldom();
            events += passer.get().map_or(0, |passer| self.detain_from(passer, None));
        }
        if events > 0 {
            self.deliver_alone(events, front_end);
        }
        1
    }

    #[inline(never)]
    fn poll_and_deliver<F: FrontEnd>(&self, mut core: Guard<'_, Core>, front_end: F) -> usize {
        if core.has_news {
            seldom();
            core.engine.state.let_withheld_arrive();
        }
        let mut passing = Passing::vacant();
        let count = core.engine.poll_for(true, F::TAKES_PASSING.then_some(&mut passing));
        let mut events = core.engine.state.hub.events.len();
        if count + events == 0 && !core.has_news {
            let rest = core.pacer.found_nothing();
            return self.idle::<false>(core, rest);
        }
        core.note_work();
        if passing.count() == 0 {
            drop(core);
        } else if let Some(lone) = passing.lone_copy() {
            drop(core);
            if !front_end.passing_message(lone) {
                events += self.detain_from(lone, None);
            }
        } else {
            seldom();
            events += self.deliver_passing(core, &mut passing, front_end);
        }
        if events > 0 {
            self.deliver_alone(events, front_end);
        }
        count.max(1)
    }

    /// Whether an end that this thread is told of now would overtake an earlier one. In a callback
    /// none counts as such, since waiting there would run the next callback one level deeper.
    #[inline(always)]
    pub(super) fn would_overtake(&self, core: &Core) -> bool {
        match self.deliverer() {
            NOBODY => !core.engine.state.hub.events.is_empty(),
            deliverer => deliverer != thread_number(),
        }
    }

    /// Whether no event waits and no callback runs, so that an end can overtake nothing.
    #[inline(always)]
    pub(super) fn has_delivered_all(&self, core: &Core) -> bool {
        core.engine.state.hub.events.is_empty() && self.deliverer.load(Acquire) == NOBODY
    }

    /// Whether this thread is in a callback, and not in one that another's wait has run.
    pub(super) fn is_in_outermost_callback(&self) -> bool {
        self.deliverer.load(Acquire) == thread_number()
    }

    /// Whether no other thread is running a callback.
    pub(super) fn may_deliver(&self) -> bool {
        [NOBODY, thread_number()].contains(&self.deliverer())
    }

    /// The thread that is running a callback.
    #[inline(always)]
    pub(super) fn deliverer(&self) -> u64 {
        self.deliverer.load(Acquire) & !NESTED
    }

    /// Returns how many events it has added.
    #[inline(never)]
    fn deliver_passing(
        &self,
        mut core: Guard<'_, Core>,
        passing: &mut Passing,
        front_end: impl FrontEnd,
    ) -> usize {
        let _delivering = Delivering::begin(self);
        // A handler that calls progress meets this first, so that nothing overtakes the rest.
        core.engine.state.hub.events.push_front(Event::Passing);
        drop(core);
        let added = self.outer_passing.lend(passing, || {
            let declined =
                std::iter::from_fn(|| passing.next()).find(|&it| !front_end.passing_message(it));
            1 + declined.map_or(0, |first| self.detain_from(first, Some(passing)))
        });
        passing.finish();
        added
    }

    /// Queues a message whose handler must be able to keep it, and the rest. Returns how many.
    #[cold]
    #[inline(never)]
    fn detain_from(&self, first: Passer<'_>, rest: Option<&Passing>) -> usize {
        let Ok(mut core) = self.enter() else { return 0 };
        let before = core.engine.state.hub.events.len();
        core.engine.state.hub.keeps_messages = true;
        core.engine.detain([first].into_iter().chain(std::iter::from_fn(|| rest?.next())));
        core.engine.state.hub.events.len() - before
    }

    /// Offers messages in passing again, which stops when one is declined.
    pub fn resume_passing(&self) {
        if let Ok(mut core) = self.enter() {
            core.engine.state.hub.keeps_messages = self.is_shared();
        }
    }

    fn detain_outer(&self) {
        self.outer_passing.visit(|rest| {
            if let Ok(mut core) = self.enter() {
                core.engine.detain(std::iter::from_fn(|| rest.next()));
            }
        });
    }

    /// Delivers what a poll has found while the worker had only this thread.
    #[inline(always)]
    fn deliver_alone<F: FrontEnd>(&self, events: usize, front_end: F) {
        match self.is_shared() {
            true => self.deliver_as_claimant(events, front_end),
            false => self.deliver_while_alone(events, front_end),
        }
    }

    /// Locks the worker between two callbacks, unless another thread has come to share it.
    #[inline(always)]
    fn enter_alone(&self) -> Option<Guard<'_, Core>> {
        self.glance().or_else(|| self.enter_past_deputy())
    }

    #[cold]
    #[inline(never)]
    fn enter_past_deputy(&self) -> Option<Guard<'_, Core>> {
        (!self.is_shared()).then(|| self.enter().ok())?
    }

    /// Events that callbacks cause wait for the next call, so that this one ends. So does whatever
    /// is left if another thread comes between.
    #[inline(never)]
    pub(super) fn deliver_while_alone<F: FrontEnd>(&self, events: usize, front_end: F) {
        let Some(mut core) = self.enter_alone() else { return };
        let _delivering = Delivering::begin(self);
        for _ in 0..events {
            let queue = &mut core.engine.state.hub.events;
            let (mut spent, is_chain) = (None, self.chain.take_up(queue));
            if is_chain {
                drop(core);
                self.deliver_chain::<F>();
            } else if let Some(&Event::Received(request, word, len)) = queue.front() {
                std::mem::forget(queue.pop_front());
                drop(core);
                // SAFETY: the engine gives up each request once.
                unsafe { request.complete_plainly(word, len) };
            } else {
                let Some(event) = queue.pop_front() else { break };
                drop(core);
                spent = match event {
                    Event::Active(message) => front_end.active_message(message),
                    _ => self.deliver(event),
                };
            }
            let Some(again) = self.enter_alone() else {
                return spent.into_iter().for_each(|message| self.release_active(message));
            };
            core = again;
            if is_chain {
                self.chain.finish(&mut core.engine.state.hub.events);
            } else if let Some(message) = spent {
                core.engine.release_active(message);
            }
        }
        if core.engine.state.hub.has_chores() {
            drop(core);
            let _ = self.change(|_| ());
        }
    }

    #[inline(never)]
    fn deliver_chain<F: FrontEnd>(&self) {
        while let Some(request) = self.chain.next() {
            // SAFETY: the cursor gives up each request once, and each was posted at once.
            unsafe { request.announce_received(F::NOTIFY_POSTED) };
        }
    }

    #[inline(always)]
    pub(super) fn idle<const IN_COMPANY: bool>(&self, core: Guard<'_, Core>, rest: Rest) -> usize {
        drop(core);
        match rest {
            Rest::None => {}
            Rest::Pause => std::hint::spin_loop(),
            Rest::Review => _ = self.review_wait(),
            Rest::Yield => self.yield_core(IN_COMPANY && self.is_shared()),
        }
        0
    }

    /// Returns whether any access waits for its target's progress.
    #[cold]
    fn review_wait(&self) -> bool {
        self.enter().is_ok_and(|mut core| core.engine.review_reliance(Instant::now, false))
    }

    #[cold]
    fn yield_core(&self, has_own_pacer: bool) {
        let waits_for_target = self.review_wait();
        if !self.context().settings().values().yield_when_idle {
            return;
        }
        let (activity, yielded) = (self.deputy.activity(), pacing::yield_core());
        if waits_for_target {
            self.review_wait();
        }
        if has_own_pacer {
            // However long it kept the core, a thread that drove this worker did our job.
            let was_relieved = yielded == Yielded::ToHog && self.deputy.activity() != activity;
            let yielded = if was_relieved { Yielded::ToPoller } else { yielded };
            PACER.with_borrow_mut(|pacer| pacer.learn(yielded));
        } else if let Ok(mut core) = self.enter() {
            core.pacer.learn(yielded);
        }
    }

    /// Returns the active message that the handler is through with, if any.
    #[inline(never)]
    pub(super) fn deliver(&self, event: Event) -> Option<ActiveMessage> {
        match event {
            // SAFETY: the engine gives up each request once.
            Event::Completed(request, outcome) => unsafe { request.complete_in_turn(outcome) },
            // SAFETY: as above.
            Event::Received(request, word, len) => unsafe { request.complete_plainly(word, len) },
            // SAFETY: the engine still holds the request.
            Event::Advanced(request, len) => unsafe { request.settle_part(len) },
            Event::Feed(feeder) => self.feed(feeder),
            Event::Chain(_) => debug_assert!(false, "a chain is delivered where it stands"),
            Event::Active(message) => return self.handler.active_message(self, message),
            Event::Passing => self.detain_outer(),
            Event::EndpointFailed(endpoint) => self.report_failure(endpoint),
            Event::ConnectionRequest(request) => self.announce_caller(request),
        }
        None
    }

    #[cold]
    fn report_failure(&self, endpoint: Id) {
        if self.enter().is_ok_and(|mut core| core.engine.postpone_failure(endpoint)) {
            return;
        }
        let failure = self.endpoint_info(endpoint).and_then(|info| info.failure);
        let error = failure.unwrap_or_else(|| error!(Disconnected, "the peer has gone"));
        self.handler.endpoint_failed(self, endpoint, error);
    }

    #[cold]
    fn announce_caller(&self, request: Id) {
        if let Ok(Some(request)) = self.change(|engine| engine.listeners.announce(request)) {
            self.handler.connection_request(self, request);
        }
    }
}
