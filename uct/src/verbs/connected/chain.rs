//! From the front of a backlog to a chain of requests, which share a doorbell.

use super::queue::{COPIED_PUT, Cargo, Flight, Queue};
use super::run::Run;
use super::{Access, HEADER, Header, Item, Operation, PACKET, Peer};
use crate::pledge::Pledge;
use crate::verbs::buffers::{Buffer, Pool};
use crate::verbs::device::{BATCH, Far, Segment, Verb, Work};
use std::sync::Once;
use std::task::Poll;
use ucs::{Error, Result, Span, SpanMut, log};
use zerocopy::IntoBytes;

/// How much of an access goes through one buffer. Pieces begin on whole words.
const COPIED_PIECE: usize = 8192;
/// The most in one request. Each has a completion, which shows a close that the transfer moves.
const PINNED_PIECE: usize = 64 << 20;

/// Requests that go to the device with one doorbell.
#[derive(Default)]
pub struct Chain {
    work: Vec<Work>,
    /// The buffers of inline packets and puts, which are free again once they are posted.
    copied: Vec<Buffer>,
    /// Somebody waits for one of them to complete.
    pub is_awaited: bool,
}

impl Chain {
    #[inline]
    pub fn len(&self) -> usize {
        self.work.len()
    }

    /// Adds a `request` for each of up to `most` accesses of a run, and returns how many those are.
    #[inline(always)]
    fn extend(
        &mut self,
        queue: &mut Queue,
        run: &mut Run,
        most: usize,
        request: impl Fn(Far, Segment) -> Work,
    ) -> usize {
        let before = self.work.len();
        for (far, local) in std::iter::from_fn(|| run.pop()).take(most) {
            self.work.push(Work { id: queue.count(), ..request(far, local) });
        }
        self.work.len() - before
    }

    #[inline]
    pub fn ring(&mut self, queue: &mut Queue, buffers: &mut Pool, every: usize) -> Result<()> {
        let signalled = queue.signals(self.work.len(), std::mem::take(&mut self.is_awaited), every);
        self.work.last_mut().into_iter().for_each(|last| last.signalled = signalled);
        // SAFETY: each flight keeps its buffer or pin until it lands or the queue pair is halted,
        // the caller of `get` or `put` keeps its memory as long, and a peer its route.
        let posted = unsafe { queue.pair.post(&self.work) };
        self.work.clear();
        self.copied.drain(..).for_each(|buffer| buffers.put(buffer));
        posted
    }
}

/// The backlog waits for a buffer, a registration, or room in the completion queue.
pub struct Stalled;

type Step = std::result::Result<(), Stalled>;

/// What it takes to make requests of one peer's backlog.
pub struct Loader<'a> {
    pub peer: &'a mut Peer,
    pub queue: &'a mut Queue,
    pub chain: &'a mut Chain,
    pub buffers: &'a mut Pool,
    pub budget: &'a mut usize,
    pub reserve: usize,
}

impl Loader<'_> {
    /// Adds requests to the chain for as long as it has room, and the queue has some `room`.
    #[inline(always)]
    pub fn fill(&mut self, room: impl Fn(&Queue) -> usize) -> Step {
        while let Some(item) = self.peer.backlog.front()
            && let room @ 1.. = room(self.queue).min(BATCH - self.chain.len())
        {
            match (item, room.min(self.allowance())) {
                (_, 0) => return Err(Stalled),
                (Item::Puts(_), most) => self.load_puts(most),
                (Item::Gets(_), most) => self.load_gets(most),
                (Item::Access(Access { pin: None, .. }), _) => self.load_copied_access()?,
                (Item::Access(_), _) => self.load_pinned_access()?,
                _ => self.load_packet_or_report()?,
            }
        }
        Ok(())
    }

    /// How many more requests the budget allows.
    #[inline(always)]
    fn allowance(&self) -> usize {
        match self.budget.checked_sub(self.reserve) {
            Some(beyond @ 1..) => beyond,
            _ => usize::from(*self.budget > 0 && self.queue.awaits_no_completion()),
        }
    }

    /// Loads up to `most` puts of a run. The completion of its last is the run's report.
    #[inline(never)]
    fn load_puts(&mut self, most: usize) {
        let Some(Item::Puts(run)) = self.peer.backlog.front_mut() else { return };
        let request = |far, local| Work {
            inline: true,
            signalled: false,
            ..Work::new(0, Verb::Write(far), local)
        };
        let count = self.chain.extend(self.queue, run, most, request);
        self.peer.sent += count as u32;
        *self.budget -= count;
        if let Some((buffer, last)) = self.peer.pop_spent_run().zip(self.chain.work.last_mut()) {
            (last.id, last.signalled) = (last.id | COPIED_PUT, true);
            self.chain.copied.push(buffer);
            self.chain.is_awaited = true;
        }
    }

    /// Loads up to `most` gets of a run. The flight of its last takes the buffer.
    #[inline(never)]
    fn load_gets(&mut self, most: usize) {
        let Some(Item::Gets(run)) = self.peer.backlog.front_mut() else { return };
        let (landings, to) = (run.landings(), self.peer.to);
        let request =
            |far, local| Work { to, signalled: false, ..Work::new(0, Verb::Read(far), local) };
        let count = self.chain.extend(self.queue, run, most, request);
        *self.budget -= count;
        self.chain.is_awaited = true;
        self.queue.launch_gets(landings, count, self.peer.pop_spent_run());
    }

    #[inline(always)]
    fn load_copied_access(&mut self) -> Step {
        let Some(Item::Access(access)) = self.peer.backlog.front() else { return Ok(()) };
        let len = access.local.len();
        if access.operation == Operation::Put && self.queue.takes_inline(len) {
            self.finish_access((Verb::Write(access.far), access.segment(len, 0)), None);
        } else if len > PACKET {
            return self.load_copied_piece();
        } else {
            let buffer = self.buffers.take().ok_or(Stalled)?;
            self.finish_access(access.through(&buffer), Some(buffer));
        }
        Ok(())
    }

    /// Loads a piece of a long access whose memory could not be registered.
    #[inline(never)]
    fn load_copied_piece(&mut self) -> Step {
        let Some(Item::Access(access)) = self.peer.backlog.front_mut() else { return Ok(()) };
        // Half the pool stays for other peers. The completion that is awaited ends the stall.
        if self.buffers.runs_low(0) && !self.queue.awaits_no_completion() {
            return Err(Stalled);
        }
        let buffer = self.buffers.take().ok_or(Stalled)?;
        let piece = Access { local: access.local.take(COPIED_PIECE), pin: None, ..*access };
        access.advance(COPIED_PIECE);
        let request = piece.through(&buffer);
        // Only the last piece of a put has anything to do once it has landed.
        let cargo = match piece.operation {
            Operation::Put => Cargo::Piece,
            _ => Cargo::Access(Access { operation: Operation::GetPiece, ..piece }),
        };
        self.add(request, cargo, Some(buffer));
        Ok(())
    }

    /// Loads as much of it as the device takes in one request.
    #[inline(never)]
    fn load_pinned_access(&mut self) -> Step {
        let longest = self.peer.longest_request();
        let Some(Item::Access(access)) = self.peer.backlog.front_mut() else { return Ok(()) };
        let key = match access.pin.as_ref().map(|pin| pin.region()) {
            Some(Poll::Ready(Ok(region))) => region.local_key,
            Some(Poll::Ready(Err(why))) => {
                warn_of_copying(&why);
                access.pin = None;
                return Ok(());
            }
            _ => return Err(Stalled),
        };
        let (verb, len) = access.verb();
        let piece = len.min(longest);
        let request = (verb, access.segment(piece, key));
        if piece == len {
            self.finish_access(request, None);
        } else {
            access.advance(piece);
            self.add(request, Cargo::Piece, None);
            self.chain.work.last_mut().into_iter().for_each(|work| work.signalled = true);
        }
        Ok(())
    }

    /// Adds the last request of the access at the front.
    #[inline(always)]
    fn finish_access(&mut self, request: (Verb, Segment), via: Option<Buffer>) {
        let Some(Item::Access(access)) = self.peer.backlog.pop_front() else { return };
        if let Operation::PledgedGet(pledged) = access.operation {
            let (operation, far) = (Operation::Check(pledged), pledged.count());
            let check = Access { operation, local: SpanMut::EMPTY, far, pin: None, ..access };
            self.peer.backlog.push_front(Item::Access(check));
        }
        self.add(request, Cargo::Access(access), via);
    }

    #[inline(never)]
    fn load_packet_or_report(&mut self) -> Step {
        match self.peer.backlog.pop_front() {
            Some(Item::Packet { buffer, len, deferred }) => {
                self.peer.sent += deferred;
                self.send(buffer, len, Cargo::None);
            }
            Some(Item::Farewell) => {
                let Some(buffer) = self.buffers.take() else {
                    self.peer.backlog.push_front(Item::Farewell);
                    return Err(Stalled);
                };
                self.send(buffer, HEADER, Cargo::Farewell);
            }
            Some(Item::Report) => {
                let (nowhere, nothing) = Default::default();
                self.add((Verb::Write(nowhere), nothing), Cargo::Report, None);
            }
            Some(Item::Puts(_) | Item::Gets(_) | Item::Access(_)) | None => {}
        }
        Ok(())
    }

    #[inline(always)]
    fn send(&mut self, buffer: Buffer, len: usize, cargo: Cargo) {
        Span::from(self.peer.header().as_bytes()).copy_to(buffer.bytes());
        let (local, mut buffer) = (buffer.segment(len), Some(buffer));
        self.chain.copied.extend(buffer.take_if(|_| self.queue.takes_inline(len)));
        self.add((Verb::Send, local), cargo, buffer);
    }

    #[inline(always)]
    fn add(&mut self, (verb, local): (Verb, Segment), cargo: Cargo, buffer: Option<Buffer>) {
        let inline = matches!(verb, Verb::Send | Verb::Write(_))
            && self.queue.takes_inline(local.len as usize);
        self.chain.is_awaited |= !matches!(cargo, Cargo::None);
        *self.budget -= 1;
        let (id, to) = (self.queue.launch(Flight::new(cargo, buffer)), self.peer.to);
        let work = Work { id, verb, local, to, inline, signalled: false, solicited: false };
        self.chain.work.push(work);
    }
}

fn warn_of_copying(why: &Error) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        log!(Warn, "long RDMA transfers may be copied in pieces, which is slower: {why}")
    });
}

impl Peer {
    #[inline(always)]
    pub(super) fn header(&mut self) -> Header {
        Header { to: self.remote.into(), grant: self.credits.grant().into() }
    }

    #[inline(always)]
    pub(super) fn longest_request(&self) -> usize {
        PINNED_PIECE.min(self.max_transfer as usize)
    }

    /// The buffer of the run at the front, if all of that has been loaded.
    #[inline(always)]
    fn pop_spent_run(&mut self) -> Option<Buffer> {
        let is_spent =
            |item: &mut Item| matches!(item, Item::Puts(run) | Item::Gets(run) if run.is_empty());
        match self.backlog.pop_front_if(is_spent)? {
            Item::Puts(run) | Item::Gets(run) => Some(run.buffer),
            _ => None,
        }
    }
}

impl Access {
    /// Leaves out its first `len` bytes.
    pub(super) fn advance(&mut self, len: usize) {
        self.local = self.local.skip(len);
        self.far.address = self.far.address.wrapping_add(len as u64);
    }

    /// What the device is to do, and to how many bytes.
    #[inline(always)]
    pub(super) fn verb(&self) -> (Verb, usize) {
        match self.operation {
            Operation::Get | Operation::GetPiece | Operation::PledgedGet(_) => {
                (Verb::Read(self.far), self.local.len())
            }
            Operation::Check(_) => (Verb::FencedRead(self.far), Pledge::LEN),
            Operation::Put => (Verb::Write(self.far), self.local.len()),
            Operation::Add(addend) => (Verb::Add(self.far, addend), 8),
            Operation::CompareSwap { expected, new } => {
                (Verb::CompareSwap { at: self.far, expected, new }, 8)
            }
        }
    }

    /// The first `len` of the caller's own bytes.
    #[inline(always)]
    pub(super) fn segment(&self, len: usize, key: u32) -> Segment {
        Segment { address: self.local.as_ptr() as u64, len: len as u32, key }
    }

    /// The request for an access whose bytes pass through `buffer`. A put's are copied there.
    #[inline(always)]
    pub(super) fn through(&self, buffer: &Buffer) -> (Verb, Segment) {
        if let Operation::Put = self.operation {
            self.local.as_span().copy_to(buffer.bytes());
        }
        let (verb, len) = self.verb();
        (verb, buffer.segment(len))
    }
}
