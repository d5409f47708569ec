//! The end of a ring that publishes records.

use super::{
    ASLEEP, FENCE, LINE, Line, Memory, PADDING, PREFIX, QUIET, SHORT, body_offset, control, header,
    record_size, stamp,
};
use crate::Message;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use ucs::streaming::{self, Distance};
use ucs::sync::atomic::fence;
use ucs::{Span, barrier, seldom};

/// Prefetching pays for records up to this size. Beyond it, a string copy does better alone.
const MAX_LOOK_AHEAD: usize = 2048 + LINE;
/// For a far reader, winning a lone record's lines beforehand beats streaming it up to this size.
const MAX_FORECAST_FAR: usize = 8192 + LINE;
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
    size: usize,
    next: usize,
    turns: u32,
}

pub struct Writer<M> {
    pub memory: M,
    position: u64,
    /// Records may be written up to here without looking at the reader's progress.
    limit: u64,
    /// Up to here, a line may begin with old payload and not an old header.
    suspect_until: u64,
    /// [`FENCE`] if this process cannot be reached by the heavy barrier.
    own_attention: u64,
    /// A record has been written since an answer was last expected.
    in_burst: bool,
    forecast: Forecast,
    /// A line is won by a store, since this processor's hint would not do it.
    pub wins_by_store: bool,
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
            suspect_until: 0,
            own_attention,
            in_burst: false,
            forecast: Forecast::default(),
            wins_by_store: !cfg!(loom) && ucs::prefetch::leaves_shared_lines(),
            distance: Distance::default(),
        }
    }

    /// Like [`Self::write`], but only for a record of one line, and while room is known of.
    #[inline(always)]
    pub fn write_line(&mut self, kind: u8, word: u64, body: Span<'_>) -> bool {
        let (position, next) = (self.position, self.position + LINE as u64);
        if body.len() > SHORT || next > self.limit {
            seldom();
            return false;
        }
        self.position = next;
        self.disarm_old_payload(next);
        let line = self.memory.line(position);
        Span::from(&word.to_le_bytes()[..]).copy_to(line.rest_mut());
        body.copy_to(line.rest_mut().skip(8));
        line.set_header(header(position, kind, body.len()), Release);
        line.prefetch(BEYOND_POLLING, true);
        if self.wins_by_store && position.is_multiple_of(GROUP as u64) {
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
        size > MAX_LOOK_AHEAD && self.distance.is_far() && (in_burst || size > MAX_FORECAST_FAR)
    }

    /// Sees to winning the lines of a later record of this size.
    #[inline(always)]
    fn look_ahead(&mut self, size: usize) {
        if !std::mem::replace(&mut self.in_burst, true) {
            let turns = if size > 2 * LINE && !self.streams(size, false) { TURNS } else { 0 };
            self.forecast = Forecast { size, next: 0, turns };
        } else if size <= MAX_LOOK_AHEAD {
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
        let Forecast { size, next, turns } = self.forecast;
        let start = if (2 * LINE..size).contains(&next) { next } else { 2 * LINE };
        let end = size.min(start + LINES_A_TURN * LINE);
        self.win(self.position + start as u64, end - start);
        self.forecast = Forecast { size, next: end, turns: turns - 1 };
    }

    /// Starts to win the first lines of an answer, while the application makes it.
    #[inline(always)]
    pub fn expect_answer(&mut self, lines: usize) {
        self.in_burst = false;
        self.win(self.position, lines * LINE);
    }

    #[inline(always)]
    fn win(&self, position: u64, size: usize) {
        match self.wins_by_store {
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

    #[cold]
    fn make_room(&mut self, size: usize) -> bool {
        let capacity = self.memory.capacity();
        let at = self.memory.offset_of(self.position);
        let until_end = control::SIZE + capacity - at;
        let padding = if size > until_end { until_end as u64 } else { 0 };
        let load = || self.memory.load(control::CONSUMED, Acquire);
        let consumed = match size > MAX_LOOK_AHEAD {
            true => self.distance.watch(self.limit - capacity as u64, load),
            false => load(),
        };
        self.limit = consumed.min(self.position) + capacity as u64;
        if self.position + padding + size as u64 > self.limit {
            return false;
        }
        if padding > 0 {
            self.memory.store(
                at,
                header(self.position, PADDING, until_end - body_offset(until_end - PREFIX)),
                Release,
            );
            self.position += padding;
            self.suspect_until = self.position + capacity as u64;
        }
        true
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
