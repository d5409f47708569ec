//! The shipped ring, over memory that loom watches.

use super::ring::{ASLEEP, LINE, Line, Memory, Reader, Writer, control};
use crate::Message;
use loom::sync::{Arc, atomic::AtomicU64};
use loom::{cell::UnsafeCell, thread};
use std::sync::atomic::Ordering::{self, Relaxed};
use ucs::{Span, SpanMut};

const LINES: usize = 2;

type Body = [u64; LINE / 8 - 1];

#[derive(Default)]
struct Cells {
    consumed: AtomicU64,
    hole: AtomicU64,
    attention: AtomicU64,
    headers: [AtomicU64; LINES],
    bodies: [UnsafeCell<Body>; LINES],
}

#[derive(Clone, Default)]
struct Model(Arc<Cells>);

impl Model {
    fn word(&self, at: usize) -> &AtomicU64 {
        match at {
            control::CONSUMED => &self.0.consumed,
            control::HOLE => &self.0.hole,
            control::ATTENTION => &self.0.attention,
            _ => &self.0.headers[(at - control::SIZE) / LINE],
        }
    }
}

impl Memory for Model {
    fn capacity(&self) -> usize {
        LINES * LINE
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
        // SAFETY: the models' records fit a cell, and loom checks the access.
        self.0.bodies[(at - control::SIZE) / LINE]
            .with(|body| unsafe { Span::new(body.cast(), len) })
    }

    fn writable(&self, at: usize, len: usize) -> SpanMut<'_> {
        let cell = &self.0.bodies[(at - control::SIZE) / LINE];
        // SAFETY: as in `readable`.
        cell.with_mut(|body| unsafe { SpanMut::new(body.cast(), len) })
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
        self.0.readable(self.1, size_of::<Body>())
    }

    fn rest_mut(self) -> SpanMut<'a> {
        self.0.writable(self.1, size_of::<Body>())
    }
}

fn write(writer: &mut Writer<Model>, word: u64) -> bool {
    (word.is_multiple_of(2) && writer.write_line(1, word, Span::EMPTY))
        || writer.write(&Message::new(1, word, &[], Span::EMPTY))
}

#[test]
fn records_arrive_whole_and_in_order_across_a_wrap() {
    loom::model(|| {
        let memory = Model::default();
        let (mut writer, mut reader) = (Writer::new(memory.clone(), true), Reader::new(memory));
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
            let memory = Model::default();
            let mut writer = Writer::new(memory.clone(), light_barrier);
            let mut reader = Reader::new(memory);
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
