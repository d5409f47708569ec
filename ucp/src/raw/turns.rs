//! Calls besides progress that must not overlap another thread's callback.
//!
//! UCX runs callbacks under its worker's lock, and its clients rely on that: two never overlap, and
//! none is still running once the call that removed it has returned.

use super::delivery::{Delivering, NOBODY};
use super::hooks::as_callback;
use super::worker::Core;
use super::{Outcome, Request, Started, Worker};
use ucs::out_of_line;

impl Worker {
    /// Whether progress is to begin no further callback, since a call is waiting for its turn.
    pub(super) fn must_give_way(&self, core: &Core) -> bool {
        core.awaiting_turn > 0 && self.deliverer() == NOBODY
    }

    /// `None` in a forked child.
    fn await_turn(&self) -> Option<Delivering<'_>> {
        let mut core = self.enter().ok()?;
        core.awaiting_turn += 1;
        while !self.may_deliver() {
            drop(core);
            std::thread::yield_now();
            core = self.enter().ok()?;
        }
        core.awaiting_turn -= 1;
        Some(Delivering::join(self))
    }

    /// Returns once the callback that another thread is in, if any, has.
    pub fn outlast_callback(&self) {
        self.between_callbacks(|| ());
    }

    /// Runs `call` while no other thread is in a callback.
    pub fn between_callbacks<T>(&self, call: impl FnOnce() -> T) -> T {
        let _turn = self.is_shared().then(|| self.await_turn());
        call()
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
            let _turn = self.await_turn();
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
