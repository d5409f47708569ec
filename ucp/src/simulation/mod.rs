//! Whole workers on the simulated network, checked against a model.
//!
//! One seed draws the weather, the settings and a storm of operations, closes, cuts and kills.
//! Then the network heals: every request must end, every byte must agree with the model, and
//! nothing may be left behind. `SEEDS=7` or `SEEDS=0..100000` chooses the seeds.

mod deadlines;
mod live;
mod model;
mod node;
mod pieces;
mod reports;
mod verbs;
mod wireup;

use crate::{Settings, Worker};
use model::Model;
use node::Node;
use std::time::{Duration, Instant};
use uct::sim::{Network, Weather};

/// More rounds than any storm takes to settle.
const LIVELOCK: usize = 200_000;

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

/// Draws the protocols' settings for a storm, and its `own`.
fn choose_settings(random: &mut fastrand::Rng, settings: &mut Settings, own: &[(&str, &[&str])]) {
    let common: [(&str, &[&str]); 4] = [
        ("RNDV_THRESH", &["auto", "auto", "0", "100", "inf"]),
        ("RNDV_SCHEME", &["auto", "get_zcopy", "am"]),
        ("UNEXPECTED_BUDGET", &["1", "100K", "32M"]),
        ("CLOSE_TIMEOUT", &["30s"]),
    ];
    for &(name, values) in common.iter().chain(own) {
        settings.set(name, random.choice(values).unwrap()).unwrap();
    }
}

struct Simulation {
    random: fastrand::Rng,
    network: Network,
    settings: Settings,
    nodes: Vec<Node>,
    model: Model,
    now: Instant,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (weather, mut settings) = (Weather::draw(&mut random), Settings::default());
        let own: [(&str, &[&str]); 3] =
            [("NIC_ATOMICS", &["n", "y"]), ("CLOSE_TIMEOUT", &["1000s"]), ("YIELD", &["n"])];
        choose_settings(&mut random, &mut settings, &own);
        let network = Network::new(random.u64(..), weather);
        let (nodes, model, now) = (Vec::new(), Model::default(), Instant::now());
        Self { random, network, settings, nodes, model, now }
    }

    fn start_node(&mut self) {
        let worker = Worker::simulated(&self.network, &self.settings, self.random.u32(1..));
        self.nodes.push(Node::new(worker, self.random.fork(), &mut self.model));
    }

    fn storm(&mut self) {
        (0..self.random.usize(2..=4)).for_each(|_| self.start_node());
        let faults = if self.random.bool() { 0 } else { self.random.u32(1..8) };
        let haste = self.random.u8(1..8);
        for _ in 0..self.random.usize(20..400) {
            let [one, other] = [(); 2].map(|()| self.random.usize(..self.nodes.len()));
            self.now += Duration::from_micros(100);
            if self.random.u32(..500) < faults {
                self.strike(one, other);
            } else if self.random.u8(..8) < haste {
                let peer = self.nodes[other].worker.clone();
                self.nodes[one].act(&peer, &mut self.model);
            } else {
                for _ in 0..self.random.usize(1..12) {
                    self.nodes[one].worker.raw().service(self.now);
                    self.nodes[one].turn(&mut self.model);
                }
            }
        }
    }

    fn strike(&mut self, one: usize, other: usize) {
        let ids = (self.nodes[one].id(), self.nodes[other].id());
        match self.random.u8(..4) {
            0 => {
                self.model.disturb(ids.0, ids.1);
                return self.network.cut(ids.0, ids.1);
            }
            1 => return self.nodes[one].abort_one(&mut self.model),
            2 => {
                self.model.killed.insert(ids.0);
                self.network.kill(ids.0);
            }
            _ => {}
        }
        self.network.make_way_for(ids.0);
        self.nodes.swap_remove(one).exit(&mut self.model);
        self.start_node();
    }

    /// Runs until `is_done`. Time leaps only while nothing else can happen.
    fn settle(&mut self, is_done: impl Fn(&Self) -> bool) {
        let mut leaps = 0;
        for _ in 0..LIVELOCK {
            let mut is_busy = !self.network.is_still();
            for node in &mut self.nodes {
                is_busy |= node.take_everything(&mut self.model);
                node.worker.raw().service(self.now);
                is_busy |= node.turn(&mut self.model);
            }
            if is_busy || !self.network.is_still() {
                continue;
            } else if is_done(self) {
                return;
            }
            leaps += 1;
            self.now += Duration::from_secs(1);
            assert!(leaps < 200, "deadlock");
        }
        panic!("livelock");
    }

    fn run(&mut self) {
        self.storm();
        self.network.heal();
        self.settle(|it| it.nodes.iter().all(|node| node.has_finished_sending(&it.model)));
        self.nodes.iter_mut().for_each(|node| node.wrap_up(&mut self.model));
        self.settle(|it| it.nodes.iter().all(Node::is_idle));
        self.model.audit();
        self.nodes.iter_mut().for_each(|node| node.close_all(&mut self.model));
        let is_bare = |node: &Node| node.is_idle() && node.holds_nothing();
        self.settle(|it| it.network.open_ends() == 0 && it.nodes.iter().all(is_bare));
    }
}

/// Makes and runs a storm for each of `SEEDS`, or else for so many.
fn for_each_seed<S>(count: u64, new: fn(u64) -> S, run: fn(&mut S), nodes: fn(&S) -> &[Node]) {
    let seeds = std::env::var("SEEDS").map_or(0..count, |seeds| match seeds.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => seeds.parse().map(|seed: u64| seed..seed + 1).unwrap(),
    });
    ucs::log::set_level(ucs::log::Level::Error);
    for seed in seeds {
        let mut storm = new(seed);
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(&mut storm))).is_err() {
            nodes(&storm).iter().for_each(|node| print!("{}", node.worker.dump()));
            // Ending these workers would wait in real time.
            std::mem::forget(storm);
            panic!("repeat this failure with SEEDS={seed}");
        }
    }
}

#[test]
fn every_request_ends_and_every_byte_agrees_with_the_model() {
    for_each_seed(400, Simulation::new, Simulation::run, |it| &it.nodes);
}
