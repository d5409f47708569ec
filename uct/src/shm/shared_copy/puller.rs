//! The receiver's side of a shared copy.

use super::{FAILED, Invitation, Key, MAX_CHUNK, SLOTS, Side, Slot, Unclaimed, label};
use crate::Remote;
use crate::shm::mapped::Mapped;
use crate::shm::ring::{LINE, Memory, max_body};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::{Duration, Instant};
use ucs::{Error, Result, Span, SpanMut};

/// Below this, a second system call costs more than the half that it takes over.
const MIN_SHARED: usize = 24 << 10;
/// With this many copies ahead, each side has whole ones to take, at half the system calls.
const BACKLOG: usize = 4;
/// A longer piece keeps the receiver waiting, and shorter ones cost more claims.
pub const MAX_PIECE: usize = 32 << 10;
/// A sender that has sent no piece for this long is away. A piece takes 1 to 4 µs.
pub(super) const PATIENCE: Duration = Duration::from_micros(8);

struct Pull {
    token: u64,
    target: SpanMut<'static>,
    address: u64,
    exposure: u64,
    offset: u64,
    chunk_size: usize,
    /// While the copy is shared.
    slot: Option<u32>,
    /// We have read the chunks before `front`, and those from `back` on are the sender's.
    front: u32,
    back: u32,
    /// If the sender's chunks come as pieces, those from this one on have come.
    landed: Option<u32>,
    may_invite: bool,
    error: Option<Error>,
}

impl Pull {
    fn is_unread(&self) -> bool {
        self.front < self.back
    }

    fn suits_receiver(&self) -> bool {
        let (target, len) = (self.target.as_ptr() as u64, self.target.len() as u64);
        self.slot.is_none() || Side::Receiver.is_suited_to(target, len, self.chunk_size as u64)
    }

    /// Where `count` chunks go, from the `first` on.
    fn place(&self, first: u32, count: u32) -> SpanMut<'static> {
        self.target.skip(first as usize * self.chunk_size).take(count as usize * self.chunk_size)
    }

    /// Whether the sender has yet to write a chunk that it has claimed, by its count in the slot.
    fn awaits_sender(&self, written: u64) -> bool {
        match self.landed {
            Some(landed) => landed > self.back,
            None => written & !FAILED < u64::from(self.chunks() - self.back),
        }
    }

    fn chunks(&self) -> u32 {
        self.target.len().div_ceil(self.chunk_size) as u32
    }
}

/// The copies that this side is receiving.
#[derive(Default)]
pub struct Puller {
    pulls: VecDeque<Pull>,
    slots_in_use: u32,
    generations: [u16; SLOTS as usize],
    sender_cannot_write: bool,
    /// Since when a piece has been awaited.
    waiting_since: Option<Instant>,
}

/// What a turn of the puller came to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Turn {
    Idle,
    /// It must be given another, though it has done nothing.
    Waited,
    Read,
}

impl Puller {
    pub fn is_idle(&self) -> bool {
        self.pulls.is_empty()
    }

    pub fn push(&mut self, ring: &Mapped, token: u64, target: SpanMut<'static>, from: Remote<'_>) {
        let (len, key) = (target.len(), Key::from_bytes(from.key));
        let in_pieces = key.offers_pieces && len >= MIN_SHARED;
        let chunk_size = if in_pieces {
            let pieces = len.div_ceil(MAX_PIECE.min(max_body(ring.capacity())));
            len.div_ceil(pieces).next_multiple_of(LINE)
        } else if len >= MIN_SHARED && self.pulls.len() < BACKLOG {
            len.div_ceil(2).next_multiple_of(4096).min(MAX_CHUNK)
        } else {
            MAX_CHUNK
        };
        let chunks = len.div_ceil(chunk_size);
        let may_invite = len >= MIN_SHARED && chunks as u64 <= Unclaimed::MASK;
        self.pulls.push_back(Pull {
            token,
            target,
            address: from.address,
            exposure: key.exposure,
            offset: from.address.wrapping_sub(from.base),
            chunk_size,
            slot: None,
            front: 0,
            back: chunks as u32,
            landed: (in_pieces && may_invite).then_some(chunks as u32),
            may_invite,
            error: None,
        });
    }

    /// Offers the next few copies to the sender through `send`, which may have no room.
    pub fn invite(&mut self, ring: &Mapped, mut send: impl FnMut(&Invitation) -> bool) {
        let waiting = self.pulls.iter_mut().take(SLOTS as usize).filter(|pull| pull.may_invite);
        for pull in waiting.filter(|pull| pull.landed.is_some() || !self.sender_cannot_write) {
            let index = self.slots_in_use.trailing_ones();
            let Some(generation) = self.generations.get_mut(index as usize) else { return };
            let (slot, next) = (Slot::of(ring, index), generation.wrapping_add(1));
            slot.written.store(0, Relaxed);
            slot.unclaimed.store(
                Unclaimed { generation: next, front: pull.front, back: pull.back }.word(),
                Release,
            );
            let invitation = Invitation {
                exposure: pull.exposure,
                offset: pull.offset,
                target: if pull.landed.is_some() { 0 } else { pull.target.as_ptr() as u64 },
                len: pull.target.len() as u64,
                slot: index as u16,
                generation: next,
                chunk_size: pull.chunk_size as u32,
            };
            if !send(&invitation) {
                return;
            }
            (*generation, pull.slot, pull.may_invite) = (next, Some(index), false);
            self.slots_in_use |= 1 << index;
        }
    }

    /// Copies a piece into its place, if it is the next of a copy.
    pub fn land(&mut self, word: u64, piece: Span<'_>) {
        for pull in self.pulls.iter_mut().take(SLOTS as usize) {
            if let Some((slot, landed)) = pull.slot.zip(pull.landed)
                && landed > pull.front
                && word == label(slot, self.generations[slot as usize], landed - 1)
                && let place = pull.place(landed - 1, 1)
                && place.len() == piece.len()
            {
                piece.copy_to(place);
                (pull.landed, pull.back) = (Some(landed - 1), pull.back.min(landed - 1));
                self.waiting_since = None;
                return;
            }
        }
    }

    /// Which copy to read from. One that the sender sends in pieces is left to it while it does.
    fn next_to_read(&mut self, now: impl FnOnce() -> Instant) -> Result<usize, Turn> {
        let is_ours = |pull: &Pull| pull.is_unread() && pull.landed.is_none();
        let soonest = self.pulls.iter().take(SLOTS as usize);
        let suited = soonest.clone().position(|pull| is_ours(pull) && pull.suits_receiver());
        if let Some(next) = suited.or_else(|| soonest.clone().position(is_ours)) {
            return Ok(next);
        }
        let next = self.pulls.iter().position(Pull::is_unread).ok_or(Turn::Idle)?;
        if self.pulls[next].landed.is_some() {
            let now = now();
            if now < *self.waiting_since.get_or_insert(now) + PATIENCE {
                return Err(Turn::Waited);
            }
        }
        Ok(next)
    }

    /// Claims up to [`MAX_CHUNK`] bytes, and has `read` fill them from an address of the sender's.
    pub fn read_chunk(
        &mut self,
        ring: &Mapped,
        now: impl FnOnce() -> Instant,
        read: impl FnOnce(u64, SpanMut<'_>) -> Result<()>,
    ) -> Turn {
        let pull = match self.next_to_read(now) {
            Ok(next) => &mut self.pulls[next],
            Err(turn) => return turn,
        };
        let most = if pull.landed.is_some() { (MAX_CHUNK / pull.chunk_size) as u32 } else { 1 };
        if let Some(index) = pull.slot {
            let take = |left: &mut Unclaimed| left.front = left.back.min(left.front + most);
            match Slot::of(ring, index).claim(self.generations[index as usize], take) {
                None => return Turn::Waited,
                Some(Ok(before)) => pull.back = before.back.clamp(pull.front + 1, pull.back),
                Some(Err(_)) => {
                    pull.back = pull.front;
                    return Turn::Waited;
                }
            }
        }
        let count = most.min(pull.back - pull.front);
        if pull.error.is_none() {
            let from = pull.address.wrapping_add(u64::from(pull.front) * pull.chunk_size as u64);
            pull.error = read(from, pull.place(pull.front, count)).err();
        }
        pull.front += count;
        Turn::Read
    }

    /// Moves the copies that have ended to `ended`. Returns whether it has found that the sender
    /// could not write, which leaves more to read.
    pub fn collect(&mut self, ring: &Mapped, ended: &mut Vec<(u64, Result<u64>)>) -> bool {
        let mut has_more = false;
        while let Some(pull) = self.pulls.front_mut().filter(|pull| pull.front == pull.back) {
            if let Some(index) = pull.slot {
                let slot = Some(Slot::of(ring, index)).filter(|_| pull.landed.is_none());
                let written = slot.map_or(0, |slot| slot.written.load(Acquire));
                if pull.awaits_sender(written) {
                    break;
                }
                pull.slot = None;
                self.slots_in_use &= !(1 << index);
                if written & FAILED != 0 {
                    (pull.back, self.sender_cannot_write, has_more) = (pull.chunks(), true, true);
                    continue;
                }
            }
            ended.push((pull.token, pull.error.take().map_or(Ok(0), Err)));
            self.pulls.pop_front();
        }
        self.waiting_since = self.waiting_since.filter(|_| !self.pulls.is_empty());
        has_more
    }

    /// Withdraws every invitation. Returns whether the sender has stopped writing.
    pub fn abandon(&mut self, ring: &Mapped) -> bool {
        self.pulls.retain_mut(|pull| {
            let Some(slot) = pull.slot.map(|index| Slot::of(ring, index)) else { return false };
            if pull.is_unread() {
                let left = Unclaimed::from_word(slot.unclaimed.swap(0, AcqRel));
                pull.back = left.back.min(pull.back);
                pull.front = pull.back;
            }
            pull.landed.is_none() && pull.awaits_sender(slot.written.load(Acquire))
        });
        self.pulls.is_empty()
    }
}
