//! When a polling loop should give its core away.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// Decides after how many empty polls to yield, from what earlier yields did.
///
/// A yield that returns at once had nobody to yield to, so the next comes later. One that returns
/// soon ran another poller, so the next comes sooner. One that returns late ran a thread that
/// computes through its whole time slice. That held our messages up, and may have made the peer
/// wait long enough to yield in turn, so patience then grows until it outlasts a slice.
#[derive(Clone, Copy, Debug)]
pub struct Pacer {
    empty_polls: u32,
    patience: u32,
    yields: u8,
}

/// An answer comes within this many polls, even through a network, and a pause would delay it.
const EAGER_POLLS: u32 = 1024;
const LEAST_PATIENCE: u32 = 2;
/// Tried now and then, since the poller that we keep yielding to may not be whom we wait for.
const TRIAL_PATIENCE: u32 = 512;
const MOST_PATIENCE: u32 = 4096;
const PATIENCE_BESIDE_A_HOG: u32 = 256 << 10;
const TIME_SLICE: Duration = Duration::from_micros(500);

impl Pacer {
    /// One that has yet to yield.
    pub const NEW: Self = Self { empty_polls: 0, patience: MOST_PATIENCE, yields: 0 };

    /// Whether the last poll was empty. After a yield it is not known.
    #[inline(always)]
    pub fn is_waiting(&self) -> bool {
        self.empty_polls > 0
    }

    /// Records a poll that was not empty.
    #[inline(always)]
    pub fn found_work(&mut self) -> Rest {
        self.empty_polls = 0;
        Rest::None
    }

    /// Records that a wait begins, as if a poll had been empty.
    #[inline(always)]
    pub fn begin_waiting(&mut self) {
        self.empty_polls |= 1;
    }

    /// Records an empty poll.
    #[inline(always)]
    pub fn found_nothing(&mut self) -> Rest {
        self.empty_polls += 1;
        if self.empty_polls > self.patience {
            self.empty_polls = 0;
            return Rest::Yield;
        }
        if self.empty_polls > EAGER_POLLS { Rest::Pause } else { Rest::None }
    }

    /// Learns from a yield.
    pub fn learn(&mut self, yielded: Yielded) {
        self.yields = self.yields.wrapping_add(1);
        self.patience = match yielded {
            Yielded::ToPoller if self.yields == 0 => TRIAL_PATIENCE,
            Yielded::ToPoller => (self.patience.min(MOST_PATIENCE) / 8).max(LEAST_PATIENCE),
            Yielded::ToNobody => (self.patience * 2).min(self.patience.max(MOST_PATIENCE)),
            Yielded::ToHog => (self.patience * 2).min(PATIENCE_BESIDE_A_HOG),
        };
    }
}

/// A wait that is too short for the clock, or for the spin-loop hint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spin(u16);

impl Spin {
    /// No wait.
    pub const NONE: Self = Self(0);

    /// One of about `length`, which must be well under ten microseconds.
    pub fn of(length: Duration) -> Self {
        const SAMPLE: Spin = Spin(2048);
        static SAMPLE_TAKES: LazyLock<Duration> = LazyLock::new(|| {
            let time = |_| {
                let start = Instant::now();
                SAMPLE.wait();
                start.elapsed()
            };
            (0..4).map(time).min().unwrap_or_default()
        });
        match length.is_zero() {
            true => Self::NONE,
            false => Self((length.div_duration_f32(*SAMPLE_TAKES) * f32::from(SAMPLE.0)) as u16),
        }
    }

    /// Waits.
    #[inline(never)]
    pub fn wait(self) {
        (0..self.0).for_each(|turn| _ = std::hint::black_box(turn));
    }
}

/// What to do after an empty poll, with no lock held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    /// Go straight on.
    None,
    /// Give the spin-loop hint.
    Pause,
    /// Call [`yield_core`].
    Yield,
}

/// Who got the core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Yielded {
    /// No other thread wanted it.
    ToNobody,
    /// A thread that soon gave it back.
    ToPoller,
    /// A thread that kept it.
    ToHog,
}

/// Offers the core to another thread. Call it with no lock held.
#[cold]
pub fn yield_core() -> Yielded {
    // Two context switches and the other thread's polls take longer than this.
    const BARE_YIELD: Duration = Duration::from_nanos(1200);
    // So does a bare yield, where system calls are slow. The kernel can tell the two apart, but
    // asking costs as much again, so once it has confirmed a switch this many go unchecked.
    const TRUSTED_YIELDS: u8 = 31;
    thread_local!(static TRUSTED: Cell<u8> = const { Cell::new(0) });
    let trusted = TRUSTED.get().checked_sub(1);
    let before = if trusted.is_none() { preemptions() } else { None };
    let start = Instant::now();
    std::thread::yield_now();
    let away = start.elapsed();
    if away < BARE_YIELD || (before.is_some() && preemptions() == before) {
        TRUSTED.set(0);
        return Yielded::ToNobody;
    }
    TRUSTED.set(trusted.unwrap_or(TRUSTED_YIELDS));
    if away < TIME_SLICE { Yielded::ToPoller } else { Yielded::ToHog }
}

/// How often this thread has lost its core while it could run, if the kernel keeps count.
fn preemptions() -> Option<libc::c_long> {
    // SAFETY: the structure is plain data, and stays zero if the call is refused.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    };
    (usage.ru_nivcsw + usage.ru_nvcsw > 0).then_some(usage.ru_nivcsw)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn polls_before_a_yield(pacer: &mut Pacer) -> u32 {
        (0..).find(|_| pacer.found_nothing() == Rest::Yield).unwrap()
    }

    #[test]
    fn patience_follows_who_shares_the_core() {
        let mut pacer = Pacer::NEW;
        (0..4).for_each(|_| pacer.learn(Yielded::ToPoller));
        assert_eq!(polls_before_a_yield(&mut pacer), LEAST_PATIENCE);
        (0..12).for_each(|_| pacer.learn(Yielded::ToNobody));
        assert_eq!(polls_before_a_yield(&mut pacer), MOST_PATIENCE);
        (0..12).for_each(|_| pacer.learn(Yielded::ToHog));
        assert_eq!(polls_before_a_yield(&mut pacer), PATIENCE_BESIDE_A_HOG);
    }

    #[test]
    fn an_impatient_poller_tries_waiting_again() {
        let mut pacer = Pacer::NEW;
        (0..256).for_each(|_| pacer.learn(Yielded::ToPoller));
        assert_eq!(polls_before_a_yield(&mut pacer), TRIAL_PATIENCE);
    }

    #[test]
    fn a_busy_loop_never_yields() {
        let mut pacer = Pacer::NEW;
        for _ in 0..1000 {
            assert!((0..100).all(|_| pacer.found_nothing() != Rest::Yield));
            pacer.found_work();
        }
    }
}
