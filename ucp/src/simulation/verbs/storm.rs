//! The [simulation's](crate::simulation) storm, on this device. The async thread takes part, so a
//! seed repeats the operations and the faults, but not their timing.

use super::*;
use crate::simulation::{for_each_seed, model, node::Node};
use uct::verbs::simulated::PathState;

const LULL: Duration = Duration::from_millis(1);

struct Storm {
    random: fastrand::Rng,
    settings: Settings,
    transports: &'static [(&'static str, Service)],
    device: Model,
    fabric: Fabric,
    nodes: Vec<Node>,
    /// Those of each node, which has one for each transport.
    ports: Vec<std::ops::Range<u16>>,
    model: model::Model,
}

impl Storm {
    fn new(seed: u64) -> Self {
        ucs::log::set_level(ucs::log::Level::Error);
        let (mut random, mut settings) = (fastrand::Rng::with_seed(seed), Settings::default());
        let all = &[("dc", Service::Dc), ("rc", Service::Rc), ("ud", Service::Ud)];
        let transports = &all[[0..1, 1..2, 1..3, 2..3][seed as usize % 4].clone()];
        let has_ud = transports.ends_with(&all[2..]);
        let choices: [(&str, &[&str]); 12] = [
            ("RNDV_THRESH", &["auto", "auto", "0", "100", "inf"]),
            ("RNDV_SCHEME", &["auto", "get_zcopy", "am"]),
            ("UNEXPECTED_BUDGET", &["1", "100K", "32M"]),
            ("NIC_ATOMICS", if has_ud { &["n"] } else { &["n", "y"] }),
            ("RCACHE_ENABLE", &["n", "try"]),
            ("UD_LOSS_PERCENT", &["0", "0", "5"]),
            ("DC_INITIATORS", &["1", "2"]),
            ("IB_NUM_PATHS", &["1", "2"]),
            ("RC_MAX_PEERS", &["2"]),
            ("KEEPALIVE_TIMEOUT", &["2s"]),
            ("CONNECT_TIMEOUT", &["3s"]),
            ("CLOSE_TIMEOUT", &["30s"]),
        ];
        for (name, values) in choices {
            settings.set(name, random.choice(values).unwrap()).unwrap();
        }
        let poor = Model { shared_receives: seed.is_multiple_of(4), ..Model::POOR };
        let device = if random.bool() { Model::RICH } else { poor };
        let (fabric, nodes, ports, mut model): (Fabric, _, _, model::Model) = Default::default();
        model.is_refusal_fatal = true;
        if random.bool() {
            fabric.disorder(seed);
        }
        Self { random, settings, transports, device, fabric, nodes, ports, model }
    }

    fn start_node(&mut self) {
        let open = |&(name, service)| Opened {
            kind: KINDS.iter().find(|kind| kind.name() == name).unwrap(),
            domain: self.fabric.plug(service, self.device, self.settings.values()),
        };
        let (opened, id) = (self.transports.iter().map(open).collect(), self.random.u32(1..));
        let worker = Context::simulated(&self.settings, opened, id).worker().unwrap();
        let count = self.transports.len() as u16;
        let first = 1 + count * self.model.addresses.len() as u16;
        self.ports.push(first..first + count);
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
                self.drive(|_| start.elapsed() > LULL);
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
        use PathState::{Cut, Fatal};
        let ports = self.ports[one].clone();
        match self.random.u8(..8) {
            0..2 => return ports.for_each(|port| self.fabric.fail_datagram_queues(port)),
            2 => return self.fabric.set_path(self.random.usize(..2), Cut),
            3 => return self.fabric.set_path(self.random.usize(..2), Fatal),
            4..6 => return self.nodes[one].abort_one(&mut self.model),
            6 => {
                self.model.killed.insert(self.nodes[one].id());
                ports.for_each(|port| self.fabric.unplug(port));
            }
            _ => {}
        }
        self.ports.swap_remove(one);
        self.nodes.swap_remove(one).exit(&mut self.model);
        self.start_node();
    }

    /// Runs all nodes until they have nothing to do, and `is_done`.
    #[track_caller]
    fn drive(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        loop {
            assert!(start.elapsed() < PATIENCE, "stalled");
            if self.nodes.iter_mut().any(|node| node.turn(&mut self.model)) {
                continue;
            } else if is_done(self) {
                return;
            }
            std::thread::yield_now();
        }
    }

    /// The same, while they receive whatever comes.
    #[track_caller]
    fn settle(&mut self, is_done: impl Fn(&Self) -> bool) {
        self.drive(|it| {
            !it.nodes.iter_mut().any(|node| node.take_everything(&mut it.model)) && is_done(it)
        });
    }

    fn run(&mut self) {
        self.storm();
        self.settle(|it| {
            !it.model.misses_a_message()
                && it.nodes.iter().all(|node| node.has_finished_sending(&it.model))
        });
        self.nodes.iter_mut().for_each(|node| node.wrap_up(&mut self.model));
        self.settle(|it| it.nodes.iter().all(Node::is_idle));
        self.model.audit();
        self.nodes.iter_mut().for_each(|node| node.close_all(&mut self.model));
        self.settle(|it| it.nodes.iter().all(|node| node.is_idle() && node.holds_nothing()));
    }
}

#[test]
fn every_request_ends_and_every_byte_agrees_with_the_model() {
    for_each_seed(40, Storm::new, Storm::run, |it| &it.nodes);
}
