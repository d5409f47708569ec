//! When and how to win the cache line for the answer to a lone message, found by trial.
//!
//! The peer is polling that line, and soon takes it back. An answer that is written before then
//! has had its way out for free, and one that just misses pays for a whole crossing more. That
//! turns on the processor, the distance between the cores and the application, and so is measured.

use super::ring::Win;
use std::time::Instant;

/// How many lone messages each way is tried for, and about how many lie between two trials.
const ROUND: u16 = 32;
const REST: u16 = 2048;
/// Ways whose times are within this factor are level, and then the first of them wins.
const LEVEL: f32 = 1.02;

const WAYS: [Win; 3] = [Win::HintAfter, Win::StoreAfter, Win::StoreBefore];

pub struct Answering {
    way: Win,
    /// The lone messages until the next review.
    left: u16,
    trial: Box<Trial>,
}

struct Trial {
    chosen: Win,
    /// It won the last trial, and is chosen if it wins the next too.
    contender: Option<Win>,
    /// When the running round began, and how far the ring had been read. `None` during a rest.
    began: Option<(Instant, u64)>,
    /// Nanoseconds for each byte of the ring, in each way's last round.
    paces: [f32; WAYS.len()],
}

impl Default for Answering {
    fn default() -> Self {
        let trial = Trial { chosen: WAYS[0], contender: None, began: None, paces: [0.0; _] };
        Self { way: trial.chosen, left: ROUND, trial: Box::new(trial) }
    }
}

impl Answering {
    #[inline(always)]
    pub fn way(&self) -> Win {
        self.way
    }

    /// Follows a lone message, with how far the ring has been read.
    #[inline(always)]
    pub fn count(&mut self, position: u64, now: impl FnOnce() -> Instant) {
        self.left -= 1;
        if self.left == 0 {
            self.review(position, now);
        }
    }

    #[cold]
    #[inline(never)]
    fn review(&mut self, position: u64, now: impl FnOnce() -> Instant) {
        let (trial, now) = (&mut *self.trial, now());
        (self.way, self.left) = match trial.began.replace((now, position)) {
            None => (WAYS[0], ROUND),
            Some((then, start)) => {
                let took = (now - then).as_nanos();
                trial.paces[self.way as usize] = took as f32 / (position - start) as f32;
                match WAYS.get(self.way as usize + 1) {
                    Some(&next) => (next, ROUND),
                    None if !trial.decide() => (WAYS[0], ROUND),
                    // Uneven rests keep the peer's trials from falling in step with ours.
                    None => (trial.chosen, REST + took as u16 % (REST / 2)),
                }
            }
        };
    }
}

impl Trial {
    /// Returns false if it takes another trial.
    fn decide(&mut self) -> bool {
        let least = self.paces.into_iter().fold(f32::INFINITY, f32::min);
        let winner = WAYS.into_iter().find(|&way| self.paces[way as usize] <= LEVEL * least);
        let winner = winner.filter(|&way| way != self.chosen);
        match (self.contender.take(), winner) {
            (None, Some(_)) => self.contender = winner,
            (Some(first), Some(second)) if first == second => self.chosen = second,
            _ => {}
        }
        self.began = self.began.filter(|_| self.contender.is_some());
        self.contender.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    /// A ping-pong in made-up time, which an interrupt now and then holds up.
    struct Play {
        answering: Answering,
        now: Instant,
        position: u64,
        random: fastrand::Rng,
    }

    impl Play {
        /// The part of 20,000 messages that went each way, if each takes so many nanoseconds.
        fn shares(&mut self, nanos: [u64; 3]) -> [f64; 3] {
            let mut shares = [0.0; 3];
            for _ in 0..20_000 {
                self.position += 64;
                let way = self.answering.way() as usize;
                let interrupt = if self.random.u16(..1000) == 0 { 20_000 } else { 0 };
                self.now += Duration::from_nanos(nanos[way] + interrupt);
                self.answering.count(self.position, || self.now);
                shares[way] += 1.0 / 20_000.0;
            }
            shares
        }
    }

    #[test]
    fn the_quickest_way_is_found_and_kept_until_another_is() {
        for seed in 0..20 {
            let (answering, random) = (Answering::default(), fastrand::Rng::with_seed(seed));
            let mut play = Play { answering, now: Instant::now(), position: 0, random };
            let phases =
                [([280; 3], 0), ([280, 255, 240], 2), ([140, 115, 165], 1), ([1, 2, 2], 0)];
            for (nanos, quickest) in phases {
                play.shares(nanos);
                let shares = play.shares(nanos);
                assert!(shares[quickest] > 0.95, "seed {seed}: {shares:?} for {nanos:?}");
            }
        }
    }
}
