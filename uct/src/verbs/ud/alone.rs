//! The short paths of a lone packet, which most often asks for an answer or is one.
//!
//! Between its arrival and the post of the answer, nothing reads the clock or keeps the books. That
//! follows the post, or opens the next poll. It is as if the acknowledgement had come a little later.

use super::reliability::Micros;
use super::wire::{Header, Kind};
use super::{Datagrams, Packet, State, URGENT, conn};
use crate::verbs::buffers::RECEIVE;
use crate::verbs::device::{Completion, ROUTING_HEADER, Status};
use crate::verbs::record;
use crate::{Conn, Message, Sink};
use ucs::seldom;
use ucs::slab::Id;

impl Datagrams {
    /// Posts a message that fits in a packet, if nothing is in its way.
    #[inline(always)]
    pub(super) fn post_alone(&mut self, conn: Conn, message: &Message<'_>) -> bool {
        let Some(peer) = self.peers.at_mut(conn.0 as usize) else { return false };
        let len = Header::LEN + record::OVERHEAD + message.body_len();
        let is_clear = self.burst.sends() == 0
            && peer.state == State::Open
            && len <= peer.mtu.into()
            && self.outbox.is_clear();
        if is_clear
            && let Some(buffer) = self.buffers.next()
            && let Some(to) = peer.destination()
            && let Some(label) = peer.sender.next_label()
        {
            let (kind, ack) = (Kind::Data, peer.receiver.ack_on_data());
            let room = Header { to: peer.remote, kind, label, ack }.write(buffer.bytes());
            record::write_whole(message, room);
            let urgent = message.kind >= URGENT;
            self.outbox.send(to, buffer.segment(len), urgent);
            self.note_posted(conn, len as u16, urgent);
            return true;
        }
        seldom();
        false
    }

    #[inline(never)]
    fn note_posted(&mut self, conn: Conn, len: u16, urgent: bool) {
        let now = self.timers.now();
        self.burst.count();
        self.outbox.tally.lone += 1;
        if let Some(id) = self.peers.id_at(conn.0 as usize)
            && let Some(peer) = self.peers.get_mut(id)
            && let Some(buffer) = self.buffers.take()
        {
            peer.sender.push_sent(Packet { buffer, len, urgent }, now);
            self.timers.watch(id, peer);
        }
        self.keep_books(now);
    }

    /// Stands in for [`poll`](Self::poll) after one that found nothing, and left nothing put off.
    #[inline(always)]
    pub(super) fn poll_one(&mut self, sink: &mut dyn Sink) -> usize {
        let Some(completion) = self.inbox.station.poll_one() else { return 0 };
        self.is_quiet = false;
        if !self.receive_alone(completion, sink) {
            seldom();
            self.inbox.hold(completion);
            self.handle_batch(1, sink);
        }
        1
    }

    /// Delivers a packet that is one whole message, and next in its peer's order.
    #[inline(always)]
    pub(super) fn receive_alone(&mut self, completion: Completion, sink: &mut dyn Sink) -> bool {
        if completion.status != Status::Done || completion.id & RECEIVE == 0 {
            return false;
        }
        // SAFETY: the packet is not used after this call.
        let packet = unsafe { self.receives.peek(completion.id, completion.len) };
        if packet.len() >= ROUTING_HEADER + Header::LEN + record::OVERHEAD
            && let packet = packet.skip(ROUTING_HEADER)
            && let Some(header @ Header { kind: Kind::Data, .. }) = Header::read(packet)
            && let Some(record) = record::read_whole(packet.skip(Header::LEN))
            && let id = Id(header.to ^ self.salt)
            && let Some(peer) = self.peers.get_mut(id)
            && peer.state == State::Open
            && peer.partial.is_empty()
            && peer.posted == 0
            && peer.receiver.arrive_in_turn(header.label)
        {
            self.unbooked = Some((id, header.ack));
            sink.message(conn(id), record.kind, record.word, record.body);
            self.receives.release(completion.id);
            self.outbox.tally.receive_completions += 1;
            return true;
        }
        false
    }

    /// Does what [`receive_alone`](Self::receive_alone) has put off.
    #[inline(always)]
    pub(super) fn catch_up(&mut self) {
        if self.unbooked.is_some() {
            self.keep_books(self.timers.now());
        }
    }

    #[inline(never)]
    fn keep_books(&mut self, now: Micros) {
        if let Some((id, ack)) = self.unbooked.take()
            && let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.is_established())
        {
            peer.note_life(now);
            peer.sender.acknowledge(now, ack, None, |packet| self.buffers.put(packet.buffer));
            peer.receiver.start_delay(now);
            self.timers.watch(id, peer);
            if peer.needs_tending(now) {
                self.mark_dirty(id);
            }
        }
        self.ask_for_service(now);
    }
}
