//! The [storm](super::storm) on the simulated network, where a seed also draws the weather, and
//! repeats everything. Time leaps only while nothing else can happen.

use super::node::Node;
use super::storm::{Ground, choose_settings, run_storms};
use crate::{Settings, Worker};
use fastrand::Rng;
use std::time::{Duration, Instant};
use uct::sim::{Network, Weather};

struct Simulation {
    network: Network,
    now: Instant,
}

impl Ground for Simulation {
    const LULL: Option<Duration> = None;
    const MOST_ROUNDS: u64 = 200_000;
    const MOST_WAITS: u64 = 200;

    fn draw(_: u64, random: &mut Rng, settings: &mut Settings) -> Self {
        let own: [(&str, &[&str]); 3] =
            [("NIC_ATOMICS", &["n", "y"]), ("CLOSE_TIMEOUT", &["1000s"]), ("YIELD", &["n"])];
        choose_settings(random, settings, &own);
        let network = Network::new(random.u64(..), Weather::draw(random));
        Self { network, now: Instant::now() }
    }

    fn worker(&mut self, settings: &Settings, random: &mut Rng) -> Worker {
        Worker::simulated(&self.network, settings, random.u32(1..))
    }

    fn is_refusal_fatal(&self) -> bool {
        false
    }

    fn shake(&mut self, (one, other): (u64, u64), _: &mut Rng) -> bool {
        self.network.cut(one, other);
        true
    }

    fn kill(&mut self, worker: u64) -> bool {
        self.network.kill(worker);
        true
    }

    fn make_way_for(&mut self, worker: u64) {
        self.network.make_way_for(worker);
    }

    fn tick(&mut self) {
        self.now += Duration::from_micros(100);
    }

    fn serve(&mut self, worker: &Worker) {
        worker.raw().service(self.now);
    }

    fn heal(&mut self) {
        self.network.heal();
    }

    fn is_astir(&self) -> bool {
        !self.network.is_still()
    }

    fn has_connections(&self) -> bool {
        self.network.open_ends() > 0
    }

    fn wait(&mut self, _: &[Node], _may_sleep: bool) {
        self.now += Duration::from_secs(1);
    }
}

#[test]
fn every_request_ends_and_every_byte_agrees_with_the_model() {
    run_storms::<Simulation>(400);
}
