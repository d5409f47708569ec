//! Back-pressure that never becomes deadlock.
//!
//! A sender spends credit on every message that the receiver might have to buffer. The receiver
//! returns it on arrival, unless it is buffering more than its budget, and much of that sender's.
//! Programs do rely on buffering, though, so a budget that holds senders while nothing is consumed
//! grows. It does so ever more slowly while the owner computes, since that is no deadlock, and may
//! last for hours.

use std::time::{Duration, Instant};
use ucs::{Result, error, headroom, log, slab::Id};

/// The credit with which each endpoint starts.
pub const WINDOW: i64 = 1 << 20;
/// Credit goes back in lumps of at least this much.
pub const LUMP: u64 = WINDOW as u64 / 4;
const GROWTH_PERIOD: Duration = Duration::from_millis(500);

/// What a message of `len` bytes costs, with the entry that would hold it.
#[inline(always)]
pub fn charge(len: usize) -> usize {
    len.saturating_add(96)
}

/// Whose a buffered message is. Endpoints share these, so that a message needs no lookup.
#[derive(Clone, Copy, Default)]
pub struct Account(u8);

impl From<Id> for Account {
    #[inline(always)]
    fn from(endpoint: Id) -> Self {
        Self(endpoint.index() as u8)
    }
}

pub struct Budget {
    pub used: usize,
    /// The part of that in each account. The rest is streams'.
    shares: Box<[usize; 256]>,
    pub limit: usize,
    configured: usize,
    /// The endpoints whose credit is being withheld.
    pub held: Vec<Id>,
    /// Whether some of their messages have been taken since the last look.
    pub has_served_held: bool,
    /// The time and the use at the last look, while some are held.
    last_look: Option<(Instant, usize)>,
    /// The owner's count of calls, and since when that has stood still.
    absence: Option<(u32, Instant)>,
    warned: bool,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        let (held, has_served_held, last_look, absence, warned) = Default::default();
        let shares = Box::new([0; _]);
        Self {
            used: 0,
            shares,
            limit,
            configured: limit,
            held,
            has_served_held,
            last_look,
            absence,
            warned,
        }
    }

    /// Notes the owner's count of `calls` of progress, or with `None` that it sleeps on the worker.
    pub fn see_owner(&mut self, calls: Option<u32>, now: Instant) {
        if self.absence.map(|(before, _)| before) != calls {
            self.absence = calls.map(|calls| (calls, now));
        }
    }

    #[inline(always)]
    pub fn is_exceeded(&self) -> bool {
        self.used > self.limit
    }

    /// Whether the held endpoints can have their credit.
    #[inline(always)]
    pub fn can_release(&self) -> bool {
        !self.held.is_empty() && !self.is_exceeded()
    }

    /// The held endpoints. What they send next must not count as the backlog standing still.
    pub fn release(&mut self) -> Vec<Id> {
        self.last_look = None;
        std::mem::take(&mut self.held)
    }

    pub fn share_of(&self, sender: Account) -> usize {
        self.shares[usize::from(sender.0)]
    }

    #[inline(always)]
    pub fn spend_for(&mut self, sender: Account, charge: usize) {
        self.shares[usize::from(sender.0)] += charge;
        self.used += charge;
    }

    #[inline(always)]
    pub fn refund_to(&mut self, sender: Account, charge: usize) {
        self.shares[usize::from(sender.0)] -= charge;
        self.refund(charge);
    }

    #[inline(always)]
    pub fn refund(&mut self, charge: usize) {
        self.used -= charge;
        if self.used == 0 {
            self.limit = self.configured;
        }
    }

    /// Fails if the process has no memory for the queues to double.
    pub fn check_headroom(&self) -> Result<()> {
        if self.used < WINDOW as usize || headroom::allows(self.used) {
            return Ok(());
        }
        let used = self.used >> 20;
        Err(error!(
            OutOfMemory,
            "no memory for more than {used} MiB of messages; receive them sooner"
        ))
    }

    /// Grows if senders have been held for a period in which the backlog did not shrink, and none
    /// of theirs was taken: they go on sending until their credit is spent. Returns whether a period
    /// has ended otherwise.
    pub fn review(&mut self, now: Instant) -> bool {
        let away = self.absence.map(|(_, since)| now.saturating_duration_since(since));
        let period = GROWTH_PERIOD.max(away.unwrap_or_default() / 2);
        match self.last_look {
            _ if self.held.is_empty() => self.last_look = None,
            Some((then, _)) if now < then + period => {}
            Some((_, used)) if self.used >= used && !self.has_served_held => {
                self.limit = self.used.saturating_add((self.used / 4).max(WINDOW as usize));
                self.last_look = Some((now, self.used));
                if !std::mem::replace(&mut self.warned, true) {
                    log!(
                        Warn,
                        "{} bytes of messages wait for receives, and their senders wait for room; \
                         buffering more. Post receives sooner, or raise FERRULE_UNEXPECTED_BUDGET",
                        self.used
                    );
                }
            }
            _ => {
                self.has_served_held = false;
                return self.last_look.replace((now, self.used)).is_some();
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sender_that_refills_what_is_taken_does_not_make_it_grow() {
        let (mut budget, start) = (Budget::new(8 << 20), Instant::now());
        for period in 0..10 {
            budget.used = 9 << 20;
            budget.held.push(Id(1));
            budget.review(start + period * GROWTH_PERIOD);
            budget.refund(2 << 20);
            assert_eq!((budget.limit, budget.release()), (8 << 20, vec![Id(1)]));
        }
    }

    #[test]
    fn an_owner_that_computes_for_an_hour_is_not_buried() {
        let mebibytes_after = |seconds: u32, calls: fn(u32) -> Option<u32>| {
            let (mut budget, start) = (Budget::new(32 << 20), Instant::now());
            for period in 0..2 * seconds {
                (budget.used, budget.held) = (budget.limit + 1, vec![Id(1)]);
                budget.see_owner(calls(period), start + period * GROWTH_PERIOD);
                budget.review(start + period * GROWTH_PERIOD);
            }
            budget.limit >> 20
        };
        assert!((500..700).contains(&mebibytes_after(3600, |_| Some(7))));
        assert!(mebibytes_after(10, Some) > 2000 && mebibytes_after(10, |_| None) > 2000);
    }

    #[test]
    fn grows_for_a_stuck_receiver_but_not_for_a_slow_one() {
        let (mut budget, start) = (Budget::new(8 << 20), Instant::now());
        budget.used = 9 << 20;
        budget.held.push(Id(1));
        for period in 0..10 {
            budget.refund(1000);
            budget.review(start + period * GROWTH_PERIOD);
            assert!(!budget.can_release());
        }
        budget.review(start + 10 * GROWTH_PERIOD);
        assert!(budget.can_release());
        budget.refund(budget.used);
        assert_eq!(budget.limit, 8 << 20);
    }
}
