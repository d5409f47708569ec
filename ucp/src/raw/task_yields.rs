//! When a waiting task yields to its executor, instead of sleeping or of going on.
//!
//! Threads may lose each other's updates here, which only shifts a yield.

use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::Relaxed};
use std::task::Waker;

/// How often the task that was served last yields to its executor before it sleeps. That outlasts a peer's
/// waking, so that two that answer each other stay awake.
const YIELDS: u32 = 256;
/// Yielding only delays a peer that needs this very core. So after it has failed, it is left out
/// for ever more operations, up to so many.
const LONGEST_PAUSE: u32 = 2047;
/// A task whose peer always answers within the spin would otherwise keep its thread for good.
const WAITS_PER_TURN: u32 = 16;

#[derive(Default)]
pub struct TaskYields {
    /// The task that last got what it waited for, and the yields that it has left.
    last_served: AtomicPtr<()>,
    left: AtomicU32,
    pause: AtomicU32,
    pause_left: AtomicU32,
    waits: AtomicU32,
}

impl TaskYields {
    /// Counts a wait that a spin has ended. Others give the thread up, and if they counted, a task
    /// that polls many futures would wake itself in each pass.
    pub fn note_spin(&self) {
        self.waits.store(self.waits.load(Relaxed) + 1, Relaxed);
    }

    /// Whether the thread's other tasks are due. If so, the next turn begins.
    pub fn is_turn_over(&self) -> bool {
        let next_turn = |waits| (waits >= WAITS_PER_TURN).then_some(0);
        self.waits.fetch_update(Relaxed, Relaxed, next_turn).is_ok()
    }

    /// Whether `task` may yield once more before it sleeps.
    pub fn take(&self, task: &Waker) -> bool {
        self.last_served.load(Relaxed).cast_const() == task.data()
            && self.left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }

    pub fn note_served(&self, task: &Waker) {
        let pause = self.pause.load(Relaxed);
        let (pause, pause_left) = match (self.pause_left.load(Relaxed), self.left.load(Relaxed)) {
            (0, YIELDS) => (pause, 0),
            (0, 0) => ((2 * pause + 1).min(LONGEST_PAUSE), pause),
            (0, _) => (pause / 2, 0),
            (pause_left, _) => (pause, pause_left - 1),
        };
        self.pause.store(pause, Relaxed);
        self.pause_left.store(pause_left, Relaxed);
        self.last_served.store(task.data().cast_mut(), Relaxed);
        self.left.store(if pause_left == 0 { YIELDS } else { 0 }, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yields_become_rare_while_they_fail_and_return_when_they_pay() {
        let (yields, task) = (TaskYields::default(), Waker::noop());
        // Of 10,000 waits that each need so many yields, those that get any.
        let yielding = |needed: u32| {
            let wait = |_: &u32| {
                let taken = (0..needed).take_while(|_| yields.take(task)).count();
                yields.note_served(task);
                taken > 0
            };
            (0..10_000).filter(wait).count() as u32
        };
        assert!(yielding(YIELDS + 1) < 20);
        assert!(yielding(5) >= 10_000 - LONGEST_PAUSE);
        assert_eq!(yielding(5), 10_000);
    }
}
