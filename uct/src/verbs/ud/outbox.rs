//! The send queue that all peers share.

use super::reliability::{Ack, Held, Label};
use super::wire::{Card, Header, Kind};
use crate::Services;
use crate::verbs::buffers::{Buffer, Pool, while_idle};
use crate::verbs::device::{BATCH, Destination, Device, Segment, Verb, Work};
use crate::verbs::handles::PairHandle;
use crate::verbs::inbox::Tally;
use std::sync::Arc;
use ucs::{Error, Result, Span, error};
use zerocopy::IntoBytes;

/// A queue that is found full and unmoved this many times in a row is taken to have failed.
const STILL_LOOKS: u8 = 3;

pub struct Outbox {
    pub queue: PairHandle,
    pub tally: Tally,
    /// Set when the queue pair fails, until it has been revived.
    pub failure: Option<Error>,
    max_inline: usize,
    staged: Vec<Work>,
    posted: u64,
    completed: u64,
    next_signalled: u64,
    /// What had completed at the last look, and for how many looks it has been so.
    pulse: (u64, u8),
    /// One for each place in the queue that is used. Resends are copied here, since the original
    /// may be acknowledged and reused before the device has read it.
    scratch: Vec<Buffer>,
    memory: Pool,
}

impl Outbox {
    pub fn new(
        queue: PairHandle,
        device: &Arc<dyn Device>,
        services: &Arc<Services>,
        packet: usize,
        depth: usize,
    ) -> Result<Self> {
        let mut memory = Pool::new(device, services, packet, [while_idle(packet, depth), depth])?;
        Ok(Self {
            max_inline: queue.max_inline(),
            queue,
            tally: Tally::default(),
            failure: None,
            staged: Vec::with_capacity(BATCH),
            posted: 0,
            completed: 0,
            next_signalled: 0,
            pulse: (0, 0),
            scratch: memory.take_all(),
            memory,
        })
    }

    /// Orders scratch for the whole queue, if it has only its first few places.
    pub fn expect_traffic(&mut self) {
        self.memory.expect_traffic();
    }

    /// Changes to that scratch if it has come, and says so. The old stays valid for what is posted.
    pub fn restock(&mut self) -> bool {
        let has_come = self.memory.restock() && self.memory.refusal().is_none();
        if has_come {
            self.scratch = self.memory.take_all();
        }
        has_come
    }

    /// Data leaves a sixteenth of the queue free. On a link that is slower than its sender it would
    /// take each place at once, and every probe, handshake and answer to one would be lost.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.has_fewer_than(self.scratch.len() - self.scratch.len() / 16)
    }

    pub fn has_room_for_control(&self) -> bool {
        self.has_fewer_than(self.scratch.len())
    }

    #[inline(always)]
    fn has_fewer_than(&self, requests: usize) -> bool {
        self.posted - self.completed < requests as u64 && self.failure.is_none()
    }

    /// Sends from a buffer that is kept until the peer has it. There must be room.
    #[inline]
    pub fn stage(&mut self, to: Destination, local: Segment, solicited: bool) {
        let work = self.request(to, local, solicited);
        self.staged.push(work);
        if self.staged.len() == BATCH {
            self.ring();
        }
    }

    /// Whether there is room, and nothing is staged.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.has_room() && self.staged.is_empty()
    }

    /// Like [`stage`](Self::stage) and [`ring`](Self::ring), for a packet that is one message. The
    /// way must [be clear](Self::is_clear).
    #[inline(always)]
    pub fn send(&mut self, to: Destination, local: Segment, solicited: bool) {
        let work = self.request(to, local, solicited);
        // SAFETY: as in `ring`.
        if let Err(why) = unsafe { self.queue.send_datagram(&work) } {
            self.fail(why);
        }
    }

    #[cold]
    #[inline(never)]
    fn fail(&mut self, why: Error) {
        self.failure.get_or_insert(why);
    }

    #[inline(always)]
    fn request(&mut self, to: Destination, local: Segment, solicited: bool) -> Work {
        self.posted += 1;
        let inline = local.len as usize <= self.max_inline;
        let signalled = self.posted >= self.next_signalled;
        if signalled {
            self.next_signalled = self.posted + (self.scratch.len() as u64 / 2).max(1);
        }
        Work { id: self.posted, verb: Verb::Send, local, to, inline, signalled, solicited }
    }

    /// Sends a copy, or loses it if there is no room.
    pub fn stage_copy(&mut self, to: Destination, header: Header, body: Span<'_>, solicited: bool) {
        if self.has_room_for_control() {
            let buffer = &self.scratch[self.posted as usize % self.scratch.len()];
            let len = Header::LEN + body.copy_to(header.write(buffer.bytes()));
            self.stage(to, buffer.segment(len), solicited);
        }
    }

    pub fn stage_ack(&mut self, to: Destination, remote: u64, (ack, held): (Ack, Held)) {
        let header = Header { to: remote, kind: Kind::Ack, label: Label::default(), ack };
        self.stage_copy(to, header, held.to_le_bytes()[..].into(), false);
    }

    pub fn stage_card(&mut self, to: Destination, remote: u64, kind: Kind, card: Card) {
        let header = Header { to: remote, kind, label: Label::default(), ack: Ack::default() };
        self.stage_copy(to, header, card.as_bytes().into(), true);
    }

    /// Posts what is staged.
    #[inline(always)]
    pub fn ring(&mut self) {
        if !self.staged.is_empty() {
            // SAFETY: scratch is reused only after its completion, a peer's buffers only after its
            // answer or their completion, and routes outlive their requests.
            if let Err(why) = unsafe { self.queue.post(&self.staged) } {
                self.fail(why);
            }
            self.tally.requests += self.staged.len() as u64;
            self.tally.doorbells += 1;
            self.staged.clear();
        }
    }

    /// Like [`ring`](Self::ring), and [`is_idle`](Self::is_idle) will tell when it has left.
    pub fn ring_signalled(&mut self) {
        self.staged.last_mut().into_iter().for_each(|work| work.signalled = true);
        self.ring();
    }

    /// Has the next request report that it, and all before it, have left.
    pub fn signal_next(&mut self) {
        self.next_signalled = 0;
    }

    pub fn last_request(&self) -> u64 {
        self.posted
    }

    pub fn has_completed(&self, request: u64) -> bool {
        self.completed >= request
    }

    pub fn is_idle(&self) -> bool {
        self.completed == self.posted
    }

    #[inline]
    pub fn complete(&mut self, id: u64) {
        self.tally.send_completions += 1;
        self.completed = self.completed.max(id);
    }

    /// A device that stops sending, as behind a switch that pauses for good, reports no error. And
    /// no peer is blamed for its silence while there is no room to probe it.
    pub fn take_pulse(&mut self) {
        let (before, looks) = self.pulse;
        let is_still = self.failure.is_none() && !self.has_room() && self.completed == before;
        self.pulse = (self.completed, if is_still { looks + 1 } else { 0 });
        if self.pulse.1 == STILL_LOOKS {
            self.failure = Some(error!(TimedOut, "its send queue has stopped"));
        }
    }

    /// The queue pair has been revived, and is empty.
    pub fn restart(&mut self) {
        self.staged.clear();
        (self.completed, self.failure) = (self.posted, None);
    }
}
