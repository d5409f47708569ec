//! A worker reduced to a lock and two counts, served by the real async thread.
//! Computing stands in for the creation of a queue pair.

use crate::{Outcome, compute, time_creations};
use anyhow::Result;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};
use ucs::async_thread::{Cause, Channel, Client, Handle};
use ucs::lock::AdaptiveLock;

pub enum Lock {
    Spin(AtomicBool),
    Mutex(parking_lot::Mutex<()>),
    Adaptive(AdaptiveLock<()>),
}

impl Lock {
    pub fn each() -> [Self; 3] {
        let adaptive = Self::Adaptive(AdaptiveLock::biased(()));
        [Self::Spin(false.into()), Self::Mutex(().into()), adaptive]
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Spin(_) => "spinlock",
            Self::Mutex(_) => "parking_lot's mutex",
            Self::Adaptive(_) => "adaptive lock",
        }
    }

    fn hold(&self, work: impl FnOnce()) {
        match self {
            Self::Spin(held) => {
                while held.swap(true, Acquire) {
                    std::hint::spin_loop();
                }
                work();
                held.store(false, Release);
            }
            Self::Mutex(mutex) => under(mutex.lock(), work),
            Self::Adaptive(lock) => under(lock.lock(), work),
        }
    }
}

fn under<Guard>(_guard: Guard, work: impl FnOnce()) {
    work();
}

#[derive(Clone, Copy)]
pub struct SetUp {
    pub cost: Duration,
    /// UCX holds the worker's lock throughout. Ferrule takes it only to record the result.
    pub locked: bool,
}

struct Worker {
    lock: Lock,
    set_up: SetUp,
    /// Each byte is a connection request.
    requests: UnixStream,
    created: AtomicUsize,
    accepted: AtomicUsize,
}

impl Client for Worker {
    fn turn(&self, now: Instant, _: Cause) -> Option<Instant> {
        (&self.requests).read_exact(&mut [0]).ok()?;
        let SetUp { cost, locked } = self.set_up;
        compute(if locked { Duration::ZERO } else { cost });
        self.lock.hold(|| {
            compute(if locked { cost } else { Duration::ZERO });
            self.accepted.fetch_add(1, Relaxed);
        });
        Some(now)
    }
}

pub fn run(lock: Lock, set_up: SetUp, storm_cpu: usize, length: Duration) -> Result<Outcome> {
    let (requests, mut callers) = UnixStream::pair()?;
    requests.set_nonblocking(true)?;
    let worker = Arc::new(Worker { lock, set_up, requests, created: 0.into(), accepted: 0.into() });
    let seat = Handle::new()?;
    seat.serve(Arc::<Worker>::downgrade(&worker));
    seat.watch(worker.requests.as_fd(), Channel::Control)?;
    // It ends when the worker's end of the socket closes.
    thread::spawn(move || -> Result<()> {
        ferrule_perf::pin(storm_cpu)?;
        loop {
            callers.write_all(&[0])?;
        }
    });

    let create = || _ = worker.created.fetch_add(1, Relaxed);
    let times = time_creations(length, || {
        match &worker.lock {
            // SAFETY: only this thread locks as the owner, and the guard ends with the call.
            Lock::Adaptive(lock) => under(unsafe { lock.lock_as_owner() }, create),
            other => other.hold(create),
        }
        Ok(())
    })?;
    Ok(Outcome { times, accepted: worker.accepted.load(Relaxed) })
}
