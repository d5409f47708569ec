//! The [storm](crate::simulation::storm) on this device, in real time.

use super::*;
use crate::simulation::storm::{Ground, choose_settings, run_storms};
use std::collections::BTreeMap;
use std::ops::Range;
use uct::verbs::simulated::PathState::{Cut, Fatal};

struct Ports {
    fabric: Fabric,
    device: Model,
    /// A worker has a port for each of these.
    transports: &'static [(&'static str, Service)],
    of_worker: BTreeMap<u64, Range<u16>>,
}

impl Ground for Ports {
    fn draw(seed: u64, random: &mut fastrand::Rng, settings: &mut Settings) -> Self {
        let transports = &TRANSPORTS[[0..1, 1..2, 1..3, 2..3][seed as usize % 4].clone()];
        let has = |service| transports.iter().any(|it| it.1 == service);
        let choices: [(&str, &[&str]); 8] = [
            ("NIC_ATOMICS", if has(Service::Ud) { &["n"] } else { &["n", "y"] }),
            ("RCACHE_ENABLE", &["n", "try"]),
            ("UD_LOSS_PERCENT", &["0", "0", "5"]),
            ("DC_INITIATORS", &["1", "2"]),
            ("IB_NUM_PATHS", &["1", "2"]),
            ("RC_MAX_PEERS", &["2"]),
            ("KEEPALIVE_TIMEOUT", &["2s"]),
            ("CONNECT_TIMEOUT", &["6s"]),
        ];
        choose_settings(random, settings, &choices);
        let poor = Model { shared_receives: has(Service::Dc), ..Model::POOR };
        let (fabric, device) = (Fabric::default(), if random.bool() { Model::RICH } else { poor });
        if random.bool() {
            fabric.disorder(seed);
        }
        if random.bool() {
            fabric.lag(seed);
        }
        Self { fabric, device, transports, of_worker: BTreeMap::new() }
    }

    fn worker(&mut self, settings: &Settings, random: &mut fastrand::Rng) -> Worker {
        let open = |&transport| plug(&self.fabric, transport, self.device, settings);
        let opened = self.transports.iter().map(open).collect();
        let worker = Context::simulated(settings, opened, random.u32(1..)).worker().unwrap();
        let count = self.transports.len() as u16;
        let first = 1 + count * self.of_worker.len() as u16;
        self.of_worker.insert(worker.address().worker_id(), first..first + count);
        worker
    }

    fn is_refusal_fatal(&self) -> bool {
        true
    }

    fn shake(&mut self, (worker, _): (u64, u64), random: &mut fastrand::Rng) -> bool {
        match random.usize(..4) {
            fate @ 0..2 => self.fabric.set_path(random.usize(..2), [Cut, Fatal][fate]),
            _ => self.fabric.fail_datagram_queues(random.u16(self.of_worker[&worker].clone())),
        }
        false
    }

    fn kill(&mut self, worker: u64) -> bool {
        self.of_worker[&worker].clone().for_each(|port| self.fabric.unplug(port));
        true
    }
}

#[test]
fn every_request_ends_and_every_byte_agrees_with_the_model() {
    run_storms::<Ports>(40);
}
