//! From the caller to a backlog, and from there to the device.

use super::chain::Loader;
use super::queue::Queue;
use super::{
    Access, Connected, HEADER, Item, Operation, PACKET, Peer, Pledged, State, conn, not_open, open,
};
use crate::pin::Pinner;
use crate::verbs::device::{Far, Rights};
use crate::verbs::record::{self, Burst};
use crate::{Conn, Message, Remote, Sent, Sink};
use std::collections::VecDeque;
use ucs::slab::Id;
use ucs::{Error, Result, SpanMut, error, seldom};
use zerocopy::FromBytes;

/// Messages leave these buffers for accesses, which they may be queued behind.
pub const RESERVED_BUFFERS: usize = 8;
const _: () = assert!(crate::verbs::buffers::IDLE / super::PACKET > RESERVED_BUFFERS);
const MAX_SPARE_BACKLOGS: usize = 64;

impl Connected {
    /// Adds a short message to a packet that waits, and so is sure to be pumped.
    #[inline(always)]
    pub(super) fn join_packet(&mut self, conn: Conn, message: &Message<'_>) -> bool {
        if message.body_len() <= Burst::LONGEST
            && let Some((_, peer)) = open(&mut self.peers, conn)
            && let Some(deferred) = peer.fill_packet(message)
        {
            *deferred += 1;
            self.coalescing.note_joining();
            self.tally.messages += 1;
            return true;
        }
        false
    }

    #[inline(never)]
    pub(super) fn enqueue(&mut self, conn: Conn, message: &Message<'_>) -> Sent {
        if self.join_packet(conn, message) {
            return Sent::Posted;
        }
        self.end_or_begin_packet(conn, message)
    }

    #[inline(never)]
    fn end_or_begin_packet(&mut self, conn: Conn, message: &Message<'_>) -> Sent {
        let Some((id, peer)) = open(&mut self.peers, conn) else { return Sent::Retry };
        let is_first = peer.backlog.is_empty();
        if peer.fill_packet(message).is_none() {
            let take = || self.buffers.take_beyond(RESERVED_BUFFERS, is_first);
            let Some(buffer) = peer.credits.can_spend().then(take).flatten() else {
                self.control.hurry();
                return Sent::Retry;
            };
            peer.credits.spend();
            let len = HEADER + record::write(&mut { *message }, buffer.bytes().skip(HEADER));
            peer.push(Item::Packet { buffer, len, deferred: 0 }, &mut self.spare_backlogs);
        }
        self.tally.messages += 1;
        // A full packet has nothing more to wait for.
        if peer.burst(self.round).defers(message.body_len(), &mut self.coalescing) && is_first {
            peer.mark_dirty(id, &mut self.dirty);
            return peer.account_for_last();
        }
        self.pump_amid_burst(id);
        self.peers.get_mut(id).map_or(Sent::Done, Peer::account_for_last)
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
        if self.access_alone(conn, &access())
            // SAFETY: a get's target stays valid as the caller of `Transport::get` has promised.
            || (operation == Operation::Get && unsafe { self.get_in_run(conn, local, far, token) })
        {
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
    fn enqueue_access(&mut self, conn: Conn, mut access: Access) -> Result<()> {
        self.open_peer(conn)?;
        let (len, bytes) = (access.local.len(), access.local.as_span());
        let rights =
            if access.operation == Operation::Put { Rights::Source } else { Rights::Local };
        access.pin = (len > PACKET).then(|| self.memory.pin(bytes, rights, &self.services));
        if self.transfer_alone(conn, &mut access) {
            return Ok(());
        }
        let (id, peer) = open(&mut self.peers, conn).ok_or_else(not_open)?;
        peer.push(Item::Access(access), &mut self.spare_backlogs);
        self.tally.messages += 1;
        match peer.burst(self.round).defers(len, &mut self.coalescing) {
            true => peer.mark_dirty(id, &mut self.dirty),
            false => self.pump_amid_burst(id),
        }
        Ok(())
    }

    pub(super) fn pump_amid_burst(&mut self, id: Id) {
        self.coalescing.pause();
        self.pump(id);
        self.coalescing.resume();
    }

    pub(super) fn push(&mut self, id: Id, item: Item) {
        if let Some(peer) = self.peers.get_mut(id) {
            peer.push(item, &mut self.spare_backlogs);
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
            reports += usize::from(peer.report_sent(id, sink));
        }
        self.dirty.clear();
        reports
    }

    /// Posts as much of a peer's backlog as there is room for.
    pub(super) fn pump(&mut self, id: Id) {
        if self.peers.get(id).is_some_and(|peer| peer.paths.is_some() && peer.may_post()) {
            self.pump_stripes(id);
        }
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.may_post()) else { return };
        if let (None, Some(dynamic)) = (peer.queue, &mut self.dynamic)
            && !peer.backlog.is_empty()
        {
            peer.queue = dynamic.initiators.borrow(id);
            peer.is_in_line = peer.queue.is_none();
        }
        let Some(queue) = peer.queue.and_then(|queue| self.queues.get_mut(queue)) else { return };
        queue.holder = Some(id);
        let room = |queue: &Queue| {
            let quota = self.dynamic.as_ref().map(|it| it.initiators.allowance(queue.used));
            (self.depth - queue.under_way()).min(quota.unwrap_or(usize::MAX))
        };
        let (mut is_stalled, mut posted) = (false, Ok(()));
        while !peer.backlog.is_empty() && posted.is_ok() && !is_stalled {
            let (chain, buffers, budget) = (&mut self.chain, &mut self.buffers, &mut self.budget);
            let mut loader = Loader { peer, queue, chain, buffers, budget, reserve: self.reserve };
            is_stalled = loader.fill(room).is_err();
            if self.chain.len() == 0 {
                break;
            }
            // Only a completion gives back an initiator, or buffers and budget that run low.
            let is_short =
                self.buffers.runs_low(RESERVED_BUFFERS) || self.budget <= self.low_budget;
            self.chain.is_awaited |= is_short || self.dynamic.is_some();
            self.tally.requests += self.chain.len() as u64;
            self.tally.doorbells += 1;
            posted = self.chain.ring(queue, &mut self.buffers, self.signal_every);
        }
        if is_stalled {
            peer.stall(id, &mut self.stalled);
        }
        let (is_idle, has_news) = (queue.under_way() == 0, peer.sent > 0);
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

    #[inline]
    pub(super) fn unstall(&mut self) {
        for id in self.stalled.drain(..) {
            if let Some(peer) = self.peers.get_mut(id) {
                peer.is_stalled = false;
                peer.mark_dirty(id, &mut self.dirty);
            }
        }
    }
}

impl Peer {
    #[inline(always)]
    fn may_post(&self) -> bool {
        matches!(self.state, State::Open | State::Draining) && !self.is_in_line
    }

    #[inline(always)]
    pub(super) fn push(&mut self, item: Item, spare_backlogs: &mut Vec<VecDeque<Item>>) {
        if self.backlog.capacity() == 0 {
            self.backlog = spare_backlogs.pop().unwrap_or_default();
        }
        self.backlog.push_back(item);
    }

    /// Writes a message to the last packet if that has room, and returns its count of deferred ones.
    #[inline(always)]
    fn fill_packet(&mut self, message: &Message<'_>) -> Option<&mut u32> {
        let Item::Packet { buffer, len, deferred } = self.backlog.back_mut()? else { return None };
        if *len + record::OVERHEAD + message.body_len() > PACKET {
            return None;
        }
        *len += record::write_whole(message, buffer.bytes().skip(*len));
        Some(deferred)
    }

    /// Says what has become of the message that was queued last, and counts it if it waits.
    #[inline(always)]
    fn account_for_last(&mut self) -> Sent {
        let Some(Item::Packet { deferred, .. }) = self.backlog.back_mut() else {
            return Sent::Done;
        };
        *deferred += 1;
        Sent::Posted
    }

    /// Tells `sink` what has left for this peer, which is `id`. False if there is no news.
    #[inline(always)]
    pub(super) fn report_sent(&mut self, id: Id, sink: &mut dyn Sink) -> bool {
        let has_news = self.sent > 0;
        if has_news {
            seldom();
            sink.sent(conn(id), std::mem::take(&mut self.sent) as usize);
        }
        has_news
    }

    /// What it has been sent in this `round`. Only requests for one peer can share a doorbell.
    #[inline(always)]
    pub(super) fn burst(&mut self, round: u32) -> &mut Burst {
        if std::mem::replace(&mut self.round, round) != round {
            self.burst.end();
        }
        &mut self.burst
    }

    /// Has the next `unstall` look at this peer, which is `id`.
    #[inline(always)]
    pub(super) fn stall(&mut self, id: Id, stalled: &mut Vec<Id>) {
        if !std::mem::replace(&mut self.is_stalled, true) {
            stalled.push(id);
        }
    }

    /// Has the next `tend` look at this peer, which is `id`.
    #[inline(always)]
    pub(super) fn mark_dirty(&mut self, id: Id, dirty: &mut Vec<Id>) {
        if !std::mem::replace(&mut self.is_dirty, true) {
            dirty.push(id);
        }
    }
}

#[inline(always)]
pub(super) fn far(Remote { address, key, .. }: Remote<'_>) -> Option<Far> {
    Some(Far { address, key: u32::from_le_bytes(key.try_into().ok()?) })
}

#[cold]
pub(super) fn damaged_key() -> Error {
    error!(InvalidKey, "the RDMA part of the key is damaged")
}
