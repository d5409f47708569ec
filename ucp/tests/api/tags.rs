use crate::rig::*;
use ucp::{Datatype, ErrorKind, Filter, Growing, Packed};

#[test]
fn every_size_arrives_whole_expected_or_not_by_every_protocol() {
    let by_messages = [("RNDV_THRESH", "0"), ("RNDV_SCHEME", "am")];
    for protocol in [&[][..], &[("RNDV_THRESH", "0")], &[("RNDV_THRESH", "inf")], &by_messages] {
        each_transport_with(protocol, |context| {
            let pair = pair(context);
            for (len, is_expected) in SIZES.into_iter().flat_map(|len| [(len, true), (len, false)])
            {
                let early = is_expected.then(|| pair.bob.start_recv(5, vec![0xee; len + 3]));
                let sending = pair.to_bob.start_send(5, payload(1, len));
                let receiving = early.unwrap_or_else(|| {
                    pair.until(|| pair.bob.probe(5).now().is_some_and(|seen| seen.len == len));
                    pair.bob.start_recv(5, vec![0xee; len + 3])
                });
                let (received, bytes) = pair.finish(receiving).unwrap();
                assert_eq!((received.tag, received.len), (5, len));
                assert!(
                    bytes == [payload(1, len), vec![0xee; 3]].concat(),
                    "{len} B, {protocol:?}"
                );
                pair.finish(sending).unwrap();
            }
        });
    }
}

/// Over shm they stay in the ring, which goes round several times meanwhile.
#[test]
fn unexpected_messages_outlast_the_traffic_behind_them_and_their_sender() {
    each_transport(|context| {
        let pair = pair(context);
        let send = |tag, len| pair.finish(pair.to_bob.start_send(tag, payload(tag, len))).unwrap();
        for tag in 0..3 {
            send(tag, 3000 + tag as usize);
        }
        for tag in 3..200 {
            send(tag, 7000);
            pair.until(|| pair.bob.probe(tag).now().is_some());
            let (_, bytes) = pair.finish(pair.bob.start_recv(tag, vec![0; 7000])).unwrap();
            assert!(bytes == payload(tag, 7000));
        }
        let Pair { alice, bob, to_bob, to_alice } = pair;
        drop((to_bob, to_alice, alice));
        for tag in (0..3).rev() {
            let len = 3000 + tag as usize;
            let (_, bytes) = bob.start_recv(tag, vec![0; len]).wait_timeout(PATIENCE).unwrap();
            assert!(bytes == payload(tag, len));
        }
    });
}

#[test]
fn a_message_of_20_mib_arrives_while_its_sender_calls_nothing() {
    each_pair(|pair| {
        let sending = pair.to_bob.start_send(1, payload(2, 20 << 20));
        let receiving = pair.bob.start_recv(1, Growing::up_to(usize::MAX));
        assert!(receiving.wait_timeout(PATIENCE).unwrap().1[..] == payload(2, 20 << 20));
        sending.wait_timeout(PATIENCE).unwrap();
    });
}

#[test]
fn a_truncated_receive_reports_the_message_and_spares_the_next() {
    each_pair(|pair| {
        for (len, room) in SIZES[1..].iter().flat_map(|&len| [(len, len - 1), (len, 0)]) {
            let sendings = [len, 5].map(|len| pair.to_bob.start_send(9, payload(3, len)));
            let failed = pair.finish(pair.bob.start_recv(Filter::ANY, vec![0; room])).unwrap_err();
            assert_eq!(failed.error.kind(), ErrorKind::Truncated);
            assert_eq!(failed.received.map(|it| (it.tag, it.len)), Some((9, len)));
            assert!(failed.buffer == payload(3, len)[..room]);
            assert_eq!(pair.finish(pair.bob.start_recv(9, vec![0; 5])).unwrap().1, payload(3, 5));
            assert!(sendings.into_iter().all(|sending| pair.finish(sending).is_ok()));

            let sending = pair.to_bob.start_send(9, payload(3, len));
            let grown = pair.finish(pair.bob.start_recv(9, Growing::up_to(room))).unwrap_err();
            assert!(grown.received == failed.received && *grown.buffer == failed.buffer);
            pair.finish(sending).unwrap();
        }
    });
}

#[test]
fn a_synchronous_send_waits_for_its_match() {
    each_pair(|pair| {
        for len in SIZES {
            let sending = pair.to_bob.start_send_sync(1, payload(4, len));
            pair.until(|| pair.bob.probe(1).now().is_some());
            // A round trip later, any early answer would have come.
            drop(pair.to_alice.start_send(2, b""));
            pair.finish(pair.alice.start_recv(2, Vec::<u8>::new())).unwrap();
            assert!(!sending.is_complete());
            assert!(
                pair.finish(pair.bob.start_recv(1, vec![0; len])).unwrap().1 == payload(4, len)
            );
            pair.finish(sending).unwrap();
        }
    });
}

#[test]
fn a_claimed_message_is_hidden_from_receives_and_can_be_dropped() {
    each_pair(|pair| {
        for len in [8, 300_000] {
            let sendings = [1, 2, 3].map(|seed| pair.to_bob.start_send_sync(7, payload(seed, len)));
            let [first, second] =
                [(); 2].map(|()| pair.bob.claim(7).wait_timeout(PATIENCE).unwrap());
            assert_eq!((first.tag(), first.data_len()), (7, len));
            assert!(
                pair.finish(pair.bob.start_recv(7, vec![0; len])).unwrap().1 == payload(3, len)
            );
            assert!(pair.finish(first.start_recv(vec![0; len])).unwrap().1 == payload(1, len));
            drop(second);
            assert!(sendings.into_iter().all(|sending| pair.finish(sending).is_ok()));
        }
    });
}

#[test]
fn claimed_messages_keep_their_bytes_while_many_more_pass() {
    each_pair(|pair| {
        let claim = |seed| {
            let sending = pair.to_bob.start_send(1, payload(seed, 3000));
            (sending, pair.bob.claim(1).wait_timeout(PATIENCE).unwrap())
        };
        let held: Vec<_> = (0..50).map(claim).collect();
        // Several laps of a ring.
        for (seed, (sending, message)) in
            (50..400).map(|seed| (seed, claim(seed))).chain((0..).zip(held))
        {
            assert!(
                pair.finish(message.start_recv(vec![0; 3000])).unwrap().1 == payload(seed, 3000)
            );
            pair.finish(sending).unwrap();
        }
    });
}

#[test]
fn cancelled_and_dropped_receives_leave_the_message_to_the_next() {
    each_pair(|pair| {
        let mut cancelled = pair.bob.start_recv(1, vec![0; 2]);
        cancelled.cancel();
        assert_eq!(cancelled.wait().unwrap_err().error.kind(), ErrorKind::Cancelled);
        drop(pair.bob.start_recv(1, vec![0; 2]));
        let timed_out =
            pair.bob.start_recv(1, vec![0; 2]).wait_timeout(std::time::Duration::from_millis(1));
        assert_eq!(timed_out.unwrap_err().kind(), ErrorKind::TimedOut);
        drop(pair.to_bob.start_send(1, b"hi"));
        assert_eq!(pair.finish(pair.bob.start_recv(1, vec![0; 2])).unwrap().1, b"hi");
    });
}

#[test]
fn a_cancelled_send_is_delivered_whole_or_not_at_all() {
    each_pair(|pair| {
        let (mut random, mut fates) = (fastrand::Rng::with_seed(1), [0; 2]);
        for round in 0..200 {
            let len = [8, 400_000][round % 2];
            let mut sending = pair.to_bob.start_send_sync(1, payload(5, len));
            let early = random.bool().then(|| pair.bob.start_recv(Filter::ANY, vec![0; len]));
            (0..random.u8(..3))
                .for_each(|_| pair.until(|| pair.alice.progress() | pair.bob.progress() | true));
            sending.cancel();
            let is_delivered = pair
                .finish(sending)
                .map_err(|it| assert_eq!(it.error.kind(), ErrorKind::Cancelled))
                .is_ok();
            drop(pair.to_bob.start_send(2, b""));
            let first = early.unwrap_or_else(|| pair.bob.start_recv(Filter::ANY, vec![0; len]));
            let (received, bytes) = pair.finish(first).unwrap();
            assert_eq!(received.tag == 1, is_delivered, "round {round}");
            if is_delivered {
                assert!(bytes == payload(5, len));
                pair.finish(pair.bob.start_recv(2, vec![0; 0])).unwrap();
            }
            fates[usize::from(is_delivered)] += 1;
        }
        assert!(fates.iter().all(|&count| count > 0));
    });
}

#[test]
fn scattered_buffers_need_not_be_cut_alike() {
    each_pair(|pair| {
        for len in SIZES {
            let cut = |bytes: Vec<u8>, parts: usize| -> Vec<Vec<u8>> {
                bytes.chunks(len / parts + 1).flat_map(|part| [part.to_vec(), Vec::new()]).collect()
            };
            let sending = pair.to_bob.start_send(1, cut(payload(6, len), 700));
            let (_, parts) = pair.finish(pair.bob.start_recv(1, cut(vec![0; len], 3))).unwrap();
            assert!(parts.concat() == payload(6, len));
            pair.finish(sending).unwrap();
        }
    });
}

#[derive(Debug, PartialEq)]
struct Numbers(Vec<u32>);

impl Datatype for Numbers {
    fn pack(&self, bytes: &mut Vec<u8>) -> ucp::Result<()> {
        if self.0 == [13] {
            return Err(ucp::Error::new(ErrorKind::InvalidInput, "unlucky"));
        }
        bytes.extend(self.0.iter().flat_map(|number| number.to_be_bytes()));
        Ok(())
    }

    fn unpack(&mut self, bytes: &[u8]) -> ucp::Result<()> {
        let (numbers, []) = bytes.as_chunks() else {
            return Err(ucp::Error::new(ErrorKind::InvalidInput, "ragged"));
        };
        self.0 = numbers.iter().copied().map(u32::from_be_bytes).collect();
        Ok(())
    }
}

#[test]
fn a_datatype_travels_packed_and_may_refuse_a_message() {
    each_pair(|pair| {
        let receive = || pair.finish(pair.bob.start_recv(1, Packed::new(Numbers(vec![7]))));
        for count in [0, 3, 100_000] {
            drop(pair.to_bob.start_send(1, Packed::new(Numbers((0..count).collect()))));
            assert!(receive().unwrap().1.into_inner() == Numbers((0..count).collect()));
        }
        let unsent = pair.to_bob.start_send(1, Packed::new(Numbers(vec![13]))).wait().unwrap_err();
        assert_eq!(
            (unsent.to_string(), unsent.buffer.into_inner().0),
            ("unlucky".into(), vec![13])
        );
        drop(pair.to_bob.start_send(1, b"odd"));
        assert_eq!(receive().unwrap_err().to_string(), "ragged");
    });
}

#[test]
fn a_scope_overlaps_borrowed_operations_and_cancels_them_on_failure() {
    each_pair(|pair| {
        let (ours, mut theirs) = (payload(7, 500_000), vec![0; 500_000]);
        let received = pair.bob.scope(|scope| {
            scope.send(&pair.to_bob, 3, &ours);
            scope.wait(scope.recv(3, &mut theirs))
        });
        assert!(received.unwrap().len == ours.len() && ours == theirs);
        let failure = ucp::Error::new(ErrorKind::Io, "give up");
        let failed = pair.bob.scope(|scope| {
            scope.recv(4, &mut theirs);
            Err::<(), _>(failure.clone())
        });
        assert_eq!(failed, Err(failure));
        assert!(!pair.bob.dump().contains("posted receives"));
    });
}

#[test]
fn a_dump_shows_what_waits() {
    each_pair(|pair| {
        let _waiting = (
            pair.bob.start_recv(0xabc, vec![0; 9]),
            pair.to_bob.start_send(0xdef, vec![0; 1 << 20]),
        );
        pair.until(|| pair.bob.probe(0xdef).now().is_some());
        let (alice, bob) = (pair.alice.dump(), pair.bob.dump());
        assert!(
            alice.contains(&format!(
                "connected over {}\n  chosen",
                pair.to_bob.transport().unwrap()
            )),
            "{alice}"
        );
        assert!(alice.contains("send, tag 0xdef, 1048576 B, unreceived for "), "{alice}");
        assert!(bob.contains("tag 0xabc mask 0xffffffffffffffff, up to 9 B, for "), "{bob}");
        assert!(bob.contains("unexpected messages:\n    tag 0xdef, 1048576 B, for "), "{bob}");
    });
}

#[test]
fn an_eager_send_in_two_parts_ends_in_its_call_if_the_kernel_takes_it() {
    let tcp = settings(&[("TLS", "tcp"), ("NET_DEVICES", "lo")]);
    let pair = pair(&ucp::Context::with_settings(&tcp).unwrap());
    let first = pair.to_bob.start_send(1, vec![0]);
    pair.until(|| first.is_complete());
    assert!(pair.to_bob.start_send(2, payload(2, 33_000)).is_complete());
    let received = pair.bob.start_recv(2, vec![0; 33_000]);
    pair.until(|| received.is_complete());
}

#[test]
fn a_few_sends_arrive_while_their_sender_computes() {
    each_transport_with(&[("ASYNC_PROGRESS", "n")], |context| {
        let pair = pair(context);
        let first = pair.bob.start_recv(0, vec![0]);
        pair.finish(pair.to_bob.start_send_sync(0, vec![0])).unwrap();
        pair.finish(first).unwrap();
        let _sends = [1, 2, 3].map(|tag| pair.to_bob.start_send(tag, vec![0]));
        pair.bob.probe(3).wait_timeout(PATIENCE).unwrap();
    });
}
