//! Polling for a moment before a sleep that the program has asked for.
//!
//! Two workers that answer each other and sleep at once each wait for the other's waking, every
//! time. But where messages are rare, or the peer needs this core, polling is only a waste.

use super::Worker;
use std::time::{Duration, Instant};
use ucs::Result;

/// It outlasts a peer's waking.
const LINGER: Duration = Duration::from_micros(100);
/// After it has been in vain it is left out for ever more sleeps, up to so many.
const LONGEST_PAUSE: u16 = 1023;

#[derive(Default)]
pub struct Lingering {
    pause: u16,
    pause_left: u16,
}

impl Lingering {
    fn is_due(&mut self) -> bool {
        self.pause_left.checked_sub(1).map(|left| self.pause_left = left).is_none()
    }

    fn learn(&mut self, has_paid: bool) {
        self.pause = if has_paid { self.pause / 2 } else { LONGEST_PAUSE.min(2 * self.pause + 1) };
        self.pause_left = if has_paid { 0 } else { self.pause };
    }
}

impl Worker {
    /// Polls, and delivers nothing, until progress has something to do or it is time to sleep.
    pub(super) fn linger(&self, timeout: Option<Duration>) -> Result<()> {
        let is_brief = timeout.is_some_and(|timeout| timeout <= LINGER);
        if is_brief || self.is_shared() || !self.enter()?.lingering.is_due() {
            return Ok(());
        }
        let start = Instant::now();
        loop {
            let mut core = self.enter()?;
            core.is_primed = false;
            core.has_news |= core.engine.poll_undelivered() > 0;
            let has_paid = core.has_news || !core.engine.state.hub.events.is_empty();
            if has_paid || start.elapsed() > LINGER {
                core.lingering.learn(has_paid);
                return Ok(());
            } else if self.alarm.is_signalled() {
                return Ok(());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_becomes_rare_while_it_is_in_vain_and_returns_when_it_pays() {
        let mut lingering = Lingering::default();
        let mut of_many_sleeps = |has_paid| {
            (0..10_000)
                .filter(|_| lingering.is_due().then(|| lingering.learn(has_paid)).is_some())
                .count()
        };
        assert!(of_many_sleeps(false) < 20);
        assert!(of_many_sleeps(true) >= 10_000 - usize::from(LONGEST_PAUSE));
    }
}
