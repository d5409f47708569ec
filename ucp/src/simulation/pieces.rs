//! Messages that leave while they are packed.

use super::{pair, turns};
use crate::raw::{Class, Packer, Started};
use crate::{Endpoint, ErrorKind, Worker};
use std::time::Instant;
use ucs::{Result, error};
use uct::sim::Weather;

/// Gives pieces of any length, lets the network move between them, and fails once `good` bytes are out.
struct Erratic<'a> {
    rest: &'a [u8],
    good: usize,
    random: fastrand::Rng,
    peer: Option<&'a Worker>,
}

impl Packer for Erratic<'_> {
    fn left(&self) -> usize {
        self.rest.len()
    }

    fn pack(&mut self, wanted: usize) -> Result<Vec<u8>> {
        self.peer.iter().for_each(|peer| _ = peer.turn(Instant::now()));
        let len = self.random.usize(1..3 * wanted).min(self.left());
        self.good = self.good.checked_sub(len).ok_or_else(|| error!(InvalidInput, "it gave up"))?;
        Ok(self.rest.split_off(..len).unwrap().to_vec())
    }
}

fn connected(workers @ [sender, receiver]: &[Worker; 2]) -> Endpoint {
    let endpoint = sender.connect(receiver.address()).unwrap();
    let greeting = (endpoint.start_send(0, vec![0]), receiver.start_recv(0, vec![0]));
    settle(workers, || greeting.0.is_complete() && greeting.1.is_complete());
    endpoint
}

fn settle(workers: &[Worker], is_over: impl Fn() -> bool) {
    (0..1000).take_while(|_| !is_over()).for_each(|_| turns(workers, Instant::now()));
    assert!(is_over(), "{}", workers[0].dump());
}

/// Returns a way to ask whether the send has ended, and how.
fn send(
    (worker, endpoint): (&Worker, &Endpoint),
    class: Class,
    packer: Erratic<'_>,
) -> impl Fn() -> Option<Option<ErrorKind>> + use<> {
    let request = worker.raw().request().unwrap();
    let started = worker.raw().send_packing(endpoint.id, (class, 1), (packer, 8192), request);
    // SAFETY: the request is ours until its worker ends.
    move || unsafe {
        match &started {
            Started::Finished(_, outcome) => Some(outcome.error.as_ref().map(|it| it.kind())),
            _ => request.status().map(|status| status.failure),
        }
    }
}

#[test]
fn it_arrives_whole_and_in_its_turn_however_it_is_cut() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let workers @ [sender, receiver] =
            &pair(seed, Weather { bad_dial: 0.0, ..Weather::draw(&mut random) });
        let endpoint = connected(workers);
        let bytes: Vec<_> = (0..random.usize(1..400_000)).map(|at| (at % 251) as u8).collect();
        let room = if seed % 3 == 0 { random.usize(..bytes.len()) } else { bytes.len() };
        let post = || [1, room, 1].map(|len| receiver.start_recv(1, vec![0; len]));
        let early = random.bool().then(post);

        let class = if random.bool() { Class::Tag } else { Class::Synchronous };
        let packer = Erratic { rest: &bytes, good: usize::MAX, random, peer: Some(receiver) };
        let _before = endpoint.start_send(1, vec![7]);
        let ending = send((sender, &endpoint), class, packer);
        let _after = endpoint.start_send(1, vec![9]);
        let receives = early.unwrap_or_else(post);
        settle(workers, || ending().is_some() && receives.iter().all(|it| it.is_complete()));

        let received = receives.map(|it| it.wait().map_or_else(|cut| cut.buffer, |whole| whole.1));
        assert!(received == [&[7], &bytes[..room], &[9]], "seed {seed}");
        assert_eq!(ending(), Some(None), "seed {seed}");
    }
}

#[test]
fn a_packer_that_gives_up_loses_no_completed_send() {
    let workers @ [sender, receiver] = &pair(1, Weather { delay: 1000, ..Weather::CALM });
    let (endpoint, bytes) = (connected(workers), vec![0; 200_000]);
    assert!(endpoint.start_send(2, vec![7]).is_complete());
    let random = fastrand::Rng::with_seed(1);
    let packer = Erratic { rest: &bytes, good: 100_000, random, peer: None };
    let ending = send((sender, &endpoint), Class::Tag, packer);
    let receive = receiver.start_recv(2, vec![0]);
    settle(workers, || receive.is_complete() && ending().is_some());
    assert_eq!(ending(), Some(Some(ErrorKind::InvalidInput)));
}
