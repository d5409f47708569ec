use super::puller::PATIENCE;
use super::*;
use crate::shm::mapped::segment_size;
use crate::shm::ring::Growth;
use crate::shm::ring::{Reader, Writer};
use crate::{Message, Remote};
use std::time::Instant;
use ucs::segment::{self, Segment};
use ucs::settings::RingSize;
use ucs::streaming::Distance;
use ucs::{Span, SpanMut};

/// Both sides of one copy, each moved by hand, on a clock that stands still.
struct Transfer {
    puller: Puller,
    helper: Helper,
    reader: Reader<Mapped>,
    writer: Writer<Mapped>,
    now: Instant,
    /// How many bytes the receiver has had to fetch.
    fetched: usize,
    source: Vec<u8>,
    target: Vec<u8>,
}

impl Transfer {
    fn start(len: usize, capacity: usize, offers_pieces: bool) -> Self {
        let file = segment::create(segment_size(capacity)).unwrap();
        let [[written, _], [read, _]] =
            [(); 2].map(|()| Mapped::pair(Segment::map(&file).unwrap()).unwrap());
        let (mut writer, reader) =
            (Writer::new(written, true), Reader::new(read, Growth::default()));
        let (mut source, mut target) = (vec![0; len], vec![0; len]);
        fastrand::Rng::with_seed(1).fill(&mut source);
        // SAFETY: the vectors are dropped last, and are not resized.
        let (from, to) =
            unsafe { (Span::from(&source[..]).detach(), SpanMut::from(&mut target[..]).detach()) };
        let (mut puller, mut helper) = (Puller::default(), Helper::default());
        let key = Key { exposure: helper.exposed.insert(from).0, offers_pieces }.to_bytes();
        puller.push(&reader.memory, 7, to, Remote { address: 0, base: 0, key: &key });
        puller.invite(&reader.memory, |invitation| {
            helper.accept(*invitation, &mut writer);
            true
        });
        Self { puller, helper, reader, writer, now: Instant::now(), fetched: 0, source, target }
    }

    /// `may_write` stands for cross-memory attach being allowed.
    fn send(&mut self, may_write: bool) -> bool {
        self.helper.write_chunk(&mut self.writer, |chunk, to| {
            let to = std::ptr::with_exposed_provenance_mut(to as usize);
            // SAFETY: the invitation named the target.
            may_write && chunk.copy_to(unsafe { SpanMut::new(to, chunk.len()) }) > 0
        })
    }

    /// Reads one record, which may be padding, and says whether there was one.
    fn land(&mut self) -> bool {
        let has_read = self.reader.read(|it, _| self.puller.land(it.word, it.body)).unwrap();
        self.reader.release_room();
        has_read
    }

    fn fetch(&mut self) -> Turn {
        let read = |from, to: SpanMut<'_>| {
            self.fetched += Span::from(&self.source[from as usize..]).copy_to(to);
            Ok(())
        };
        self.puller.read_chunk(&self.reader.memory, || self.now, read)
    }

    fn has_ended(&mut self) -> bool {
        let mut ended = Vec::new();
        self.puller.collect(&self.reader.memory, &mut ended);
        assert!(
            ended.is_empty() || matches!(ended[..], [(7, Ok(_))]) && self.target == self.source
        );
        !ended.is_empty()
    }
}

const LEN: usize = 300_001;
const CAPACITY: usize = 256 << 10;

#[test]
fn any_order_of_turns_copies_every_byte() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (len, capacity) =
            (random.usize(1..700_000), RingSize::RANGE.start() << random.u32(0..4));
        let (mut copy, may_write) = (Transfer::start(len, capacity, random.bool()), random.bool());
        let has_ended = (0..10_000).any(|_| {
            copy.writer.distance = if random.bool() { Distance::FAR } else { Distance::default() };
            match random.u32(0..8) {
                0..3 => _ = copy.send(may_write),
                3..5 => _ = copy.land(),
                5..7 => _ = copy.fetch(),
                _ => copy.now += PATIENCE / 2,
            }
            copy.has_ended()
        });
        assert!(has_ended, "seed {seed}");
    }
}

#[test]
fn a_sender_that_keeps_up_spares_the_receiver_every_system_call() {
    for capacity in [*RingSize::RANGE.start(), *RingSize::RANGE.end()] {
        let mut copy = Transfer::start(LEN, capacity, true);
        while !copy.has_ended() {
            assert_eq!(copy.fetch(), Turn::Waited);
            copy.now += PATIENCE / 2;
            assert!(copy.send(false));
            while copy.land() {}
        }
        assert_eq!(copy.fetched, 0);
    }
}

#[test]
fn the_receiver_finishes_what_a_sender_has_left() {
    let mut copy = Transfer::start(LEN, CAPACITY, true);
    assert!(copy.send(false) && copy.send(false));
    assert_eq!(copy.fetch(), Turn::Waited);
    copy.now += PATIENCE;
    while copy.fetch() != Turn::Idle {}
    assert!(!copy.send(false) && copy.helper.is_idle());
    for _ in 0..2 {
        assert!(!copy.has_ended(), "a piece is still in the ring");
        copy.land();
    }
    assert!(copy.has_ended() && copy.fetched < LEN);
}

#[test]
fn a_sender_without_room_claims_nothing() {
    let mut copy = Transfer::start(LEN, CAPACITY, true);
    while copy.writer.write(&Message::new(1, 0, &[], Span::EMPTY)) {}
    assert!(!copy.send(false));
    copy.fetch();
    copy.now += PATIENCE;
    while copy.fetch() != Turn::Idle {}
    assert!(copy.has_ended());
}

#[test]
fn a_piece_that_is_not_the_next_changes_nothing() {
    let mut copy = Transfer::start(2 * (32 << 10), CAPACITY, true);
    let junk = vec![9; 40 << 10];
    for (word, len) in [
        (label(1, 1, 1), 32 << 10),
        (label(0, 2, 1), 32 << 10),
        (label(0, 1, 0), 32 << 10),
        (label(0, 1, 2), 0),
        (label(0, 1, 1), 40 << 10),
    ] {
        copy.puller.land(word, junk[..len].into());
    }
    assert!(copy.target.iter().all(|&byte| byte == 0));
    copy.puller.land(label(0, 1, 1), junk[..32 << 10].into());
    assert_eq!(copy.target[32 << 10], 9);
}

#[test]
fn an_abandoned_copy_waits_for_no_piece_and_takes_none() {
    let mut copy = Transfer::start(LEN, CAPACITY, true);
    assert!(copy.send(false) && copy.puller.abandon(&copy.reader.memory));
    copy.land();
    assert!(!copy.send(false) && copy.target.iter().all(|&byte| byte == 0));
}

#[test]
fn a_chunk_that_the_sender_could_not_write_counts_as_work() {
    let mut copy = Transfer::start(64 << 10, CAPACITY, false);
    assert!(copy.send(false));
    while copy.fetch() != Turn::Idle {}
    assert!(copy.puller.collect(&copy.reader.memory, &mut Vec::new()));
    assert!(copy.fetch() == Turn::Read && copy.has_ended());
}
