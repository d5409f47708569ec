use crate::rig::*;
use std::time::Instant;
use ucp::{Context, ErrorKind, Receiving, Sending};

/// Enough to be sent uncopied, however slow loopback is.
const UNCOPIED: usize = 16 << 20;

#[test]
fn one_side_alone_can_connect() {
    each_transport(|context| {
        let (alice, bob) = (context.worker().unwrap(), context.worker().unwrap());
        let to_bob = alice.connect(bob.address()).unwrap();
        assert_eq!(to_bob.transport(), None);
        to_bob.start_send(1, b"one way").wait_timeout(PATIENCE).unwrap();
        assert_eq!(bob.start_recv(1, vec![0; 7]).wait_timeout(PATIENCE).unwrap().1, b"one way");
    });
}

#[test]
fn both_sides_at_once_keep_their_order() {
    each_transport(|context| {
        for _ in 0..20 {
            let pair = pair(context);
            for number in 0..5u8 {
                drop(
                    [&pair.to_bob, &pair.to_alice]
                        .map(|endpoint| endpoint.start_send(1, vec![number])),
                );
            }
            for (number, worker) in
                (0..5).flat_map(|number| [(number, &pair.alice), (number, &pair.bob)])
            {
                assert_eq!(pair.finish(worker.start_recv(1, vec![9])).unwrap().1, [number]);
            }
        }
    });
}

#[test]
fn a_worker_reaches_itself_over_any_transport() {
    for transport in ["self", "shm", "tcp"] {
        let context =
            Context::with_settings(&settings(&[("TLS", transport), ("NET_DEVICES", "lo")]))
                .unwrap();
        let worker = context.worker().unwrap();
        let to_itself = worker.connect(worker.address()).unwrap();
        for len in SIZES {
            let sending = to_itself.start_send(1, payload(1, len));
            assert!(
                worker.start_recv(1, vec![0; len]).wait_timeout(PATIENCE).unwrap().1
                    == payload(1, len)
            );
            sending.wait_timeout(PATIENCE).unwrap();
        }
        assert_eq!(to_itself.transport(), Some(transport));
        to_itself.start_close().wait_timeout(PATIENCE).unwrap();
    }
}

#[test]
fn a_long_message_to_itself_is_read_and_not_sent() {
    let worker = Context::with_settings(&settings(&[("TLS", "self")])).unwrap().worker().unwrap();
    let to_itself = worker.connect(worker.address()).unwrap();
    to_itself.establish().unwrap();
    let before = worker.traffic()[0].sent;
    let sending = to_itself.start_send(1, payload(1, 1 << 20));
    worker.start_recv(1, vec![0; 1 << 20]).wait_timeout(PATIENCE).unwrap();
    sending.wait_timeout(PATIENCE).unwrap();
    assert_eq!(worker.traffic()[0].sent - before, 2, "an offer and its reply");
}

#[test]
fn the_best_transport_that_both_have_is_chosen() {
    let worker = |transports| {
        let changes = [("TLS", transports), ("NET_DEVICES", "lo"), ("EFA_PROVIDER", "efa")];
        Context::with_settings(&settings(&changes)).unwrap().worker().unwrap()
    };
    for (theirs, chosen) in [("all", "shm"), ("^sm", "tcp")] {
        let pair = Pair::of(worker("all"), worker(theirs));
        pair.finish(pair.to_bob.start_establish()).unwrap();
        assert_eq!(pair.to_bob.transport(), Some(chosen));
    }
    let pair = Pair::of(worker("shm"), worker("tcp"));
    let error = pair.finish(pair.to_bob.start_send(1, b"")).unwrap_err().error;
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(error.to_string().contains("offers tcp, and this worker has shm"), "{error}");
}

#[test]
fn endpoints_can_be_closed_and_made_again_without_losing_a_message() {
    each_pair(|pair| {
        for round in 0..60u8 {
            let (from, to) =
                if round % 3 == 0 { (&pair.bob, &pair.alice) } else { (&pair.alice, &pair.bob) };
            let endpoint = from.connect(to.address()).unwrap();
            let sending =
                endpoint.start_send(1, vec![round; [1, 500_000][usize::from(round % 5 == 0)]]);
            match round % 2 {
                0 => pair.finish(endpoint.start_close()).unwrap(),
                _ => drop(endpoint),
            }
            let receiving = to.start_recv(1, vec![0; 500_000]);
            pair.finish(sending).unwrap();
            assert_eq!(pair.finish(receiving).unwrap().1[0], round);
        }
    });
}

#[test]
fn what_a_worker_sent_outlives_it() {
    each_transport(|context| {
        let Pair { alice, bob, to_bob, to_alice } = pair(context);
        (0..1000u32).for_each(|number| drop(to_bob.start_send(1, number.to_le_bytes().to_vec())));
        drop((alice, to_bob));
        assert!(to_alice.failure().wait_timeout(PATIENCE).is_ok());
        for number in 0..1000u32 {
            assert_eq!(
                bob.start_recv(1, vec![0; 4]).wait_timeout(PATIENCE).unwrap().1,
                number.to_le_bytes()
            );
        }
        assert!(to_alice.send(1, b"late").is_err());
    });
}

/// A message over TCP that lacks only its last byte, from a worker that moves only when it is called.
fn sent_uncopied(bob_has_help: &str) -> (Pair, Sending<Vec<u8>>, Receiving<Vec<u8>>) {
    let [alice, bob] = ["n", bob_has_help].map(|help| {
        let settings = settings(&[("TLS", "tcp"), ("NET_DEVICES", "lo"), ("ASYNC_PROGRESS", help)]);
        Context::with_settings(&settings).unwrap().worker().unwrap()
    });
    let (pair, start) = (Pair::of(alice, bob), Instant::now());
    let sending = pair.to_bob.start_send(1, payload(1, UNCOPIED));
    let receiving = pair.bob.start_recv(1, vec![0; UNCOPIED]);
    while !pair.alice.dump().contains("sent uncopied") {
        assert!(start.elapsed() < PATIENCE, "{}", pair.alice.dump());
        pair.bob.progress();
        pair.alice.progress();
    }
    (pair, sending, receiving)
}

#[test]
fn a_buffer_that_is_reused_after_an_abort_never_completes_its_receive() {
    let (pair, sending, receiving) = sent_uncopied("n");
    pair.to_bob.abort();
    let mut buffer = sending.wait().unwrap_err().buffer;
    buffer.fill(0);
    assert_eq!(receiving.wait_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Disconnected);
}

#[test]
fn a_worker_that_is_dropped_finishes_what_it_has_sent_uncopied() {
    let (pair, sending, receiving) = sent_uncopied("y");
    drop((sending, pair.to_bob, pair.alice));
    assert!(receiving.wait_timeout(PATIENCE).unwrap().1 == payload(1, UNCOPIED));
}

#[test]
fn a_worker_that_is_dropped_finds_a_request_for_a_payload_behind_other_messages() {
    let changes = [("TLS", "shm"), ("RNDV_SCHEME", "am"), ("ASYNC_PROGRESS", "n")];
    let pair = pair(&Context::with_settings(&settings(&changes)).unwrap());
    drop(pair.to_bob.start_send(1, payload(1, 100_000)));
    pair.until(|| pair.bob.probe(1).now().is_some());
    while pair.alice.progress() {}
    (0..2400).for_each(|_| pair.to_alice.send(2, b"first").unwrap());
    let receiving = pair.bob.start_recv(1, vec![0; 100_000]);
    while pair.bob.progress() {}
    drop((pair.to_bob, pair.alice));
    assert!(receiving.wait_timeout(PATIENCE).unwrap().1 == payload(1, 100_000));
}

#[test]
fn a_worker_that_is_dropped_finds_a_request_for_a_payload_on_a_quiet_socket() {
    let changes = [("TLS", "tcp"), ("RNDV_THRESH", "1K"), ("ASYNC_PROGRESS", "n")];
    let context = Context::with_settings(&settings(&changes)).unwrap();
    for idle_polls in 40..48 {
        let pair = pair(&context);
        drop(pair.to_bob.start_send(1, payload(1, 10_000)));
        pair.until(|| pair.bob.probe(1).now().is_some());
        pair.until(|| pair.alice.arm().unwrap());
        (0..idle_polls).for_each(|_| _ = pair.alice.progress());
        let receiving = pair.bob.start_recv(1, vec![0; 10_000]);
        while pair.bob.progress() {}
        drop((pair.to_bob, pair.alice));
        assert!(receiving.wait_timeout(PATIENCE).unwrap().1 == payload(1, 10_000));
    }
}

#[test]
fn an_abort_cancels_what_is_unfinished_and_fails_the_peers_endpoint() {
    each_transport(|context| {
        let Pair { alice: _alice, bob, to_bob, to_alice } = pair(context);
        let sending = to_bob.start_send_sync(1, b"unmatched");
        bob.probe(1).wait_timeout(PATIENCE).unwrap();
        to_bob.abort();
        assert_eq!(sending.wait_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(
            to_alice.failure().wait_timeout(PATIENCE).unwrap().kind(),
            ErrorKind::Disconnected
        );
    });
}

/// The peer may hang up before this end has learnt that its own last word has left.
#[test]
fn a_workers_flush_succeeds_amid_an_orderly_close() {
    each_transport_with(&[("ASYNC_PROGRESS", "n")], |context| {
        // A quiet socket is read only by some of the polls.
        for polls in 100..108 {
            let pair = pair(context);
            pair.finish(pair.to_bob.start_establish()).unwrap();
            let Pair { alice, bob, to_bob, to_alice } = pair;
            let first = to_alice.start_close();
            (0..polls).for_each(|_| _ = alice.progress() | bob.progress());
            drop(to_bob.start_send(1, vec![0]));
            let (second, flush) = (to_bob.start_close(), alice.start_flush());
            (0..polls).for_each(|_| _ = bob.progress());
            [flush, first, second].into_iter().for_each(|it| it.wait_timeout(PATIENCE).unwrap());
        }
    });
}
