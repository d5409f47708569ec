//! The short paths of a lone packet, which most often asks for an answer or is one.
//!
//! Between its arrival and the post of the answer, nothing reads the clock or keeps the books. That
//! follows the post, or opens the next poll. It is as if the acknowledgement had come a little later.

use super::reliability::Micros;
use super::wire::{Header, Kind};
use super::{Datagrams, Packet, State, URGENT, conn};
use crate::verbs::buffers::RECEIVE;
use crate::verbs::device::{ROUTING_HEADER, Status};
use crate::verbs::record;
use crate::{Conn, Message, Sink};
use ucs::slab::Id;
use zerocopy::IntoBytes;

impl Datagrams {
    /// Posts a message that fits in a packet, if nothing is in its way.
    #[inline(always)]
    pub(super) fn post_alone(&mut self, conn: Conn, message: &Message<'_>) -> bool {
        let Some(peer) = self.peers.at_mut(conn.0 as usize) else { return false };
        let (Some(to), Some(label)) = (peer.destination(), peer.sender.next_label()) else {
            return false;
        };
        let is_clear = peer.state == State::Open
            && Header::LEN + record::OVERHEAD + message.body_len() <= peer.mtu.into()
            && self.outbox.has_room()
            && self.burst.sends() == 0;
        let Some(buffer) = is_clear.then(|| self.buffers.take()).flatten() else { return false };
        let header = Header::new(Kind::Data, peer.remote, label, peer.receiver.ack_on_data());
        let len = record::write_packet(header.as_bytes(), message, buffer.bytes());
        let urgent = message.kind >= URGENT;
        self.outbox.send(to, buffer.segment(len), urgent);
        self.note_posted(conn, Packet { buffer, len: len as u16, urgent });
        true
    }

    #[inline(never)]
    fn note_posted(&mut self, conn: Conn, packet: Packet) {
        let now = self.timers.now();
        self.burst.count();
        if let Some(id) = self.peers.id_at(conn.0 as usize)
            && let Some(peer) = self.peers.get_mut(id)
        {
            peer.sender.push_sent(packet, now);
            self.timers.watch(id, peer);
        }
        self.keep_books(now);
    }

    /// Delivers the poll's one completion, if it is the packet that is next in its peer's order.
    #[inline(always)]
    pub(super) fn receive_alone(&mut self, sink: &mut dyn Sink) -> bool {
        let completion = self.inbox.completion(0);
        let is_receive = completion.status == Status::Done && completion.id & RECEIVE != 0;
        if !is_receive {
            return false;
        }
        // SAFETY: the packet is not used after this call.
        let packet = unsafe { self.receives.peek(completion.id, completion.len) };
        let packet = packet.skip(ROUTING_HEADER);
        let Some(header) = Header::read_data(packet) else { return false };
        let id = Id(header.to.get() ^ self.salt);
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.state == State::Open) else {
            return false;
        };
        if !peer.receiver.arrive_in_turn(header.label()) {
            return false;
        }
        self.receives.release(completion.id);
        self.outbox.tally.receive_completions += 1;
        self.unbooked = Some((id, header.ack(None)));
        if !peer.deliver(conn(id), packet.skip(Header::LEN), sink) {
            self.reject_packet(id, sink);
        }
        true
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
            peer.sender.acknowledge(now, ack, |packet| self.buffers.put(packet.buffer));
            peer.receiver.start_delay(now);
            self.timers.watch(id, peer);
            if peer.needs_tending(now) {
                self.mark_dirty(id);
            }
        }
        self.ask_for_service(now);
    }
}
