//! A ring of variable records with one writer and one reader, and their sleep handshake.
//!
//! A record is a header word, the message's word and its body, padded to whole cache lines.
//! The header is stored last and carries a stamp of its position, so the reader polls the very
//! line that brings a short message, and writes nothing to it.
//!
//! Either side may be hostile or dead. Positions are private, and every word that is read from
//! the ring is read once and checked.

use crate::{Arrival, Message};
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use ucs::sync::atomic::fence;
use ucs::{Span, SpanMut, barrier};

pub const LINE: usize = 64;
/// The header word and the message's word.
const PREFIX: usize = 16;
/// The longest body that shares a line with its header.
const SHORT: usize = LINE - PREFIX;
/// The longest body for which the cost of a record outweighs that of its bytes.
const SMALL: usize = 512 + SHORT;
/// The most small records that are delivered in one call.
const RUN: usize = 16;
/// Prefetching pays for records up to this size. Beyond it, a string copy does better alone.
const MAX_LOOK_AHEAD: usize = 2048 + LINE;
/// The kind of the record that fills the end of the ring when the next one would wrap.
const PADDING: u8 = 255;

/// The words that stand before a ring's records. Each has a pair of cache lines to itself.
pub mod control {
    /// How far the reader has come, published a quarter of the ring at a time.
    pub const CONSUMED: usize = 0;
    /// What the reader wants the writer to do after a record.
    pub const ATTENTION: usize = 128;
    /// Non-zero once the writer has closed.
    pub const CLOSED: usize = 256;
    /// Where the writer has mapped [`COOKIE`], to test whether its memory can be read.
    pub const COOKIE_ADDRESS: usize = 264;
    pub const COOKIE: usize = 272;
    /// The claims of the reader's large copies.
    pub const CLAIMS: usize = 512;
    /// Where the records start.
    pub const SIZE: usize = 4096;
}

/// The reader no longer polls this ring: ring its doorbell.
pub const QUIET: u64 = 1;
/// The reader sleeps: wake it.
pub const ASLEEP: u64 = 2;
/// The reader sleeps too often to pay for the heavy barrier: fence before looking here.
const FENCE: u64 = 4;

/// Sleeping again within this many records counts as often.
const OFTEN: u64 = 256;
/// Staying awake for this many takes the fence off again.
const SELDOM: u64 = 2048;

/// The memory of one ring: a mapping, or loom's model of one. Offsets are in bytes.
pub trait Memory {
    /// The room for records: a power of two.
    fn capacity(&self) -> usize;
    fn load(&self, at: usize, order: Ordering) -> u64;
    fn store(&self, at: usize, value: u64, order: Ordering);
    /// Clears `bits`, and returns the word as it was.
    fn clear(&self, at: usize, bits: u64) -> u64;
    fn readable(&self, at: usize, len: usize) -> Span<'_>;
    fn writable(&self, at: usize, len: usize) -> SpanMut<'_>;

    #[inline(always)]
    fn offset_of(&self, position: u64) -> usize {
        control::SIZE + (position as usize & (self.capacity() - LINE))
    }

    /// The first word of the line at `position`. What takes a position needs no bounds check.
    fn header(&self, position: u64, order: Ordering) -> u64;
    fn set_header(&self, position: u64, value: u64, order: Ordering);
    /// The rest of that line.
    fn line(&self, position: u64) -> Span<'_>;
    fn line_mut(&self, position: u64) -> SpanMut<'_>;
    fn prefetch(&self, _position: u64, _for_writing: bool) {}
}

/// Never zero, and different on each lap.
#[inline(always)]
fn stamp(position: u64) -> u32 {
    (position / LINE as u64) as u32 | 1 << 31
}

#[inline(always)]
fn header(position: u64, kind: u8, len: usize) -> u64 {
    u64::from(stamp(position)) | u64::from(kind) << 32 | (len as u64) << 40
}

/// Where in its record a body begins. A large one is aligned, for the sake of its two copies.
#[inline(always)]
pub fn body_offset(len: usize) -> usize {
    if len > SMALL { LINE } else { PREFIX }
}

#[inline(always)]
pub fn record_size(len: usize) -> usize {
    (body_offset(len) + len + LINE - 1) & !(LINE - 1)
}

/// The longest body that a ring of `capacity` takes without stalling on unpublished room.
pub fn max_body(capacity: usize) -> usize {
    capacity / 4 - LINE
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
        }
    }

    /// Like [`Self::write`], but only for a record of one line, and while room is known of.
    #[inline(always)]
    pub fn write_line(&mut self, kind: u8, word: u64, body: Span<'_>) -> bool {
        let (position, next) = (self.position, self.position + LINE as u64);
        if body.len() > SHORT || next > self.limit {
            return false;
        }
        self.position = next;
        self.disarm_old_payload(next);
        let line = self.memory.line_mut(position);
        Span::from(&word.to_le_bytes()[..]).copy_to(line);
        body.copy_to(line.skip(8));
        self.memory.set_header(position, header(position, kind, body.len()), Release);
        self.look_ahead(LINE);
        true
    }

    /// Publishes a record, if there is room. Follow it with [`Self::attention`].
    #[inline(always)]
    pub fn write(&mut self, message: &Message<'_>) -> bool {
        let (len, capacity) = (message.body_len(), self.memory.capacity());
        let size = record_size(len);
        let wraps = self.memory.offset_of(self.position) + size > control::SIZE + capacity;
        if (wraps || self.position + size as u64 > self.limit) && !self.make_room(size) {
            return false;
        }
        let (at, next) = (self.memory.offset_of(self.position), self.position + size as u64);
        self.disarm_old_payload(next);
        if size > LINE {
            self.suspect_until = next + capacity as u64;
        }
        let body = self.memory.writable(at + body_offset(len), len);
        message.payload.copy_to(body.skip(message.header.len()));
        Span::from(&message.word.to_le_bytes()[..]).copy_to(self.memory.line_mut(self.position));
        Span::from(message.header).copy_to(body);
        self.memory.set_header(self.position, header(self.position, message.kind, len), Release);
        self.position = next;
        self.look_ahead(size);
        true
    }

    /// Starts to win the lines of a later record of this size, but not the two that the reader polls.
    #[inline(always)]
    fn look_ahead(&mut self, size: usize) {
        match std::mem::replace(&mut self.in_burst, true) {
            _ if size > MAX_LOOK_AHEAD => {}
            true => self.prefetch(self.position + size as u64, size),
            false => self.prefetch(self.position + 2 * LINE as u64, size.saturating_sub(2 * LINE)),
        }
    }

    /// Starts to win the lines for an answer of `size` bytes, while the application makes it.
    #[inline(always)]
    pub fn expect_answer(&mut self, size: usize) {
        self.in_burst = false;
        self.prefetch(self.position, size);
    }

    #[inline(always)]
    fn prefetch(&self, position: u64, size: usize) {
        for line in 0..size / LINE {
            self.memory.prefetch(position + (line * LINE) as u64, true);
        }
    }

    /// Keeps last lap's payload from passing for the header that the reader polls next.
    #[inline(always)]
    fn disarm_old_payload(&self, next: u64) {
        if next < self.suspect_until && self.memory.header(next, Relaxed) as u32 == stamp(next) {
            self.memory.set_header(next, 0, Relaxed);
        }
    }

    #[cold]
    fn make_room(&mut self, size: usize) -> bool {
        let capacity = self.memory.capacity();
        let at = self.memory.offset_of(self.position);
        let until_end = control::SIZE + capacity - at;
        let padding = if size > until_end { until_end as u64 } else { 0 };
        let consumed = self.memory.load(control::CONSUMED, Acquire).min(self.position);
        self.limit = consumed + capacity as u64;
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

/// A record that does not fit its ring.
#[derive(Debug, PartialEq)]
pub struct Corrupt;

/// What must stand between announcing sleep and the last look at the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Barrier {
    Fence,
    Heavy,
}

pub struct Reader<M> {
    pub memory: M,
    position: u64,
    publish_at: u64,
    /// The [`QUIET`] and [`FENCE`] bits that the writer has been given.
    attention: u64,
    records_since_sleep: u64,
    must_fence: bool,
    /// Whether the word in memory is as our last barrier found it, unless the writer woke us.
    announced: bool,
}

impl<M: Memory> Reader<M> {
    pub fn new(memory: M) -> Self {
        let publish_at = memory.capacity() as u64 / 4;
        Self {
            memory,
            position: 0,
            publish_at,
            attention: 0,
            records_since_sleep: 0,
            must_fence: false,
            announced: false,
        }
    }

    #[inline(always)]
    pub fn has_record(&self) -> bool {
        self.memory.header(self.position, Relaxed) as u32 == stamp(self.position)
    }

    /// Keeps the line after the next header fetched, lest a two-line record cost two misses in turn.
    #[inline(always)]
    pub fn watch_second_line(&self) {
        self.memory.prefetch(self.position + LINE as u64, false);
    }

    /// The record at `position` with its size, if it has come, is small and is of a kind below 128.
    #[inline(always)]
    fn small_at(memory: &M, position: u64) -> Option<(Arrival<'_>, usize)> {
        let header = memory.header(position, Acquire);
        let (kind, len) = ((header >> 32) as u8, (header >> 40) as usize);
        if header as u32 != stamp(position) || kind >= 128 {
            return None;
        }
        let line = memory.line(position);
        let (body, size) = match len {
            ..=SHORT => (line.skip(8).take(len), LINE),
            _ if len <= SMALL => {
                (memory.readable(memory.offset_of(position) + PREFIX, len), record_size(len))
            }
            _ => return None,
        };
        let word = u64::from_le_bytes(line.array()?);
        (body.len() == len).then_some((Arrival { kind, word, body }, size))
    }

    /// Takes the next record, if it is such a one.
    #[inline(always)]
    pub fn read_small(&mut self) -> Option<(Arrival<'_>, usize)> {
        let (arrival, size) = Self::small_at(&self.memory, self.position)?;
        self.position += size as u64;
        self.records_since_sleep += 1;
        Some((arrival, size))
    }

    /// Takes a run of such records. Gathering them first lets their cache misses overlap.
    #[inline(always)]
    pub fn read_run(&mut self, deliver: impl FnOnce(&[Arrival<'_>])) -> usize {
        let mut run = [Arrival { kind: 0, word: 0, body: Span::EMPTY }; RUN];
        let (mut len, mut position) = (0, self.position);
        while len < RUN
            && let Some((arrival, size)) = Self::small_at(&self.memory, position)
        {
            (run[len], len, position) = (arrival, len + 1, position + size as u64);
        }
        self.position = position;
        self.records_since_sleep += len as u64;
        if len > 0 {
            deliver(&run[..len]);
        }
        len
    }

    /// Lends the next record to `deliver`, and says whether there was one.
    #[inline(always)]
    pub fn read(&mut self, deliver: impl FnOnce(u8, u64, Span<'_>)) -> Result<bool, Corrupt> {
        let at = self.memory.offset_of(self.position);
        let header = self.memory.header(self.position, Acquire);
        if header as u32 != stamp(self.position) {
            return Ok(false);
        }
        let (kind, len) = ((header >> 32) as u8, (header >> 40) as usize);
        if at + record_size(len) > control::SIZE + self.memory.capacity() {
            return Err(Corrupt);
        }
        if kind != PADDING {
            let word = u64::from_le_bytes(self.memory.line(self.position).array().ok_or(Corrupt)?);
            deliver(kind, word, self.memory.readable(at + body_offset(len), len));
        }
        self.position += record_size(len) as u64;
        self.records_since_sleep += 1;
        Ok(true)
    }

    #[inline(always)]
    pub fn has_room_to_release(&self) -> bool {
        self.position >= self.publish_at
    }

    /// Gives room back once enough has been read. If it did, the writer has news.
    #[inline(always)]
    pub fn release_room(&mut self) -> bool {
        if !self.has_room_to_release() {
            return false;
        }
        self.memory.store(control::CONSUMED, self.position, Release);
        self.publish_at = self.position + self.memory.capacity() as u64 / 4;
        if self.attention & FENCE != 0 && self.records_since_sleep > SELDOM && !self.must_fence {
            self.set_attention(self.attention & !FENCE);
        }
        true
    }

    /// Says whether the ring is polled. The writer may miss the change, so a quiet ring must
    /// still be looked at now and then.
    pub fn set_quiet(&mut self, quiet: bool) {
        self.set_attention(if quiet { self.attention | QUIET } else { self.attention & !QUIET });
    }

    pub fn is_quiet(&self) -> bool {
        self.attention & QUIET != 0
    }

    /// Leaves an announced sleep standing, as this may run in the last look before it.
    /// If the writer has just taken it, we are woken twice.
    fn set_attention(&mut self, attention: u64) {
        self.attention = attention;
        let asleep = self.memory.load(control::ATTENTION, Relaxed) & ASLEEP;
        self.memory.store(control::ATTENTION, attention | asleep, Relaxed);
        self.announced = false;
    }

    /// Asks to be woken by the writer's next news.
    pub fn announce_sleep(&mut self, heavy_barrier_works: bool) -> Barrier {
        if self.announced && self.memory.load(control::ATTENTION, Relaxed) & ASLEEP != 0 {
            // Still standing from the last sleep, whose barrier has been paid for.
            return Barrier::Fence;
        }
        let barrier = if self.attention & FENCE != 0 { Barrier::Fence } else { Barrier::Heavy };
        self.must_fence = !heavy_barrier_works;
        if self.records_since_sleep < OFTEN || self.must_fence {
            self.attention |= FENCE;
        }
        (self.records_since_sleep, self.announced) = (0, true);
        self.memory.store(control::ATTENTION, self.attention | ASLEEP, Relaxed);
        barrier
    }
}

impl Barrier {
    /// Returns false if the kernel refused the heavy barrier, which was then waited out.
    pub fn issue(self) -> bool {
        match self {
            Self::Fence => {
                fence(SeqCst);
                true
            }
            Self::Heavy => barrier::heavy(barrier::Scope::Host),
        }
    }
}
