//! A device that works beside the program, as a real one does.
//!
//! It reads a request's buffer some time after the post, and reports later still, perhaps after the
//! peer's answer has come.

use super::engine::Engine;
use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::{sync::Arc, time::Duration};

const TICK: Duration = Duration::from_micros(200);

/// What a queue pair has put off.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chore {
    /// The requests that it has been given.
    Run,
    /// Its oldest send completion.
    Report,
}

pub struct Lag {
    random: fastrand::Rng,
    chores: BTreeSet<(u32, Chore)>,
}

impl Lag {
    /// Has polls move `engine` on, and a thread too, since everybody may be asleep.
    pub fn start(engine: &Arc<Mutex<Engine>>, seed: u64) {
        engine.lock().lag =
            Some(Self { random: fastrand::Rng::with_seed(seed), chores: BTreeSet::new() });
        let engine = Arc::downgrade(engine);
        std::thread::spawn(move || {
            while engine.upgrade().map(|engine| engine.lock().tick()).is_some() {
                std::thread::sleep(TICK);
            }
        });
    }

    pub fn put_off(&mut self, pair: u32, chore: Chore) {
        self.chores.insert((pair, chore));
    }

    /// Some of the chores. Reports are the slower.
    pub fn take_due(&mut self) -> Vec<(u32, Chore)> {
        let is_due =
            |&(_, chore): &_| self.random.u8(..if chore == Chore::Run { 2 } else { 6 }) == 0;
        self.chores.extract_if(.., is_due).collect()
    }
}
