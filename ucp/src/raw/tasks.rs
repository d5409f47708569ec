//! Waiters that leave a waker. The async thread or a [`Reactor`] watches the descriptor for them.

use super::sleepers::Wakers;
use super::task_yields::TaskYields;
use super::{Interest, Worker};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Poll, Wake, Waker};
use ucs::Result;

/// The most empty polls by a task, which holds up the others on its thread meanwhile.
const MAX_SPIN: u32 = 256;

/// An executor's own event loop, which saves the detour over the async thread.
pub trait Reactor: Send + Sync {
    /// Has `waker` woken when the worker's descriptor next becomes readable, in place of the last.
    /// Returns whether that has happened since the last call, or `None` if it cannot watch.
    fn wake_when_readable(&self, waker: &Waker) -> Option<bool>;
}

#[derive(Default)]
pub(super) struct Tasks {
    spin: AtomicU32,
    yields: TaskYields,
    /// With a waker for its [`Relay`].
    reactor: OnceLock<(Box<dyn Reactor>, Waker)>,
}

/// Stands in the reactor for a task that has stopped waiting while others go on. Most often that task
/// is soon back, and the async thread is never troubled.
struct Relay(Weak<Worker>);

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        if let Some(worker) = self.0.upgrade().filter(|it| it.generation.is_current()) {
            worker.hand_over();
        }
    }
}

impl Worker {
    /// Lets tasks sleep in `reactor`. A worker takes only one.
    pub fn set_reactor(self: &Arc<Self>, reactor: Box<dyn Reactor>) -> bool {
        self.tasks.reactor.set((reactor, Arc::new(Relay(Arc::downgrade(self))).into())).is_ok()
    }

    /// One poll of a future that waits for `ready` to give a value.
    pub fn poll_until<T>(
        &self,
        interest: Interest,
        waker: &Waker,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Poll<Result<T>> {
        let (Tasks { spin, yields, reactor }, mut value) = (&self.tasks, ready());
        if value.is_none() && yields.is_turn_over() {
            waker.wake_by_ref();
            return Poll::Pending;
        }
        // Spin for longer while that pays, and hardly at all while it does not.
        let (patience, mut polls) = (spin.load(Relaxed), 0);
        while value.is_none() && polls <= patience {
            self.progress();
            (value, polls) = (ready(), polls + 1);
        }
        if value.is_some() && polls > 0 {
            spin.store((2 * patience + 1).min(MAX_SPIN), Relaxed);
            yields.note_spin();
        } else if value.is_none() {
            spin.store(patience / 4, Relaxed);
            if yields.take(waker) {
                waker.wake_by_ref();
                return Poll::Pending;
            }
            let may_sleep = self.leave_waker(interest, waker, reactor.get().map(|it| &*it.0))?;
            value = ready();
            if value.is_none() && !may_sleep {
                waker.wake_by_ref();
            }
        }
        let Some(value) = value else { return Poll::Pending };
        yields.note_served(waker);
        if self.has_sleepers.load(Relaxed) {
            let relayed = reactor.get().and_then(|(it, relay)| it.wake_when_readable(relay));
            let _ = self.withdraw_waker(interest, relayed);
        }
        Poll::Ready(Ok(value))
    }

    /// Returns whether the waiter may sleep, having looked once more for what it wants.
    pub(super) fn leave_waker(
        &self,
        interest: Interest,
        waker: &Waker,
        reactor: Option<&dyn Reactor>,
    ) -> Result<bool> {
        // The reactor forgets earlier readiness, so it must listen before the last look.
        let has_fired = reactor.and_then(|reactor| reactor.wake_when_readable(waker));
        let (waker, mut core) = (waker.clone(), self.enter()?);
        // A wake-up uses the arming up even if it brings no work, as when a peer gives room back.
        core.is_primed &= has_fired != Some(true);
        let spare = core.sleepers.insert(interest, waker);
        self.has_sleepers.store(true, Relaxed);
        let may_sleep = core.prime();
        drop((core, spare));
        if may_sleep && has_fired.is_none() {
            self.hand_over();
        }
        Ok(may_sleep)
    }

    /// Withdraws a waiter, and sees to it that the others are watched over.
    #[inline(always)]
    pub fn stop_waiting(&self, interest: Interest) {
        if self.has_sleepers.load(Relaxed) {
            let _ = self.withdraw_waker(interest, None);
        }
    }

    /// `has_fired` is the answer of a reactor that has been given the [`Relay`].
    #[cold]
    fn withdraw_waker(&self, interest: Interest, has_fired: Option<bool>) -> Result<()> {
        let mut core = self.enter()?;
        core.is_primed &= has_fired != Some(true);
        let own = match interest {
            Interest::Request(request) => core.sleepers.remove(request),
            Interest::Anything => None,
        };
        self.note_sleepers(&core);
        let has_others = !core.sleepers.is_empty();
        let has_news = has_others && !core.prime();
        let wakers = if has_news { core.concerned_sleepers() } else { Wakers::default() };
        drop((core, own));
        if has_news || (has_others && has_fired.is_none()) {
            self.hand_over();
        }
        drop(wakers);
        Ok(())
    }
}
