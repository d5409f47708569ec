use crate::rig::*;
use ferrule_test::scaled;
use rustix::event::PollFlags;
use std::time::{Duration, Instant};
use std::{sync::mpsc, thread};
use ucp::{Context, Endpoint, Request, Worker};
use ucs::poller::wait_for;

/// With the async thread's help off, only the worker's own descriptor can end a sleep.
const UNAIDED: &[(&str, &str)] = &[("ASYNC_PROGRESS", "n")];

/// Waits without any spinning.
fn sleep_on<T, B: Send>(worker: &Worker, request: Request<T, B>) -> T {
    while !request.is_complete() {
        assert!(
            worker.progress()
                || !worker.arm().unwrap()
                || wait_for(worker, PollFlags::IN, Some(PATIENCE)),
            "lost a wake-up:\n{}",
            worker.dump()
        );
    }
    request.wait().unwrap()
}

/// Runs `side` on two threads, each with its own worker and an endpoint to the other.
fn duet(context: &Context, side: impl Fn(usize, &Worker, &Endpoint) + Sync) {
    let ((to_first, first), (to_second, second)) = (mpsc::channel(), mpsc::channel());
    thread::scope(|threads| {
        for (index, (outbox, inbox)) in
            [(to_second, first), (to_first, second)].into_iter().enumerate()
        {
            let side = &side;
            threads.spawn(move || {
                let worker = context.worker().unwrap();
                outbox.send(worker.address().clone()).unwrap();
                side(index, &worker, &worker.connect(&inbox.recv().unwrap()).unwrap());
            });
        }
    });
}

/// `PING_PONGS=1000000` makes a long run of it.
#[test]
fn sleeping_ping_pongs_with_random_gaps_lose_no_wake_up() {
    let usual = scaled(3000).max(100) as usize;
    let rounds = std::env::var("PING_PONGS").map_or(usual, |rounds| rounds.parse().unwrap());
    for aid in [UNAIDED, &[]] {
        each_transport_with(aid, |context| {
            duet(context, |side, worker, peer| {
                let mut random = fastrand::Rng::with_seed(side as u64);
                for turn in side..side + 2 * rounds {
                    let gap = Instant::now()
                        + Duration::from_nanos(random.u64(..[300, 30_000][turn / 2 % 2]));
                    while Instant::now() < gap {}
                    match turn % 2 {
                        0 => drop(sleep_on(worker, peer.start_send(1, b"ball"))),
                        _ => drop(sleep_on(worker, worker.start_recv(1, vec![0; 4]))),
                    }
                }
            });
        });
    }
}

/// The gaps fall on both sides of the time for which a wait polls first.
#[test]
fn a_wait_ends_whether_its_message_comes_before_or_after_it_sleeps() {
    each_transport_with(UNAIDED, |context| {
        duet(context, |side, worker, peer| {
            let mut random = fastrand::Rng::with_seed(side as u64);
            for _ in 0..scaled(500).max(50) {
                let receiving = worker.start_recv(1, vec![0; 4]);
                let gap = Instant::now() + Duration::from_micros(random.u64(..200));
                while Instant::now() < gap {}
                peer.send(1, b"ball").unwrap();
                while !receiving.is_complete() {
                    assert!(worker.progress() || worker.wait(Some(PATIENCE)).unwrap());
                }
            }
        });
    });
}

#[test]
fn a_sender_sleeps_until_there_is_room() {
    each_transport_with(&[UNAIDED[0], ("UNEXPECTED_BUDGET", "64K")], |context| {
        duet(context, |side, worker, peer| {
            // Even the fewest are more than the credit.
            for number in 0..scaled(3000).max(200) {
                match side {
                    0 => drop(sleep_on(worker, peer.start_send(1, payload(number, 8000)))),
                    _ => assert!(
                        sleep_on(worker, worker.start_recv(1, vec![0; 8000])).1
                            == payload(number, 8000)
                    ),
                }
            }
        });
    });
}

#[test]
fn a_signal_ends_one_wait() {
    each_transport(|context| {
        let worker = context.worker().unwrap();
        let signaller = worker.signaller();
        let signalling = thread::spawn(move || signaller.signal());
        assert!(worker.wait(Some(PATIENCE)).unwrap());
        signalling.join().unwrap();
        assert!(
            (0..3).any(
                |_| !worker.progress() && !worker.wait(Some(Duration::from_millis(5))).unwrap()
            )
        );
    });
}

#[test]
fn a_blocking_call_that_sleeps_does_not_use_up_the_programs_wake_up() {
    each_pair(|pair| {
        let receive_while_away = || {
            let receiving = pair.bob.start_recv(1, vec![0; 2]);
            pair.to_bob.start_send_sync(1, b"hi").wait_timeout(PATIENCE).unwrap();
            assert!(wait_for(&pair.bob, PollFlags::IN, Some(PATIENCE)));
            receiving
        };
        pair.until(|| pair.bob.arm().unwrap());
        pair.finish(receive_while_away()).unwrap();
        assert!(pair.bob.probe(2).wait_timeout(Duration::from_millis(20)).is_err());
        // Work ends the arming that the call has left behind.
        drop(pair.to_bob.start_send(2, b""));
        pair.finish(pair.bob.start_recv(2, vec![0])).unwrap();
        pair.finish(receive_while_away()).unwrap();

        pair.until(|| pair.bob.arm().unwrap());
        pair.bob.signaller().signal();
        assert!(pair.bob.probe(2).wait_timeout(Duration::from_millis(20)).is_err());
        assert!(wait_for(&pair.bob, PollFlags::IN, Some(Duration::ZERO)));
    });
}

#[test]
fn what_the_async_thread_leaves_keeps_the_owner_from_sleeping() {
    each_pair(|pair| {
        let receiving = pair.bob.start_recv(1, vec![0; 2]);
        pair.to_bob.start_send_sync(1, b"hi").wait_timeout(PATIENCE).unwrap();
        assert!(!receiving.is_complete(), "the async thread delivered");
        // Delivery waits for the next call if the async thread comes between.
        let start = Instant::now();
        while !receiving.is_complete() {
            assert!(!pair.bob.arm().unwrap() && pair.bob.progress() && start.elapsed() < PATIENCE);
        }
    });
}
