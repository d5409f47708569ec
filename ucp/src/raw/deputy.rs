//! The async thread's turn at a worker.
//!
//! It serves connections and timers always, and moves data only while the owner is away. To tell,
//! it samples a counter that progress bumps, which takes no lock. It delivers nothing.

use super::Worker;
use super::sleepers::Wakers;
use super::worker::Core;
use crate::engine::Clock;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};
use ucs::Result;
use ucs::async_thread::{Cause, Channel, Client};

/// The counter is sampled this soon at first, and less often while it moves.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const LONGEST_LOOK: Duration = Duration::from_millis(8);
/// Each look takes the owner's core. Where that is slow, as under emulation, they are spaced by
/// this many times what the cheapest took, up to a point.
const LOOK_SHARE: u32 = 1024;
const LONGEST_COSTLY_LOOK: Duration = Duration::from_millis(256);
/// After this long, a turn gives the lock and the thread to others.
const TURN: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(super) struct Deputy {
    activity: AtomicU32,
    pub clock: Arc<Clock>,
    vigil: Mutex<Vigil>,
}

#[derive(Default)]
struct Vigil {
    seen: u32,
    period: Duration,
    next_look: Option<Instant>,
    watch: Watch,
    /// The async thread's processor time at the last look, and the least between two.
    spent: Duration,
    cheapest: Option<Duration>,
}

/// Whether data wakes the async thread.
#[derive(Clone, Copy, Default, PartialEq)]
enum Watch {
    #[default]
    Off,
    /// Off, but cheap to turn on. That costs each arrival a little, so the next look that finds the owner at work ends it.
    Muted,
    On,
}

impl Vigil {
    /// How long to wait after a look that found the owner at work.
    fn back_off(&mut self) -> Duration {
        let spent = clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or(self.spent);
        let cost = spent.saturating_sub(std::mem::replace(&mut self.spent, spent));
        let cost = *self.cheapest.insert(self.cheapest.map_or(cost, |least| least.min(cost)));
        let longest = (cost * LOOK_SHARE).clamp(LONGEST_LOOK, LONGEST_COSTLY_LOOK);
        (2 * self.period).clamp(FIRST_LOOK, longest)
    }
}

impl Deputy {
    /// Changes with each call of progress.
    pub fn activity(&self) -> u32 {
        self.activity.load(Relaxed)
    }

    /// Called under the worker's lock, so it needs no read-modify-write.
    #[inline(always)]
    pub fn note_activity(&self) {
        self.activity.store(self.activity.load(Relaxed).wrapping_add(1), Relaxed);
    }
}

impl Core {
    /// Polls until there is nothing to do, and then arms. False if the turn ran out first.
    fn drive(&mut self) -> bool {
        let start = Instant::now();
        while self.engine.poll_undelivered() > 0 || self.engine.arm() > 0 {
            self.has_news = true;
            if start.elapsed() > TURN {
                return false;
            }
        }
        true
    }

    pub fn concerned_sleepers(&mut self) -> Wakers {
        if !self.engine.state.withheld.is_empty() {
            // Nobody knows whom those messages concern until progress has let them arrive.
            return self.sleepers.take_all();
        }
        self.sleepers.take_concerned(&self.engine.state.hub.events)
    }
}

impl Worker {
    pub(super) fn appoint_deputy(self: &Arc<Self>) -> Result<()> {
        let Some(thread) = self.services.thread() else { return Ok(()) };
        thread.serve(Arc::downgrade(self) as _);
        thread.watch(self.services.control.as_fd(), Channel::Control)
    }

    /// The owner is back, and may undo the arming that the async thread relies on.
    #[cold]
    pub(super) fn rouse_deputy(&self, core: &mut Core) {
        let now = Instant::now();
        core.is_deputy_parked = false;
        self.deputy.clock.advance(now);
        self.services.thread().iter().for_each(|thread| thread.turn_by(now + FIRST_LOOK));
    }

    /// Declares the owner away, so that data gets the async thread's attention at once.
    pub(super) fn hand_over(&self) {
        let mut vigil = self.deputy.vigil.lock();
        vigil.seen = self.deputy.activity.load(Relaxed);
        self.watch_data(&mut vigil, true);
    }

    fn watch_data(&self, vigil: &mut Vigil, wanted: bool) {
        let (Some(thread), source) = (self.services.thread(), self.descriptor()) else { return };
        vigil.watch = match (vigil.watch, wanted) {
            (Watch::On, true) | (Watch::Off, false) => return,
            (_, true) => thread.watch(source, Channel::Data).map_or(Watch::Off, |()| Watch::On),
            (Watch::On, false) => {
                thread.mute(source);
                Watch::Muted
            }
            (Watch::Muted, false) => {
                thread.unwatch(source);
                Watch::Off
            }
        };
    }

    fn is_owner_away(&self, now: Instant, cause: Cause) -> bool {
        let mut vigil = self.deputy.vigil.lock();
        if !cause.data && vigil.next_look.is_some_and(|look| now < look) {
            return false;
        }
        let activity = self.deputy.activity.load(Relaxed);
        let is_away = std::mem::replace(&mut vigil.seen, activity) == activity;
        vigil.period = if is_away { FIRST_LOOK } else { vigil.back_off() };
        vigil.next_look = Some(now + vigil.period);
        if !is_away {
            self.watch_data(&mut vigil, false);
        }
        is_away
    }

    /// Does a simulated worker's timers, if any is set, in place of the async thread.
    pub fn service(&self, now: Instant) {
        if let (Some(_), Ok(mut core)) = (self.services.service_due(), self.enter()) {
            core.has_news |= core.engine.service(now) > 0;
        }
    }

    /// For a test that stands in for the async thread.
    #[cfg(test)]
    pub(crate) fn services(&self) -> &uct::Services {
        &self.services
    }

    /// For the same: it moves data, and delivers nothing.
    #[cfg(test)]
    pub(crate) fn poll_undelivered(&self) {
        let mut core = self.core.lock();
        core.has_news |= core.engine.poll_undelivered() > 0;
    }

    /// Returns false if the worker has ended.
    fn act(&self, now: Instant, must_serve: bool, is_away: bool) -> bool {
        let mut core = self.core.lock();
        if core.has_ended {
            self.deputy.vigil.lock().next_look = None;
            self.services.clear_timer();
            return false;
        }
        core.is_primed = false;
        let is_asleep = core.is_armed || !core.sleepers.is_empty();
        let calls = (!is_asleep).then(|| self.deputy.activity());
        core.engine.state.hub.budget.growth.see_owner(calls, now);
        if must_serve && core.engine.service(now) > 0 {
            let are_polls_slow = core.engine.polls_the_kernel();
            core.pacer.set_slow_polls(are_polls_slow);
            core.has_news = true;
        }
        let may_drive =
            self.context().settings().values().async_progress || !core.sleepers.is_empty();
        if is_away && core.is_owed_a_signal {
            // Driving discards the wake-up of a put that progress has seen, and no later one sends any.
            core.has_news |= core.engine.has_been_put_to();
        }
        let is_idle = !(is_away && may_drive) || core.drive();

        let has_news = core.has_news || !core.engine.state.hub.events.is_empty();
        let wakers = if has_news { core.concerned_sleepers() } else { Wakers::default() };
        let must_signal = has_news
            && std::mem::take(&mut core.is_armed) | std::mem::take(&mut core.is_owed_a_signal);
        if is_away {
            let mut vigil = self.deputy.vigil.lock();
            self.watch_data(&mut vigil, may_drive);
            // An owner who has been woken is expected back, and is spared the rousing.
            core.is_deputy_parked = is_idle
                && wakers.is_empty()
                && !must_signal
                && (vigil.watch == Watch::On) == may_drive;
            vigil.next_look =
                (!core.is_deputy_parked).then_some(if is_idle { now + FIRST_LOOK } else { now });
        }
        drop(core);
        if must_signal {
            self.alarm.raise();
        }
        drop(wakers);
        true
    }
}

impl Client for Worker {
    fn turn(&self, now: Instant, cause: Cause) -> Option<Instant> {
        self.deputy.clock.advance(now);
        let must_serve = cause.control || self.services.service_due().is_some_and(|due| due <= now);
        let is_away = self.is_owner_away(now, cause);
        if (must_serve || is_away) && !self.act(now, must_serve, is_away) {
            return None;
        }
        // The thread hears only of edges, and one service may not have consumed everything.
        if let Some(thread) = self.services.thread().filter(|_| cause.control) {
            let _ = thread.watch(self.services.control.as_fd(), Channel::Control);
        }
        let next_look = self.deputy.vigil.lock().next_look;
        next_look.into_iter().chain(self.services.service_due()).min()
    }
}
