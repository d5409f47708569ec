//! From the caller to a backlog, and from there to the device.

use super::queue::{Flight, Queue};
use super::{
    Access, Connected, HEADER, Header, Item, Operation, PACKET, Peer, Pledged, State, conn,
};
use crate::pin::Pinner;
use crate::pledge::Pledge;
use crate::verbs::buffers::{Buffer, Pool};
use crate::verbs::device::{BATCH, Far, Rights, Segment, Verb, Work};
use crate::verbs::record;
use crate::{Conn, Message, Remote, Sent, Sink};
use std::task::Poll;
use ucs::slab::Id;
use ucs::{Error, Result, Span, SpanMut, error};
use zerocopy::{FromBytes, IntoBytes};

/// Messages leave these buffers for accesses, which they may be queued behind.
pub const RESERVED_BUFFERS: usize = 8;
const _: () = assert!(crate::verbs::buffers::IDLE / super::PACKET > RESERVED_BUFFERS);
const MAX_SPARE_BACKLOGS: usize = 64;

/// Requests that go to the device with one doorbell.
#[derive(Default)]
pub struct Chain {
    work: Vec<Work>,
    /// Somebody waits for one of them to complete.
    is_awaited: bool,
    /// Accesses whose memory could not be registered, for the next `tend` to report.
    refused: Vec<(Id, u64, Error)>,
}

/// What the front of a backlog became.
enum Step {
    Post(Verb, Segment, Flight),
    Refuse(u64, Error),
    /// It waits for a buffer or a registration.
    Stall,
}

impl Connected {
    #[inline(never)]
    pub(super) fn enqueue(&mut self, id: Id, mut message: Message<'_>) -> Sent {
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.state == State::Open) else {
            return Sent::Retry;
        };
        let (size, mut defer) = (message.body_len(), true);
        match peer.backlog.back_mut() {
            Some(Item::Packet { buffer, len, .. }) if *len + record::OVERHEAD + size <= PACKET => {
                *len += record::write(&mut message, buffer.bytes().skip(*len));
            }
            tail => {
                // A full packet has nothing more to wait for.
                let is_first = tail.is_none();
                defer = is_first;
                let has_room = peer.credits.can_spend()
                    && self.buffers.reserve(RESERVED_BUFFERS + 1, is_first);
                let Some(buffer) = has_room.then(|| self.buffers.take()).flatten() else {
                    self.control.hurry();
                    return Sent::Retry;
                };
                peer.credits.spend();
                let len = HEADER + record::write(&mut message, buffer.bytes().skip(HEADER));
                self.push(id, Item::Packet { buffer, len, deferred: 0 });
            }
        }
        self.tally.messages += 1;
        if self.burst.defers(size) && defer {
            self.mark_dirty(id);
        } else {
            self.pump(id);
        }
        match self.peers.get_mut(id).and_then(|peer| peer.backlog.back_mut()) {
            Some(Item::Packet { deferred, .. }) => {
                *deferred += 1;
                Sent::Posted
            }
            _ => Sent::Done,
        }
    }

    #[inline(always)]
    pub(super) fn access(
        &mut self,
        conn: Conn,
        operation: Operation,
        local: SpanMut<'static>,
        remote: Remote<'_>,
        token: u64,
    ) -> Result<()> {
        let far = far(remote).ok_or_else(damaged_key)?;
        let access = || Access { operation, local, far, token, pin: None };
        if local.len() <= PACKET && self.access_alone(conn, &access()) {
            return Ok(());
        }
        self.enqueue_access(conn, access())
    }

    #[inline(never)]
    pub(super) fn get_pledged(
        &mut self,
        conn: Conn,
        local: SpanMut<'static>,
        remote: Remote<'_>,
        token: u64,
    ) -> Result<()> {
        let (key, pledged) = Pledged::read_from_suffix(remote.key).map_err(|_| damaged_key())?;
        let far = far(Remote { key, ..remote }).ok_or_else(damaged_key)?;
        let operation = Operation::PledgedGet(pledged);
        self.enqueue_access(conn, Access { operation, local, far, token, pin: None })
    }

    #[inline(never)]
    fn enqueue_access(&mut self, conn: Conn, access: Access) -> Result<()> {
        let (id, Access { operation, local, .. }) = (self.open_peer(conn)?, &access);
        let rights = if *operation == Operation::Put { Rights::Source } else { Rights::Local };
        let len = local.len();
        let pin = (len > PACKET).then(|| self.memory.pin(local.as_span(), rights, &self.services));
        self.push(id, Item::Access(Access { pin, ..access }));
        self.tally.messages += 1;
        match self.burst.defers(len) {
            true => self.mark_dirty(id),
            false => self.pump(id),
        }
        Ok(())
    }

    #[inline]
    pub(super) fn push(&mut self, id: Id, item: Item) {
        if let Some(peer) = self.peers.get_mut(id) {
            if peer.backlog.capacity() == 0 {
                peer.backlog = self.spare_backlogs.pop().unwrap_or_default();
            }
            peer.backlog.push_back(item);
        }
    }

    /// Looks after the dirty peers, and returns how much there was to report.
    pub(super) fn tend(&mut self, sink: &mut dyn Sink) -> usize {
        let (mut index, mut reports) = (0, 0);
        // An initiator that one peer gives back makes the next one dirty.
        while let Some(&id) = self.dirty.get(index) {
            index += 1;
            self.pump(id);
            let Some(peer) = self.peers.get_mut(id) else { continue };
            peer.is_dirty = false;
            if peer.sent > 0 {
                sink.sent(conn(id), std::mem::take(&mut peer.sent) as usize);
                reports += 1;
            }
        }
        self.dirty.clear();
        for (id, token, why) in self.chain.refused.drain(..) {
            if self.peers.get(id).is_some() {
                sink.completed(conn(id), token, Err(why));
                reports += 1;
            }
        }
        reports
    }

    /// Posts as much of a peer's backlog as there is room for.
    pub(super) fn pump(&mut self, id: Id) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        if !matches!(peer.state, State::Open | State::Draining) || peer.is_in_line {
            return;
        }
        if let (None, Some(dynamic)) = (peer.queue, &mut self.dynamic)
            && !peer.backlog.is_empty()
        {
            peer.queue = dynamic.initiators.borrow(id);
            peer.is_in_line = peer.queue.is_none();
        }
        let Some(queue) = peer.queue.and_then(|queue| self.queues.get_mut(queue)) else { return };
        queue.holder = Some(id);
        let (mut is_stalled, mut posted) = (false, Ok(()));
        loop {
            let may_post = !peer.backlog.is_empty()
                && posted.is_ok()
                && queue.under_way() < self.depth
                && self
                    .dynamic
                    .as_ref()
                    .is_none_or(|dynamic| dynamic.initiators.allows(queue.used));
            is_stalled |= may_post && self.budget == 0;
            let goes_on = may_post && !is_stalled;
            if self.chain.work.len() == BATCH || (!goes_on && !self.chain.work.is_empty()) {
                // Only a completion gives back an initiator, or buffers and budget that run low.
                let is_short =
                    self.buffers.runs_low(RESERVED_BUFFERS) || self.budget <= self.low_budget;
                self.chain.is_awaited |= is_short || self.dynamic.is_some();
                self.tally.requests += self.chain.work.len() as u64;
                self.tally.doorbells += 1;
                posted = self.chain.ring(queue, &mut self.buffers, self.signal_every);
            } else if !goes_on {
                break;
            } else {
                match peer.step(&mut self.buffers, self.window) {
                    Step::Post(verb, local, flight) => {
                        self.budget -= 1;
                        self.chain.add(queue, peer, verb, local, flight);
                    }
                    Step::Refuse(token, why) => self.chain.refused.push((id, token, why)),
                    Step::Stall => is_stalled = true,
                }
            }
        }
        if is_stalled && !std::mem::replace(&mut peer.is_stalled, true) {
            self.stalled.push(id);
        }
        let (is_idle, has_news) =
            (queue.under_way() == 0, peer.sent > 0 || !self.chain.refused.is_empty());
        if peer.backlog.is_empty() && peer.backlog.capacity() > 0 {
            let backlog = std::mem::take(&mut peer.backlog);
            if self.spare_backlogs.len() < MAX_SPARE_BACKLOGS {
                self.spare_backlogs.push(backlog);
            }
        }
        if has_news {
            self.mark_dirty(id);
        }
        match posted {
            Err(why) => self.end(id, Some(why)),
            Ok(()) if is_idle && self.dynamic.is_some() => self.end_turn(id, is_stalled),
            Ok(()) => {}
        }
    }

    /// Gives back a peer's initiator. If its quota was what stopped it, it lines up again.
    fn end_turn(&mut self, id: Id, is_stalled: bool) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        let wants_more = !peer.backlog.is_empty() && !is_stalled;
        if let Some(initiator) = peer.queue.take() {
            self.pass_on(initiator);
        }
        if wants_more {
            self.pump(id);
        }
    }

    pub(super) fn pass_on(&mut self, initiator: Id) {
        let (Some(dynamic), Some(queue)) = (&mut self.dynamic, self.queues.get_mut(initiator))
        else {
            return;
        };
        let waits = |id: &Id| self.peers.get(*id).is_some_and(|peer| peer.is_in_line);
        (queue.holder, queue.used) = (dynamic.initiators.give_back(initiator, waits), 0);
        if let Some(id) = queue.holder
            && let Some(peer) = self.peers.get_mut(id)
        {
            (peer.queue, peer.is_in_line) = (Some(initiator), false);
            self.mark_dirty(id);
        }
    }

    pub(super) fn unstall(&mut self) {
        for id in std::mem::take(&mut self.stalled) {
            self.peers.get_mut(id).into_iter().for_each(|peer| peer.is_stalled = false);
            self.mark_dirty(id);
        }
    }
}

impl Chain {
    #[inline]
    fn add(&mut self, queue: &mut Queue, peer: &Peer, verb: Verb, local: Segment, flight: Flight) {
        let inline = matches!(verb, Verb::Send | Verb::Write(_))
            && (1..=queue.max_inline).contains(&(local.len as usize));
        self.is_awaited |= flight.access.is_some() || flight.news.is_some();
        let (id, to) = (queue.launch(flight), peer.to);
        self.work.push(Work { id, verb, local, to, inline, signalled: false, solicited: false });
    }

    #[inline]
    fn ring(&mut self, queue: &mut Queue, buffers: &mut Pool, every: usize) -> Result<()> {
        let signalled = queue.signals(self.work.len(), std::mem::take(&mut self.is_awaited), every);
        self.work.last_mut().into_iter().for_each(|last| last.signalled = signalled);
        // SAFETY: each flight keeps its buffer or pin until it lands or the queue pair is halted,
        // the caller of `get` or `put` keeps its memory as long, and routes outlive queue pairs.
        let posted = unsafe { queue.pair.post(&self.work) };
        for (work, flight) in self.work.drain(..).rev().zip(queue.flights.iter_mut().rev()) {
            if let Some(buffer) = flight.buffer.take_if(|_| work.inline) {
                buffers.put(buffer);
            }
        }
        posted
    }
}

impl Peer {
    /// Turns the front of the backlog, or a piece of it, into a request.
    #[inline]
    fn step(&mut self, buffers: &mut Pool, window: u32) -> Step {
        match self.backlog.pop_front() {
            Some(Item::Packet { buffer, len, deferred }) => {
                self.sent += deferred;
                self.send(buffer, len, window)
            }
            Some(Item::Access(access)) => self.step_access(access, buffers),
            Some(Item::Farewell) => match buffers.take() {
                Some(buffer) => self.send(buffer, HEADER, window),
                None => self.stall(Item::Farewell),
            },
            Some(Item::Report) => {
                let (nowhere, nothing) = Default::default();
                Step::Post(Verb::Write(nowhere), nothing, Flight::of_report())
            }
            None => Step::Stall,
        }
    }

    #[inline(always)]
    pub(super) fn header(&mut self, window: u32) -> Header {
        Header { to: self.remote.into(), grant: self.credits.grant(window).into() }
    }

    #[inline]
    fn send(&mut self, buffer: Buffer, len: usize, window: u32) -> Step {
        Span::from(self.header(window).as_bytes()).copy_to(buffer.bytes());
        let local = buffer.segment(len);
        Step::Post(Verb::Send, local, Flight::of_packet(buffer, len == HEADER))
    }

    fn stall(&mut self, item: Item) -> Step {
        self.backlog.push_front(item);
        Step::Stall
    }

    /// The step that posts the last of an access.
    fn finish(
        &mut self,
        access: Access,
        (verb, local): (Verb, Segment),
        via: Option<Buffer>,
    ) -> Step {
        if let Operation::PledgedGet(pledged) = access.operation {
            let (operation, far) = (Operation::Check(pledged), pledged.count());
            let check = Access { operation, local: SpanMut::EMPTY, far, pin: None, ..access };
            self.backlog.push_front(Item::Access(check));
        }
        Step::Post(verb, local, Flight::of(access, via))
    }

    fn step_access(&mut self, mut access: Access, buffers: &mut Pool) -> Step {
        let key = match access.pin.as_ref().map(|pin| pin.region()) {
            Some(Poll::Ready(Ok(region))) => region.local_key,
            Some(Poll::Ready(Err(why))) => return Step::Refuse(access.token, why),
            Some(Poll::Pending) => return self.stall(Item::Access(access)),
            None => {
                let Some(buffer) = buffers.take() else { return self.stall(Item::Access(access)) };
                let (verb, local) = access.through(&buffer);
                return self.finish(access, (verb, local), Some(buffer));
            }
        };
        let (verb, len) = access.verb();
        let piece = len.min(self.max_transfer as usize);
        let local = Segment { address: access.local.as_ptr() as u64, len: piece as u32, key };
        if piece == len {
            return self.finish(access, (verb, local), None);
        }
        access.local = access.local.skip(piece);
        access.far.address = access.far.address.wrapping_add(piece as u64);
        self.backlog.push_front(Item::Access(access));
        Step::Post(verb, local, Flight::default())
    }
}

impl Access {
    /// What the device is to do, and to how many bytes.
    #[inline(always)]
    fn verb(&self) -> (Verb, usize) {
        match self.operation {
            Operation::Get | Operation::PledgedGet(_) => (Verb::Read(self.far), self.local.len()),
            Operation::Check(_) => (Verb::FencedRead(self.far), Pledge::LEN),
            Operation::Put => (Verb::Write(self.far), self.local.len()),
            Operation::Add(addend) => (Verb::Add(self.far, addend), 8),
            Operation::CompareSwap { expected, new } => {
                (Verb::CompareSwap { at: self.far, expected, new }, 8)
            }
        }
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

#[inline(always)]
pub(super) fn far(Remote { address, key, .. }: Remote<'_>) -> Option<Far> {
    Some(Far { address, key: u32::from_le_bytes(key.try_into().ok()?) })
}

#[cold]
fn damaged_key() -> Error {
    error!(InvalidKey, "the RDMA part of the key is damaged")
}
