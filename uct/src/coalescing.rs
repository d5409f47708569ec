//! Whether a short send may wait for company.
//!
//! A burst that shares a system call or a doorbell is many times quicker. But what waits leaves only
//! at the next progress, and a program may compute first. Nothing in a send tells which it will do,
//! so a transport keeps a balance of what waiting saves and costs, or would have.

use std::time::{Duration, Instant};
use ucs::settings::Values;

/// What a send saves by sharing. It must exceed what one takes to join a burst, even under emulation.
const SAVING: Duration = Duration::from_micros(2);
/// The async thread ends a longer wait.
const LONGEST_WAIT: Duration = Duration::from_millis(2);
/// The bound of the balance, in nanoseconds. One preemption must not use it up.
const MOST: i64 = 2 * LONGEST_WAIT.as_nanos() as i64;

#[derive(Clone, Copy)]
pub struct Coalescing {
    /// The sends since the last progress that have waited, or could have.
    followers: u32,
    pays: bool,
    is_adaptive: bool,
    balance: i64,
    /// Since when they have, while there are any.
    since: Instant,
}

impl Coalescing {
    pub fn new(settings: &Values) -> Self {
        let (pays, is_adaptive) =
            (settings.coalesce.0 == Some(true), settings.coalesce.0.is_none());
        Self { followers: 0, pays, is_adaptive, balance: 0, since: Instant::now() }
    }

    /// Counts a short send that follows another since the last progress, and says whether it is to wait.
    #[inline]
    pub fn defers(&mut self) -> bool {
        if self.followers == 0 {
            self.since = Instant::now();
        }
        self.note_joining();
        self.pays
    }

    /// Counts one that has joined others that wait.
    #[inline(always)]
    pub fn note_joining(&mut self) {
        self.followers = self.followers.wrapping_add(1);
    }

    /// What had waited has left. The time that this took is not the program's.
    #[inline]
    pub fn note_departure(&mut self) {
        if self.followers > 0 {
            self.since = Instant::now();
        }
    }

    /// At a progress or a flush.
    #[inline(always)]
    pub fn end_burst(&mut self) {
        if self.followers > 0 {
            self.settle(self.since.elapsed());
        }
    }

    #[cold]
    fn settle(&mut self, wait: Duration) {
        // The last of them still needs a call of its own.
        let saved = SAVING * (std::mem::take(&mut self.followers) - 1);
        let gain = saved.as_nanos() as i64 - wait.min(LONGEST_WAIT).as_nanos() as i64;
        self.balance = (self.balance + gain).clamp(-MOST, MOST);
        if self.is_adaptive {
            self.pays = self.balance > 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AT_ONCE: Duration = Duration::from_micros(5);
    const AFTER_COMPUTING: Duration = Duration::from_millis(20);

    /// Which of these bursts wait. Each has its followers, and the time until the next progress.
    fn waiting(setting: &str, bursts: &[(u32, Duration)]) -> String {
        let mut settings = ucs::Settings::default();
        settings.set("COALESCE", setting).unwrap();
        let mut coalescing = Coalescing::new(settings.values());
        let play = |&(followers, wait): &(u32, Duration)| {
            let waited = (0..followers).filter(|_| coalescing.defers()).count();
            coalescing.settle(wait);
            if waited > 0 { 'y' } else { 'n' }
        };
        bursts.iter().map(play).collect()
    }

    #[test]
    fn windows_wait_from_the_second_on_and_outlast_a_preemption() {
        let mut windows = [(63, AT_ONCE); 50];
        windows[40].1 = AFTER_COMPUTING;
        assert_eq!(waiting("auto", &windows), format!("n{}", "y".repeat(49)));
    }

    #[test]
    fn sends_before_computing_do_not_wait_even_among_short_exchanges() {
        let steps = [(3, AFTER_COMPUTING), (7, AT_ONCE), (1, AT_ONCE)].repeat(20);
        assert_eq!(waiting("auto", &steps), "n".repeat(60));
    }

    #[test]
    fn a_change_of_habit_is_followed_unless_the_setting_is_fixed() {
        let phases = [[(5000, AT_ONCE); 3], [(63, AFTER_COMPUTING); 3]].repeat(2).concat();
        let outcomes = ["auto", "y", "n"].map(|setting| waiting(setting, &phases));
        assert_eq!(outcomes, ["nyyyyynyyyyy".into(), "y".repeat(12), "n".repeat(12)]);
    }
}
