//! Whole workers on simulated networks and devices, and random [storms](storm) of them.

mod absences;
mod deadlines;
mod fairness;
mod floods;
mod live;
mod model;
mod node;
mod pieces;
mod repeatable;
mod reports;
mod storm;
mod verbs;
mod wireup;

use crate::{Settings, Worker};
use std::time::{Duration, Instant};
use uct::sim::{Network, Weather};

/// Longer than anything takes that is not stuck.
const PATIENCE: Duration = Duration::from_secs(60);

/// Longer than any timeout.
const AGE: Duration = Duration::from_secs(1000);

fn pair(seed: u64, weather: Weather) -> [Worker; 2] {
    pair_on(&Network::new(seed, weather))
}

/// The first has the lower id, and so chooses between connections.
fn pair_on(network: &Network) -> [Worker; 2] {
    [1, 2].map(|id| Worker::simulated(network, &Settings::default(), id))
}

fn turns(workers: &[Worker], now: Instant) {
    (0..100).for_each(|_| workers.iter().for_each(|worker| _ = worker.turn(now)));
}
