//! From the front of a backlog to a chain of requests, which share a doorbell.

use super::queue::{Flight, INLINE_PUT, News, Queue};
use super::{Access, HEADER, Header, Item, Operation, PACKET, Peer};
use crate::pledge::Pledge;
use crate::verbs::buffers::{Buffer, Pool};
use crate::verbs::device::{BATCH, Segment, Verb, Work};
use std::sync::Once;
use std::task::Poll;
use ucs::{Error, Result, Span, SpanMut, log};
use zerocopy::IntoBytes;

/// How much of an access goes through one buffer. Pieces begin on whole words.
const COPIED_PIECE: usize = 8192;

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

    #[inline]
    pub fn ring(&mut self, queue: &mut Queue, buffers: &mut Pool, every: usize) -> Result<()> {
        let signalled = queue.signals(self.work.len(), std::mem::take(&mut self.is_awaited), every);
        self.work.last_mut().into_iter().for_each(|last| last.signalled = signalled);
        // SAFETY: each flight keeps its buffer or pin until it lands or the queue pair is halted,
        // the caller of `get` or `put` keeps its memory as long, and routes outlive queue pairs.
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
    /// Adds requests to the chain for as long as it has room, and the queue `has_room`.
    #[inline(always)]
    pub fn fill(&mut self, has_room: impl Fn(&Queue) -> bool) -> Step {
        while self.chain.len() < BATCH && has_room(self.queue) {
            match self.peer.backlog.front() {
                None => break,
                Some(_) if !self.may_spend() => return Err(Stalled),
                Some(Item::Puts(_)) => self.load_put(),
                Some(Item::Access(Access { pin: None, .. })) => self.load_copied_access()?,
                Some(Item::Access(_)) => self.load_pinned_access()?,
                Some(_) => self.load_packet_or_report()?,
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn may_spend(&self) -> bool {
        *self.budget > self.reserve || (*self.budget > 0 && self.queue.awaits_no_completion())
    }

    /// Loads the next put of a run. The completion of the last is the run's report.
    #[inline(always)]
    fn load_put(&mut self) {
        let Some(Item::Puts(run)) = self.peer.backlog.front_mut() else { return };
        let Some((far, local)) = run.pop() else { return };
        let signalled = run.is_empty();
        if signalled && let Some(Item::Puts(run)) = self.peer.backlog.pop_front() {
            self.chain.copied.push(run.buffer);
            self.chain.is_awaited = true;
        }
        self.peer.sent += 1;
        *self.budget -= 1;
        let id = self.queue.count() | if signalled { INLINE_PUT } else { 0 };
        self.chain.work.push(Work {
            inline: true,
            signalled,
            ..Work::new(id, Verb::Write(far), local)
        });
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
        let flight = match piece.operation {
            Operation::Put => Flight::of_message(Some(buffer), None),
            _ => Flight::of(Access { operation: Operation::GetPiece, ..piece }, Some(buffer)),
        };
        self.add(request, flight);
        Ok(())
    }

    /// Loads as much of it as the device takes in one request.
    #[inline(never)]
    fn load_pinned_access(&mut self) -> Step {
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
        let piece = len.min(self.peer.max_transfer as usize);
        let request = (verb, access.segment(piece, key));
        if piece == len {
            self.finish_access(request, None);
        } else {
            access.advance(piece);
            self.add(request, Flight::default());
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
        self.add(request, Flight::of(access, via));
    }

    #[inline(never)]
    fn load_packet_or_report(&mut self) -> Step {
        match self.peer.backlog.pop_front() {
            Some(Item::Packet { buffer, len, deferred }) => {
                self.peer.sent += deferred;
                self.send(buffer, len, None);
            }
            Some(Item::Farewell) => {
                let Some(buffer) = self.buffers.take() else {
                    self.peer.backlog.push_front(Item::Farewell);
                    return Err(Stalled);
                };
                self.send(buffer, HEADER, Some(News::Parted));
            }
            Some(Item::Report) => {
                let (nowhere, nothing) = Default::default();
                let flight = Flight::of_message(None, Some(News::PutsArrived));
                self.add((Verb::Write(nowhere), nothing), flight);
            }
            Some(Item::Puts(_) | Item::Access(_)) | None => {}
        }
        Ok(())
    }

    #[inline(always)]
    fn send(&mut self, buffer: Buffer, len: usize, news: Option<News>) {
        Span::from(self.peer.header().as_bytes()).copy_to(buffer.bytes());
        let (local, mut buffer) = (buffer.segment(len), Some(buffer));
        self.chain.copied.extend(buffer.take_if(|_| self.queue.takes_inline(len)));
        self.add((Verb::Send, local), Flight::of_message(buffer, news));
    }

    #[inline(always)]
    fn add(&mut self, (verb, local): (Verb, Segment), flight: Flight) {
        let inline = matches!(verb, Verb::Send | Verb::Write(_))
            && self.queue.takes_inline(local.len as usize);
        self.chain.is_awaited |= flight.access.is_some() || flight.news.is_some();
        *self.budget -= 1;
        let (id, to) = (self.queue.launch(flight), self.peer.to);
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
}

impl Access {
    /// Leaves out its first `len` bytes.
    fn advance(&mut self, len: usize) {
        self.local = self.local.skip(len);
        self.far.address = self.far.address.wrapping_add(len as u64);
    }

    /// What the device is to do, and to how many bytes.
    #[inline(always)]
    fn verb(&self) -> (Verb, usize) {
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
    fn segment(&self, len: usize, key: u32) -> Segment {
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
