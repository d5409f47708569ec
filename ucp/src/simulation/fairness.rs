//! Traffic that never lets up holds nothing else back for long.

use super::{pair_on, turns};
use crate::raw::Started;
use crate::{Access, Atomic, Endpoint, Memory, RemoteKey, Request, Worker};
use std::collections::VecDeque;
use std::time::Instant;
use uct::sim::{Network, Weather};

const LONG: usize = 1 << 20;

/// A worker's endpoint to the other one, and a region of that one's.
struct Side {
    endpoint: Endpoint,
    key: RemoteKey,
    _memory: Memory,
}

fn sides(weather: Weather) -> ([Worker; 2], [Side; 2]) {
    let workers = pair_on(&Network::new(1, Weather { has_device: false, ..weather }));
    let sides = [(0, 1), (1, 0)].map(|(near, far)| {
        let memory = workers[far].context().allocate(LONG, Access::ReadWrite).unwrap();
        let key = workers[near].context().unpack_key(&memory.pack_key()).unwrap();
        let endpoint = workers[near].connect(workers[far].address()).unwrap();
        Side { endpoint, key, _memory: memory }
    });
    let _connecting = sides[0].endpoint.start_establish();
    turns(&workers, Instant::now());
    (workers, sides)
}

/// Whether `is_done` comes true within some hundred turns of the second worker, before each of which
/// `keep_busy` runs. The first is quicker, and so fills its way to the second.
fn ends_amid(workers: &[Worker], mut keep_busy: impl FnMut(), is_done: impl Fn() -> bool) -> bool {
    (0..300).any(|_| {
        keep_busy();
        [0, 0, 0, 1].into_iter().for_each(|nth| _ = workers[nth].turn(Instant::now()));
        is_done()
    })
}

/// Or dropping one would wait for the other, which nothing drives.
fn settle(workers: &[Worker; 2]) {
    while workers[0].turn(Instant::now()) | workers[1].turn(Instant::now()) {}
}

#[test]
fn a_get_is_answered_amid_a_stream_of_puts_the_other_way() {
    for (len, depth) in [(LONG, 4), (8, 2000)] {
        let (workers, [putter, getter]) = sides(Weather { window: 16 << 10, ..Weather::CALM });
        let mut puts = VecDeque::<crate::Sending<_>>::new();
        let mut top_up = || {
            puts.retain(|put| !put.is_complete());
            puts.resize_with(depth, || putter.endpoint.post_put(&putter.key, 0, vec![1; len]));
        };
        top_up();
        let get = getter.endpoint.start_get(&getter.key, 0, vec![0; 40_000]);
        assert!(ends_amid(&workers, top_up, || get.is_complete()), "puts of {len} bytes");
        assert!(get.wait().is_ok());
        let _flush = putter.endpoint.start_flush();
        settle(&workers);
    }
}

/// Keeps gets of `len` bytes under way, or with none, fetching atomics.
fn fetching(side: &Side, len: usize, depth: usize) -> impl FnMut() {
    let mut under_way = Vec::<Box<dyn Fn() -> bool>>::new();
    move || {
        under_way.retain(|is_complete| !is_complete());
        under_way.resize_with(depth, || match len {
            0 => watch(side.endpoint.start_atomic(&side.key, 0, Atomic::Add(1u64))),
            _ => watch(side.endpoint.start_get(&side.key, 0, vec![0; len])),
        });
    }
}

fn watch<T: 'static, B: Send>(request: Request<T, B>) -> Box<dyn Fn() -> bool> {
    Box::new(move || request.is_complete())
}

#[test]
fn a_put_a_get_and_an_end_get_through_the_answers_to_the_peer() {
    for (len, depth) in [(60_000, 4), (0, 1000)] {
        let (workers, [near, far]) = sides(Weather { window: 16 << 10, ..Weather::CALM });
        let mut fetch = fetching(&far, len, depth);
        assert!(!ends_amid(&workers, &mut fetch, || false));
        let put = near.endpoint.start_put(&near.key, 0, vec![1; 9000]);
        assert!(ends_amid(&workers, &mut fetch, || put.is_complete()) && put.wait().is_ok());
        let get = far.endpoint.start_get(&far.key, 100_000, vec![0; 9000]);
        assert!(ends_amid(&workers, &mut fetch, || get.is_complete()) && get.wait().is_ok());
        let (_closing, end) =
            (near.endpoint.start_close(), far.endpoint.start_stream_recv(vec![0]));
        assert!(ends_amid(&workers, &mut fetch, || end.is_complete()), "fetches of {len} bytes");
        settle(&workers);
    }
}

#[test]
fn a_flush_or_a_close_does_not_wait_for_later_answers_to_leave() {
    for closes in [false, true] {
        let (workers, [near, far]) = sides(Weather { posting: 1.0, ..Weather::CALM });
        let ask = || drop(far.endpoint.start_atomic(&far.key, 0, Atomic::Add(1u64)));
        assert!(!ends_amid(&workers, ask, || false));
        let ending = if closes { near.endpoint.start_close() } else { near.endpoint.start_flush() };
        assert!(ends_amid(&workers, ask, || ending.is_complete()) && ending.wait().is_ok());
    }
}

#[test]
fn one_of_hundreds_of_stalled_endpoints_goes_on_when_it_alone_has_room() {
    let network = Network::new(1, Weather { has_device: false, window: 4096, ..Weather::CALM });
    let workers = [1, 2, 3].map(|id| Worker::simulated(&network, &Default::default(), id));
    let [sender, _stopped, reader] = &workers;
    // Counts around multiples of those that a poll visits.
    for stalled in [60, 63, 64, 65, 121, 122, 128, 194] {
        let to = |nth: usize| sender.connect(workers[1 + nth / stalled].address()).unwrap();
        let endpoints = Vec::from_iter((0..=stalled).map(to));
        endpoints.iter().for_each(|endpoint| drop(endpoint.start_establish()));
        turns(&workers, Instant::now());
        for endpoint in &endpoints {
            (0..20).for_each(|tag| drop(endpoint.start_send(tag, vec![0; 1000])));
        }
        let last = reader.start_recv(19, vec![0; 1000]);
        let poll = || [sender, reader].map(Worker::progress);
        assert!((0..1000).any(|_| poll().contains(&true) && last.is_complete()), "among {stalled}");
        (0..19).for_each(|tag| assert!(reader.claim(tag).now().is_some()));
        drop(endpoints);
        turns(&workers, Instant::now());
    }
}

#[test]
fn a_fence_holds_back_a_program_that_runs_far_ahead() {
    let (workers, [Side { endpoint, key, .. }, _]) = &sides(Weather::CALM);
    let raw = workers[0].raw();
    let mut fences = std::iter::repeat_with(|| {
        drop(endpoint.start_get(key, 0, vec![0]));
        raw.fence_for_stores(false).unwrap()
    });
    assert!(fences.by_ref().take(2000).all(|it| matches!(it, Started::Done(_))));
    let held = fences.take(100).find(|it| matches!(it, Started::Pending(_))).unwrap();
    settle(workers);
    // SAFETY: the request is this test's.
    assert!(unsafe { raw.finish(held) }.error.is_none());
}
