//! How often progress asks epoll about the quiet sockets.
//!
//! Asking every time would slow the hot ones and the other transports. But a program that computes
//! or yields between its calls would wait long for an eighth one, and can spare the time.

use std::time::{Duration, Instant};

/// After this many empty answers, only one poll in [`SPACING`] asks.
const EAGER: u32 = 32;
const SPACING: u32 = 8;
/// Polls that lie further apart all ask.
const SPARSE: Duration = Duration::from_micros(2);

pub struct Glances {
    empty: u32,
    /// When the clock was last read, and the polls since.
    lap: (Instant, u32),
}

impl Glances {
    pub fn new(now: Instant) -> Self {
        Self { empty: 0, lap: (now, 0) }
    }

    /// Has the next polls ask, since more may come.
    pub fn hurry(&mut self) {
        self.empty = 0;
    }

    /// Counts a poll, and says whether it is to ask.
    #[inline]
    pub fn is_due(&mut self, clock: impl FnOnce() -> Instant) -> bool {
        (self.empty, self.lap.1) = (self.empty.wrapping_add(1), self.lap.1.saturating_add(1));
        if self.empty < EAGER || !self.empty.is_multiple_of(SPACING) {
            return self.empty < EAGER;
        }
        let now = clock();
        let (start, polls) = std::mem::replace(&mut self.lap, (now, 0));
        if now > start + SPARSE * polls {
            self.hurry();
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_polls_in_quick_succession_are_passed_over() {
        let mut now = Instant::now();
        let mut glances = Glances::new(now);
        for (nanoseconds, expected) in [(500, 100), (5000, 800), (500, 100)] {
            let mut poll = |_: &u32| {
                now += Duration::from_nanos(nanoseconds);
                glances.is_due(|| now)
            };
            (0..80).for_each(|settling| _ = poll(&settling));
            assert_eq!((0..800).filter(poll).count(), expected, "{nanoseconds} ns apart");
        }
    }
}
