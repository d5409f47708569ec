//! Threads that wait without spinning.
//!
//! A worker's only thread sleeps on its descriptor. Those of a shared worker leave a waker,
//! as [tasks](super::tasks) do.

use super::worker::{Core, forked};
use super::{Interest, Outcome, Request, Started, Worker};
use rustix::event::PollFlags;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use ucs::Result;
use ucs::poller::{self, Signal};
use uct::Services;

/// How long a blocking call spins after it last found work.
const SPIN: Duration = Duration::from_micros(200);
const POLLS_PER_CLOCK_READ: u32 = 64;

/// Makes the worker's descriptor readable.
pub(super) struct Alarm {
    signal: Signal,
    /// Saves a system call when it is not raised.
    is_raised: AtomicBool,
    /// The application has signalled, and has not been told so by `arm`.
    is_signalled: AtomicBool,
    /// The application has ever armed or signalled, and so may poll the descriptor itself.
    is_heeded: AtomicBool,
}

impl Alarm {
    pub fn new(services: &Services) -> Result<Self> {
        let signal = Signal::new()?;
        services.data.add(&signal, 0, poller::Interest::IN)?;
        let (is_raised, is_signalled, is_heeded) = Default::default();
        Ok(Self { signal, is_raised, is_signalled, is_heeded })
    }

    pub fn raise(&self) {
        // Before, for a sleeper that wakes and takes this core; after, for a `lower` in between.
        self.is_raised.store(true, Release);
        self.signal.raise();
        self.is_raised.store(true, Release);
    }

    pub fn is_signalled(&self) -> bool {
        self.is_signalled.load(Relaxed)
    }

    fn lower(&self) {
        if self.is_raised.swap(false, Acquire) {
            self.signal.take();
        }
    }
}

struct Unpark(Thread);

impl Unpark {
    /// It is the same each time, so that waits which time out leave only one behind.
    fn waker() -> Waker {
        fn new() -> Waker {
            Waker::from(Arc::new(Unpark(thread::current())))
        }
        thread_local!(static WAKER: Waker = new());
        WAKER.try_with(Waker::clone).unwrap_or_else(|_| new())
    }
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Core {
    /// Arms the transports, unless there is something to report first.
    pub fn prime(&mut self) -> bool {
        if !self.has_news && self.engine.state.hub.events.is_empty() && !self.is_primed {
            self.engine.review_reliance(Instant::now, true);
            self.has_news = self.engine.arm() > 0;
        }
        self.is_primed = !self.has_news && self.engine.state.hub.events.is_empty();
        self.is_primed
    }
}

impl Worker {
    /// Becomes readable, once [armed](Self::arm), when progress has something to do.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.services.data.as_fd()
    }

    /// Prepares to sleep on the descriptor. False means: call progress instead, and try again.
    pub fn arm(&self) -> Result<bool> {
        self.alarm.is_heeded.store(true, Relaxed);
        Ok(self.arm_descriptor(true)? & !self.alarm.is_signalled.swap(false, AcqRel))
    }

    fn arm_descriptor(&self, is_for_program: bool) -> Result<bool> {
        let mut core = self.enter()?;
        // The descriptor may have fired since, and only arming clears it.
        core.is_primed = false;
        // Only the program could be waiting for its memory to change.
        core.has_news |= is_for_program && core.engine.has_been_put_to();
        let may_sleep = core.prime();
        // Another thread may have armed it before, and is owed a wake-up for what this has found.
        if may_sleep {
            self.alarm.lower();
        }
        core.is_armed = may_sleep || (core.is_armed && self.is_shared());
        core.is_owed_a_signal |= may_sleep && is_for_program;
        self.note_sleepers(&core);
        Ok(may_sleep)
    }

    /// The sleep of a blocking call. Its arming may use up a wake-up that the program has yet to see.
    fn sleep_on_descriptor(&self, timeout: Option<Duration>) -> Result<()> {
        if self.arm_descriptor(false)? {
            poller::wait_for(self.descriptor(), PollFlags::IN, timeout);
        }
        if self.alarm.is_heeded.load(Relaxed) {
            self.alarm.raise();
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn note_sleepers(&self, core: &Core) {
        let has_sleepers = !core.sleepers.is_empty() || (core.is_armed && self.is_shared());
        self.has_sleepers.store(has_sleepers, Relaxed);
    }

    /// Sleeps until progress has something to do, a signal comes, or `timeout` passes.
    /// Returns false only for the last.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        let start = Instant::now();
        self.linger(timeout)?;
        let is_woken = !self.arm()? || poller::wait_for(self.descriptor(), PollFlags::IN, timeout);
        // A plain store could land after the caller's next look at what a signal stands for.
        let is_woken = is_woken | self.alarm.is_signalled.swap(false, AcqRel);
        Ok(is_woken || timeout.is_none_or(|timeout| start.elapsed() < timeout))
    }

    /// Leaves a request that is [finished](Started::Finished) for progress to complete.
    pub fn complete_later(&self, request: Request, outcome: Outcome) -> Started {
        let Ok(mut core) = self.enter() else { return Started::Finished(request, outcome) };
        core.engine.state.hub.complete(crate::engine::Waiter::Request(request), outcome);
        core.is_primed = false;
        if std::mem::take(&mut core.is_armed) {
            self.alarm.raise();
        }
        Started::Pending(request)
    }

    /// Ends the current or the next [`wait`](Self::wait). Any thread may call this.
    pub fn signal(&self) {
        if self.generation.is_current() {
            self.alarm.is_heeded.store(true, Relaxed);
            self.alarm.is_signalled.store(true, Release);
            self.alarm.raise();
        }
    }

    /// Blocks until a request from the pool has ended, and releases it.
    ///
    /// # Safety
    /// The request must have been started on this worker, and be the caller's.
    #[inline(always)]
    pub unsafe fn finish(&self, started: Started) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe {
            match started {
                Started::Done(word) => Outcome { word, ..Outcome::default() },
                Started::Finished(request, outcome) => request.discard(outcome),
                Started::Pending(request) => {
                    if !self.has_sleepers.load(Relaxed)
                        && let Some(success) = request.take_now()
                    {
                        return success;
                    }
                    self.await_completion(request);
                    request.take_outcome().unwrap_or_else(|| forked().into())
                }
            }
        }
    }

    /// Returns without the request being complete only in a forked child.
    #[inline(never)]
    unsafe fn await_completion(&self, request: Request) {
        /// The request may have borrowed its buffer, so not even a waker's panic may leave early.
        struct Unwinding<'a>(&'a Worker, Request);
        impl Drop for Unwinding<'_> {
            fn drop(&mut self) {
                // SAFETY: the request is still the caller's.
                unsafe {
                    self.0.cancel(self.1);
                    self.0.finish(Started::Pending(self.1));
                }
            }
        }
        let guard = Unwinding(self, request);
        // SAFETY: the request is the caller's.
        let _ = self.block_until(Interest::Request(request), None, || unsafe { request.status() });
        std::mem::forget(guard);
    }

    /// Calls progress, and sleeps when that is idle, until `ready` gives a value or `timeout` passes.
    #[inline(always)]
    pub fn block_until<T>(
        &self,
        interest: Interest,
        timeout: Option<Duration>,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Result<Option<T>> {
        // Most waits are over before it is worth reading the clock.
        for _ in 0..if timeout.is_some() { 0 } else { POLLS_PER_CLOCK_READ } {
            if let Some(value) = ready() {
                self.stop_waiting(interest);
                return Ok(Some(value));
            }
            self.progress();
        }
        let mut value = None;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.block_for_long(interest, deadline, &mut || {
            value = ready();
            value.is_some()
        })?;
        self.stop_waiting(interest);
        Ok(value)
    }

    #[inline(never)]
    fn block_for_long(
        &self,
        interest: Interest,
        deadline: Option<Instant>,
        is_ready: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let (mut last_work, mut polls, mut waker) = (Instant::now(), 1, None);
        while !is_ready() {
            let mut work = 0;
            for _ in 0..std::mem::replace(&mut polls, POLLS_PER_CLOCK_READ) {
                work += self.progress();
                if is_ready() {
                    return Ok(());
                }
            }
            let now = Instant::now();
            let left = deadline.map(|deadline| deadline.saturating_duration_since(now));
            if left.is_some_and(|left| left.is_zero()) {
                break;
            } else if work > 0 {
                last_work = now;
            } else if now < last_work + SPIN {
                continue;
            } else if !self.is_shared() {
                self.sleep_on_descriptor(left)?;
            } else {
                let waker = waker.get_or_insert_with(Unpark::waker);
                let may_sleep = self.leave_waker(interest, waker, None)?;
                if is_ready() {
                    break;
                } else if may_sleep {
                    left.map_or_else(thread::park, thread::park_timeout);
                }
            }
        }
        Ok(())
    }
}
