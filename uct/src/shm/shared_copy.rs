//! Large messages, copied once and by both cores.
//!
//! The receiver cuts a copy into chunks and invites the sender. It then claims chunks from the
//! front and reads them, while the sender claims from the back and writes them. A sender that is
//! away claims nothing, so the receiver waits only for chunks that are being written.

use super::mapped::Mapped;
use super::process::Process;
use super::ring::control;
use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use ucs::slab::{Id, Slab};
use ucs::{Error, Result, Span, SpanMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SLOTS: u32 = 16;
/// Below this, a second system call costs more than the half that it takes over.
const MIN_SHARED: usize = 24 << 10;
/// Bounds the time for which one chunk holds a worker's lock.
const MAX_CHUNK: usize = 256 << 10;
/// With this many copies ahead, each side has whole ones to take, at half the system calls.
const BACKLOG: usize = 4;
/// Set in a slot's count of written chunks when one of them could not be written.
const FAILED: u64 = 1 << 63;

/// The chunks of a copy that nobody has taken, as one word.
#[derive(Clone, Copy, PartialEq)]
struct Unclaimed {
    generation: u16,
    front: u32,
    back: u32,
}

impl Unclaimed {
    const MASK: u64 = (1 << 24) - 1;

    fn from_word(word: u64) -> Self {
        let (front, back) = ((word >> 24 & Self::MASK) as u32, (word & Self::MASK) as u32);
        Self { generation: (word >> 48) as u16, front, back }
    }

    fn word(self) -> u64 {
        u64::from(self.generation) << 48 | u64::from(self.front) << 24 | u64::from(self.back)
    }
}

/// The two shared words of one copy. They stand in the ring that the receiver reads.
struct Slot<'a> {
    unclaimed: &'a AtomicU64,
    written: &'a AtomicU64,
}

impl<'a> Slot<'a> {
    fn of(ring: &'a Mapped, index: u32) -> Self {
        let at = control::CLAIMS + (index % SLOTS) as usize * 128;
        Self { unclaimed: ring.word(at), written: ring.word(at + 8) }
    }

    /// Applies `take` if a chunk is left. Returns the state before, or as an error the final one.
    /// The tries are bounded, since the peer could keep changing the word.
    fn claim(
        &self,
        generation: u16,
        take: fn(&mut Unclaimed),
    ) -> Option<Result<Unclaimed, Unclaimed>> {
        (0..4).find_map(|_| {
            let before = Unclaimed::from_word(self.unclaimed.load(Acquire));
            if before.generation != generation || before.front >= before.back {
                return Some(Err(before));
            }
            let mut after = before;
            take(&mut after);
            self.unclaimed.compare_exchange(before.word(), after.word(), AcqRel, Relaxed).ok()?;
            Some(Ok(before))
        })
    }
}

/// The receiver's request for help.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Invitation {
    exposure: u64,
    offset: u64,
    target: u64,
    len: u64,
    slot: u16,
    generation: u16,
    chunk_size: u32,
}

impl Invitation {
    fn slot(&self) -> u32 {
        u32::from(self.slot) % SLOTS
    }

    fn suits_sender(&self) -> bool {
        Side::Sender.is_suited_to(self.target, self.len, self.chunk_size.into())
    }
}

#[derive(Clone, Copy)]
enum Side {
    Receiver = 0,
    Sender = 1,
}

impl Side {
    /// Copies of one chunk go to the sender if their buffer is an odd one, and else to the receiver,
    /// unless that side is behind. So a buffer that is used again is still in its writer's cache.
    fn is_suited_to(self, target: u64, len: u64, chunk_size: u64) -> bool {
        len > chunk_size || target.checked_div(len).unwrap_or(0) % 2 == self as u64
    }
}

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
}

impl Puller {
    pub fn is_idle(&self) -> bool {
        self.pulls.is_empty()
    }

    /// Queues a copy from `address`, which is `offset` into the sender's `exposure`.
    pub fn push(
        &mut self,
        token: u64,
        target: SpanMut<'static>,
        address: u64,
        (exposure, offset): (u64, u64),
    ) {
        let len = target.len();
        let share = match len >= MIN_SHARED && self.pulls.len() < BACKLOG {
            true => len.div_ceil(2).next_multiple_of(4096),
            false => MAX_CHUNK,
        };
        let chunk_size = share.min(MAX_CHUNK);
        let chunks = len.div_ceil(chunk_size);
        self.pulls.push_back(Pull {
            token,
            target,
            address,
            exposure,
            offset,
            chunk_size,
            slot: None,
            front: 0,
            back: chunks as u32,
            may_invite: len >= MIN_SHARED && chunks as u64 <= Unclaimed::MASK,
            error: None,
        });
    }

    /// Offers the next few copies to the sender through `send`, which may have no room.
    pub fn invite(&mut self, ring: &Mapped, mut send: impl FnMut(&Invitation) -> bool) {
        let waiting = self.pulls.iter_mut().take(SLOTS as usize).filter(|pull| pull.may_invite);
        for pull in waiting.filter(|_| !self.sender_cannot_write) {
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
                target: pull.target.as_ptr() as u64,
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

    /// Reads one chunk, and says whether there was one to read.
    pub fn read_chunk(&mut self, ring: &Mapped, sender: &Process) -> bool {
        let mut soonest = self.pulls.iter().take(SLOTS as usize);
        let next = soonest.position(|pull| pull.is_unread() && pull.suits_receiver());
        let next = next.or_else(|| self.pulls.iter().position(Pull::is_unread));
        let Some(pull) = next.and_then(|at| self.pulls.get_mut(at)) else { return false };
        if let Some(index) = pull.slot {
            let generation = self.generations[index as usize];
            match Slot::of(ring, index).claim(generation, |left| left.front += 1) {
                None => return true,
                Some(Ok(before)) => pull.back = before.back.clamp(pull.front + 1, pull.back),
                Some(Err(_)) => {
                    pull.back = pull.front;
                    return true;
                }
            }
        }
        let start = pull.front as usize * pull.chunk_size;
        let chunk = pull.target.skip(start).take(pull.chunk_size);
        if pull.error.is_none() {
            pull.error = sender.read(pull.address.wrapping_add(start as u64), chunk).err();
        }
        pull.front += 1;
        true
    }

    /// Moves the copies that have ended to `ended`.
    pub fn collect(&mut self, ring: &Mapped, ended: &mut Vec<(u64, Result<u64>)>) {
        while let Some(pull) = self.pulls.front_mut().filter(|pull| pull.front == pull.back) {
            if let Some(index) = pull.slot {
                let written = Slot::of(ring, index).written.load(Acquire);
                if written & !FAILED < u64::from(pull.chunks() - pull.back) {
                    return;
                }
                pull.slot = None;
                self.slots_in_use &= !(1 << index);
                if written & FAILED != 0 {
                    (pull.back, self.sender_cannot_write) = (pull.chunks(), true);
                    continue;
                }
            }
            ended.push((pull.token, pull.error.take().map_or(Ok(0), Err)));
            self.pulls.pop_front();
        }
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
            slot.written.load(Acquire) & !FAILED < u64::from(pull.chunks() - pull.back)
        });
        self.pulls.is_empty()
    }
}

/// The buffers that this side is sending, and its invitations to help with them.
#[derive(Default)]
pub struct Helper {
    pub exposed: Slab<Span<'static>>,
    invitations: VecDeque<Invitation>,
}

impl Helper {
    pub fn is_idle(&self) -> bool {
        self.invitations.is_empty()
    }

    pub fn accept(&mut self, invitation: Invitation) {
        self.invitations.retain(|older| older.slot() != invitation.slot());
        self.invitations.push_back(invitation);
    }

    pub fn decline_all(&mut self) {
        self.invitations.clear();
    }

    /// Claims one chunk and hands it to `write` with its place in the receiver.
    /// Says whether there was one.
    pub fn write_chunk(
        &mut self,
        ring: &Mapped,
        write: impl FnOnce(Span<'_>, u64) -> bool,
    ) -> bool {
        while let at = self.invitations.iter().position(Invitation::suits_sender).unwrap_or(0)
            && let Some(invitation) = self.invitations.get(at)
        {
            let slot = Slot::of(ring, invitation.slot());
            let source = self.exposed.get(Id(invitation.exposure));
            let source = source
                .map(|all| all.skip(invitation.offset as usize).take(invitation.len as usize));
            if let Some(source) = source.filter(|source| source.len() as u64 == invitation.len)
                && let Some(Ok(before)) = slot.claim(invitation.generation, |left| left.back -= 1)
            {
                let size = MAX_CHUNK.min(invitation.chunk_size as usize);
                let start = (before.back - 1) as usize * size;
                if !write(
                    source.skip(start).take(size),
                    invitation.target.wrapping_add(start as u64),
                ) {
                    slot.written.fetch_or(FAILED, Relaxed);
                    self.invitations.clear();
                }
                slot.written.fetch_add(1, Release);
                return true;
            }
            self.invitations.remove(at);
        }
        false
    }
}
