//! Progress on a worker that other threads or tasks use too, or may begin to.

use super::delivery::Delivering;
use super::hooks::as_callback;
use super::sleepers::Wakers;
use super::worker::Core;
use super::{FrontEnd, Worker};
use std::cell::RefCell;
use ucs::{lock::Guard, pacing::Pacer};

thread_local! {
    /// The threads of a shared worker differ in what they wait for, so each paces itself.
    pub(super) static PACER: RefCell<Pacer> = const { RefCell::new(Pacer::NEW) };
}

impl Worker {
    /// Progress where other threads, tasks or the async thread have a part.
    #[inline(never)]
    pub(super) fn progress_in_company(&self) -> usize {
        let Ok(mut core) = self.enter() else { return 0 };
        self.deputy.note_activity();
        let count = core.engine.poll();
        let is_idle = count + core.engine.state.hub.events.len() == 0 && !core.has_news;
        let pace =
            |pacer: &mut Pacer| if is_idle { pacer.found_nothing() } else { pacer.found_work() };
        let rest = match self.is_shared() {
            true => PACER.with_borrow_mut(|own| pace(own.for_polls_like(&core.pacer))),
            false => pace(&mut core.pacer),
        };
        if is_idle { self.idle::<true>(core, rest) } else { self.deliver_and_wake(core, count) }
    }

    /// Delivers where other threads or tasks wait: one thread at a time, waking each that is served.
    fn deliver_and_wake<'a>(&'a self, core: Guard<'a, Core>, count: usize) -> usize {
        // In this order, the lock is left before anyone is woken, even by a panic.
        let mut wakers = Wakers::default();
        let mut core = core;
        let count = count + usize::from(std::mem::take(&mut core.has_news));
        core.is_primed = false;
        self.disarm(&mut core);
        let has_turn = self.may_deliver() && !self.must_give_way(&core);
        let events = if has_turn { core.engine.state.hub.events.len() } else { 0 };
        // Before as well as after, in case a delivery panics.
        core.sleepers.take_curious(&mut wakers);
        for _ in 0..events {
            if self.must_give_way(&core) {
                break;
            }
            let Some(event) = self.chain.next_event(&mut core.engine.state.hub.events) else {
                break;
            };
            let completed = event.request();
            let _delivering = Delivering::begin(self);
            drop(core);
            as_callback(|| self.deliver(event)).into_iter().for_each(|it| self.release_active(it));
            let Ok(again) = self.enter() else { return events };
            core = again;
            // Another thread may have armed it since the event left the queue.
            if self.is_shared() {
                self.disarm(&mut core);
            }
            wakers.add(completed.and_then(|request| core.sleepers.remove(request)));
        }
        core.sleepers.take_curious(&mut wakers);
        self.note_sleepers(&core);
        drop(core);
        drop(wakers);
        if count + events == 0 {
            // The thread that delivers may be waiting for this core.
            std::thread::yield_now();
        }
        count + events
    }

    /// A second thread may come at any time, and sleep for what is being delivered.
    #[inline(never)]
    pub(super) fn deliver_as_claimant<F: FrontEnd>(&self, events: usize, front_end: F) {
        /// Not even a callback's panic may strand that thread.
        struct Newcomers<'a>(&'a Worker);
        impl Drop for Newcomers<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                if self.0.glance().is_none() {
                    self.0.wake_everyone();
                }
            }
        }
        let _newcomers = Newcomers(self);
        as_callback(|| self.deliver_while_alone(events, front_end));
    }

    #[cold]
    fn wake_everyone(&self) {
        let Ok(mut core) = self.enter() else { return };
        let wakers = core.sleepers.take_all();
        self.disarm(&mut core);
        drop((core, wakers));
    }

    /// Follows work that a thread asleep on the descriptor may have been waiting for.
    fn disarm(&self, core: &mut Core) {
        if std::mem::take(&mut core.is_armed) && self.is_shared() {
            self.alarm.raise();
        }
    }
}
