//! Dials that cross an abort, a close or their own deadline.

use super::{pair, pair_on, turns};
use crate::{ErrorKind, Worker};
use std::time::{Duration, Instant};
use uct::sim::{Network, Weather};

const SECOND: Duration = Duration::from_secs(1);
/// A message leaves only in its sender's next turn.
const POSTING: Weather = Weather { posting: 1.0, ..Weather::CALM };

#[test]
fn a_dial_that_has_been_chosen_outlasts_its_deadline() {
    for seed in 0..8 {
        let workers @ [lower, higher] = &pair(seed, Weather { delay: 10_000, ..Weather::CALM });
        let (down, now) = (higher.connect(lower.address()).unwrap(), Instant::now());
        let (_connecting, receiving) = (down.start_establish(), higher.start_recv(1, vec![0]));
        higher.turn(now);
        (0..1000)
            .take_while(|_| !lower.dump().contains("connected"))
            .for_each(|_| turns(&workers[..1], now));
        let up = lower.connect(higher.address()).unwrap();
        assert!(up.start_send(1, vec![7]).is_complete());
        higher.raw().service(now + 11 * SECOND);
        (0..200).for_each(|_| turns(workers, now + 11 * SECOND));
        assert!(up.failure().now().is_none() && down.failure().now().is_none(), "seed {seed}");
        assert!(receiving.is_complete() && receiving.wait().unwrap().1 == [7], "seed {seed}");
    }
}

#[test]
fn an_abort_amid_wireup_fails_the_peers_endpoint() {
    for seed in 0..200 {
        let (mut random, now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let mut workers = pair(seed, Weather::CALM);
        random.shuffle(&mut workers);
        let [quitter, other] = &workers;
        let (aborted, back) =
            (quitter.connect(other.address()).unwrap(), other.connect(quitter.address()).unwrap());
        let (_connecting, sending) = (back.start_establish(), aborted.start_send(1, vec![7]));
        (0..100_000)
            .take_while(|_| !sending.is_complete())
            .for_each(|_| _ = workers[random.usize(..2)].turn(now));
        assert!(sending.is_complete(), "seed {seed}");
        aborted.abort();
        (0..300).for_each(|_| _ = workers[random.usize(..2)].turn(now));
        let failure = back.failure().now().map(|error| error.kind());
        assert_eq!(failure, Some(ErrorKind::Disconnected), "seed {seed}\n{}", other.dump());
    }
}

#[test]
fn a_dial_that_is_lost_falls_back_though_the_peer_has_closed_its_endpoint_unused() {
    for has_dialled in [false, true] {
        let (network, now) = (Network::new(1, POSTING), Instant::now());
        let workers @ [lower, higher] = &pair_on(&network);
        let unused = lower.connect(higher.address()).unwrap();
        if has_dialled {
            assert!(unused.failure().now().is_none());
            lower.turn(now);
        }
        drop(unused);
        let down = higher.connect(lower.address()).unwrap();
        let (sending, receiving) = (down.start_send(1, vec![7]), lower.start_recv(1, vec![0]));
        [higher, lower, higher].into_iter().for_each(|worker| _ = worker.turn(now));
        assert!(higher.dump().contains("connecting"), "{}", higher.dump());
        network.cut(lower.address().worker_id(), higher.address().worker_id());
        turns(workers, now);
        assert!(down.failure().now().is_none(), "{}", higher.dump());
        assert!(sending.is_complete() && receiving.is_complete());
    }
}

#[test]
fn an_abort_on_a_dial_that_is_overdue_fails_the_peers_endpoint() {
    let (workers @ [lower, higher], now) = (&pair(1, POSTING), Instant::now());
    let down = higher.connect(lower.address()).unwrap();
    assert!(down.failure().now().is_none());
    [higher, lower, higher].into_iter().for_each(|worker| _ = worker.turn(now));
    let (up, later) = (lower.connect(higher.address()).unwrap(), now + 11 * SECOND);
    higher.raw().service(now);
    higher.raw().service(later);
    up.abort();
    turns(workers, later);
    assert_eq!(down.failure().now().map(|error| error.kind()), Some(ErrorKind::Disconnected));
}

#[test]
fn a_close_leaves_time_for_the_next_transport() {
    for seed in 0..32 {
        let workers @ [sender, receiver] = &pair(seed, Weather { bad_dial: 1.0, ..Weather::CALM });
        let (endpoint, now) = (sender.connect(receiver.address()).unwrap(), Instant::now());
        let (sending, closing) = (endpoint.start_send(1, vec![7]), endpoint.start_close());
        (0..15).for_each(|seconds| turns(workers, now + seconds * SECOND));
        assert!(closing.is_complete(), "seed {seed}");
        assert!(sending.wait().is_ok() && closing.wait().is_ok(), "seed {seed}");
    }
}

/// Two workers of which the first has fallen back from a silent fabric, and the time by then.
fn after_a_silence() -> (Network, [Worker; 2], Instant) {
    let with_silence = |seed| {
        let network = Network::new(seed, Weather { bad_dial: 1.0, ..Weather::CALM });
        let (workers, now) = (pair_on(&network), Instant::now());
        let endpoint = workers[0].connect(workers[1].address()).unwrap();
        let connecting = endpoint.start_establish();
        turns(&workers, now);
        let was_refused = connecting.is_complete();
        let later = now + 11 * SECOND;
        turns(&workers, later);
        assert_eq!(endpoint.transport(), Some("sim2"));
        (!was_refused).then_some((network, workers, later))
    };
    (0..100).find_map(with_silence).unwrap()
}

#[test]
fn only_the_first_endpoint_to_a_host_waits_for_a_silent_fabric() {
    let (_network, workers, now) = after_a_silence();
    for _ in 0..20 {
        let endpoint = workers[0].connect(workers[1].address()).unwrap();
        let connecting = endpoint.start_establish();
        turns(&workers, now);
        assert!(connecting.is_complete());
        assert_eq!(endpoint.transport(), Some("sim2"));
    }
}

#[test]
fn a_fabric_that_was_silent_is_tried_when_the_fallback_has_had_its_time() {
    for (closes, patience) in [(false, 60), (true, 10)] {
        let (network, workers, now) = after_a_silence();
        network.heal();
        network.bar_the_fallback();
        let endpoint = workers[0].connect(workers[1].address()).unwrap();
        let sending = endpoint.start_send(1, vec![7]);
        let _closing = if closes { Ok(endpoint.start_close()) } else { Err(endpoint) };
        let is_sent = |&seconds: &u32| {
            turns(&workers, now + seconds * SECOND);
            sending.is_complete()
        };
        let waited = (0..100).find(is_sent).unwrap();
        assert!((patience..patience + 2).contains(&waited), "{waited} s");
        sending.wait().unwrap();
    }
}
