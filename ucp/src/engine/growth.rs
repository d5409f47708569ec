//! When the [budget](super::budget) grows.
//!
//! Programs rely on buffering, so one that takes nothing while senders are held may be waiting for
//! a message that is held. But it may as well be computing, or working in steps, or serving others
//! first, and for hours. Each of those is told by its pattern, and gets ever rarer growth.

use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(500);
const MOST_PATIENCE: u32 = 16;

/// What the application has done in a period, for the senders that are held.
#[derive(Clone, Copy, Default)]
pub struct Service {
    /// Whether it has taken any of their messages. The backlog alone may not show that, since they
    /// go on sending until their credit is spent.
    pub is_any_served: bool,
    /// The most periods for which it has taken none of one sender's.
    pub longest_neglect: u32,
}

pub struct Verdict {
    pub grows: bool,
    /// Whether the senders can count on an end to their wait.
    pub is_alive: bool,
}

/// How many periods come before growth.
struct Limits {
    /// Of taking nothing. It doubles when growth turns out to have been needless.
    patience: u32,
    /// Of taking only other senders' messages. It doubles with each such growth.
    forbearance: u32,
}

const FIRST: Limits = Limits { patience: 1, forbearance: 4 };

pub struct Growth {
    limits: Limits,
    /// The time and the backlog at the last look, while some are held.
    last_look: Option<(Instant, usize)>,
    /// The periods in a row in which nothing was taken.
    still: u32,
    /// Whether the backlog has not shrunk since the last growth.
    is_unproven: bool,
    /// The owner's count of calls, and since when that has stood still.
    absence: Option<(u32, Instant)>,
}

impl Growth {
    pub fn new() -> Self {
        Self { limits: FIRST, last_look: None, still: 0, is_unproven: false, absence: None }
    }

    /// Notes the owner's count of `calls` of progress, or with `None` that it sleeps on the worker.
    pub fn see_owner(&mut self, calls: Option<u32>, now: Instant) {
        if self.absence.map(|(before, _)| before) != calls {
            self.absence = calls.map(|calls| (calls, now));
        }
    }

    /// Forgets what it has learnt of the application.
    pub fn restart(&mut self) {
        (self.limits, self.is_unproven) = (FIRST, false);
    }

    /// Nobody is held any more. What they send next must not count as the backlog standing still.
    pub fn pause(&mut self) {
        (self.last_look, self.still) = (None, 0);
    }

    pub fn note_shrinking(&mut self) {
        if std::mem::take(&mut self.is_unproven) {
            self.limits.patience = MOST_PATIENCE.min(2 * self.limits.patience);
        }
    }

    /// Whether a period has ended. If none has begun, one does, with `backlog` bytes.
    pub fn is_due(&mut self, now: Instant, backlog: usize) -> bool {
        now >= self.last_look.get_or_insert((now, backlog)).0 + PERIOD
    }

    /// Ends a period, and begins the next.
    pub fn judge(&mut self, now: Instant, backlog: usize, service: Service) -> Verdict {
        let has_shrunk = self.last_look.replace((now, backlog)).is_some_and(|it| backlog < it.1);
        let away = self.absence.map_or(Duration::ZERO, |it| now.saturating_duration_since(it.1));
        if has_shrunk {
            self.note_shrinking();
        }
        let is_moving = has_shrunk || service.is_any_served;
        self.still = if is_moving { 0 } else { self.still.saturating_add(1) };
        let is_stuck = self.still >= self.limits.patience && PERIOD * self.still >= away / 2;
        let is_starving = is_moving && service.longest_neglect >= self.limits.forbearance;
        if is_stuck {
            (self.still, self.is_unproven) = (0, true);
        } else if is_starving {
            self.limits.forbearance = self.limits.forbearance.saturating_mul(2);
        }
        Verdict { grows: is_stuck || is_starving, is_alive: is_moving || away < PERIOD }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u32 = 7200;

    /// In how many of so many periods it grows. For each, `act` gives the owner's count of calls,
    /// whether it takes a message, and whether that is the sender's that has waited longest.
    fn steps(periods: u32, act: impl Fn(u32) -> (Option<u32>, bool, bool)) -> usize {
        let (mut growth, start, mut backlog, mut neglect) =
            (Growth::new(), Instant::now(), usize::MAX, 0);
        let grows = |&period: &u32| {
            let (now, (calls, takes, is_fair)) = (start + period * PERIOD, act(period));
            backlog -= usize::from(takes);
            neglect = if takes && is_fair { 0 } else { neglect + 1 };
            growth.see_owner(calls, now);
            let service = Service { is_any_served: takes, longest_neglect: neglect };
            let grows = growth.is_due(now, backlog) && growth.judge(now, backlog, service).grows;
            neglect *= u32::from(!grows);
            grows
        };
        (0..=periods).filter(grows).count()
    }

    #[test]
    fn an_owner_that_waits_gets_a_step_in_each_period() {
        assert_eq!(steps(20, |period| (Some(period), false, false)), 20);
        assert_eq!(steps(20, |_| (None, false, false)), 20);
    }

    #[test]
    fn an_owner_that_is_slow_gets_none() {
        assert_eq!(steps(HOUR, |period| (Some(period), true, true)), 0);
    }

    #[test]
    fn an_owner_that_computes_or_works_in_steps_or_serves_others_is_not_buried() {
        assert_eq!(steps(HOUR, |_| (Some(7), false, false)), 13);
        assert_eq!(steps(HOUR, |period| (Some(period), period % 3 == 0, true)), 3);
        assert_eq!(steps(HOUR, |period| (Some(period), true, false)), 10);
    }
}
