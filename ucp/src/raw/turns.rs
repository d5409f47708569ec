//! Calls besides progress that must not overlap another thread's callback.
//!
//! UCX runs callbacks under its worker's lock, and its clients rely on that: two never overlap, and
//! none is still running once the call that removed it has returned.

use super::delivery::{Delivering, NOBODY};
use super::hooks::as_callback;
use super::worker::Core;
use super::{Outcome, Request, Started, Worker};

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
        Some(Delivering::begin(self))
    }

    /// Returns once the callback that another thread is in, if any, has.
    pub fn outlast_callback(&self) {
        if self.is_shared() {
            self.await_turn();
        }
    }

    /// Completes a request within this call, which may have to wait for another thread's callback.
    ///
    /// # Safety
    /// As for [`Request::complete`].
    pub(super) unsafe fn complete_now(&self, request: Request, outcome: Outcome) {
        // SAFETY: the caller's promise.
        let complete = || unsafe { request.complete(outcome) };
        if self.is_shared() && request.has_callback() {
            let _turn = self.await_turn();
            as_callback(complete);
        } else {
            complete();
        }
    }

    /// Completes a request within this call, or else by progress if another thread is in a callback.
    ///
    /// # Safety
    /// As for [`Request::complete`].
    #[inline(always)]
    pub unsafe fn complete_soon(&self, request: Request, outcome: Outcome) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.is_shared() && request.has_callback() {
                true => self.complete_if_free(request, outcome),
                false => request.complete(outcome),
            }
        }
    }

    #[inline(never)]
    unsafe fn complete_if_free(&self, request: Request, outcome: Outcome) {
        let core = self.enter().ok().filter(|_| self.may_deliver());
        let turn = core.map(|_held| Delivering::begin(self));
        let started = match turn {
            Some(_) => Started::Finished(request, outcome),
            None => self.complete_later(request, outcome),
        };
        if let Started::Finished(request, outcome) = started {
            // SAFETY: the caller's promise.
            as_callback(|| unsafe { request.complete(outcome) });
        }
    }

    /// Blocks until every request that the engine has let go of reads as complete.
    pub fn await_deliveries(&self) {
        if let Ok(marker) = self.request() {
            // SAFETY: the marker is this call's.
            unsafe { self.finish(self.in_turn(Started::Finished(marker, Outcome::default()))) };
        }
    }
}
