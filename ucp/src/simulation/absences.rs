//! What the async thread has done while the owner was away, as the owner finds it.

use super::{AGE, pair_on, turns};
use crate::{Endpoint, ErrorKind, Filter, Settings, Worker};
use std::time::Instant;
use uct::sim::{Network, Weather};

/// Simulated workers know a fickle receive by this mask.
const FICKLE: u64 = 1;

fn connected() -> ([Worker; 2], [Endpoint; 2]) {
    connected_on(&Network::new(1, Weather::CALM))
}

/// A sender and a receiver, each with an endpoint that is connected.
fn connected_on(network: &Network) -> ([Worker; 2], [Endpoint; 2]) {
    let workers = pair_on(network);
    let ends = [(0, 1), (1, 0)].map(|(from, to)| workers[from].connect(workers[to].address()));
    let ends = ends.map(Result::unwrap);
    let _connecting = ends[0].start_establish();
    turns(&workers, Instant::now());
    (workers, ends)
}

fn while_the_receiver_is_away([sender, receiver]: &[Worker; 2]) {
    for _ in 0..100 {
        sender.turn(Instant::now());
        receiver.raw().service(Instant::now());
        receiver.raw().poll_undelivered();
    }
}

#[test]
fn a_fickle_receive_can_be_cancelled_until_progress_and_any_other_is_matched() {
    for (mask, len) in [(FICKLE, 8), (FICKLE, 20_000), (FICKLE, 500_000), (u64::MAX, 500_000)] {
        let (workers, [to_receiver, _]) = connected();
        let mut receive = workers[1].start_recv(Filter::masked(7, mask), vec![0; len]);
        let _sends = [1, 2].map(|byte| to_receiver.start_send(7, vec![byte; len]));
        while_the_receiver_is_away(&workers);
        receive.cancel();
        let next = workers[1].start_recv(7, vec![0; len]);
        turns(&workers, Instant::now());
        assert!(receive.is_complete() && next.is_complete(), "{}", workers[1].dump());
        let first = receive.wait().map(|(_, bytes)| bytes[0]).map_err(|failed| failed.error.kind());
        let expected = if mask == FICKLE { (Err(ErrorKind::Cancelled), 1) } else { (Ok(1), 2) };
        assert_eq!((first, next.wait().unwrap().1[len - 1]), expected, "{len} bytes");
    }
}

#[test]
fn a_withheld_message_outlives_its_connection() {
    let (workers, [to_receiver, _back]) = connected();
    let receive = workers[1].start_recv(Filter::masked(7, FICKLE), vec![0]);
    let _send = to_receiver.start_send(7, vec![1]);
    while_the_receiver_is_away(&workers);
    to_receiver.abort();
    while_the_receiver_is_away(&workers);
    workers[1].progress();
    assert!(receive.is_complete() && receive.wait().unwrap().1 == [1]);
}

#[test]
fn a_deadline_of_another_endpoint_leaves_a_message_withheld() {
    let network = Network::new(1, Weather::CALM);
    let (workers, [to_receiver, _back]) = connected_on(&network);
    let mut receive = workers[1].start_recv(Filter::masked(7, FICKLE), vec![0]);
    let silent = Worker::simulated(&network, &Settings::default(), 3);
    let unanswered = workers[1].connect(silent.address()).unwrap();
    let connecting = unanswered.start_establish();
    let _send = to_receiver.start_send(7, vec![1]);
    while_the_receiver_is_away(&workers);
    (1..4).for_each(|ages| workers[1].raw().service(Instant::now() + ages * AGE));
    receive.cancel();
    turns(&workers, Instant::now() + 4 * AGE);
    assert!(connecting.is_complete() && connecting.wait().is_err() && receive.is_complete());
    assert_eq!(receive.wait().unwrap_err().error.kind(), ErrorKind::Cancelled);
}

#[test]
fn a_stream_receive_does_not_end_before_an_earlier_one() {
    let (workers, [to_receiver, from_sender]) = connected();
    let first = from_sender.start_stream_recv(vec![0]);
    let _send = to_receiver.start_stream_send(vec![1, 2]);
    while_the_receiver_is_away(&workers);
    let second = from_sender.start_stream_recv(vec![0]);
    assert!(!first.is_complete() && !second.is_complete());
    workers[1].progress();
    assert_eq!([first, second].map(|read| read.wait().unwrap().1), [[1], [2]]);
}
