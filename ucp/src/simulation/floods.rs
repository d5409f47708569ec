//! A receiver that is over its budget, and slow but not stuck.

use super::turns;
use crate::{Endpoint, Receiving, Request, Settings, Worker};
use std::time::{Duration, Instant};
use uct::sim::{Network, Weather};

const LEN: usize = 4000;
const FLOOD: u64 = 1;
const OTHER: u64 = 2;

/// The first worker receives. Each other one sends with its own index as the tag.
struct Scene {
    senders: [Endpoint; 2],
    workers: [Worker; 3],
    now: Instant,
}

impl Scene {
    fn new() -> Self {
        let (network, mut settings) = (Network::new(1, Weather::CALM), Settings::default());
        settings.set("UNEXPECTED_BUDGET", "64K").unwrap();
        let workers = [1, 2, 3].map(|id| Worker::simulated(&network, &settings, id));
        let senders = [1, 2].map(|nth| workers[nth].connect(workers[0].address()).unwrap());
        Self { senders, workers, now: Instant::now() }
    }

    fn send(&self, tag: u64, count: usize) {
        let sender = &self.senders[tag as usize - 1];
        (0..count).for_each(|_| drop(sender.start_send(tag, vec![0; LEN])));
        turns(&self.workers, self.now);
    }

    fn receive(&self, tag: u64, count: usize) -> Vec<Receiving<Vec<u8>>> {
        let start = |_| self.workers[0].start_recv(tag, vec![0; LEN]);
        let receives = (0..count).map(start).collect();
        turns(&self.workers, self.now);
        receives
    }

    /// Takes one message of the flood in a period in which the budget would otherwise grow.
    fn pass_a_period(&mut self) {
        assert!(self.receive(FLOOD, 1)[0].is_complete());
        self.now += Duration::from_millis(600);
        turns(&self.workers, self.now);
    }

    fn take_a_burst(&self, count: usize) {
        self.send(OTHER, count);
        let receives = self.receive(OTHER, count);
        assert!(receives.iter().all(Request::is_complete), "{}", self.workers[0].dump());
    }

    fn end_the_flood(self, left: usize) {
        let dump = self.workers[0].dump();
        assert!(dump.contains(" of 65536 B") && dump.contains("credit is withheld"), "{dump}");
        assert!(self.receive(FLOOD, left).iter().all(Request::is_complete));
    }
}

#[test]
fn a_sender_that_is_slow_to_spend_its_credit_does_not_make_the_budget_grow() {
    let mut scene = Scene::new();
    for _ in 0..20 {
        scene.send(FLOOD, 30);
        scene.pass_a_period();
    }
    scene.end_the_flood(20 * 29);
}

#[test]
fn one_senders_backlog_holds_back_no_other() {
    let scene = Scene::new();
    scene.send(FLOOD, 500);
    // Bursts that are too short to be held, and ones that wait until they have been taken.
    for burst in [10, 400] {
        (0..1200 / burst).for_each(|_| scene.take_a_burst(burst));
    }
    scene.end_the_flood(500);
}

#[test]
fn nor_does_what_an_endpoint_has_left_in_its_slot() {
    let mut scene = Scene::new();
    scene.send(FLOOD, 200);
    let unused = scene.workers[1].connect(scene.workers[0].address()).unwrap();
    drop(std::mem::replace(&mut scene.senders[0], unused));
    turns(&scene.workers, scene.now);
    assert!(scene.workers[0].dump().contains(": 0 endpoints"), "{}", scene.workers[0].dump());
    (0..100).for_each(|_| scene.take_a_burst(10));
}

#[test]
fn a_message_behind_a_backlog_comes_though_another_sender_is_always_served() {
    let mut scene = Scene::new();
    scene.send(FLOOD, 500);
    drop(scene.senders[0].start_send(9, vec![0]));
    let last = scene.workers[0].start_recv(9, vec![0]);
    scene.send(OTHER, 500);
    for _ in 0..10 {
        assert!(scene.receive(OTHER, 1)[0].is_complete());
        scene.now += Duration::from_millis(600);
        turns(&scene.workers, scene.now);
    }
    assert!(last.is_complete(), "{}", scene.workers[0].dump());
}
