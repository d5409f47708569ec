//! Flushes, fences and closes.
//!
//! A flush or a close vouches for the operations before it, so it must not be seen to end before
//! they are. The engine may be through with them while their completions still wait to be
//! delivered, as after a turn of the async thread.

use super::worker::Core;
use super::{Id, Outcome, Prepare, Request, Started, Worker};
use crate::engine::{Engine, Event, Purpose, Waiter};
use std::sync::atomic::{Ordering::SeqCst, fence};
use ucs::Result;

/// An end waits behind more events without asking whose they are, since each one's callback may flush.
const MOST_SEARCHED: usize = 256;

impl Worker {
    /// Completes once the endpoint's earlier accesses are complete at the target and its earlier
    /// sends have left. If the endpoint is connecting, that waits for the connection.
    #[inline]
    pub fn flush(&self, endpoint: Id, prepare: impl Prepare) -> Result<Started> {
        let submit = |engine: &mut Engine, waiter| engine.flush(endpoint, waiter);
        let wait = |engine: &mut Engine, waiter| engine.flush_by_waiting(endpoint, waiter);
        let start = |request| match self.start_unqueued(endpoint, request, wait) {
            true => Started::Pending(request),
            false => self.start(endpoint, request, submit),
        };
        let is_own = |event: &Event| event.is_of(endpoint);
        self.flush_unless(|engine| engine.is_flushed(endpoint), is_own, prepare, start)
    }

    /// Flushes every endpoint.
    #[inline]
    pub fn flush_all(&self, prepare: impl Prepare) -> Result<Started> {
        self.flush_unless(
            |engine| !engine.has_unsettled(true),
            |event| event.request().is_some(),
            prepare,
            |request| {
                self.start(Id(0), request, |engine, _| {
                    engine.flush_all(request);
                    Ok(())
                })
            },
        )
    }

    /// Holds each endpoint's later operations until its earlier accesses are complete.
    pub fn fence(&self) -> Result<()> {
        fence(SeqCst);
        self.change(Engine::fence)
    }

    /// A [`fence`](Self::fence) that ends once the program's own stores can pass nothing either: to
    /// its regions, and if it `has_pointers` into its peers', to those. It also waits for a long queue.
    /// A flush still hears of failures.
    pub fn fence_for_stores(&self, has_pointers: bool) -> Result<Started> {
        fence(SeqCst);
        let endpoints = self.change(|engine| {
            let mut endpoints = engine.swamped();
            engine.fence();
            endpoints.append(&mut engine.passable_by_stores(has_pointers));
            endpoints
        })?;
        if endpoints.is_empty() {
            return Ok(Started::Done(0));
        }
        let request = self.request()?;
        Ok(self.start(Id(0), request, |engine, _| {
            engine.flush_for(Purpose::Fence, endpoints, request);
            Ok(())
        }))
    }

    /// Closes an endpoint, after flushing it or by `force`. Its id is void afterwards.
    ///
    /// A forced close waits only for what may concern its endpoint, since Mercury frees what it
    /// would need for a request.
    pub fn close(&self, endpoint: Id, force: bool, request: Request) -> Started {
        let is_own = |event: &Event| event.may_concern(endpoint);
        self.deferred_if(self.start_close(endpoint, force, request), |core| match force {
            true => !self.may_deliver() || self.would_overtake_any(core, is_own),
            false => self.would_overtake_own(core, is_own),
        })
    }

    /// The same, once the program has heard of the endpoint's failure. Mercury cannot reconnect if
    /// that gives it a request.
    pub fn close_failed(&self, endpoint: Id, force: bool, request: Request) -> Started {
        self.deferred_if(self.start_close(endpoint, force, request), |core| {
            self.would_overtake_any(core, |event| event.is_of(endpoint))
        })
    }

    fn start_close(&self, endpoint: Id, force: bool, request: Request) -> Started {
        self.start(endpoint, request, |engine, waiter| {
            engine.end_burst(endpoint);
            engine.state.release(endpoint, force, waiter);
            Ok(())
        })
    }

    /// Closes an endpoint in the background.
    pub fn close_detached(&self, endpoint: Id) {
        let _ = self.change(|engine| engine.state.release(endpoint, false, Waiter::Nobody));
    }

    #[inline(always)]
    fn flush_unless(
        &self,
        is_settled: impl FnOnce(&mut Engine) -> bool,
        is_own: impl Fn(&Event) -> bool + Copy,
        prepare: impl Prepare,
        start: impl FnOnce(Request) -> Started,
    ) -> Result<Started> {
        fence(SeqCst);
        let mut core = self.enter()?;
        core.alternation.note_wait();
        let must_wait = |core: &Core| self.would_overtake_own(core, is_own);
        let settled = is_settled(&mut core.engine).then(|| must_wait(&core));
        drop(core);
        Ok(match settled {
            Some(false) => Started::Done(0),
            Some(true) => self.complete_later(prepare()?, Outcome::default()),
            None => self.deferred_if(start(prepare()?), must_wait),
        })
    }

    /// Like [`would_overtake`](Self::would_overtake), but the events that an end vouches for count
    /// in a callback too. The program may free what their callbacks use.
    #[inline(always)]
    fn would_overtake_own(&self, core: &Core, is_own: impl Fn(&Event) -> bool) -> bool {
        let is_long = core.engine.state.hub.events.len() > MOST_SEARCHED;
        !self.has_delivered_all(core)
            && (self.would_overtake(core)
                || self.would_overtake_any(core, |event| is_long || is_own(event)))
    }

    /// None counts in a callback that is nested already, so that waits nest no deeper.
    #[inline(never)]
    fn would_overtake_any(&self, core: &Core, is_own: impl Fn(&Event) -> bool) -> bool {
        (self.would_overtake(core) || self.is_in_outermost_callback())
            && core.engine.state.hub.events.iter().any(is_own)
    }

    pub(super) fn must_wait_its_turn(&self) -> bool {
        self.enter().is_ok_and(|core| self.would_overtake(&core))
    }

    /// Puts an end that has come at once behind the events that are yet to be delivered.
    pub(super) fn in_turn(&self, started: Started) -> Started {
        self.deferred_if(started, |core| self.would_overtake(core))
    }

    #[inline(always)]
    fn deferred_if(&self, started: Started, must_wait: impl FnOnce(&Core) -> bool) -> Started {
        match started {
            Started::Finished(request, outcome) if self.enter().is_ok_and(|it| must_wait(&it)) => {
                self.complete_later(request, outcome)
            }
            _ => started,
        }
    }
}
