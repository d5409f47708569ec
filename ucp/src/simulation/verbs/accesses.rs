//! Puts, gets and atomics, and the flushes that wait for them.

use super::*;
use crate::Atomic;
use crate::raw::{Action, Buffer, Started, would_wait};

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
fn the_last_write_before_a_flush_learns_to_ask_for_the_only_reply() {
    on::<2>(&[("ud", Service::Ud)], &[], |cluster| {
        let (peer, (memory, key)) = (cluster.connect(0, 1), cluster.expose(1, 16));
        let messages = || cluster.workers.each_ref().map(|it| it.raw().traffic()[0].sent);
        let epoch = |puts: u8, adds: bool| {
            let before = messages();
            (1..=puts).for_each(|byte| drop(peer.post_put(&key, 8, vec![byte])));
            drop(adds.then(|| peer.post_atomic(&key, 0, Atomic::Add(1u64))));
            let flush = if adds { peer.start_flush() } else { peer.worker().start_flush() };
            cluster.until(|| flush.is_complete());
            flush.wait().unwrap();
            assert_eq!(memory.to_vec()[8], puts);
            [0, 1].map(|end| messages()[end] - before[end])
        };
        for (puts, adds) in [(1, false), (5, false), (3, true)] {
            let learned = [(); 4].map(|()| epoch(puts, adds))[3];
            assert_eq!(learned, [u64::from(puts) + u64::from(adds), 1], "{puts} puts");
        }
    });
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

/// `shmem_putmem_nbi` and its kin free their requests at once.
#[test]
fn a_flush_reports_a_failed_access_whose_request_was_let_go() {
    let accesses: [fn(&Endpoint, &RemoteKey); 4] = [
        |peer, key| drop(peer.post_put(key, 0, vec![0; 40_000])),
        |peer, key| drop(peer.start_put(key, 0, vec![0; 8])),
        |peer, key| drop(peer.start_get(key, 0, vec![0; 8])),
        |peer, key| drop(peer.start_atomic(key, 0, Atomic::Add(1u64))),
    ];
    for (access, is_lost) in accesses.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        // Only the keepalive time would tell `ud` of a loss.
        let transports = &TRANSPORTS[..if is_lost { 2 } else { 3 }];
        on::<2>(transports, &[("ASYNC_PROGRESS", "n")], |cluster| {
            let (peer, (memory, key)) = (cluster.connect(0, 1), cluster.expose(1, 40_000));
            let first = peer.start_put(&key, 0, b"fresh");
            cluster.until(|| first.is_complete());
            // Nothing may answer before the request is dropped.
            cluster.fabric.jam_datagram_queues(1);
            if is_lost {
                cluster.fabric.unplug(2)
            } else {
                drop(memory)
            }
            access(&peer, &key);
            cluster.fabric.unjam(1);
            let flush = cluster.workers[0].start_flush();
            cluster.until(|| flush.is_complete());
            assert!(flush.wait().is_err());
        });
    }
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
        assert!(peer.flush().is_err() && get.is_complete() && get.wait().is_err());
    });
}

#[test]
fn each_of_many_unfinished_flushes_vouches_for_the_access_before_it() {
    const COUNT: usize = 100;
    on_each::<2>(&[], |cluster| {
        cluster.fabric.lag(1);
        let (peer, (memory, key)) = (cluster.connect(0, 1), cluster.expose(1, COUNT * 9000));
        for (round, len) in [8, 8, 600, 9000].into_iter().enumerate() {
            let bytes = |slot| pattern(round as u64, slot, len);
            let flushes = Vec::from_iter((0..COUNT).map(|slot| {
                drop(peer.post_put(&key, slot * len, bytes(slot)));
                peer.start_flush()
            }));
            for (slot, flush) in flushes.into_iter().enumerate() {
                cluster.until(|| flush.is_complete());
                assert!(
                    flush.wait().is_ok() && memory.to_vec()[slot * len..][..len] == *bytes(slot)
                );
            }
            let get = |slot| (peer.start_get(&key, slot * len, vec![0; len]), peer.start_flush());
            for (slot, (get, flush)) in Vec::from_iter((0..COUNT).map(get)).into_iter().enumerate()
            {
                cluster.until(|| flush.is_complete());
                assert!(get.is_complete() && get.wait().unwrap() == bytes(slot));
            }
        }
    });
}

#[test]
fn the_slices_of_a_region_share_a_few_registrations() {
    const SLICE: usize = 16 << 10;
    const LEN: usize = 512 * SLICE;
    on::<2>(&TRANSPORTS[..2], &[], |cluster| {
        let (peer, (far, key)) = (cluster.connect(0, 1), cluster.expose(1, SLICE));
        let (near, bytes) = (cluster.expose(0, LEN).0, pattern(1, 0, SLICE));
        far.write(0, bytes).unwrap();
        let get = |at| {
            let getting = peer.start_get(&key, 0, near.slice(at..at + SLICE).unwrap());
            cluster.until(|| getting.is_complete());
            getting.wait().unwrap();
        };
        get(0);
        let before = cluster.fabric.census().regions;
        (0..LEN).step_by(SLICE).for_each(get);
        assert!(near.to_vec() == bytes.repeat(LEN / SLICE));
        assert!(cluster.fabric.census().regions < before + 10);
    });
}

#[test]
fn more_accesses_than_may_be_under_way_all_end() {
    const COUNT: usize = 3000;
    on_each::<2>(&[], |cluster| {
        let (peer, (memory, key)) = (cluster.connect(0, 1), cluster.expose(1, 8 + COUNT));
        for at in 0..COUNT {
            drop(peer.post_put(&key, 8 + at, vec![at as u8]));
        }
        cluster.workers[0].fence().unwrap();
        let gets = Vec::from_iter((0..COUNT).map(|at| peer.start_get(&key, 8 + at, vec![0])));
        (0..COUNT).for_each(|_| drop(peer.post_atomic(&key, 0, Atomic::Add(1u64))));
        let flush = peer.start_flush();
        cluster.until(|| flush.is_complete());
        flush.wait().unwrap();
        assert!(gets.into_iter().enumerate().all(|(at, get)| get.wait().unwrap() == [at as u8]));
        assert_eq!(memory.to_vec()[..8], (COUNT as u64).to_le_bytes());
    });
}
