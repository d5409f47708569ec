//! The search for the quickest way, which turns on the processor, the distance between the cores
//! and the application.
//!
//! A trial times each eager way, and then ever less patience. Too much costs only itself, but too
//! little loses all the gain, and the least that keeps a rhythm going cannot start one. So it takes
//! a step more than the best, and times that against the best eager way once more, lest luck choose it.

use super::{LONGEST_TRIP, STRETCH, WINS, Way};
use std::time::Duration;

/// A way is timed twice for this many messages, since an interrupt may spoil once.
const HALF_ROUND: u16 = 24;
/// Eager ways whose times are within this factor are level, and then the first of them wins.
const LEVEL: f32 = 1.02;
/// Patience must gain this much.
const WORTH_A_WAIT: f32 = 1.03;
/// A pace that differs by this factor from the trial's shows that something has changed.
const CHANGED: f32 = 1.15;
/// Patience is tried in steps of this part of an eager round trip.
const STEP: u32 = 16;
const MOST_STEPS: u32 = 6;
/// In stretches. The first rests are short, as the first trials meet cold caches.
const RESTS: [u16; 2] = [4, 64];

#[derive(Clone, Copy)]
pub struct Pace {
    /// From one lone message to the next.
    pub trip: Duration,
    /// For what the peer sent, which includes what did not come alone.
    pub nanos_a_byte: f32,
}

#[derive(Clone, Copy)]
enum Stage {
    /// With its place in [`WINS`].
    Eager(usize),
    /// With its steps.
    Patient(u32),
    EagerAgain,
    PatientAgain,
    /// With the stretches that have passed, and how many of the last had another pace.
    Rest(u16, u16),
}

#[derive(Clone, Copy)]
struct Timed {
    way: Way,
    pace: Pace,
}

impl Timed {
    const UNTRIED: Self =
        Self { way: Way::FIRST, pace: Pace { trip: Duration::ZERO, nanos_a_byte: f32::INFINITY } };

    fn beats(self, other: Self, factor: f32) -> bool {
        factor * self.pace.nanos_a_byte < other.pace.nanos_a_byte
    }

    fn improve(&mut self, other: Self, factor: f32) {
        if other.beats(*self, factor) {
            *self = other;
        }
    }
}

pub struct Search {
    stage: Stage,
    /// The way in use, with its pace in the first half of its round or, at rest, in the trial.
    current: Timed,
    is_halfway: bool,
    eager: Timed,
    patient: Timed,
    rest: u16,
}

impl Default for Search {
    fn default() -> Self {
        let [current, eager, patient] = [Timed::UNTRIED; 3];
        Self { stage: Stage::Eager(0), current, is_halfway: false, eager, patient, rest: RESTS[0] }
    }
}

impl Search {
    pub fn way(&self) -> Way {
        self.current.way
    }

    /// For how many messages to use it.
    pub fn stretch(&self) -> u16 {
        if let Stage::Rest(..) = self.stage { STRETCH } else { HALF_ROUND }
    }

    /// Takes how that went.
    pub fn record(&mut self, pace: Pace) {
        let timed = Timed { pace, ..self.current };
        if let Stage::Rest(passed, odd) = self.stage {
            let is_odd = timed.beats(self.current, CHANGED) || self.current.beats(timed, CHANGED);
            return self.go_on_resting(passed + 1, if is_odd { odd + 1 } else { 0 });
        }
        self.current.improve(timed, 1.0);
        self.is_halfway = !self.is_halfway;
        if !self.is_halfway {
            self.end_round();
        }
    }

    fn go_on_resting(&mut self, passed: u16, odd: u16) {
        // Patience that no longer fits does harm, where eagerness only misses a gain.
        let tolerated = if self.way().patience.is_zero() { 8 } else { 2 };
        self.stage = Stage::Rest(passed, odd);
        if passed >= self.rest || odd >= tolerated {
            *self = Self { rest: RESTS[1].min(2 * self.rest), ..Self::default() };
        }
    }

    fn end_round(&mut self) {
        match self.stage {
            Stage::Eager(_) | Stage::EagerAgain => self.eager.improve(self.current, LEVEL),
            Stage::Patient(_) => self.patient.improve(self.current, 1.0),
            _ => self.patient = self.current,
        }
        let step = self.eager.pace.trip.min(LONGEST_TRIP) / STEP;
        let patient = |patience| Way { patience, ..Way::FIRST };
        let pays = self.patient.beats(self.eager, WORTH_A_WAIT);
        let (stage, way) = match self.stage {
            Stage::Eager(nth) if nth + 1 < WINS.len() => {
                (Stage::Eager(nth + 1), Way { win: WINS[nth + 1], ..Way::FIRST })
            }
            Stage::Eager(_) if self.eager.pace.trip <= LONGEST_TRIP => {
                (Stage::Patient(MOST_STEPS), patient(step * MOST_STEPS))
            }
            Stage::Patient(steps @ 2..) => (Stage::Patient(steps - 1), patient(step * (steps - 1))),
            Stage::Patient(_) if pays => (Stage::EagerAgain, self.eager.way),
            Stage::EagerAgain => (Stage::PatientAgain, patient(self.patient.way.patience + step)),
            _ => {
                self.current = if pays { self.patient } else { self.eager };
                return self.stage = Stage::Rest(0, 0);
            }
        };
        (self.stage, self.current) = (stage, Timed { way, ..Timed::UNTRIED });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The round trips of a made-up ping-pong, in nanoseconds.
    #[derive(Clone, Copy, Debug)]
    struct Conditions {
        eager: [u64; 3],
        /// With less patience than `due`, and else what the patience adds to.
        hasty: u64,
        due: u64,
        patient: u64,
    }

    const FAR: Conditions =
        Conditions { eager: [610, 560, 530], hasty: 900, due: 30, patient: 260 };
    const NEAR: Conditions =
        Conditions { eager: [260, 205, 280], hasty: 270, due: 25, patient: 140 };
    const LONG: Conditions = Conditions { eager: [1240; 3], hasty: 1200, due: 150, patient: 780 };
    const HOPELESS: Conditions = Conditions { patient: 600, ..FAR };

    impl Conditions {
        fn trip(self, way: Way) -> u64 {
            match way.patience.as_nanos() as u64 {
                0 => self.eager[way.win as usize],
                patience if patience < self.due => self.hasty,
                patience => self.patient + patience,
            }
        }

        /// The mean trip of many, but for the interrupts that hold them up.
        fn play(self, search: &mut Search, random: &mut fastrand::Rng, messages: u64) -> u64 {
            let (mut count, mut total) = (0, 0);
            while count < messages {
                let (trip, stretch) = (self.trip(search.way()), u64::from(search.stretch()));
                let interrupts = (0..stretch).filter(|_| random.u16(..2000) == 0).count() as u64;
                let seen = trip + interrupts * 10_000 / stretch;
                search.record(Pace { trip: Duration::from_nanos(seen), nanos_a_byte: seen as f32 });
                (count, total) = (count + stretch, total + trip * stretch);
            }
            total / count
        }
    }

    #[test]
    fn about_the_quickest_way_is_found_as_conditions_change() {
        for seed in 0..10 {
            let (mut search, mut random) = (Search::default(), fastrand::Rng::with_seed(seed));
            for phase in [FAR, NEAR, LONG, HOPELESS, FAR] {
                phase.play(&mut search, &mut random, 70_000);
                let best = phase.eager.into_iter().fold(phase.patient + phase.due, u64::min);
                let mean = phase.play(&mut search, &mut random, 100_000);
                assert!(mean < best * 12 / 10, "seed {seed}: {mean} ns under {phase:?}");
            }
        }
    }

    #[test]
    fn slow_exchanges_never_wait() {
        let mut search = Search::default();
        for _ in 0..1000 {
            search.record(Pace { trip: 2 * LONGEST_TRIP, nanos_a_byte: 1.0 });
            assert!(search.way().patience.is_zero());
        }
    }
}
