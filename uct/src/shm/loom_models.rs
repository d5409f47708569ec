//! The shipped ring, over memory that loom watches.

use super::ring::{ASLEEP, Growth, LINE, Line, Memory, Reader, Writer, control};
use crate::{Arrival, Message};
use loom::sync::{Arc, atomic::AtomicU64};
use loom::{cell::UnsafeCell, thread};
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};
use ucs::{Span, SpanMut};

const LINES: usize = 2;

#[derive(Default)]
struct Cells {
    consumed: AtomicU64,
    hole: AtomicU64,
    attention: AtomicU64,
    loans: AtomicU64,
    record_size: usize,
    /// The header of each record, and the bytes of all of it.
    records: Vec<(AtomicU64, UnsafeCell<Vec<u8>>)>,
}

/// A ring whose records all have one size.
#[derive(Clone)]
struct Model(Arc<Cells>);

impl Model {
    fn new(count: usize, record_size: usize) -> Self {
        let record = |_| (AtomicU64::new(0), UnsafeCell::new(vec![0; record_size]));
        let records = (0..count).map(record).collect();
        Self(Arc::new(Cells { record_size, records, ..Cells::default() }))
    }

    /// The record that holds `at`, and where in it that is.
    fn record(&self, at: usize) -> (&(AtomicU64, UnsafeCell<Vec<u8>>), usize) {
        let (at, size) = (at - control::SIZE, self.0.record_size);
        (&self.0.records[at / size], at % size)
    }

    fn word(&self, at: usize) -> &AtomicU64 {
        match at {
            control::CONSUMED => &self.0.consumed,
            control::HOLE => &self.0.hole,
            control::ATTENTION => &self.0.attention,
            _ => &self.record(at).0.0,
        }
    }
}

impl Memory for Model {
    fn capacity(&self) -> usize {
        self.0.records.len() * self.0.record_size
    }

    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }

    fn clear(&self, at: usize, bits: u64) -> u64 {
        self.word(at).fetch_and(!bits, Relaxed)
    }

    fn readable(&self, at: usize, len: usize) -> Span<'_> {
        let ((_, bytes), start) = self.record(at);
        // SAFETY: loom checks the access.
        bytes.with(|bytes| Span::from(unsafe { &(&*bytes)[start..][..len] }))
    }

    fn writable(&self, at: usize, len: usize) -> SpanMut<'_> {
        let ((_, bytes), start) = self.record(at);
        // SAFETY: as in `readable`.
        bytes.with_mut(|bytes| SpanMut::from(unsafe { &mut (&mut *bytes)[start..][..len] }))
    }

    fn has_loans(&self) -> bool {
        self.0.loans.load(Acquire) > 0
    }

    fn line(&self, position: u64) -> impl Line<'_> {
        (self, self.offset_of(position))
    }
}

impl<'a> Line<'a> for (&'a Model, usize) {
    fn header(self, order: Ordering) -> u64 {
        self.0.load(self.1, order)
    }

    fn set_header(self, value: u64, order: Ordering) {
        self.0.store(self.1, value, order);
    }

    fn rest(self) -> Span<'a> {
        self.0.readable(self.1 + 8, LINE - 8)
    }

    fn rest_mut(self) -> SpanMut<'a> {
        self.0.writable(self.1 + 8, LINE - 8)
    }
}

fn write(writer: &mut Writer<Model>, word: u64) -> bool {
    (word.is_multiple_of(2) && writer.write_line(1, word, Span::EMPTY))
        || writer.write(&Message::new(1, word, &[], Span::EMPTY))
}

#[test]
fn records_arrive_whole_and_in_order_across_a_wrap() {
    loom::model(|| {
        let memory = Model::new(LINES, LINE);
        let (mut writer, mut reader) =
            (Writer::new(memory.clone(), true), Reader::new(memory, Growth::default()));
        let sender = thread::spawn(move || {
            for word in 0..=LINES as u64 {
                while !write(&mut writer, word) {
                    thread::yield_now();
                }
            }
        });
        for expected in 0..=LINES as u64 {
            while match expected {
                1 => !reader.read(|it, _| assert_eq!(it.word, expected)).unwrap(),
                0 => reader.read_small(1, |it| it.word == expected) == 0,
                _ => reader.read_lines((1, 1), |word, _| word == expected) == 0,
            } {
                thread::yield_now();
            }
            reader.release_room();
        }
        sender.join().unwrap();
    });
}

#[test]
fn a_reader_that_sleeps_has_seen_the_record_or_is_woken() {
    for light_barrier in [true, false] {
        loom::model(move || {
            let memory = Model::new(LINES, LINE);
            let mut writer = Writer::new(memory.clone(), light_barrier);
            let mut reader = Reader::new(memory, Growth::default());
            // The second sleep comes soon after the first, so it takes the fenced way.
            for word in 0..2 {
                let sender = thread::spawn(move || {
                    assert!(write(&mut writer, word));
                    (writer.may_need_attention() && writer.attention() & ASLEEP != 0, writer)
                });
                reader.announce_sleep(true).issue();
                let (seen, woken) = (reader.has_record(), sender.join().unwrap());
                assert!(seen || woken.0, "a wake-up was lost");
                assert_eq!(reader.read(|_, _| ()), Ok(true));
                writer = woken.1;
            }
        });
    }
}

/// The writer may see the reader's two words as they stood at different times.
#[test]
fn a_loan_is_not_written_over_until_it_ends() {
    const RECORDS: u64 = 8;
    static BODY: [u8; 4096 - LINE] = [0; _];
    let write =
        |writer: &mut Writer<_>, word| writer.write(&Message::new(1, word, &[], BODY[..].into()));
    loom::model(move || {
        let memory = Model::new(RECORDS as usize, LINE + BODY.len());
        let mut writer = Writer::new(memory.clone(), true);
        let mut reader = Reader::new(memory.clone(), Growth::default());
        assert!((0..RECORDS).all(|word| write(&mut writer, word)));
        let borrow =
            |_: Arrival<'_>, lender: Option<&Model>| lender.unwrap().0.loans.store(1, Relaxed);
        assert_eq!(reader.read(borrow), Ok(true));
        let sender = thread::spawn(move || u64::from(write(&mut writer, RECORDS)));
        let mut take = |word| {
            assert_eq!(reader.read(|it, _| assert_eq!(it.word, word)), Ok(true));
            reader.release_room();
        };
        (1..3).for_each(&mut take);
        memory.readable(control::SIZE + LINE, BODY.len());
        memory.0.loans.store(0, Release);
        (3..5).for_each(&mut take);
        let sent = sender.join().unwrap();
        (5..RECORDS).for_each(take);
        let mut words = Vec::new();
        while reader.read(|it, _| words.push(it.word)) == Ok(true) {}
        assert_eq!(words, Vec::from_iter(RECORDS..RECORDS + sent));
    });
}
