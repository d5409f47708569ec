//! Deadlines spare a peer that has answered, or is still at work.

use super::{AGE, pair, turns};
use crate::{Access, ErrorKind};
use std::time::{Duration, Instant};
use uct::sim::Weather;

#[test]
fn an_answer_that_lies_unread_is_no_silence() {
    let (workers @ [lower, higher], now) = (&pair(1, Weather::CALM), Instant::now());
    let (up, down) =
        (lower.connect(higher.address()).unwrap(), higher.connect(lower.address()).unwrap());
    let (asking, receiving) = (down.start_send(1, vec![1]), higher.start_recv(2, vec![0]));
    higher.turn(now);
    let answering = up.start_send(2, vec![2]);
    turns(&workers[..1], now);
    assert!(answering.is_complete());
    // Only its timers run, as while it computes with `FERRULE_ASYNC_PROGRESS=n`.
    (1..5).for_each(|ages| higher.raw().service(now + ages * AGE));
    turns(workers, now + 5 * AGE);
    assert!(asking.is_complete() && receiving.is_complete(), "{}", higher.dump());
    assert!(asking.wait().is_ok() && receiving.wait().unwrap().1 == [2]);
}

#[test]
fn a_close_waits_for_as_long_as_the_device_completes_accesses() {
    let (workers @ [origin, target], mut now) =
        (&pair(1, Weather { delay: 30, ..Weather::CALM }), Instant::now());
    let region = target.context().allocate(8, Access::ReadWrite).unwrap();
    let key = origin.context().unpack_key(&region.pack_key()).unwrap();
    let endpoint = origin.connect(target.address()).unwrap();
    drop(endpoint.start_send(1, vec![0]));
    (0..10).for_each(|_| turns(workers, now));
    let gets: Vec<_> = (0..200).map(|_| endpoint.start_get(&key, 0, vec![0; 8])).collect();
    let closing = endpoint.start_close();
    let ended = || gets.iter().filter(|get| get.is_complete()).count();
    for _ in 0..2000 {
        let before = ended();
        workers.iter().for_each(|worker| _ = worker.turn(now));
        now += if ended() > before { Duration::from_secs(4) } else { Duration::ZERO };
    }
    assert!(closing.is_complete() && closing.wait().is_ok());
}

#[test]
fn a_close_fails_if_a_peer_that_has_closed_never_confirms_a_put() {
    let (workers @ [origin, target], now) =
        (&pair(1, Weather { has_device: false, ..Weather::CALM }), Instant::now());
    let region = target.context().allocate(8, Access::ReadWrite).unwrap();
    let key = origin.context().unpack_key(&region.pack_key()).unwrap();
    let (endpoint, back) =
        (origin.connect(target.address()).unwrap(), target.connect(origin.address()).unwrap());
    let _closed = (back.start_send(1, vec![0]), back.start_close());
    turns(workers, now);
    let (put, at) = (crate::raw::Action::Put { confirmed: false }, (&key, key.address()));
    origin
        .raw()
        .access_detached(endpoint.id, put, at, crate::raw::Buffer::owned(vec![7; 8]))
        .unwrap();
    let closing = endpoint.start_close();
    (0..5).for_each(|ages| turns(&workers[..1], now + ages * AGE));
    assert!(closing.is_complete());
    assert_eq!(closing.wait().unwrap_err().error.kind(), ErrorKind::TimedOut);
}
