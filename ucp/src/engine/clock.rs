//! A coarse clock that dates waiting operations for the price of a load.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

/// Milliseconds since the worker began, as last told by the async thread.
pub struct Clock {
    start: Instant,
    millis: AtomicU64,
}

impl Default for Clock {
    fn default() -> Self {
        Self { start: Instant::now(), millis: AtomicU64::new(0) }
    }
}

impl Clock {
    /// A short date, which wraps after 49 days.
    #[inline(always)]
    pub fn now(&self) -> u32 {
        self.millis() as u32
    }

    #[inline(always)]
    pub fn millis(&self) -> u64 {
        self.millis.load(Relaxed)
    }

    /// It never goes back, though two threads tell it the time.
    pub fn advance(&self, now: Instant) {
        self.millis
            .fetch_max(now.saturating_duration_since(self.start).as_millis() as u64, Relaxed);
    }

    pub fn seconds_since(&self, then: u32) -> f64 {
        f64::from(self.now().wrapping_sub(then)) / 1e3
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn an_age_of_weeks_is_right_across_the_wrap() {
        const DAY: u32 = 86_400;
        let clock = Clock::default();
        let on_day =
            |day: u32| clock.advance(clock.start + Duration::from_secs((day * DAY).into()));
        on_day(30);
        let then = clock.now();
        [70, 69].into_iter().for_each(on_day);
        assert_eq!(clock.seconds_since(then), f64::from(40 * DAY));
    }
}
