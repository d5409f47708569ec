//! When to poll from the timer.
//!
//! Calls and data share one completion queue. Watching it for calls would wake the async thread
//! for every message, and some providers have nothing to watch, so `service` polls instead.

use std::time::Duration;

/// The async thread rounds a pause up to a millisecond, so the first three are that long.
const SHORTEST: Duration = Duration::from_micros(250);
/// The longest pause while something waits that no descriptor will announce.
const ATTENTIVE: Duration = Duration::from_millis(8);
/// The longest that a caller or a probe waits for a worker that nobody drives.
const LONGEST: Duration = Duration::from_millis(50);

/// Pauses that start short after work, and double while there is none.
#[derive(Debug, Default)]
pub struct Pace {
    pause: Duration,
    /// Progress has run since the last service, so the timer need not hurry.
    driven: bool,
    /// Someone sleeps, and only the timer can wake them.
    relied_on: bool,
}

impl Pace {
    #[inline]
    pub fn progressed(&mut self, work: usize) {
        self.driven = true;
        if work > 0 {
            (self.relied_on, self.pause) = (false, Duration::ZERO);
        }
    }

    /// The pause before the first poll on behalf of a sleeper.
    pub fn relied_on(&mut self) -> Duration {
        (self.relied_on, self.driven) = (true, false);
        self.pause.clamp(SHORTEST, ATTENTIVE)
    }

    /// The pause after a service. If `stalled`, something must be offered again.
    pub fn serviced(&mut self, work: usize, stalled: bool) -> Duration {
        let driven = std::mem::take(&mut self.driven) && !self.relied_on;
        let longest = if self.relied_on || stalled { ATTENTIVE } else { LONGEST };
        self.pause = if work > 0 { SHORTEST } else { (self.pause * 2).clamp(SHORTEST, longest) };
        if driven { longest } else { self.pause }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled(pace: &mut Pace) -> Option<Duration> {
        (0..12).map(|_| pace.serviced(0, false)).last()
    }

    #[test]
    fn the_timer_hurries_only_for_a_worker_that_nobody_drives() {
        let mut pace = Pace::default();
        assert_eq!(settled(&mut pace), Some(LONGEST));
        assert_eq!(pace.serviced(1, false), SHORTEST);
        pace.progressed(1);
        assert_eq!(pace.serviced(1, false), LONGEST);
    }

    #[test]
    fn a_sleeper_is_served_soon_but_an_idle_one_does_not_spin() {
        let mut pace = Pace::default();
        assert_eq!(pace.relied_on(), SHORTEST);
        pace.progressed(0);
        assert_eq!(settled(&mut pace), Some(ATTENTIVE));
        assert_eq!(pace.relied_on(), ATTENTIVE);
    }
}
