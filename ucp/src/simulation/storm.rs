//! One seed draws the settings and a storm of operations, closes, cuts and kills. Then the faults
//! stop: every request must end, every byte must agree with the model, and nothing may be left
//! behind. `SEEDS=7` or `SEEDS=0..100000` chooses the seeds.

use super::{PATIENCE, model::Model, node::Node};
use crate::{Settings, Worker};
use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, poll};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

/// What the workers run on. The defaults are for real time, where the async thread takes part.
pub trait Ground {
    /// How long a storm now and then pauses, lest it be over before a connection has been made.
    const LULL: Option<Duration> = Some(Duration::from_millis(1));
    /// For one stage of a storm. Where time is simulated, these show a stall sooner than the clock.
    const MOST_ROUNDS: u64 = u64::MAX;
    const MOST_WAITS: u64 = u64::MAX;

    fn draw(seed: u64, random: &mut Rng, settings: &mut Settings) -> Self;

    fn worker(&mut self, settings: &Settings, random: &mut Rng) -> Worker;

    /// Whether an access that is refused may fail its whole endpoint.
    fn is_refusal_fatal(&self) -> bool;

    /// Causes a fault at one worker or between two, and says whether that may lose anything.
    fn shake(&mut self, _workers: (u64, u64), _random: &mut Rng) -> bool {
        false
    }

    /// Cuts a worker off, as its death would, unless that cannot be done within a process.
    fn kill(&mut self, _worker: u64) -> bool {
        false
    }

    /// Lets a worker end while no other is given a turn.
    fn make_way_for(&mut self, _worker: u64) {}

    /// Follows each step of the storm.
    fn tick(&mut self) {}

    /// Comes before each turn of a worker, where it may stand in for the async thread.
    fn serve(&mut self, _worker: &Worker) {}

    /// Follows the last step.
    fn heal(&mut self) {}

    /// Whether something is known to be on its way.
    fn is_astir(&self) -> bool {
        false
    }

    /// Whether a connection is known to be left.
    fn has_connections(&self) -> bool {
        false
    }

    /// Lets time pass while nobody has anything to do. A wake-up that is lost uses up the patience.
    fn wait(&mut self, nodes: &[Node], may_sleep: bool) {
        if !may_sleep {
            std::thread::yield_now();
        } else if nodes.iter().all(|node| node.worker.arm().unwrap()) {
            let watch = |node| PollFd::new(node, PollFlags::IN);
            let mut descriptors = Vec::from_iter(nodes.iter().map(|it| watch(&it.worker)));
            _ = poll(&mut descriptors, PATIENCE.try_into().ok().as_ref());
        }
    }
}

/// Draws the protocols' settings, and a ground's `own`.
pub fn choose_settings(random: &mut Rng, settings: &mut Settings, own: &[(&str, &[&str])]) {
    let common: [(&str, &[&str]); 5] = [
        ("COALESCE", &["y", "y", "n", "auto"]),
        ("RNDV_THRESH", &["auto", "auto", "0", "100", "inf"]),
        ("RNDV_SCHEME", &["auto", "get_zcopy", "am"]),
        ("UNEXPECTED_BUDGET", &["1", "100K", "32M"]),
        ("CLOSE_TIMEOUT", &["30s"]),
    ];
    for &(name, values) in common.iter().chain(own) {
        settings.set(name, random.choice(values).unwrap()).unwrap();
    }
}

/// Runs a storm for each of `SEEDS`, or else for so many.
pub fn run_storms<G: Ground>(count: u64) {
    let seeds = std::env::var("SEEDS").map_or(0..count, |seeds| match seeds.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => seeds.parse().map(|seed: u64| seed..seed + 1).unwrap(),
    });
    ucs::log::set_level(ucs::log::Level::Error);
    for seed in seeds {
        let mut storm = Storm::<G>::new(seed);
        if catch_unwind(AssertUnwindSafe(|| storm.run())).is_err() {
            storm.nodes.iter().for_each(|node| print!("{}", node.worker.dump()));
            // Ending these workers would wait in real time.
            std::mem::forget(storm);
            panic!("repeat this failure with SEEDS={seed}");
        }
    }
}

struct Storm<G> {
    random: Rng,
    settings: Settings,
    nodes: Vec<Node>,
    model: Model,
    ground: G,
}

impl<G: Ground> Storm<G> {
    fn new(seed: u64) -> Self {
        let (mut random, mut settings) = (Rng::with_seed(seed), Settings::default());
        let ground = G::draw(seed, &mut random, &mut settings);
        let mut model = Model::default();
        model.is_refusal_fatal = ground.is_refusal_fatal();
        Self { random, settings, nodes: Vec::new(), model, ground }
    }

    fn run(&mut self) {
        self.rage();
        self.ground.heal();
        let may_sleep = self.random.bool();
        self.settle(may_sleep, |it| {
            it.model.missed_message().is_none()
                && it.nodes.iter().all(|node| node.has_finished_sending(&it.model))
        });
        self.nodes.iter_mut().for_each(|node| node.wrap_up(&mut self.model));
        self.settle(may_sleep, |it| it.nodes.iter().all(Node::is_idle));
        self.model.audit();
        self.nodes.iter_mut().for_each(|node| node.close_all(&mut self.model));
        let is_bare = |node: &Node| node.is_idle() && node.holds_nothing();
        // Nothing tells a sleeper that an endpoint has been freed.
        self.settle(false, |it| !it.ground.has_connections() && it.nodes.iter().all(is_bare));
    }

    fn start_node(&mut self) {
        let worker = self.ground.worker(&self.settings, &mut self.random);
        self.nodes.push(Node::new(worker, self.random.fork(), &mut self.model));
    }

    fn rage(&mut self) {
        (0..self.random.usize(2..=4)).for_each(|_| self.start_node());
        let faults = if self.random.bool() { 0 } else { self.random.u32(1..12) };
        let (haste, lulls) = (self.random.u8(1..8), self.random.u8(..24));
        for _ in 0..self.random.usize(20..400) {
            let [one, other] = [(); 2].map(|()| self.random.usize(..self.nodes.len()));
            if self.random.u32(..500) < faults {
                self.strike(one, other);
            } else if let Some(lull) = G::LULL.filter(|_| self.random.u8(..) < lulls) {
                let start = Instant::now();
                self.drive(false, |_, _| false, |_| start.elapsed() > lull);
            } else if self.random.u8(..8) == 0 {
                // As the async thread would, had the owner been away for longer.
                self.nodes[one].worker.raw().poll_undelivered();
            } else if self.random.u8(..8) < haste {
                let peer = self.nodes[other].worker.clone();
                self.nodes[one].act(&peer, &mut self.model);
            } else {
                (0..self.random.usize(1..12)).for_each(|_| _ = self.turn(one));
            }
            self.ground.tick();
        }
    }

    fn strike(&mut self, one: usize, other: usize) {
        let (worker, peer) = (self.nodes[one].id(), self.nodes[other].id());
        match self.random.u8(..8) {
            0..3 if self.ground.shake((worker, peer), &mut self.random) => {
                return self.model.disturb(worker, peer);
            }
            0..3 => return,
            3..5 => return self.nodes[one].abort_one(&mut self.model),
            5..7 if self.ground.kill(worker) => _ = self.model.killed.insert(worker),
            _ => {}
        }
        self.ground.make_way_for(worker);
        self.nodes.swap_remove(one).exit(&mut self.model);
        self.start_node();
    }

    fn turn(&mut self, one: usize) -> bool {
        self.ground.serve(&self.nodes[one].worker);
        self.nodes[one].turn(&mut self.model)
    }

    /// Gives all nodes turns until neither those nor their `chore` find anything to do, and `is_done`.
    #[track_caller]
    fn drive(
        &mut self,
        may_sleep: bool,
        chore: impl Fn(&mut Node, &mut Model) -> bool,
        is_done: impl Fn(&Self) -> bool,
    ) {
        let (start, mut rounds, mut waits) = (Instant::now(), 0, 0);
        while rounds < G::MOST_ROUNDS && waits < G::MOST_WAITS && start.elapsed() < PATIENCE {
            rounds += 1;
            let mut is_busy = self.ground.is_astir();
            for one in 0..self.nodes.len() {
                is_busy |= self.turn(one) | chore(&mut self.nodes[one], &mut self.model);
            }
            if is_busy || self.ground.is_astir() {
                continue;
            } else if is_done(self) {
                return;
            }
            self.ground.wait(&self.nodes, may_sleep);
            waits += 1;
        }
        let missed = self.model.missed_message();
        panic!("stalled after {rounds} rounds and {waits} waits, missing {missed:x?}");
    }

    /// Drives the nodes while they receive whatever comes.
    #[track_caller]
    fn settle(&mut self, may_sleep: bool, is_done: impl Fn(&Self) -> bool) {
        self.drive(may_sleep, Node::take_everything, is_done);
    }
}
