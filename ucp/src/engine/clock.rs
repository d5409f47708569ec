//! A coarse clock that dates waiting operations for the price of a load.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

/// Milliseconds since the worker began, as last told by the async thread.
pub struct Clock {
    start: Instant,
    millis: AtomicU32,
}

impl Default for Clock {
    fn default() -> Self {
        Self { start: Instant::now(), millis: AtomicU32::new(0) }
    }
}

impl Clock {
    #[inline(always)]
    pub fn now(&self) -> u32 {
        self.millis.load(Relaxed)
    }

    pub fn advance(&self, now: Instant) {
        self.millis.store(now.saturating_duration_since(self.start).as_millis() as u32, Relaxed);
    }

    pub fn seconds_since(&self, then: u32) -> f64 {
        f64::from((self.now().wrapping_sub(then) as i32).max(0)) / 1e3
    }
}
