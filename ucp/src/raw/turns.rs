//! Calls besides progress that must not overlap another thread's callback.
//!
//! UCX runs callbacks under its worker's lock, and its clients rely on that: two never overlap, and
//! none is still running once the call that removed it has returned.

use super::delivery::{Delivering, NOBODY};
use super::hooks::as_callback;
use super::worker::Core;
use super::{Outcome, Request, Started, Worker};
use ucs::{Result, lock::Guard, out_of_line};

impl Worker {
    /// Whether progress is to begin no further callback, since a call is waiting for its turn.
    pub(super) fn must_give_way(&self, core: &Core) -> bool {
        core.awaiting_turn > 0 && self.deliverer() == NOBODY
    }

    /// Locks the worker while no other thread is in a callback. That is no turn, so threads that
    /// poll by this do not keep progress from delivering.
    pub(super) fn enter_between_callbacks(&self) -> Result<Guard<'_, Core>> {
        let mut core = self.enter()?;
        core.awaiting_turn += 1;
        while self.is_shared() && !self.may_deliver() {
            drop(core);
            std::thread::yield_now();
            core = self.enter()?;
        }
        core.awaiting_turn -= 1;
        Ok(core)
    }

    /// Returns once the callback that another thread is in, if any, has.
    pub fn outlast_callback(&self) {
        drop(self.enter_between_callbacks());
    }

    /// Whether completing `request` could overlap another thread's callback with its own.
    #[inline(always)]
    pub(super) fn needs_turn_for(&self, request: Request) -> bool {
        self.is_shared() && request.has_callback()
    }

    /// Runs `call`, which may run the callback of `request`, while no other thread is in one.
    ///
    /// # Safety
    /// The request must be the caller's.
    #[inline(always)]
    pub unsafe fn in_turn_for<T>(&self, request: Request, call: impl FnOnce() -> T) -> T {
        if !self.needs_turn_for(request) {
            return call();
        }
        out_of_line(|| {
            let _turn = self.enter_between_callbacks().map(|_locked| Delivering::join(self));
            as_callback(call)
        })
    }

    /// Blocks until every request that the engine has let go of reads as complete.
    pub fn await_deliveries(&self) {
        if let Ok(marker) = self.request() {
            // SAFETY: the marker is this call's.
            unsafe { self.finish(self.in_turn(Started::Finished(marker, Outcome::default()))) };
        }
    }
}
