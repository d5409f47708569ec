//! The end of a ring that publishes records.

use super::{
    ASLEEP, FENCE, LINE, Line, Memory, PADDING, PREFIX, QUIET, SHORT, Tactics, Win, body_offset,
    control, header, record_size, stamp,
};
use crate::Message;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use ucs::processor::Design;
use ucs::streaming::{self, Distance};
use ucs::sync::atomic::fence;
use ucs::{Span, barrier, seldom};

/// Prefetching pays for records up to this size. Beyond it, a string copy does better alone.
const MAX_LOOK_AHEAD: usize = 2048 + LINE;
/// See [`Tactics::wins_long_by_store`].
const LONG: usize = 2560 + LINE;
/// A line this far after a record is soon needed, and its reader is not yet polling it.
const BEYOND_POLLING: usize = 4 * LINE;
/// Stores win this much together, so that their misses overlap.
const GROUP: usize = 8 * LINE;

/// How many idle polls after a lone record are spent on the next one, and how many lines in each.
const TURNS: u32 = 128;
const LINES_A_TURN: usize = 8;

/// The record that is expected next, and how far the winning of its lines has come.
#[derive(Clone, Copy, Default)]
struct Forecast {
    size: u32,
    next: u32,
    turns: u32,
}

/// The offsets of the records that the reader has on loan. They recur on every lap.
struct Hole {
    offsets: Range<u64>,
    capacity: u64,
}

impl Hole {
    /// Whatever the word, it is whole lines within the ring.
    fn new(word: u64, capacity: usize) -> Self {
        let capacity = capacity as u64;
        let offset = |half: u64| u64::from(half as u32).min(capacity) & !(LINE as u64 - 1);
        Self { offsets: offset(word)..offset(word >> 32), capacity }
    }

    /// Where it next stands, from `position` on.
    fn next(&self, position: u64) -> Range<u64> {
        if self.offsets.is_empty() {
            return u64::MAX..u64::MAX;
        }
        let start = position + (self.offsets.start.wrapping_sub(position) & (self.capacity - 1));
        start..start + self.offsets.end - self.offsets.start
    }

    /// The same, or the ring's end if that comes first.
    fn or_end(&self, position: u64) -> Range<u64> {
        let (next, end) = (self.next(position), (position | (self.capacity - 1)) + 1);
        if next.start < end { next } else { end..end }
    }
}

pub struct Writer<M> {
    pub memory: M,
    position: u64,
    /// Records may be written up to here without looking at the reader's progress.
    limit: u64,
    /// That progress, as it was last seen.
    consumed: u64,
    /// Up to here, a line may begin with old payload and not an old header.
    suspect_until: u64,
    /// [`FENCE`] if this process cannot be reached by the heavy barrier.
    own_attention: u64,
    /// A record has been written since an answer was last expected.
    in_burst: bool,
    forecast: Forecast,
    pub tactics: Tactics,
    /// To the reader, as its word on the room shows.
    pub distance: Distance,
}

impl<M: Memory> Writer<M> {
    pub fn new(memory: M, light_barrier: bool) -> Self {
        let own_attention = if light_barrier { 0 } else { FENCE };
        Self {
            limit: memory.capacity() as u64,
            memory,
            position: 0,
            consumed: 0,
            suspect_until: 0,
            own_attention,
            in_burst: false,
            forecast: Forecast::default(),
            tactics: Tactics::of(if cfg!(loom) { Design::Other } else { Design::here() }),
            distance: Distance::default(),
        }
    }

    /// Like [`Self::write`], but only for a record of one line, and while room is known of.
    #[inline(always)]
    pub fn write_line(&mut self, kind: u8, word: u64, body: Span<'_>) -> bool {
        let position = self.position;
        if body.len() > SHORT || position >= self.limit {
            seldom();
            return false;
        }
        let line = self.memory.line(position);
        Span::from(&word.to_le_bytes()[..]).copy_to(line.rest_mut());
        body.copy_to(line.rest_mut().skip(8));
        self.position = position + LINE as u64;
        self.disarm_old_payload(self.position);
        line.set_header(header(position, kind, body.len()), Release);
        line.prefetch(BEYOND_POLLING, true);
        if self.tactics.wins_by_store && position.is_multiple_of(GROUP as u64) {
            seldom();
            self.store_to(position + BEYOND_POLLING as u64, GROUP);
        }
        true
    }

    /// Whether a body of up to `len` bytes can now be written.
    #[inline(always)]
    pub fn has_room_for(&mut self, len: usize) -> bool {
        let size = record_size(len);
        let end = control::SIZE + self.memory.capacity();
        let wraps = self.memory.offset_of(self.position) + size > end;
        (!wraps && self.position + size as u64 <= self.limit) || self.make_room(size)
    }

    /// Publishes a record, if there is room. Follow it with [`Self::attention`].
    #[inline(always)]
    pub fn write(&mut self, message: &Message<'_>) -> bool {
        let (len, capacity) = (message.body_len(), self.memory.capacity());
        let size = record_size(len);
        if !self.has_room_for(len) {
            return false;
        }
        let (at, next) = (self.memory.offset_of(self.position), self.position + size as u64);
        self.disarm_old_payload(next);
        if size > LINE {
            self.suspect_until = next + capacity as u64;
        }
        let body = self.memory.writable(at + body_offset(len), len);
        let place = body.skip(message.header.len());
        if self.streams(size, self.in_burst) {
            streaming::copy(message.payload, place);
        } else if size > MAX_LOOK_AHEAD && self.in_burst {
            streaming::overwrite(message.payload, place);
        } else {
            message.payload.copy_to(place);
        }
        let line = self.memory.line(self.position);
        Span::from(&message.word.to_le_bytes()[..]).copy_to(line.rest_mut());
        Span::from(message.header).copy_to(body);
        line.set_header(header(self.position, message.kind, len), Release);
        self.position = next;
        self.look_ahead(size);
        true
    }

    /// Whether a record goes past the caches.
    #[inline(always)]
    fn streams(&self, size: usize, in_burst: bool) -> bool {
        let Tactics { streams_above, streams_lone_above, .. } = self.tactics;
        self.distance.is_far()
            && size > if in_burst { streams_above } else { streams_lone_above }.into()
    }

    /// Sees to winning the lines of a later record of this size.
    #[inline(always)]
    fn look_ahead(&mut self, size: usize) {
        if !std::mem::replace(&mut self.in_burst, true) {
            let turns = if size > 2 * LINE && !self.streams(size, false) { TURNS } else { 0 };
            self.forecast = Forecast { size: size as u32, next: 0, turns };
        } else if size <= MAX_LOOK_AHEAD && !self.streams(size, true) {
            self.prefetch(self.position + size as u64, size);
        }
    }

    /// Spends an idle poll on winning a few lines for a record like the last lone one.
    ///
    /// It goes round them again and again, since the reader's own prefetcher takes them back for
    /// as long as it is reading the record before. The two that the reader polls are left alone.
    #[inline(always)]
    pub fn idle(&mut self) {
        if self.forecast.turns > 0 {
            self.win_some();
        }
    }

    #[inline(never)]
    fn win_some(&mut self) {
        let (size, next) = (self.forecast.size as usize, self.forecast.next as usize);
        let start = if (2 * LINE..size).contains(&next) { next } else { 2 * LINE };
        let end = size.min(start + LINES_A_TURN * LINE);
        let Tactics { wins_by_store, wins_long_by_store, .. } = self.tactics;
        let by_store = wins_by_store || (wins_long_by_store && size > LONG);
        self.win(by_store, self.position + start as u64, end - start);
        (self.forecast.next, self.forecast.turns) = (end as u32, self.forecast.turns - 1);
    }

    /// These two stand around the delivery of a lone message. They start to win the first lines of
    /// an answer, while the application makes it.
    #[inline(always)]
    pub fn before_question(&self, way: Win, lines: usize) {
        if way == Win::StoreBefore {
            self.store_to(self.position, lines * LINE);
        }
    }

    #[inline(always)]
    pub fn after_question(&mut self, way: Win, lines: usize) {
        self.in_burst = false;
        self.win(way == Win::StoreAfter, self.position, lines * LINE);
    }

    #[inline(always)]
    fn win(&self, by_store: bool, position: u64, size: usize) {
        match by_store {
            true => self.store_to(position, size),
            false => self.prefetch(position, size),
        }
    }

    /// Clears the header's place in those of these unwritten lines that the reader has given back.
    #[inline(always)]
    fn store_to(&self, position: u64, size: usize) {
        for nth in 0..size / LINE {
            let position = position + (nth * LINE) as u64;
            if position < self.limit {
                self.memory.line(position).set_header(0, Relaxed);
            }
        }
    }

    #[inline(always)]
    fn prefetch(&self, position: u64, size: usize) {
        let line = self.memory.line(position);
        (0..size / LINE).for_each(|ahead| line.prefetch(ahead * LINE, true));
    }

    /// Keeps last lap's payload from passing for the header that the reader polls next.
    #[inline(always)]
    fn disarm_old_payload(&self, next: u64) {
        if next < self.suspect_until
            && let line = self.memory.line(next)
            && line.header(Relaxed) as u32 == stamp(next)
        {
            line.set_header(0, Relaxed);
        }
    }

    /// Looks at the reader's progress, and pads up to the first place for `size`, if that is free.
    #[cold]
    fn make_room(&mut self, size: usize) -> bool {
        let load = || self.memory.load(control::CONSUMED, Acquire);
        let is_timed = size > self.tactics.streams_above.into();
        self.consumed = self.distance.watch(self.consumed, is_timed, load);
        let hole = Hole::new(self.memory.load(control::HOLE, Acquire), self.memory.capacity());
        let free_until = (self.consumed.min(self.position) & !(LINE as u64 - 1)) + hole.capacity;
        let mut place = self.position;
        while let obstacle = hole.or_end(place)
            && place + size as u64 > obstacle.start
            && place < free_until
        {
            place = obstacle.end;
        }
        let has_room = place + size as u64 <= free_until;
        while has_room && self.position < place {
            self.pad_to(hole.or_end(self.position).end);
        }
        self.limit = free_until.min(hole.next(self.position).start);
        has_room
    }

    fn pad_to(&mut self, end: u64) {
        let size = (end - self.position) as usize;
        let padding = header(self.position, PADDING, size - body_offset(size - PREFIX));
        self.memory.line(self.position).set_header(padding, Release);
        (self.position, self.suspect_until) = (end, end + self.memory.capacity() as u64);
    }

    /// If not, [`Self::attention`] would answer nothing.
    #[inline(always)]
    pub fn may_need_attention(&self) -> bool {
        self.wanted() != 0
    }

    #[inline(always)]
    fn wanted(&self) -> u64 {
        barrier::light();
        self.memory.load(control::ATTENTION, Relaxed) | self.own_attention
    }

    /// What the reader needs, now that there is news for it: [`QUIET`], [`ASLEEP`] or nothing.
    /// Each sleep is reported once.
    pub fn attention(&self) -> u64 {
        let mut wanted = self.wanted();
        if wanted & FENCE != 0 {
            fence(SeqCst);
            wanted = self.memory.load(control::ATTENTION, Relaxed);
        }
        if wanted & ASLEEP != 0 {
            wanted = self.memory.clear(control::ATTENTION, ASLEEP);
        }
        wanted & (QUIET | ASLEEP)
    }
}
