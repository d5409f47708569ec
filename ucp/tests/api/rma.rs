use crate::rig::*;
use rustix::event::PollFlags;
use std::time::{Duration, Instant};
use ucp::{Access, Atomic, Context, Endpoint, ErrorKind, Memory, RemoteKey, Transfer, Worker};
use ucs::poller::wait_for;

/// Memory of both kinds: allocated, which a peer on this host maps, and the user's own.
fn regions(context: &Context, len: usize, access: Access) -> [(Memory, RemoteKey); 2] {
    let registered = context.register(vec![0; len], access).unwrap();
    [context.allocate(len, access).unwrap(), registered].map(|memory| {
        let key = context.unpack_key(&memory.pack_key()).unwrap();
        (memory, key)
    })
}

/// The one length of get that shm reads directly on every machine.
const DIRECT: usize = 96 << 10;

#[test]
fn puts_and_gets_of_every_size_need_no_progress_at_the_target() {
    each_pair(|pair| {
        for (memory, key) in regions(&pair.bob.context(), 3_000_010, Access::ReadWrite) {
            for len in SIZES {
                pair.to_bob.start_put(&key, 3, payload(1, len)).wait_timeout(PATIENCE).unwrap();
                assert!(memory.slice(3..3 + len).unwrap().to_vec() == payload(1, len));
                drop(pair.to_bob.post_put(&key, 5, payload(2, len)));
                pair.alice.start_flush().wait_timeout(PATIENCE).unwrap();
                let got =
                    pair.to_bob.start_get(&key, 5, vec![0; len]).wait_timeout(PATIENCE).unwrap();
                assert!(got == payload(2, len));
            }
        }
    });
}

/// Over shm, the first of a window is read directly, and the rest are served.
#[test]
fn a_get_sees_the_put_before_it_and_ends_before_the_flush_after_it() {
    each_pair(|pair| {
        let [_, (_memory, key)] = regions(&pair.bob.context(), DIRECT + 8, Access::ReadWrite);
        for (seed, window) in [(1, 1), (2, 1), (3, 5)] {
            pair.to_bob.put(&key, 0, &payload(seed, DIRECT + 8)).unwrap();
            let gets = (0..window).map(|at| pair.to_bob.start_get(&key, at, vec![0; DIRECT]));
            let gets: Vec<_> = gets.collect();
            pair.to_bob.flush().unwrap();
            for (at, get) in gets.into_iter().enumerate() {
                assert!(get.is_complete());
                assert!(pair.finish(get).unwrap() == payload(seed, DIRECT + 8)[at..at + DIRECT]);
            }
        }
    });
}

#[test]
fn no_flush_or_close_overtakes_a_get_that_the_async_thread_has_finished() {
    let barriers: [fn(&Worker, Endpoint) -> ucp::Result<()>; 4] = [
        |_, endpoint| endpoint.flush(),
        |worker, _endpoint| worker.flush(),
        |_, endpoint| endpoint.close(),
        |worker, _endpoint| {
            let unused = worker.connect(worker.address())?;
            unused.flush().inspect(|()| assert_eq!(unused.transport(), None, "it has connected"))
        },
    ];
    each_transport(|context| {
        for barrier in barriers {
            let Pair { alice, bob, to_bob, to_alice: _to_alice } = pair(context);
            let [_, (_memory, key)] = regions(&bob.context(), 8, Access::ReadWrite);
            let (get, start) = (to_bob.start_get(&key, 0, vec![0; 8]), Instant::now());
            while !alice.dump().contains("; 1 events wait") {
                assert!(start.elapsed() < PATIENCE, "{}", alice.dump());
                std::thread::yield_now();
            }
            barrier(&alice, to_bob).unwrap();
            assert!(get.is_complete());
        }
    });
}

#[test]
fn atomics_of_both_widths_return_the_old_value() {
    each_pair(|pair| {
        for (memory, key) in regions(&pair.bob.context(), 16, Access::ReadWrite) {
            use Atomic::*;
            let swap = |expected, new| CompareSwap { expected, new };
            let steps = [
                (Add(6), 0),
                (And(3), 6),
                (Or(8), 2),
                (Xor(9), 10),
                (Swap(7), 3),
                (swap(1, 2), 7),
                (swap(7, 1), 7),
            ];
            for (atomic, old) in steps {
                assert_eq!(pair.to_bob.atomic::<u64>(&key, 0, atomic), Ok(old));
            }
            drop(pair.to_bob.post_atomic(&key, 8, Add(u32::MAX)));
            assert_eq!(
                pair.finish(pair.to_bob.start_atomic(&key, 8, Add(3u32))).unwrap(),
                u32::MAX
            );
            assert_eq!(memory.to_vec(), [1u64, 2].map(u64::to_le_bytes).concat());
            assert_eq!(
                pair.to_bob.atomic(&key, 4, Add(1u64)).unwrap_err().kind(),
                ErrorKind::InvalidInput
            );
        }
    });
}

#[test]
fn a_fence_orders_a_put_by_message_before_a_direct_atomic() {
    each_pair(|pair| {
        let [(flags, flag_key), (data, data_key)] =
            regions(&pair.bob.context(), 1 << 20, Access::ReadWrite);
        for round in 1..10 {
            drop(pair.to_bob.post_put(&data_key, 0, payload(round, 1 << 20)));
            pair.alice.fence().unwrap();
            drop(pair.to_bob.post_atomic(&flag_key, 0, Atomic::Swap(round)));
            pair.until(|| {
                flags.atomic_u64(0).unwrap().load(std::sync::atomic::Ordering::Acquire) == round
            });
            assert!(data.to_vec() == payload(round, 1 << 20));
        }
    });
}

#[test]
fn a_bad_access_fails_alone_and_changes_no_byte() {
    each_pair(|pair| {
        let (context, endpoint) = (pair.bob.context(), &pair.to_bob);
        for (memory, key) in regions(&context, 100, Access::ReadWrite) {
            for (offset, len) in [(93, 8), (101, 1), (usize::MAX - 3, 8), (0, 101)] {
                let error = endpoint.put(&key, offset, &vec![1; len]).unwrap_err();
                let (asked, region) = (format!("({len} bytes)"), format!("{:#x}..", key.address()));
                assert_eq!(error.kind(), ErrorKind::OutOfRange);
                assert!(
                    error.to_string().contains(&asked) && error.to_string().contains(&region),
                    "{error}"
                );
                assert_eq!(endpoint.get(&key, offset, &mut vec![1; len]), Err(error));
            }
            assert_eq!(memory.to_vec(), [0; 100]);
            endpoint.put(&key, 92, &[1; 8]).unwrap();
        }
        for (memory, key) in regions(&context, 8, Access::Read) {
            assert_eq!(endpoint.put(&key, 0, &[1]).unwrap_err().kind(), ErrorKind::AccessDenied);
            assert_eq!(
                endpoint.atomic(&key, 0, Atomic::Add(1u64)).unwrap_err().kind(),
                ErrorKind::AccessDenied
            );
            assert_eq!(
                pair.finish(endpoint.start_get(&key, 0, vec![1; 8])).unwrap(),
                memory.to_vec()
            );
        }
    });
}

fn is_served_by_device(pair: &Pair) -> bool {
    matches!(pair.to_bob.transport(), Some("rc" | "dc" | "efa"))
}

#[test]
fn a_stale_key_fails_alone() {
    each_transport_with(&[("CLOSE_TIMEOUT", "1s")], |context| {
        let pair = &pair(context);
        for (memory, key) in regions(&pair.bob.context(), 1 << 20, Access::ReadWrite) {
            pair.to_bob.put(&key, 0, b"fresh").unwrap();
            pair.to_bob.get(&key, 0, &mut vec![1; DIRECT]).unwrap();
            drop(memory);
            if is_served_by_device(pair) {
                // A device may refuse by breaking the connection, which must harm no other peer.
                let carol = pair.bob.context().worker().unwrap();
                let doomed = carol.connect(pair.bob.address()).unwrap();
                let refusal = doomed.start_put(&key, 0, b"stale").wait_timeout(PATIENCE);
                assert_ne!(refusal.unwrap_err().kind(), ErrorKind::TimedOut);
                pair.to_bob.flush().unwrap();
                continue;
            }
            for len in [8, DIRECT, 1 << 20] {
                assert_eq!(
                    pair.to_bob.put(&key, 0, &vec![1; len]).unwrap_err().kind(),
                    ErrorKind::InvalidKey
                );
                let mut untouched = vec![1; len];
                let refusal = pair.to_bob.get(&key, 0, &mut untouched).unwrap_err();
                assert_eq!(refusal.kind(), ErrorKind::InvalidKey);
                assert!(untouched == vec![1; len]);
            }
            let posted =
                pair.finish(pair.to_bob.post_put(&key, 0, b"stale")).map(drop).map_err(Into::into);
            assert_eq!(posted.and(pair.to_bob.flush()).unwrap_err().kind(), ErrorKind::InvalidKey);
            pair.to_bob.flush().unwrap();
        }
    });
}

/// The last of 64 blocks of 65,537 bytes overruns a region that holds 64 of 65,536.
#[test]
fn a_batch_has_a_result_for_each_transfer() {
    each_pair(|pair| {
        let local =
            pair.alice.context().register(payload(3, 64 * 65_537), Access::ReadWrite).unwrap();
        for (block, good) in [(65_536, 64), (65_537, 63)] {
            let transfers: Vec<_> = (0..64)
                .map(|n| Transfer { local: n * block, remote: n * block, len: block })
                .collect();
            for (memory, key) in regions(&pair.bob.context(), 64 * 65_536, Access::ReadWrite) {
                let results = pair.to_bob.start_put_batch(&key, &local, &transfers).wait();
                assert!(
                    results[..good].iter().all(Result::is_ok)
                        && results[good..].iter().all(Result::is_err)
                );
                let expected = [
                    payload(3, 64 * 65_537)[..good * block].to_vec(),
                    vec![0; memory.len() - good * block],
                ]
                .concat();
                assert!(memory.to_vec() == expected);
                let copy = pair.alice.context().allocate(local.len(), Access::Read).unwrap();
                assert_eq!(pair.to_bob.start_get_batch(&key, &copy, &transfers).wait(), results);
                assert!(copy.to_vec()[..memory.len()] == expected);
            }
        }
    });
}

#[test]
fn a_worker_accesses_its_own_memory_at_once_until_that_is_unmapped() {
    each_transport(|context| {
        let worker = context.worker().unwrap();
        let own = worker.connect(worker.address()).unwrap();
        let [_, (memory, key)] = regions(context, DIRECT, Access::ReadWrite);
        // The first put waits for the connection, and the get must not pass it.
        drop(own.post_put(&key, 0, payload(1, DIRECT)));
        own.establish().unwrap();
        let got = own.start_get(&key, 0, vec![0; DIRECT]).wait_timeout(PATIENCE).unwrap();
        assert!(got == payload(1, DIRECT));
        own.flush().unwrap();

        let put = own.start_put(&key, 0, vec![0; DIRECT]);
        let add = own.start_atomic(&key, 8, Atomic::Add(3u64));
        let get = own.start_get(&key, 0, vec![9; 16]);
        assert!(put.is_complete() && add.is_complete() && get.is_complete());
        assert_eq!(add.wait().unwrap(), 0);
        assert_eq!(get.wait().unwrap(), [0, 3].map(u64::to_ne_bytes).concat());

        drop(memory);
        assert_eq!(own.get(&key, 0, &mut [0]).unwrap_err().kind(), ErrorKind::InvalidKey);
    });
}

#[test]
fn a_write_by_message_does_not_change_what_an_earlier_get_reads() {
    let context =
        &Context::with_settings(&settings(&[("TLS", "tcp"), ("NET_DEVICES", "lo")])).unwrap();
    let (pair, [_, (memory, key)]) =
        (pair(context), regions(context, 3_000_008, Access::ReadWrite));
    pair.to_bob.put(&key, 0, &payload(0, 3_000_008)).unwrap();
    for len in [8, 1000, 300_000, 3_000_000] {
        let before = memory.to_vec();
        let gets = [0, 0, 8].map(|at| (at, pair.to_bob.start_get(&key, at, vec![0; len])));
        let add = pair.to_bob.start_atomic(&key, 0, Atomic::Add(1u64));
        drop(pair.to_bob.post_put(&key, len, payload(len as u64, 8)));
        pair.finish(add).unwrap();
        for (at, get) in gets {
            assert!(
                get.is_complete() || len > 8192,
                "the atomic's answer has passed a short get's"
            );
            assert!(pair.finish(get).unwrap() == before[at..at + len], "{len} B at {at}");
        }
        pair.to_bob.flush().unwrap();
    }
}

#[test]
fn a_target_on_this_host_that_has_kept_an_origin_waiting_is_done_without() {
    let context = &Context::with_settings(&settings(&[("TLS", "shm"), ("ASYNC_PROGRESS", "n")]));
    let (context, mut bytes) = (context.as_ref().unwrap(), vec![0u8; 3_000_010]);
    // SAFETY: the bytes outlive it, and are left alone meanwhile.
    let memory =
        unsafe { context.register_raw(bytes.as_mut_ptr(), bytes.len(), Access::ReadWrite) };
    let (pair, memory) = (pair(context), memory.unwrap());
    let key = context.unpack_key(&memory.pack_key()).unwrap();
    pair.finish(pair.to_bob.start_establish()).unwrap();
    let first = pair.to_bob.start_put(&key, 0, vec![1; 8]);
    assert!((0..3).all(|_| !first.completes_within(Duration::from_millis(20))));

    // What follows a put by message must not pass it. Only a long one waits until it can attach.
    assert!(pair.to_bob.post_put(&key, 0, vec![2; 40_000]).completes_within(PATIENCE));
    let get = pair.to_bob.start_get(&key, 0, vec![0; 8]);
    let long = pair.to_bob.start_put(&key, 0, vec![3; 1 << 20]);
    assert!(!get.is_complete() && !long.is_complete() && memory.to_vec()[..8] == [0; 8]);
    assert_eq!(pair.finish(get).unwrap(), [2; 8]);
    assert!(first.is_complete() && long.completes_within(PATIENCE));

    for len in SIZES {
        pair.to_bob.start_put(&key, 3, payload(1, len)).wait_timeout(PATIENCE).unwrap();
        assert!(memory.slice(3..3 + len).unwrap().to_vec() == payload(1, len));
        drop(pair.to_bob.post_put(&key, 5, payload(2, len)));
        pair.alice.start_flush().wait_timeout(PATIENCE).unwrap();
        let got = pair.to_bob.start_get(&key, 5, vec![0; len]).wait_timeout(PATIENCE).unwrap();
        assert!(got == payload(2, len));
    }

    // A target that has looked at its memory must not sleep through a put, early or late.
    let put = || assert!(pair.to_bob.post_put(&key, 0, vec![4; 8]).is_complete());
    for _ in 0..2 {
        pair.until(|| pair.bob.arm().unwrap());
        put();
        assert!(wait_for(&pair.bob, PollFlags::IN, Some(PATIENCE)));
        while pair.bob.progress() {}
        put();
        assert!(!pair.bob.arm().unwrap());
    }

    drop(memory);
    let before = bytes.clone();
    let stale = pair.finish(pair.to_bob.start_put(&key, 0, vec![9; 100]));
    assert!(stale.unwrap_err().error.kind() == ErrorKind::InvalidKey && bytes == before);
}

#[test]
fn a_target_that_has_armed_once_is_woken_by_a_put_after_it_has_seen_another() {
    let context = &Context::with_settings(&settings(&[("TLS", "shm")])).unwrap();
    let mut bytes = [0u8; 8];
    // SAFETY: the bytes outlive it, and are left alone meanwhile.
    let memory = unsafe { context.register_raw(bytes.as_mut_ptr(), 8, Access::ReadWrite) }.unwrap();
    let (pair, key) = (pair(context), context.unpack_key(&memory.pack_key()).unwrap());
    let attaches = || {
        let putting = pair.to_bob.start_put(&key, 0, vec![1; 8]);
        let is_attached = putting.is_complete();
        putting.wait_timeout(PATIENCE).unwrap();
        is_attached
    };
    let leave_to_the_async_thread = || {
        while pair.bob.progress() {}
        pair.alice.probe(1).wait_timeout(Duration::from_millis(50)).is_err()
    };
    // Until the origin has been kept waiting for long enough, its puts go by message.
    pair.until(|| {
        pair.bob.arm().unwrap() && attaches() && leave_to_the_async_thread() && attaches()
    });
    assert!(wait_for(&pair.bob, PollFlags::IN, Some(PATIENCE)));
}

#[test]
fn a_workers_flush_covers_what_fences_have_passed_over() {
    each_transport_with(&[("ASYNC_PROGRESS", "n")], |context| {
        let far = Context::with_settings(context.settings()).unwrap();
        let pair = Pair::of(context.worker().unwrap(), far.worker().unwrap());
        let memory = far.register(vec![0; 2], Access::ReadWrite).unwrap();
        let key = context.unpack_key(&memory.pack_key()).unwrap();
        pair.finish(pair.to_bob.start_establish()).unwrap();
        for round in 1..=3 {
            for offset in 0..2 {
                // Such a put goes by message even within a host.
                drop(pair.to_bob.post_put(&key, 0, vec![round + offset; 2]));
                (0..2).for_each(|_| pair.alice.fence().unwrap());
            }
            pair.finish(pair.alice.start_flush()).unwrap();
            assert_eq!(memory.to_vec(), [round + 1; 2]);
        }
    });
}

#[test]
fn what_waits_behind_an_access_goes_on_when_that_is_cancelled() {
    each_transport_with(&[("ASYNC_PROGRESS", "n")], |context| {
        let pair = pair(context);
        let [(_mapped, first), (_own, second)] = regions(context, 8, Access::ReadWrite);
        pair.finish(pair.to_bob.start_establish()).unwrap();
        // Over shm, the second waits for the target to confirm the first.
        drop(pair.to_bob.post_atomic(&second, 0, Atomic::Add(1u64)));
        let mut waiting = pair.to_bob.start_atomic(&first, 0, Atomic::Add(1u64));
        let sending = pair.to_bob.start_send(1, b"behind");
        while pair.alice.progress() {}
        waiting.cancel();
        assert!(sending.completes_within(PATIENCE));
        pair.finish(pair.alice.start_flush()).unwrap();
    });
}

/// A program that computes between its polls would otherwise move a few pieces for each.
#[test]
fn one_poll_takes_all_the_pieces_that_have_arrived_of_a_put_or_a_get() {
    const LEN: usize = 1 << 20;
    let context = Context::with_settings(&settings(&[("TLS", "posix"), ("ASYNC_PROGRESS", "n")]));
    let pair = pair(&context.unwrap());
    let [_, (memory, key)] = regions(&pair.bob.context(), LEN, Access::ReadWrite);
    pair.finish(pair.to_bob.start_put(&key, 0, payload(1, 8))).unwrap();
    let busy_polls = |worker: &Worker| (0..).take_while(|_| worker.progress()).count();

    let polls_for_a_put_and_a_get = |_| {
        let put = pair.to_bob.start_put(&key, 0, payload(2, LEN));
        busy_polls(&pair.alice);
        let for_the_put = busy_polls(&pair.bob);
        pair.finish(put).unwrap();
        assert!(memory.to_vec() == payload(2, LEN));

        let get = pair.to_bob.start_get(&key, 0, vec![0; LEN]);
        busy_polls(&pair.bob);
        let for_the_get = busy_polls(&pair.alice);
        assert!(pair.finish(get).unwrap() == payload(2, LEN));
        (for_the_put, for_the_get)
    };
    // A put's header may take one more. And a timer of the sender's may refill the ring meanwhile.
    assert!((0..10).map(polls_for_a_put_and_a_get).any(|polls| matches!(polls, (1 | 2, 1))));

    // Arming polls as the async thread does, which must soon let go of the lock.
    let get = pair.to_bob.start_get(&key, 0, vec![0; LEN]);
    busy_polls(&pair.bob);
    assert!(!pair.alice.arm().unwrap());
    let landed = || -> usize {
        let dump = pair.alice.dump();
        dump.split_once("get, ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
    };
    let by_arming = landed();
    pair.alice.progress();
    assert!(landed() > by_arming);
    pair.finish(get).unwrap();
}

#[test]
fn answers_that_are_always_there_at_once_keep_no_other_peer_waiting() {
    each_transport_with(&[("ASYNC_PROGRESS", "n")], |context| {
        let (pair, carol) = (pair(context), context.worker().unwrap());
        let memory = context.register(vec![0; 8], Access::ReadWrite).unwrap();
        let key = context.unpack_key(&memory.pack_key()).unwrap();
        let to_alice = carol.connect(pair.alice.address()).unwrap();
        let add = || {
            let adding = pair.to_bob.start_atomic(&key, 0, Atomic::Add(1u64));
            // The answer is there before Alice first looks.
            pair.until(|| {
                _ = (carol.progress(), pair.bob.progress(), pair.alice.progress());
                adding.is_complete()
            });
        };
        for count in [1, 20] {
            let receives = Vec::from_iter((0..count).map(|_| pair.alice.start_recv(1, vec![0])));
            let _sends = Vec::from_iter((0..count).map(|_| to_alice.start_send(1, vec![0])));
            let mut rounds = 0;
            while !receives[count - 1].is_complete() {
                add();
                rounds += 1;
            }
            assert!(count == 1 || rounds < 1000, "{rounds} round trips");
        }
    });
}

#[test]
fn a_worker_can_be_dropped_while_a_peer_goes_on_getting() {
    each_transport_with(&[("CLOSE_TIMEOUT", "inf")], |context| {
        let Pair { bob, to_bob, to_alice, .. } =
            Pair::of(context.shared_worker().unwrap(), context.shared_worker().unwrap());
        let memory = context.register(vec![0; 4 << 20], Access::Read).unwrap();
        let key = context.unpack_key(&memory.pack_key()).unwrap();
        let get = || to_bob.start_get(&key, 0, vec![0; 4 << 20]);
        let mut gets = std::collections::VecDeque::from([(); 8].map(|()| get()));
        gets.pop_front().unwrap().wait().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| drop((to_alice, bob)));
            let start = std::time::Instant::now();
            while gets.pop_front().unwrap().wait().is_ok() {
                assert!(start.elapsed() < PATIENCE, "the worker is still there");
                gets.push_back(get());
            }
        });
    });
}

/// The origin finds the answers and the end in one poll.
#[test]
fn confirmed_flushes_succeed_though_the_target_has_ended_since() {
    each_transport_with(&[("ASYNC_PROGRESS", "n")], |context| {
        let pair = pair(context);
        let memory = context.register(vec![0; 8], Access::ReadWrite).unwrap();
        let key = context.unpack_key(&memory.pack_key()).unwrap();
        pair.finish(pair.to_bob.start_establish()).unwrap();
        let flushes = [1, 2, 3].map(|byte| {
            drop(pair.to_bob.post_put(&key, 0, vec![byte; 4]));
            pair.to_bob.start_flush()
        });
        let done = pair.to_bob.start_send(1, b"done");
        done.wait_timeout(PATIENCE).unwrap();
        pair.bob.probe(1).wait_timeout(PATIENCE).unwrap();
        drop((pair.to_alice, pair.bob));
        flushes.into_iter().for_each(|flush| flush.wait_timeout(PATIENCE).unwrap());
    });
}
