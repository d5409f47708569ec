//! Whole workers on the simulated RDMA device, in real time. It is the only device that has `dc`.
//!
//! A kill is a port that is unplugged, and so is found by the device's retries or by keepalive.

use super::model::{MAX_LEN, pattern};
use crate::raw::{Action, Buffer, Started, would_wait};
use crate::{
    Access, Atomic, Context, Endpoint, ErrorKind, Filter, Memory, RemoteKey, Settings, Worker,
};
use std::time::{Duration, Instant};
use uct::registry::{KINDS, Opened};
use uct::verbs::Service;
use uct::verbs::simulated::{Fabric, Model};

const PATIENCE: Duration = Duration::from_secs(60);
const SIZES: [usize; 4] = [8, 8000, 40_000, MAX_LEN];

/// Workers, each on a port of its own, which is numbered from 1.
struct Cluster<const N: usize> {
    fabric: Fabric,
    workers: [Worker; N],
}

/// Runs `test` on each transport. The peers of `dc` have to share one initiator.
fn on_each<const N: usize>(changes: &[(&str, &str)], test: impl Fn(&Cluster<N>)) {
    on(&[("dc", Service::Dc), ("rc", Service::Rc), ("ud", Service::Ud)], changes, test);
}

fn on<const N: usize>(
    transports: &[(&str, Service)],
    changes: &[(&str, &str)],
    test: impl Fn(&Cluster<N>),
) {
    let mut settings = Settings::default();
    for (name, value) in [("DC_INITIATORS", "1"), ("CLOSE_TIMEOUT", "1s")].iter().chain(changes) {
        settings.set(name, value).unwrap();
    }
    for &(name, service) in transports {
        println!("over {name}");
        let (fabric, kind) =
            (Fabric::default(), KINDS.iter().find(|it| it.name() == name).unwrap());
        let workers = [(); N].map(|()| {
            let domain = fabric.plug(service, Model::RICH, settings.values());
            Context::simulated(&settings, vec![Opened { kind, domain }], fastrand::u32(..))
                .worker()
                .unwrap()
        });
        test(&Cluster { fabric, workers });
    }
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

/// The first after each progress takes the short paths, at both ends, and the rest the queues.
#[test]
fn short_accesses_agree_alone_and_in_bursts() {
    on_each::<2>(&[], |cluster| {
        let (peer, (_memory, key)) = (cluster.connect(0, 1), cluster.expose(1, 8 + 5 * 600));
        let mut added = 0;
        for round in 0..200 {
            let (slots, len) =
                (0..=round as usize % 5, [1, 8, 169, 192, 193, 600][round as usize % 6]);
            let (place, bytes) = (|slot| 8 + 600 * slot, |slot| pattern(round, slot, len));
            slots.clone().for_each(|slot| drop(peer.post_put(&key, place(slot), bytes(slot))));
            let flush = peer.start_flush();
            cluster.until(|| flush.is_complete());
            flush.wait().unwrap();
            let get = |slot| peer.start_get(&key, place(slot), vec![0; len]);
            let add = || peer.start_atomic(&key, 0, Atomic::Add(1u64));
            let both = Vec::from_iter(slots.map(|slot| {
                let early = (round % 4 < 2).then(add);
                (get(slot), early.unwrap_or_else(add))
            }));
            cluster.until(|| both.iter().all(|(get, add)| get.is_complete() && add.is_complete()));
            for (slot, (get, add)) in both.into_iter().enumerate() {
                assert_eq!(
                    (get.wait().unwrap(), add.wait().unwrap()),
                    (bytes(slot).to_vec(), added)
                );
                added += 1;
            }
        }
    });
}

/// The runs are of any length, so most end with a put that the device was not asked to report.
#[test]
fn every_kind_of_wait_ends_after_any_number_of_puts() {
    on_each::<2>(&[], |cluster| {
        let (origin, mut random) = (&cluster.workers[0], fastrand::Rng::with_seed(1));
        let (memory, key) = cluster.expose(1, 200);
        let mut peer = cluster.connect(0, 1);
        for round in 1..=120 {
            let is_burst = round % 5 == 0;
            let count = random.usize(1..if is_burst || round % 7 == 0 { 200 } else { 6 });
            for at in 0..count {
                let put = peer.post_put(&key, at, vec![round]);
                if is_burst {
                    continue;
                }
                cluster.until(|| put.is_complete());
                if random.bool() {
                    origin.progress();
                }
            }
            let wait = match round % 4 {
                0 => peer.start_flush(),
                1 => origin.start_flush(),
                2 => std::mem::replace(&mut peer, cluster.connect(0, 1)).start_close(),
                _ => {
                    origin.fence().unwrap();
                    let behind = peer.start_get(&key, count - 1, vec![0]);
                    cluster.until(|| behind.is_complete());
                    assert_eq!(behind.wait().unwrap(), [round]);
                    continue;
                }
            };
            cluster.until(|| wait.is_complete());
            wait.wait().unwrap();
            assert_eq!(memory.to_vec()[..count], vec![round; count]);
        }
    });
}

/// A program that waits for each put's buffer, as `shmem_p` does, would otherwise pay round trips.
#[test]
fn a_burst_of_short_puts_needs_no_answer_and_a_flush_reports_its_loss() {
    on::<2>(&[("rc", Service::Rc)], &[], |cluster| {
        let (peer, (memory, key)) = (cluster.connect(0, 1), cluster.expose(1, 8192));
        peer.put(&key, 0, b"fresh").unwrap();
        cluster.fabric.stall(2);
        // Each takes a buffer, of which a worker has only a few at first.
        let copied = peer.post_put(&key, 0, vec![1; 8192]);
        let puts = Vec::from_iter((0..100).map(|_| peer.post_put(&key, 0, b"stale")));
        assert!(copied.is_complete());
        let flush = peer.start_flush();
        puts.into_iter().for_each(|put| _ = put.wait_timeout(PATIENCE).unwrap());
        assert!(!flush.is_complete() && memory.to_vec().starts_with(b"fresh"));
        cluster.fabric.unplug(2);
        assert_eq!(flush.wait_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Disconnected);
    });
}

/// No request tells their caller to make progress, so it may poll its memory for an answer instead.
#[test]
fn puts_that_get_no_request_leave_without_progress() {
    on::<2>(&[("rc", Service::Rc)], &[("ASYNC_PROGRESS", "n")], |cluster| {
        let (peer, (memory, key)) = (cluster.connect(0, 1), cluster.expose(1, 1));
        let first = peer.start_put(&key, 0, vec![0]);
        cluster.until(|| first.is_complete());
        let (raw, at) = (peer.worker().raw(), (&key, key.address()));
        for byte in 1..=60 {
            let (put, bytes) = (Action::Put { confirmed: false }, [byte]);
            // SAFETY: the put must be through with the bytes when it returns.
            let buffer = unsafe { Buffer::new(bytes.as_ptr(), 1) };
            if byte % 2 == 0 {
                assert!(raw.access_detached(peer.id, put, at, buffer).unwrap());
            } else {
                let started = raw.access(peer.id, put, at, buffer, || Err(would_wait()));
                assert!(matches!(started, Ok(Started::Done(_))));
            }
            assert_eq!(memory.to_vec(), bytes);
        }
    });
}

#[test]
fn an_atomic_that_gets_no_request_leaves_without_progress() {
    on::<2>(&[("rc", Service::Rc)], &[("ASYNC_PROGRESS", "n"), ("NIC_ATOMICS", "y")], |cluster| {
        let (peer, (memory, key)) = (cluster.connect(0, 1), cluster.expose(1, 16));
        let first = peer.start_put(&key, 8, vec![0]);
        cluster.until(|| first.is_complete());
        while peer.worker().progress() {}
        let (raw, put, bytes) = (peer.worker().raw(), Action::Put { confirmed: false }, [7]);
        // SAFETY: the put must be through with the bytes when it returns.
        let buffer = unsafe { Buffer::new(bytes.as_ptr(), 1) };
        assert!(raw.access_detached(peer.id, put, (&key, key.address() + 8), buffer).unwrap());
        let add = Action::Atomic { op: uct::AtomicOp::Add(1), width: 8, fetch: false };
        raw.access_detached(peer.id, add, (&key, key.address()), Buffer::EMPTY).unwrap();
        assert_eq!(memory.to_vec()[..9], [&1u64.to_ne_bytes()[..], &bytes].concat());
    });
}

/// After a few turns progress lets such puts wait for company, but only if the async thread sees to them.
#[test]
fn puts_that_are_each_followed_by_progress_need_no_more_of_it() {
    for has_help in ["y", "n"] {
        on::<2>(&[("ud", Service::Ud)], &[("ASYNC_PROGRESS", has_help)], |cluster| {
            let (peer, (memory, key)) = (cluster.connect(0, 1), cluster.expose(1, 1));
            let first = peer.start_put(&key, 0, vec![0]);
            cluster.until(|| first.is_complete());
            let (put, at) = (Action::Put { confirmed: false }, (&key, key.address()));
            for byte in 1..=10 {
                let bytes = [byte];
                // SAFETY: the put must be through with the bytes when it returns.
                let buffer = unsafe { Buffer::new(bytes.as_ptr(), 1) };
                assert!(peer.worker().raw().access_detached(peer.id, put, at, buffer).unwrap());
                while peer.worker().progress() {}
            }
            let start = Instant::now();
            while memory.to_vec() != [10] {
                cluster.workers[1].progress();
                assert!(start.elapsed() < PATIENCE);
            }
        });
    }
}

#[test]
fn a_flush_ends_after_the_gets_before_it_and_reports_one_that_had_no_request() {
    on_each::<2>(&[], |cluster| {
        let (peer, (memory, key)) = (cluster.connect(0, 1), cluster.expose(1, 300));
        let expected = Vec::from_iter((0..300).map(|nth| nth as u8));
        peer.put(&key, 0, &expected).unwrap();
        let get = |target: &mut [u8], offset: usize| {
            // SAFETY: a flush follows.
            let buffer = unsafe { Buffer::new(target.as_mut_ptr(), target.len()) };
            let at = (&key, key.address() + offset as u64);
            assert!(
                !peer.worker().raw().access_detached(peer.id, Action::Get, at, buffer).unwrap()
            );
        };
        for count in [1, 2, 100] {
            let mut got = vec![0xff; 3 * count];
            (0..)
                .step_by(3)
                .zip(got.chunks_mut(3))
                .for_each(|(offset, target)| get(target, offset));
            let (last, flush) = (peer.start_get(&key, 9, vec![0]), peer.start_flush());
            flush.wait_timeout(PATIENCE).unwrap();
            assert!(last.is_complete() && got == expected[..3 * count]);
        }
        drop(memory);
        let mut byte = [0];
        get(&mut byte, 0);
        assert_eq!(
            peer.start_flush().wait_timeout(PATIENCE).unwrap_err().kind(),
            ErrorKind::InvalidKey
        );
    });
}

#[test]
fn a_flush_reports_a_lone_put_that_was_refused_or_lost() {
    on_each::<3>(&[("KEEPALIVE_TIMEOUT", "400ms")], |cluster| {
        for target in [1, 2] {
            let (peer, (memory, key)) = (cluster.connect(0, target), cluster.expose(target, 8));
            peer.put(&key, 0, b"fresh").unwrap();
            if target == 1 {
                drop(memory)
            } else {
                cluster.fabric.unplug(3)
            }
            peer.worker().progress();
            let posted = peer.post_put(&key, 0, b"stale").wait_timeout(PATIENCE);
            let failure = posted.and_then(|_| peer.start_flush().wait_timeout(PATIENCE));
            assert_ne!(failure.unwrap_err().kind(), ErrorKind::TimedOut);
        }
    });
}

#[test]
fn a_put_is_confirmed_before_a_server_follows_its_client_in_closing() {
    on_each::<2>(&[("ASYNC_PROGRESS", "n")], |cluster| {
        let [host, guest] = &cluster.workers;
        let (client, server) = cluster.call();
        let (memory, key) = cluster.expose(1, 4);
        let first = server.start_put(&key, 0, b"open");
        cluster.until(|| first.is_complete());
        while host.progress() | guest.progress() {}
        client.close().unwrap();
        while guest.progress() {}
        let posted = server.post_put(&key, 0, b"last");
        host.progress();
        let flush = host.start_flush();
        cluster.until(|| posted.is_complete() && flush.is_complete());
        flush.wait().unwrap();
        // The async thread serves `ud` even so, and the server may have heard of the close first.
        match posted.wait().map_err(|failed| failed.error.kind()) {
            Ok(_) => assert_eq!(memory.to_vec(), b"last"),
            Err(kind) => assert_eq!(kind, ErrorKind::Disconnected),
        }
    });
}

#[test]
fn puts_that_nobody_waits_for_do_not_keep_a_server_from_following_its_client() {
    on_each::<2>(&[("CLOSE_TIMEOUT", "600s")], |cluster| {
        let (client, server) = cluster.call();
        let (memory, key) = cluster.expose(1, 1);
        for byte in 1..=4 {
            drop(server.post_put(&key, 0, vec![byte]));
            cluster.until(|| memory.to_vec() == [byte]);
        }
        client.close().unwrap();
        cluster.until(|| server.failure().now().is_some());
        cluster.workers[0].flush().unwrap();
    });
}

#[test]
fn a_flush_of_a_failing_endpoint_waits_until_the_device_has_let_go() {
    on_each::<2>(&[], |cluster| {
        let (peer, (_memory, key)) = (cluster.connect(0, 1), cluster.expose(1, MAX_LEN));
        peer.put(&key, 0, b"connected").unwrap();
        cluster.fabric.unplug(2);
        let get = peer.start_get(&key, 0, vec![0; MAX_LEN]);
        get.abort(&ucs::error!(Protocol, "as if the peer had sent nonsense"));
        // If the get has failed by itself already, the flush may find nothing amiss.
        let _ = peer.flush();
        assert!(get.is_complete() && get.wait().is_err());
    });
}
