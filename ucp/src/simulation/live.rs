//! The same storm in real time, on the transports that are shipped. The async thread takes part, so
//! a seed repeats the operations and the faults, but not their timing.

use super::{choose_settings, for_each_seed, model::Model, node::Node};
use crate::{Context, Settings, Worker};
use rustix::event::{PollFd, PollFlags, poll};
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(60);
const LULL: Duration = Duration::from_millis(1);

/// What the workers run on.
pub trait Ground {
    fn draw(seed: u64, random: &mut fastrand::Rng, settings: &mut Settings) -> Self;

    fn worker(&mut self, settings: &Settings, random: &mut fastrand::Rng) -> Worker;

    /// Whether a device does the accesses, and so a refused one may fail its endpoint.
    fn has_device(&self) -> bool;

    /// Causes a fault at a worker, of a kind that must lose nothing.
    fn shake(&mut self, _worker: u64, _random: &mut fastrand::Rng) {}

    /// Cuts a worker off, as its death would, unless that cannot be done within a process.
    fn kill(&mut self, _worker: u64) -> bool {
        false
    }
}

pub fn run_storms<G: Ground>(count: u64) {
    for_each_seed(count, Storm::<G>::new, Storm::run, |storm| &storm.nodes);
}

struct Storm<G> {
    random: fastrand::Rng,
    settings: Settings,
    nodes: Vec<Node>,
    model: Model,
    ground: G,
}

impl<G: Ground> Storm<G> {
    fn new(seed: u64) -> Self {
        let (mut random, mut settings) = (fastrand::Rng::with_seed(seed), Settings::default());
        let ground = G::draw(seed, &mut random, &mut settings);
        let mut model = Model::default();
        model.is_refusal_fatal = ground.has_device();
        Self { random, settings, nodes: Vec::new(), model, ground }
    }

    fn start_node(&mut self) {
        let worker = self.ground.worker(&self.settings, &mut self.random);
        self.nodes.push(Node::new(worker, self.random.fork(), &mut self.model));
    }

    fn storm(&mut self) {
        (0..self.random.usize(2..=4)).for_each(|_| self.start_node());
        let faults = if self.random.bool() { 0 } else { self.random.u32(1..12) };
        let (haste, lulls) = (self.random.u8(1..8), self.random.u8(..24));
        for _ in 0..self.random.usize(20..400) {
            let [one, other] = [(); 2].map(|()| self.random.usize(..self.nodes.len()));
            if self.random.u32(..500) < faults {
                self.strike(one);
            } else if self.random.u8(..) < lulls {
                // Or else the storm would be over before the async thread had made a connection.
                let start = Instant::now();
                self.drive(false, |_| start.elapsed() > LULL);
            } else if self.random.u8(..8) < haste {
                let peer = self.nodes[other].worker.clone();
                self.nodes[one].act(&peer, &mut self.model);
            } else {
                for _ in 0..self.random.usize(1..12) {
                    self.nodes[one].turn(&mut self.model);
                }
            }
        }
    }

    fn strike(&mut self, one: usize) {
        let worker = self.nodes[one].id();
        match self.random.u8(..8) {
            0..4 => return self.ground.shake(worker, &mut self.random),
            4..6 => return self.nodes[one].abort_one(&mut self.model),
            6 if self.ground.kill(worker) => _ = self.model.killed.insert(worker),
            _ => {}
        }
        self.nodes.swap_remove(one).exit(&mut self.model);
        self.start_node();
    }

    /// Runs all nodes until they have nothing to do, and `is_done`.
    #[track_caller]
    fn drive(&mut self, sleeps: bool, mut is_done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        loop {
            assert!(start.elapsed() < PATIENCE, "stalled");
            if self.nodes.iter_mut().any(|node| node.turn(&mut self.model)) {
                continue;
            } else if is_done(self) {
                return;
            }
            if sleeps { self.sleep() } else { std::thread::yield_now() }
        }
    }

    /// Until any worker has something to do. A wake-up that is lost uses up the patience.
    fn sleep(&self) {
        if self.nodes.iter().all(|node| node.worker.arm().unwrap()) {
            let watch = |node| PollFd::new(node, PollFlags::IN);
            let mut descriptors = Vec::from_iter(self.nodes.iter().map(|it| watch(&it.worker)));
            _ = poll(&mut descriptors, PATIENCE.try_into().ok().as_ref());
        }
    }

    /// The same, while they receive whatever comes.
    #[track_caller]
    fn settle(&mut self, sleeps: bool, is_done: impl Fn(&Self) -> bool) {
        self.drive(sleeps, |it| {
            let model = &mut it.model;
            while it.nodes.iter_mut().any(|node| node.take_everything(model) | node.turn(model)) {}
            is_done(it)
        });
    }

    fn run(&mut self) {
        self.storm();
        let sleeps = self.random.bool();
        self.settle(sleeps, |it| {
            !it.model.misses_a_message()
                && it.nodes.iter().all(|node| node.has_finished_sending(&it.model))
        });
        self.nodes.iter_mut().for_each(|node| node.wrap_up(&mut self.model));
        self.settle(sleeps, |it| it.nodes.iter().all(Node::is_idle));
        self.model.audit();
        self.nodes.iter_mut().for_each(|node| node.close_all(&mut self.model));
        // Nothing tells a sleeper that an endpoint has been freed.
        self.settle(false, |it| it.nodes.iter().all(|node| node.is_idle() && node.holds_nothing()));
    }
}

/// Shared memory and TCP on loopback, or else the transports and devices that the environment names.
struct Host {
    is_chosen: bool,
}

impl Ground for Host {
    fn draw(_: u64, random: &mut fastrand::Rng, settings: &mut Settings) -> Self {
        let is_chosen = std::env::var_os("UCX_NET_DEVICES").is_some();
        if is_chosen {
            *settings = Settings::from_env().unwrap();
        }
        let own: [(&str, &[&str]); 3] = [
            ("TLS", &["shm", "shm,self", "tcp", "tcp,self"]),
            ("NET_DEVICES", &["lo"]),
            ("SHM_RING_SIZE", &["auto", "64K"]),
        ];
        choose_settings(random, settings, if is_chosen { &[] } else { &own });
        Self { is_chosen }
    }

    fn worker(&mut self, settings: &Settings, _: &mut fastrand::Rng) -> Worker {
        Context::with_settings(settings).and_then(|context| context.worker()).unwrap()
    }

    fn has_device(&self) -> bool {
        self.is_chosen
    }
}

#[test]
fn every_request_ends_and_every_byte_agrees_with_the_model() {
    run_storms::<Host>(100);
}
