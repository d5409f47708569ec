//! Whole workers on the simulated RDMA device, in real time. It is the only device that has `dc`.
//!
//! A kill is a port that is unplugged, and so is found by the device's retries or by keepalive.

mod accesses;
mod refusals;
mod storm;

use super::PATIENCE;
use super::model::{MAX_LEN, pattern};
use crate::{Access, Context, Endpoint, ErrorKind, Filter, Memory, RemoteKey, Settings, Worker};
use std::time::Instant;
use uct::registry::{KINDS, Opened};
use uct::verbs::Service;
use uct::verbs::simulated::{Fabric, Model};

const TRANSPORTS: [(&str, Service); 3] =
    [("dc", Service::Dc), ("rc", Service::Rc), ("ud", Service::Ud)];
const SIZES: [usize; 4] = [8, 8000, 40_000, MAX_LEN];

/// Workers, each on a port of its own, which is numbered from 1.
struct Cluster<const N: usize> {
    fabric: Fabric,
    workers: [Worker; N],
}

/// Runs `test` on each transport. The peers of `dc` have to share one initiator.
fn on_each<const N: usize>(changes: &[(&str, &str)], test: impl Fn(&Cluster<N>)) {
    on(&TRANSPORTS, changes, &test);
    on(&[("rc", Service::Rc)], &[changes, &[("IB_NUM_PATHS", "2")]].concat(), test);
}

fn on<const N: usize>(
    transports: &[(&str, Service)],
    changes: &[(&str, &str)],
    test: impl Fn(&Cluster<N>),
) {
    let mut settings = Settings::default();
    let usual = [("DC_INITIATORS", "1"), ("CLOSE_TIMEOUT", "1s"), ("COALESCE", "y")];
    for (name, value) in usual.iter().chain(changes) {
        settings.set(name, value).unwrap();
    }
    for &transport in transports {
        println!("over {}", transport.0);
        let fabric = Fabric::default();
        let workers = [(); N].map(|()| {
            let opened = plug(&fabric, transport, Model::RICH, &settings);
            Context::simulated(&settings, vec![opened], fastrand::u32(..)).worker().unwrap()
        });
        test(&Cluster { fabric, workers });
    }
}

fn plug(fabric: &Fabric, (name, service): (&str, Service), of: Model, with: &Settings) -> Opened {
    let kind = KINDS.iter().find(|kind| kind.name() == name).unwrap();
    Opened { kind, domain: fabric.plug(service, of, with.values()) }
}

impl<const N: usize> Cluster<N> {
    fn connect(&self, from: usize, to: usize) -> Endpoint {
        self.workers[from].connect(self.workers[to].address()).unwrap()
    }

    /// Zeroed memory of worker `owner`, and the first worker's key to it.
    fn expose(&self, owner: usize, len: usize) -> (Memory, RemoteKey) {
        let context = self.workers[owner].context();
        let memory = context.register(vec![0; len], Access::ReadWrite).unwrap();
        let key = self.workers[0].context().unpack_key(&memory.pack_key()).unwrap();
        (memory, key)
    }

    /// Has the second worker call a listener of the first, and returns the client and the server.
    fn call(&self) -> (Endpoint, Endpoint) {
        let listener = self.workers[0].listen("127.0.0.1:0".parse().unwrap()).unwrap();
        let client = self.workers[1].call(listener.local_address()).unwrap();
        (client, listener.next_caller().wait_timeout(PATIENCE).unwrap().accept().unwrap())
    }

    #[track_caller]
    fn until(&self, mut is_done: impl FnMut() -> bool) {
        let start = Instant::now();
        while !is_done() {
            if self.workers.iter().filter(|worker| worker.progress()).count() == 0 {
                std::thread::yield_now();
            }
            let dumps = || String::from_iter(self.workers.iter().map(Worker::dump));
            assert!(start.elapsed() < PATIENCE, "stalled:\n{}", dumps());
        }
    }

    /// Has worker `at` receive the message that `tag` stands for.
    #[track_caller]
    fn expect(&self, at: usize, filter: impl Into<Filter>, tag: u64, len: usize) {
        let receiving = self.workers[at].start_recv(filter, vec![0; len]);
        self.until(|| receiving.is_complete());
        let (received, bytes) = receiving.wait().unwrap();
        assert!(received.tag == tag && bytes == pattern(tag, 0, len));
    }
}

#[test]
fn a_kill_at_any_moment_ends_its_own_requests_and_no_others() {
    on_each::<6>(&[("KEEPALIVE_TIMEOUT", "400ms")], |cluster| {
        let (survivor, to_bystander) = (&cluster.workers[0], cluster.connect(0, 1));
        for victim in 2..6 {
            let (doomed, back) = (cluster.connect(0, victim), cluster.connect(victim, 0));
            let (_memory, key) = cluster.expose(victim, MAX_LEN);
            // The first dies in wireup, and the others ever later.
            if victim > 2 {
                back.send(9, pattern(9, 0, 8)).unwrap();
                survivor.probe(9).wait_timeout(PATIENCE).unwrap();
            }
            let unmatched = SIZES.map(|len| doomed.start_send_sync(1, vec![0; len]));
            let puts = SIZES.map(|len| doomed.start_put(&key, 0, vec![0; len]));
            let gets = SIZES.map(|len| doomed.start_get(&key, 0, vec![0; len]));
            let mut receiving = survivor.start_recv(2, vec![0; MAX_LEN]);
            let _offer = back.start_send(2, pattern(2, 0, MAX_LEN));
            let healthy = to_bystander.start_send(3, pattern(3, 0, MAX_LEN));
            for worker in cluster.workers.iter().cycle().take(12 * (victim - 2)) {
                worker.progress();
            }
            cluster.fabric.unplug(victim as u16 + 1);

            let mut requests = unmatched.iter().chain(&puts).chain(&gets).peekable();
            cluster.until(|| {
                requests.next_if(|it| it.is_complete());
                requests.peek().is_none()
            });
            assert!(unmatched.into_iter().all(|send| send.wait().is_err()));
            let failure = doomed.failure().wait_timeout(PATIENCE).unwrap().kind();
            assert!(matches!(failure, ErrorKind::Disconnected | ErrorKind::Unreachable));
            receiving.cancel();
            assert!(receiving.wait().map_or(true, |(_, got)| got == pattern(2, 0, MAX_LEN)));
            if victim > 2 {
                cluster.expect(0, 9, 9, 8);
            }
            cluster.expect(1, 3, 3, MAX_LEN);
            healthy.wait_timeout(PATIENCE).unwrap();
        }
    });
}

#[test]
fn close_ends_if_the_peer_is_closing_too_on_a_disorderly_wire() {
    on_each::<2>(&[("UD_LOSS_PERCENT", "5"), ("CLOSE_TIMEOUT", "10s")], |cluster| {
        cluster.fabric.disorder(1);
        for tag in 0..30 {
            let len = SIZES[tag as usize % 3];
            let closes = [0, 1].map(|side| {
                let peer = cluster.connect(side, 1 - side);
                drop(peer.start_send(tag, pattern(tag, 0, len)));
                (0..tag % 7).for_each(|_| _ = peer.worker().progress());
                peer.start_close()
            });
            cluster.until(|| closes.iter().all(|close| close.is_complete()));
            closes.into_iter().for_each(|close| close.wait().unwrap());
            (0..2).for_each(|side| cluster.expect(side, tag, tag, len));
        }
    });
}

/// Both have closed, so the connection is already draining when the sender's worker ends.
#[test]
fn a_completed_send_survives_the_end_of_its_worker() {
    on_each::<2>(&[("UD_LOSS_PERCENT", "10"), ("CLOSE_TIMEOUT", "60s")], |cluster| {
        let (receiver, sender) =
            (&cluster.workers[0], cluster.workers[1].context().worker().unwrap());
        let to_receiver = sender.connect(receiver.address()).unwrap();
        let back = receiver.connect(sender.address()).unwrap();
        back.establish().and_then(|()| back.close()).unwrap();
        let sending = to_receiver.start_send(1, pattern(1, 0, MAX_LEN));
        to_receiver.close().unwrap();
        let receiving = receiver.start_recv(1, vec![0; MAX_LEN]);
        sending.wait().unwrap();
        drop(sender);
        assert!(receiving.wait_timeout(PATIENCE).unwrap().1 == pattern(1, 0, MAX_LEN));
    });
}

/// From wireup on, only the async thread drives the sender. `ROUNDS` makes a soak test of it.
#[test]
fn a_sleeper_is_served_by_a_sender_that_never_calls_progress() {
    let rounds = std::env::var("ROUNDS").map_or(4, |rounds| rounds.parse().unwrap());
    for round in 0..rounds {
        on_each::<2>(&[("UD_LOSS_PERCENT", ["0", "3"][round % 2])], |cluster| {
            let (peer, len) = (cluster.connect(0, 1), 1 << 20);
            for tag in 0..2 {
                let sending = peer.start_send(tag, vec![tag as u8; len]);
                let receiving = cluster.workers[1].start_recv(tag, vec![9; len]);
                let dumps = || String::from_iter(cluster.workers.iter().map(Worker::dump));
                assert!(receiving.completes_within(PATIENCE), "stalled:\n{}", dumps());
                assert!(receiving.wait().unwrap().1 == sending.wait_timeout(PATIENCE).unwrap());
            }
        });
    }
}

/// Arming takes the event that would have brought the async thread.
#[test]
fn a_worker_that_only_ever_arms_hears_its_first_caller() {
    for _ in 0..4 {
        on_each::<2>(&[("ASYNC_PROGRESS", "n")], |cluster| {
            let (peer, start) = (cluster.connect(0, 1), Instant::now());
            let connecting = peer.start_establish();
            while !connecting.is_complete() {
                peer.worker().progress();
                if !cluster.workers[1].arm().unwrap() {
                    cluster.workers[1].progress();
                }
                assert!(start.elapsed() < PATIENCE, "stalled:\n{}", peer.worker().dump());
            }
            connecting.wait().unwrap();
        });
    }
}

#[test]
fn close_ends_if_the_peer_is_gone_or_never_calls_progress() {
    on_each::<3>(&[("ASYNC_PROGRESS", "n")], |cluster| {
        let [idle, gone] = [1, 2].map(|peer| cluster.connect(0, peer));
        idle.send(1, pattern(1, 0, 8)).and(gone.establish()).unwrap();
        idle.start_close().wait_timeout(PATIENCE).unwrap();
        cluster.fabric.unplug(3);
        (0..200).for_each(|_| drop(gone.start_send(0, vec![0; 8000])));
        assert!(gone.start_close().completes_within(PATIENCE));
        cluster.expect(1, 1, 1, 8);
    });
}

#[test]
fn a_flooded_receiver_holds_back_its_sender_and_nobody_else() {
    const COUNT: u64 = 4000;
    on_each::<3>(&[("UNEXPECTED_BUDGET", "64K")], |cluster| {
        let [flooded, other] = [1, 2].map(|peer| cluster.connect(0, peer));
        let send = |tag| flooded.start_send(tag, pattern(tag, 0, 2000));
        let sends = Vec::from_iter((0..COUNT).map(send));
        cluster.until(|| cluster.workers[1].dump().contains("its credit is withheld"));
        drop(other.start_send(7, pattern(7, 0, MAX_LEN)));
        cluster.expect(2, 7, 7, MAX_LEN);
        (0..COUNT).for_each(|tag| cluster.expect(1, Filter::ANY, tag, 2000));
        sends.into_iter().for_each(|send| _ = send.wait_timeout(PATIENCE).unwrap());
    });
}
