//! Long reads over several queue pairs.

use super::*;
use crate::Ending;
use crate::verbs::simulated::PathState::{Cut, Fatal, Held, Sound};
use std::task::Poll;
use ucs::{ErrorKind, Span};

const LONG: usize = 192 << 10;

/// A connection whose ends read each other's buffers.
struct Readers {
    /// First, since it may use the buffers until it is dropped.
    rig: Rig,
    lab: Lab,
    conns: [Conn; 2],
    /// The source and the target of each read, by its token.
    buffers: Vec<[Vec<u8>; 2]>,
}

impl Readers {
    fn new(models: [Model; 2], paths: &str) -> Self {
        let lab = Lab::new(Service::Rc, &[("IB_NUM_PATHS", paths)]);
        let mut rig = lab.rig(&models);
        Self { conns: rig.connect(0).into(), rig, lab, buffers: Vec::new() }
    }

    /// With three paths, which are in use.
    fn with_paths(model: Model) -> Self {
        let mut this = Self::new([model; 2], "3");
        this.read_until_striped(0);
        this
    }

    /// Has the other end offer `len` bytes, and returns the key.
    fn offer(&mut self, reader: usize, len: usize) -> Vec<u8> {
        let source = Vec::from_iter((self.buffers.len()..).take(len).map(|at| (at % 251) as u8));
        let (owner, conn) = (&mut self.rig.nodes[1 - reader].transport, self.conns[1 - reader]);
        // SAFETY: the source outlives the rig.
        let exposure = unsafe { owner.expose(conn, Span::from(&source[..]).detach()) }.unwrap();
        self.buffers.push([source, vec![0; len]]);
        let Poll::Ready(Ok(key)) = owner.exposure_key(conn, exposure) else { panic!() };
        key.to_vec()
    }

    /// Starts to read the last offer.
    fn start_with(&mut self, reader: usize, key: &[u8]) {
        let token = self.buffers.len() - 1;
        let [source, target] = &mut self.buffers[token];
        let from = Remote { address: source.as_ptr() as u64, base: 0, key };
        let (transport, target) = (&mut self.rig.nodes[reader].transport, &mut target[..]);
        // SAFETY: the target outlives the rig.
        unsafe {
            transport.get(self.conns[reader], SpanMut::from(target).detach(), from, token as _)
        }
        .unwrap();
    }

    fn start(&mut self, reader: usize, len: usize) {
        let key = self.offer(reader, len);
        self.start_with(reader, &key);
    }

    fn completed(&self) -> usize {
        self.rig.nodes.iter().map(|node| node.sink.completed.len()).sum()
    }

    /// Checks each read at the moment of its report, and that it has just one.
    fn finish(&mut self) {
        let mut unreported = Vec::from_iter(self.buffers.iter().map(Some));
        self.rig.until("the reads", |rig| {
            for (token, result) in rig.nodes.iter_mut().flat_map(|it| it.sink.completed.drain(..)) {
                let [source, target] = unreported[token as usize].take().unwrap();
                assert!(result.is_ok() && source == target, "{token}: {result:?}");
            }
            unreported.iter().all(Option::is_none)
        });
        self.buffers.clear();
    }

    /// Returns how much of a read went over each path that had some.
    fn read(&mut self, reader: usize, len: usize) -> Vec<usize> {
        let before = self.lab.fabric.read_over_paths();
        self.start(reader, len);
        self.finish();
        let after = self.lab.fabric.read_over_paths();
        after
            .iter()
            .zip(before)
            .map(|(after, before)| after - before)
            .filter(|&it| it > 0)
            .collect()
    }

    /// Returns over how many paths.
    fn read_until_striped(&mut self, reader: usize) -> usize {
        let used = (0..100).map(|_| self.read(reader, LONG).len()).find(|&used| used > 0);
        used.expect("the paths open")
    }

    fn settle(&mut self) {
        (0..20).for_each(|_| self.rig.step());
    }

    fn queue_pairs(&self) -> usize {
        self.lab.fabric.census().queue_pairs
    }
}

#[test]
fn a_read_is_shared_evenly_among_as_many_paths_as_pay() {
    let mut readers = Readers::with_paths(Model::RICH);
    for (kib, shares) in [(15, &[][..]), (31, &[31]), (32, &[16, 16]), (300, &[100, 100, 100])] {
        for reader in 0..2 {
            let shares = Vec::from_iter(shares.iter().map(|kib| kib << 10));
            assert_eq!(readers.read(reader, kib << 10), shares);
        }
    }
}

#[test]
fn both_ends_may_want_paths_at_once_and_have_the_smaller_number() {
    let mut readers = Readers::new([4, 2].map(|paths| Model { paths, ..Model::RICH }), "auto");
    let before = readers.queue_pairs();
    (0..2).for_each(|reader| assert_eq!(readers.read(reader, 63 << 20), []));
    readers.settle();
    assert_eq!(readers.queue_pairs(), before, "so little has not paid for them");
    (0..2).for_each(|reader| readers.start(reader, 1 << 20));
    readers.finish();
    assert_eq!([0, 1].map(|reader| readers.read_until_striped(reader)), [2, 2]);
    assert_eq!(readers.queue_pairs(), before + 4);
}

#[test]
fn an_end_that_wants_one_path_gets_no_more() {
    let mut lab = Lab::new(Service::Rc, &[("IB_NUM_PATHS", "1")]);
    let mut rig = lab.rig(&[Model { paths: 2, ..Model::RICH }]);
    lab.settings.set("IB_NUM_PATHS", "2").unwrap();
    rig.nodes.append(&mut lab.rig(&[Model::RICH]).nodes);
    let mut readers = Readers { conns: rig.connect(0).into(), rig, lab, buffers: Vec::new() };
    let before = readers.queue_pairs();
    (0..20).for_each(|turn| assert_eq!(readers.read(turn % 2, LONG), []));
    assert_eq!(readers.queue_pairs(), before);
}

/// They keep their place behind its puts.
#[test]
fn the_programs_own_gets_take_no_path() {
    let mut readers = Readers::with_paths(Model::RICH);
    (0..3).for_each(|path| readers.lab.fabric.set_path(path, Held));
    let key = readers.offer(0, LONG);
    readers.start_with(0, &key[..4]);
    readers.finish();
}

#[test]
fn a_read_waits_for_its_slowest_stripe_and_messages_do_not() {
    let mut readers = Readers::with_paths(Model::RICH);
    readers.lab.fabric.set_path(1, Held);
    readers.start(0, LONG);
    (0..200).for_each(|word| readers.rig.send(readers.conns[0], &numbered(word, &[0; 5000])));
    readers.rig.until("the messages", |rig| has_in_order(rig.far(), 200));
    assert_eq!(readers.completed(), 0);
    readers.lab.fabric.set_path(1, Sound);
    readers.finish();
}

#[test]
fn reads_survive_a_lost_path_and_none_ends_while_a_stripe_may_yet_land() {
    for fate in [Cut, Fatal] {
        let mut readers = Readers::with_paths(Model::RICH);
        readers.lab.fabric.set_path(0, fate);
        readers.lab.fabric.set_path(1, Held);
        (0..50).for_each(|_| readers.start(0, LONG));
        readers.settle();
        assert_eq!(readers.completed(), 0);
        readers.lab.fabric.set_path(1, Sound);
        readers.finish();
        (0..4).for_each(|turn| _ = readers.read(turn % 2, LONG));
        assert!(readers.rig.nodes.iter().all(|node| node.sink.closed.is_empty()));
    }
}

#[test]
fn paths_that_one_end_cannot_make_are_done_without() {
    for room in [0, 2, 3, 5] {
        let mut readers = Readers::new([Model::RICH; 2], "3");
        let before = readers.queue_pairs();
        readers.lab.fabric.cap_queue_pairs(room);
        (0..20).for_each(|turn| assert_eq!(readers.read(turn / 10, LONG), []));
        assert_eq!(readers.queue_pairs(), before, "with room for {room}");
    }
}

#[test]
fn memory_that_cannot_be_registered_takes_no_path() {
    let mut readers = Readers::with_paths(Model::RICH);
    readers.lab.fabric.set_path(0, Held);
    readers.start(0, LONG);
    let key = readers.offer(0, 8 << 20);
    readers.lab.fabric.cap_memory(1 << 20);
    readers.start_with(0, &key);
    readers.start(0, LONG);
    readers.rig.until("the copied read", |rig| !rig.near().sink.completed.is_empty());
    readers.lab.fabric.set_path(0, Sound);
    readers.finish();
}

#[test]
fn a_refused_stripe_fails_the_connection() {
    let mut readers = Readers::with_paths(Model::RICH);
    readers.offer(0, LONG);
    readers.start_with(0, &[0xff, 0xff, 0xff, 0xff, 3]);
    readers.rig.until("the failure", |rig| !rig.near().sink.closed.is_empty());
    let sink = &readers.rig.near().sink;
    assert_eq!(sink.closed[0].1.clone().unwrap_err().kind(), ErrorKind::Disconnected);
    assert!(sink.completed.iter().all(|(_, result)| result.is_err()));
}

#[test]
fn a_drain_waits_for_stripes_even_if_they_are_lost() {
    for fate in [Sound, Cut, Fatal] {
        let mut readers = Readers::with_paths(Model::POOR);
        readers.lab.fabric.set_path(2, Held);
        readers.start(0, LONG);
        readers.rig.nodes[0].transport.close(readers.conns[0], Ending::Drain);
        readers.settle();
        readers.lab.fabric.set_path(2, fate);
        readers.finish();
        readers.rig.until("the drain", |rig| !rig.near().sink.closed.is_empty());
        assert_eq!(readers.rig.near().sink.closed, [(readers.conns[0], Ok(()))]);
    }
}

#[test]
fn no_stripe_reads_from_an_end_that_has_closed() {
    let mut readers = Readers::with_paths(Model::RICH);
    (0..3).for_each(|path| readers.lab.fabric.set_path(path, Held));
    readers.start(0, LONG);
    readers.rig.nodes[1].transport.close(readers.conns[1], Ending::Abort);
    readers.rig.until_by("the close", |rig| {
        rig.far().step();
        !rig.far().sink.closed.is_empty()
    });
    (0..3).for_each(|path| readers.lab.fabric.set_path(path, Sound));
    assert!(readers.buffers[0][1].iter().all(|&byte| byte == 0));
}

#[test]
fn reads_of_any_length_under_any_fault_end_and_leave_nothing_behind() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut readers = Readers::new([[Model::RICH, Model::POOR][seed as usize % 2]; 2], "3");
        readers.lab.fabric.disorder(seed);
        let idle = readers.queue_pairs() - 2;
        for _ in 0..random.usize(..80) {
            match random.usize(..40) {
                0 => {
                    readers.lab.fabric.set_path(random.usize(..3), [Cut, Fatal][random.usize(..2)])
                }
                1..8 => readers.lab.fabric.set_path(random.usize(..3), Held),
                8..12 => readers.lab.fabric.set_path(random.usize(..3), Sound),
                12..24 => readers.start(random.usize(..2), random.usize(1..LONG)),
                _ => readers.rig.nodes[random.usize(..2)].step(),
            }
        }
        if random.bool() {
            (0..3).for_each(|path| readers.lab.fabric.set_path(path, Sound));
            readers.finish();
        }
        let end = random.usize(..2);
        readers.rig.nodes[end].transport.close(readers.conns[end], Ending::Abort);
        let Readers { mut rig, lab, buffers: _buffers, .. } = readers;
        rig.until("the ends", |rig| {
            rig.nodes.iter().all(|node| node.sink.closed.len() == 1)
                && lab.fabric.census().queue_pairs == idle
        });
        lab.assert_nothing_outlives(rig, &format!("the release of all with seed {seed}"));
    }
}
