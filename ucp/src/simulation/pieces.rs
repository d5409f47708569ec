//! Messages that leave while they are packed, by the call that sends them or by progress.

use super::{pair, pair_on, turns};
use crate::raw::{Class, Delivery, Packer, Request, Started};
use crate::{Access, Endpoint, ErrorKind, Settings, Worker};
use std::sync::Arc;
use std::time::Instant;
use ucs::{Result, error};
use uct::sim::{Network, Weather};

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

/// Gives pieces of any length. The count of its bytes' owners tells whether it has been dropped.
struct Fed {
    bytes: Arc<[u8]>,
    done: usize,
    random: fastrand::Rng,
}

impl Packer for Fed {
    fn left(&self) -> usize {
        self.bytes.len() - self.done
    }

    fn pack(&mut self, wanted: usize) -> Result<Vec<u8>> {
        let len = self.random.usize(1..wanted).min(self.left());
        self.done += len;
        Ok(self.bytes[self.done - len..self.done].to_vec())
    }
}

fn patterned(len: usize) -> Arc<[u8]> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

/// Returns a way to ask whether the send has ended, and how.
fn watch(request: Request, started: Started) -> impl Fn() -> Option<Option<ErrorKind>> {
    // SAFETY: the request is ours until its worker ends.
    move || unsafe {
        match &started {
            Started::Finished(_, outcome) => Some(outcome.error.as_ref().map(|it| it.kind())),
            _ => request.status().map(|status| status.failure),
        }
    }
}

fn send(
    (worker, endpoint): (&Worker, &Endpoint),
    class: Class,
    packer: Erratic<'_>,
) -> impl Fn() -> Option<Option<ErrorKind>> + use<> {
    let request = worker.raw().request().unwrap();
    watch(
        request,
        worker.raw().send_packing(
            endpoint.id,
            (class, 1),
            Delivery::BySize,
            (packer, 8192),
            request,
        ),
    )
}

fn feed(endpoint: &Endpoint, bytes: &Arc<[u8]>) -> impl Fn() -> Option<Option<ErrorKind>> + use<> {
    let random = fastrand::Rng::with_seed(bytes.len() as u64);
    let packer = Box::new(Fed { bytes: bytes.clone(), done: 0, random });
    let (worker, label) = (endpoint.worker(), (Class::Tag, 1));
    let request = worker.raw().request().unwrap();
    watch(request, worker.raw().send_feeding(endpoint.id, label, packer, request))
}

#[test]
fn it_arrives_whole_and_in_its_turn_however_it_is_cut() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let workers @ [sender, receiver] =
            &pair(seed, Weather { bad_dial: 0.0, ..Weather::draw(&mut random) });
        let endpoint = connected(workers);
        let bytes = patterned(random.usize(1..400_000));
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

#[test]
fn fed_messages_arrive_or_fail_and_each_packer_is_dropped_first() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let network = Network::new(seed, Weather { bad_dial: 0.0, ..Weather::draw(&mut random) });
        let workers @ [sender, receiver] = &pair_on(&network);
        let endpoint = sender.connect(receiver.address()).unwrap();
        let messages = [(); 3].map(|()| patterned(random.usize(1..300_000)));
        let sends = messages.each_ref().map(|bytes| feed(&endpoint, bytes));
        let rooms = [messages[0].len(), random.usize(..messages[1].len()), messages[2].len()];
        let receives = rooms.map(|room| receiver.start_recv(1, vec![0; room]));
        let cut_at = (seed % 2 == 0).then(|| random.usize(..40));
        for turn in 0.. {
            workers.iter().for_each(|worker| _ = worker.turn(Instant::now()));
            let has_ended = sends.each_ref().map(|ending| ending().is_some());
            assert!(messages.iter().zip(has_ended).all(|it| !it.1 || Arc::strong_count(it.0) == 1));
            assert!(turn < 100_000, "seed {seed}: {}", sender.dump());
            if has_ended == [true; 3] {
                break;
            } else if cut_at.is_some_and(|at| turn >= at) {
                network.cut(1 << 32, 2 << 32);
            }
        }
        if cut_at.is_some() {
            network.cut(1 << 32, 2 << 32);
            turns(workers, Instant::now());
        } else {
            settle(workers, || receives.iter().all(|it| it.is_complete()));
            let received = receives.map(|it| it.wait().map_or_else(|cut| cut.buffer, |it| it.1));
            assert!(received.iter().zip(&messages).all(|(got, sent)| sent.starts_with(got)));
            assert_eq!(sends.map(|ending| ending()), [Some(None); 3], "seed {seed}");
        }
    }
}

/// The async thread cannot pack, but must go on serving the peer.
#[test]
fn what_needs_no_packing_passes_a_message_that_waits_for_progress() {
    let workers @ [sender, receiver] = &pair(1, Weather::CALM);
    let (endpoint, back) = (connected(workers), receiver.connect(sender.address()).unwrap());
    let memory = sender.context().register(vec![7; 100_000], Access::Read).unwrap();
    let key = receiver.context().unpack_key(&memory.pack_key()).unwrap();
    let bytes = patterned(500_000);
    let (ending, receive) = (feed(&endpoint, &bytes), receiver.start_recv(1, vec![0; bytes.len()]));
    let _plain = endpoint.start_send(2, vec![9; 300_000]);
    let (plain, get) =
        (receiver.start_recv(2, vec![0; 300_000]), back.start_get(&key, 0, vec![0; 100_000]));
    for _ in 0..1000 {
        receiver.turn(Instant::now());
        sender.raw().poll_undelivered();
    }
    assert!(plain.is_complete() && get.is_complete() && !receive.is_complete());
    settle(workers, || receive.is_complete() && ending().is_some());
    assert!(receive.wait().unwrap().1 == *bytes);
}

#[test]
fn only_the_threshold_of_its_own_transport_keeps_a_long_message_from_being_fed() {
    for (threshold, is_fed) in [("intra:inf,inter:auto", true), ("intra:auto,inter:inf", false)] {
        let (network, mut settings) = (Network::new(0, Weather::CALM), Settings::default());
        settings.set("RNDV_THRESH", threshold).unwrap();
        let workers = [1, 2].map(|id| Worker::simulated(&network, &settings, id));
        let (sender, endpoint) = (workers[0].raw(), connected(&workers));
        let fed =
            [1 << 20, 2 << 20].map(|len| sender.would_feed(endpoint.id, len, Delivery::Prompt));
        assert_eq!(fed, [false, is_fed]);
    }
}
