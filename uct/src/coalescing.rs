//! Whether a short send may wait for company.
//!
//! A burst that shares a system call or a doorbell is many times quicker. But what waits leaves only
//! at the next progress, and a program may compute first. Nothing in a send tells which it will do,
//! so a transport keeps a balance of what waiting saves and costs, or would have.

use std::time::{Duration, Instant};
use ucs::settings::Values;

/// The bounds of what a send is taken to save by sharing. System calls are slow in some sandboxes.
const LEAST_SAVING: Duration = Duration::from_micros(2);
const MOST_SAVING: Duration = Duration::from_micros(20);
/// So many followers make a *short* burst.
const FEW: u32 = 8;
/// A burst counts for no more than so many, or one would pay for any delay of the others.
const MANY: u32 = 128;
/// The async thread ends a longer wait.
const LONGEST_WAIT: Duration = Duration::from_millis(2);

/// In nanoseconds.
#[derive(Clone, Copy, Default)]
struct Balance(i64);

impl Balance {
    /// One preemption must not use it up.
    const MOST: i64 = 2 * LONGEST_WAIT.as_nanos() as i64;

    fn enter(&mut self, saved: Duration, wait: Duration) {
        let [saved, lost] = [saved, wait.min(LONGEST_WAIT)].map(|it| it.as_nanos() as i64);
        self.0 = (self.0 + saved - lost).clamp(-Self::MOST, Self::MOST);
    }
}

#[derive(Clone, Copy)]
pub struct Coalescing {
    /// The sends since the last progress that have waited, or could have.
    followers: u32,
    /// How many of those do not.
    unbatched: u32,
    is_adaptive: bool,
    /// The average time of a follower that does not wait, and whether the next departure is one's.
    saving: Duration,
    is_sample: bool,
    /// A program may have windows, and also send a few messages before it computes.
    short_bursts: Balance,
    long_bursts: Balance,
    /// The program's own time since the first follower, up to `since`.
    waited: Duration,
    since: Instant,
}

impl Coalescing {
    pub fn new(settings: &Values) -> Self {
        let (followers, is_sample, short_bursts, long_bursts, waited) = Default::default();
        let unbatched = if settings.coalesce.0 == Some(true) { 0 } else { u32::MAX };
        let (is_adaptive, saving, since) =
            (settings.coalesce.0.is_none(), LEAST_SAVING, Instant::now());
        Self {
            followers,
            unbatched,
            is_adaptive,
            saving,
            is_sample,
            short_bursts,
            long_bursts,
            waited,
            since,
        }
    }

    /// Counts a short send that follows another since the last progress, and says whether it is to wait.
    #[inline]
    pub fn defers(&mut self) -> bool {
        if self.followers == 0 {
            self.since = Instant::now();
        }
        self.note_joining();
        self.is_sample = self.followers <= self.unbatched;
        !self.is_sample
    }

    /// Counts one that has joined others that wait.
    #[inline(always)]
    pub fn note_joining(&mut self) {
        self.followers = self.followers.wrapping_add(1);
    }

    /// Comes before a system call or a doorbell amid a burst, whose time is not the program's.
    #[inline]
    pub fn pause(&mut self) {
        if self.followers > 0 {
            let lap = self.lap();
            self.waited += lap;
        }
    }

    /// Comes after that.
    #[inline]
    pub fn resume(&mut self) {
        if self.followers > 0 {
            let took = self.lap().clamp(LEAST_SAVING, MOST_SAVING);
            if std::mem::take(&mut self.is_sample) {
                self.saving = (7 * self.saving + took) / 8;
            }
        }
    }

    fn lap(&mut self) -> Duration {
        let before = std::mem::replace(&mut self.since, Instant::now());
        self.since - before
    }

    /// At a progress or a flush.
    #[inline(always)]
    pub fn end_burst(&mut self) {
        if self.followers > 0 {
            self.settle();
        }
    }

    #[cold]
    fn settle(&mut self) {
        self.pause();
        let (followers, wait) =
            (std::mem::take(&mut self.followers), std::mem::take(&mut self.waited));
        self.learn(followers, wait);
    }

    fn learn(&mut self, followers: u32, wait: Duration) {
        if followers <= FEW {
            self.short_bursts.enter(self.saving * followers, wait);
        } else {
            // The time that so many take to join is no wait of the last ones'.
            let wait = wait.saturating_sub(self.saving * followers.saturating_sub(MANY));
            self.long_bursts.enter(self.saving * followers.min(MANY), wait);
            // Short ones may never come again.
            self.short_bursts.enter(LEAST_SAVING, Duration::ZERO);
        }
        if self.is_adaptive {
            // Once one waits, the rest join it unasked.
            self.unbatched = match (self.short_bursts.0, self.long_bursts.0) {
                (1.., 0..) => 0,
                (_, 1..) => FEW,
                _ => u32::MAX,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AT_ONCE: Duration = Duration::from_micros(1);
    const AFTER_COMPUTING: Duration = Duration::from_millis(20);

    fn coalescing(setting: &str) -> Coalescing {
        Coalescing::new(ucs::Settings::default().set("COALESCE", setting).unwrap().values())
    }

    /// How many sends of each burst wait. Each has its followers, and the time until the next progress.
    fn waiting(setting: &str, bursts: &[(u32, Duration)]) -> Vec<usize> {
        let mut coalescing = coalescing(setting);
        let play = |&(followers, wait): &(u32, Duration)| {
            coalescing.followers = 0;
            let waited = (0..followers).filter(|_| coalescing.defers()).count();
            coalescing.learn(followers, wait);
            waited
        };
        bursts.iter().map(play).collect()
    }

    #[test]
    fn windows_wait_from_the_second_on_and_outlast_a_preemption() {
        let mut windows = [(63, AT_ONCE); 50];
        windows[40].1 = AFTER_COMPUTING;
        assert_eq!(waiting("auto", &windows), [vec![0], vec![63; 49]].concat());
    }

    #[test]
    fn a_few_sends_before_computing_do_not_wait_even_among_windows() {
        let step = [(2, Duration::from_micros(100)), (7, AT_ONCE), (5000, AT_ONCE)];
        assert_eq!(waiting("auto", &step.repeat(20))[3..], [0, 0, 4992].repeat(19));
    }

    #[test]
    fn nor_do_many() {
        let step = [(20, AFTER_COMPUTING), (7, AT_ONCE), (5000, AT_ONCE)];
        assert_eq!(waiting("auto", &step.repeat(20)), [0; 60]);
    }

    #[test]
    fn a_change_of_habit_is_followed_unless_the_setting_is_fixed() {
        let phases = [&[(63, AT_ONCE); 100][..], &[(63, AFTER_COMPUTING); 4]].concat();
        let endings = ["auto", "y", "n"].map(|setting| waiting(setting, &phases).split_off(100));
        assert_eq!(endings, [[63, 63, 63, 0], [63; 4], [0; 4]]);
    }

    #[test]
    fn a_longer_wait_is_worth_it_where_sends_are_slow() {
        let mut coalescing = coalescing("auto");
        for _ in 0..63 {
            assert!(!coalescing.defers());
            coalescing.since -= MOST_SAVING;
            coalescing.resume();
        }
        coalescing.learn(63, 63 * MOST_SAVING / 2);
        assert!(coalescing.defers());
    }

    #[test]
    fn a_later_send_does_not_make_up_for_the_wait_before_it() {
        let mut coalescing = coalescing("auto");
        (0..3).for_each(|_| _ = coalescing.defers());
        coalescing.since -= AFTER_COMPUTING;
        coalescing.pause();
        coalescing.resume();
        coalescing.end_burst();
        assert!(!coalescing.defers());
    }
}
