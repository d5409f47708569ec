//! Every failed access is reported to somebody, and no flush fails for anything else.

use super::{pair_on, turns};
use crate::{Access, Endpoint, ErrorKind, Memory, RemoteKey, Request, Worker};
use ErrorKind::{Disconnected, InvalidKey};
use std::time::Instant;
use uct::sim::{Network, Weather};

/// An origin, a target, and a region of the target's.
struct Scene {
    network: Network,
    workers: [Worker; 2],
    /// How many of them are alive.
    living: usize,
    memory: Option<Memory>,
    key: RemoteKey,
}

impl Scene {
    /// With an endpoint of the origin's, which is connected.
    fn new() -> (Self, Endpoint) {
        let network = Network::new(1, Weather { has_device: false, ..Weather::CALM });
        let workers = pair_on(&network);
        let memory = workers[1].context().allocate(16, Access::ReadWrite).unwrap();
        let key = workers[0].context().unpack_key(&memory.pack_key()).unwrap();
        let endpoint = workers[0].connect(workers[1].address()).unwrap();
        let scene = Self { network, workers, living: 2, memory: Some(memory), key };
        assert_eq!(scene.failure_of(endpoint.start_establish()), None);
        (scene, endpoint)
    }

    /// With a put under way that is to meet `failure`.
    fn doomed(failure: ErrorKind) -> (Self, Endpoint) {
        let (mut scene, endpoint) = Self::new();
        scene.doom(&endpoint, failure);
        (scene, endpoint)
    }

    fn doom(&mut self, endpoint: &Endpoint, failure: ErrorKind) {
        drop(endpoint.post_put(&self.key, 0, vec![7; 8]));
        self.memory = None;
        if failure == Disconnected {
            self.kill_the_target();
        }
    }

    fn kill_the_target(&mut self) {
        self.network.kill(self.workers[1].address().worker_id());
        self.living = 1;
    }

    fn run(&self) {
        turns(&self.workers[..self.living], Instant::now());
    }

    #[track_caller]
    fn failure_of(&self, request: Request<(), ()>) -> Option<ErrorKind> {
        self.run();
        assert!(request.is_complete());
        request.wait().err().map(|failed| failed.error.kind())
    }

    /// How each of two flushes of the origin ends.
    #[track_caller]
    fn flushes(&self) -> [Option<ErrorKind>; 2] {
        [(); 2].map(|()| self.failure_of(self.workers[0].start_flush()))
    }
}

#[test]
fn a_failure_outlives_an_endpoint_a_flush_or_a_close_that_was_let_go() {
    let ways: [fn(Endpoint) -> Option<Endpoint>; 4] = [
        |_| None,
        |endpoint| (drop(endpoint.start_close()), None).1,
        |endpoint| (drop(endpoint.start_flush()), Some(endpoint)).1,
        |endpoint| (drop(endpoint.worker().start_flush()), Some(endpoint)).1,
    ];
    for (way, let_go) in ways.into_iter().enumerate() {
        for (failure, is_late) in [InvalidKey, Disconnected].into_iter().flat_map(early_and_late) {
            let (scene, endpoint) = Scene::doomed(failure);
            let _kept = let_go(endpoint);
            if is_late {
                scene.run();
            }
            assert_eq!(scene.flushes(), [Some(failure), None], "way {way}");
        }
    }
}

fn early_and_late(failure: ErrorKind) -> [(ErrorKind, bool); 2] {
    [(failure, false), (failure, true)]
}

#[test]
fn a_flush_that_is_tried_again_reports_what_the_first_would_have() {
    for is_of_worker in [false, true] {
        let (scene, endpoint) = Scene::doomed(InvalidKey);
        drop(if is_of_worker { endpoint.worker().start_flush() } else { endpoint.start_flush() });
        let retries = [(); 2].map(|()| scene.failure_of(endpoint.start_flush()));
        assert_eq!(retries, [Some(InvalidKey), None]);
    }
}

#[test]
fn a_close_reports_a_failure_once_unless_it_is_forced() {
    for (failure, is_late) in [InvalidKey, Disconnected].into_iter().flat_map(early_and_late) {
        for is_forced in [false, true] {
            let (scene, endpoint) = Scene::doomed(failure);
            if is_late {
                scene.run();
            }
            match is_forced {
                true => endpoint.abort(),
                false => assert_eq!(scene.failure_of(endpoint.start_close()), Some(failure)),
            }
            assert_eq!(scene.flushes(), [None; 2]);
        }
    }
}

#[test]
fn a_peer_that_ends_in_good_order_excuses_only_what_may_have_arrived() {
    type Deed = fn(&mut Scene, &Endpoint);
    let deeds: [(Deed, _); 3] = [
        (|scene, to| drop(to.post_put(&scene.key, 0, vec![7; 8])), None),
        (|scene, to| drop(to.start_get(&scene.key, 0, vec![0; 8])), Some(Disconnected)),
        (|scene, to| (scene.doom(to, InvalidKey), scene.run()).1, Some(InvalidKey)),
    ];
    for (deed, failure) in deeds {
        for is_late in [false, true] {
            let (mut scene, endpoint) = Scene::new();
            deed(&mut scene, &endpoint);
            let stand_in = Worker::simulated(&scene.network, &Default::default(), 3);
            std::mem::replace(&mut scene.workers[1], stand_in).exit();
            if is_late {
                scene.run();
            }
            assert_eq!(scene.failure_of(endpoint.start_close()), failure);
            assert_eq!(scene.flushes(), [None; 2]);
        }
    }
}

#[test]
fn a_failure_outlives_the_endpoint_that_an_active_message_has_lent() {
    let (mut scene, _) = Scene::new();
    let caller = scene.workers[1].connect(scene.workers[0].address()).unwrap();
    let second = scene.workers[1].connect(scene.workers[0].address()).unwrap();
    drop((caller, second.start_send_active(0, &[], vec![0])));
    scene.run();
    let message = scene.workers[0].next_active(0).now().unwrap();
    scene.doom(message.sender(), Disconnected);
    drop(message);
    scene.run();
    assert_eq!(scene.flushes(), [Some(Disconnected), None]);
}

#[test]
fn a_synchronous_send_that_is_cancelled_and_let_go_fails_no_flush() {
    let (scene, endpoint) = Scene::new();
    let mut sending = endpoint.start_send_sync(1, vec![0]);
    scene.run();
    sending.cancel();
    drop(sending);
    scene.run();
    assert_eq!(scene.flushes(), [None; 2]);
}

#[test]
fn a_death_fails_the_workers_flush_only_if_it_loses_something() {
    for is_sending in [false, true] {
        let (mut scene, _connected) = Scene::new();
        scene.kill_the_target();
        let endpoint = scene.workers[0].connect(scene.workers[1].address()).unwrap();
        let connecting = endpoint.start_establish();
        drop(is_sending.then(|| endpoint.start_send(1, vec![0])));
        assert_eq!(scene.flushes().map(|failure| failure.is_some()), [is_sending, false]);
        assert!(scene.failure_of(connecting).is_some());
    }
}

#[test]
fn flushes_hold_up_nothing_and_each_reports_only_its_own_accesses() {
    type Start = fn(&Endpoint, &RemoteKey);
    let accesses: [Start; 3] = [
        |endpoint, key| drop(endpoint.post_put(key, 0, vec![7; 8])),
        |endpoint, key| drop(endpoint.start_put(key, 0, vec![7; 8])),
        |endpoint, key| drop(endpoint.start_get(key, 0, vec![0; 8])),
    ];
    for (access, bad) in accesses.into_iter().flat_map(|it| (0..4).map(move |bad| (it, bad))) {
        let (scene, endpoint) = Scene::new();
        let unmapped = scene.workers[1].context().allocate(16, Access::ReadWrite).unwrap();
        let stale = scene.workers[0].context().unpack_key(&unmapped.pack_key()).unwrap();
        drop(unmapped);
        let flushes = [0, 1, 2, 3].map(|nth| {
            access(&endpoint, if nth == bad { &stale } else { &scene.key });
            endpoint.start_flush()
        });
        let last = endpoint.start_send(1, vec![0]);
        turns(&scene.workers[..1], Instant::now());
        assert!(last.is_complete() && !flushes.iter().any(Request::is_complete));
        let expected = [0, 1, 2, 3].map(|nth| (nth == bad).then_some(InvalidKey));
        assert_eq!(flushes.map(|flush| scene.failure_of(flush)), expected);
        assert_eq!(scene.flushes(), [None; 2]);
    }
}

#[test]
fn a_passed_flush_that_nobody_waits_for_leaves_its_failure_to_the_next() {
    for failure in [InvalidKey, Disconnected] {
        let (scene, endpoint) = Scene::doomed(failure);
        drop(endpoint.start_flush());
        let next = endpoint.start_flush();
        drop(endpoint.start_send(1, vec![0]));
        assert_eq!(scene.failure_of(next), Some(failure));
    }
}

#[test]
fn a_death_fails_a_passed_flush_and_the_next_only_for_a_later_access() {
    for has_later_put in [false, true] {
        let (scene, endpoint) = Scene::doomed(Disconnected);
        let passed = scene.workers[0].start_flush();
        drop(endpoint.start_send(1, vec![0]));
        has_later_put.then(|| drop(endpoint.post_put(&scene.key, 0, vec![7; 8])));
        assert_eq!(scene.failure_of(passed), Some(Disconnected));
        assert_eq!(scene.flushes(), [has_later_put.then_some(Disconnected), None]);
    }
}
