//! Messages into packets, and packets into messages.

use super::reliability::{Held, Micros, WINDOW};
use super::wire::{Card, Header, Kind};
use super::{Datagrams, Finished, MAX_MESSAGE, Packet, Peer, Purpose, State, URGENT, conn};
use crate::verbs::buffers::RECEIVE;
use crate::verbs::device::{ROUTING_HEADER, Status};
use crate::verbs::record::{self, Burst};
use crate::{Conn, Message, Sent, Sink};
use ucs::slab::Id;
use ucs::{Span, error, rotation};

impl Packet {
    /// Adds all of a message, if there is room.
    #[inline(always)]
    fn fill(&mut self, message: &Message<'_>, mtu: usize) -> bool {
        let fits = usize::from(self.len) + record::OVERHEAD + message.body_len() <= mtu;
        if fits {
            self.len +=
                record::write_whole(message, self.buffer.bytes().skip(self.len.into())) as u16;
            self.urgent |= message.kind >= URGENT;
        }
        fits
    }
}

impl Datagrams {
    /// Adds a short message to a packet that waits for the next `tend`.
    #[inline(always)]
    pub(super) fn join_packet(&mut self, conn: Conn, message: &Message<'_>) -> bool {
        if message.body_len() <= Burst::LONGEST
            && let Some(peer) = self.peers.at_mut(conn.0 as usize)
            && peer.posted > 0
            && peer.state == State::Open
            && let Some(tail) = peer.sender.unsent_tail()
            && tail.fill(message, peer.mtu.into())
        {
            peer.posted += 1;
            self.coalescing.note_joining();
            self.outbox.tally.messages += 1;
            return true;
        }
        false
    }

    #[inline(never)]
    pub(super) fn enqueue(&mut self, id: Id, mut message: Message<'_>) -> Sent {
        // Room that is made later must come with work for progress to report.
        self.catch_up();
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.state == State::Open) else {
            return Sent::Retry;
        };
        let (mtu, len, urgent) =
            (usize::from(peer.mtu), message.body_len(), message.kind >= URGENT);
        let is_in_tail = peer.sender.unsent_tail().map(|tail| tail.fill(&message, mtu));
        let mut fills_a_packet = false;
        if is_in_tail != Some(true) {
            let count = len.div_ceil(mtu - Header::LEN - record::OVERHEAD).max(1);
            fills_a_packet = is_in_tail.is_some() || count > 1;
            let queued = peer.sender.queued();
            if queued >= WINDOW || !self.buffers.reserve(count, queued == 0) {
                if self.buffers.cannot_have(count) {
                    peer.is_starved = true;
                    self.mark_dirty(id);
                    self.services.service_soon();
                }
                return Sent::Retry;
            }
            for buffer in (0..count).filter_map(|_| self.buffers.take()) {
                let room = buffer.bytes().take(mtu).skip(Header::LEN);
                let len = (Header::LEN + record::write(&mut message, room)) as u16;
                peer.sender.push(Packet { buffer, len, urgent });
            }
        }
        self.outbox.tally.messages += 1;
        if self.purpose == Purpose::Data
            && self.burst.defers(len, &mut self.coalescing)
            && !fills_a_packet
        {
            peer.posted += 1;
            self.mark_dirty(id);
            return Sent::Posted;
        }
        let now = self.timers.now();
        self.coalescing.pause();
        self.transmit(id, now);
        self.outbox.ring();
        self.coalescing.resume();
        self.ask_for_service(now);
        Sent::Done
    }

    /// Stages what a peer's window allows, and its acknowledgement if that is due.
    pub(super) fn transmit(&mut self, id: Id, now: Micros) {
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.is_established()) else {
            return;
        };
        let Some(to) = peer.destination() else { return };
        while self.outbox.has_room()
            && let Some(next) = peer.sender.transmit(now)
        {
            let Packet { buffer, len, urgent } = next.packet;
            let (label, ack) = (next.label, peer.receiver.ack_on_data());
            let header = Header { to: peer.remote, kind: Kind::Data, label, ack };
            let solicited = *urgent || next.after_timeout || peer.state == State::Draining;
            if next.repeated {
                let body = buffer.bytes().as_span().take((*len).into()).skip(Header::LEN);
                self.outbox.stage_copy(to, header, body, solicited);
                self.outbox.tally.resends += 1;
            } else {
                header.write(buffer.bytes());
                self.outbox.stage(to, buffer.segment((*len).into()), solicited);
            }
        }
        if peer.receiver.deadline() <= now && self.outbox.has_room() {
            self.outbox.stage_ack(to, peer.remote, peer.receiver.ack());
        }
        self.timers.watch(id, peer);
        if !self.outbox.has_room() {
            self.mark_dirty(id);
        }
    }

    /// Looks after the dirty peers, and returns how much there was to report.
    pub(super) fn tend(&mut self, now: Micros, sink: &mut dyn Sink) -> usize {
        let (count, mut visited, mut reports) = (self.dirty.len(), 0, 0);
        let turns = rotation::turns_among(count);
        // Peers that find the queue full line up again behind `count`.
        while visited < count && (visited < turns || self.outbox.has_room()) {
            let id = self.dirty[visited];
            visited += 1;
            let Some(peer) = self.peers.get_mut(id) else { continue };
            peer.is_dirty = false;
            reports += usize::from(peer.report_posted(conn(id), sink));
            let drained = peer.state == State::Draining && peer.sender.queued() == 0;
            if drained || peer.state == State::Aborted {
                self.leave(id, Ok(()), now, sink);
                reports += 1;
            } else if std::mem::take(&mut peer.is_starved) {
                let why = self.buffers.refusal().cloned();
                self.leave(id, why.map_or(Ok(()), Err), now, sink);
                reports += 1;
            }
            self.transmit(id, now);
        }
        self.dirty.drain(..visited);
        // Or the first would have all the room, each time.
        if visited == count && !self.dirty.is_empty() {
            self.dirty.rotate_left(1);
        }
        self.outbox.ring();
        reports
    }

    /// Handles one batch of completions, and returns its size.
    #[inline(never)]
    pub(super) fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        self.catch_up();
        // The receives that the last poll used: an answer has not had to wait for them.
        self.refill(self.inbox.polls_to_drain.min(16));
        let (count, is_lossy) = (self.inbox.poll(), self.options.loss_percent > 0);
        self.is_quiet = count == 0 && !is_lossy;
        let kept = if count > 0 && is_lossy { self.lose_some(count) } else { count };
        if kept > 1 || (kept == 1 && !self.receive_alone(self.inbox.completion(0), sink)) {
            self.handle_batch(kept, sink);
        }
        if self.receives.is_swamped(count) {
            self.grow_receives((self.peers.len() * WINDOW).next_power_of_two());
        }
        count
    }

    #[cold]
    pub(super) fn grow_receives(&mut self, count: usize) {
        if let Some(make) = self.receives.grow(&self.device, count) {
            self.jobs.run(move || Finished::Receives(make()));
        }
    }

    #[inline(never)]
    pub(super) fn handle_batch(&mut self, count: usize, sink: &mut dyn Sink) {
        let now = self.timers.now();
        for index in 0..count {
            let completion = self.inbox.completion(index);
            if completion.status != Status::Done {
                self.outbox.failure.get_or_insert_with(|| completion.status.error());
            } else if completion.id & RECEIVE == 0 {
                self.outbox.complete(completion.id);
            } else {
                self.outbox.tally.receive_completions += 1;
                // SAFETY: the packet is not used after this loop.
                let packet = unsafe { self.receives.consume(completion.id, completion.len) };
                self.receive(packet.skip(ROUTING_HEADER), now, sink);
            }
        }
        self.outbox.ring();
        self.ask_for_service(now);
    }

    #[inline(always)]
    pub(super) fn refill(&mut self, at_least: usize) {
        // SAFETY: the buffers are read only once their receives have completed.
        let post = |receives: &_| unsafe { self.outbox.queue.post_receives(receives) };
        if self.outbox.failure.is_none()
            && let Err(why) = self.receives.refill(at_least, post)
        {
            self.outbox.failure = Some(why);
            self.ask_for_service(self.timers.now());
        }
    }

    /// Drops packets of the batch as `FERRULE_UD_LOSS_PERCENT` asks, ahead of every path that they
    /// could take. Returns how many completions are left.
    #[cold]
    fn lose_some(&mut self, count: usize) -> usize {
        self.inbox.retain(count, |completion| {
            self.random = self.random.wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(1);
            let is_lost = completion.status == Status::Done
                && completion.id & RECEIVE != 0
                && (self.random >> 32) % 100 < self.options.loss_percent.into();
            if is_lost {
                self.receives.release(completion.id);
            }
            !is_lost
        })
    }

    #[inline(always)]
    fn receive(&mut self, packet: Span<'_>, now: Micros, sink: &mut dyn Sink) {
        let Some(header) = Header::read(packet) else { return };
        let (id, body) = (Id(header.to ^ self.salt), packet.skip(Header::LEN));
        let held = match header.kind {
            Kind::Data => None,
            Kind::Ack => body.array().map(Held::from_le_bytes),
            _ => return self.receive_card(header, body, now, sink),
        };
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.is_established()) else {
            return;
        };
        peer.note_life(now);
        peer.sender.acknowledge(now, header.ack, held, |packet| self.buffers.put(packet.buffer));
        if header.kind == Kind::Data
            && peer.receiver.arrive(now, header.label, || body.to_vec().into())
        {
            let mut is_sound = peer.deliver(conn(id), body, sink);
            while is_sound && let Some(early) = peer.receiver.pop() {
                is_sound = peer.deliver(conn(id), early[..].into(), sink);
            }
            if !is_sound {
                return self.reject_packet(id, sink);
            }
        }
        self.timers.watch(id, peer);
        if peer.needs_tending(now) {
            self.mark_dirty(id);
        }
    }

    #[cold]
    fn reject_packet(&mut self, id: Id, sink: &mut dyn Sink) {
        let why = error!(Protocol, "the peer sent a malformed datagram");
        self.leave(id, Err(why), self.timers.now(), sink);
    }

    #[cold]
    fn receive_card(&mut self, header: Header, body: Span<'_>, now: Micros, sink: &mut dyn Sink) {
        Card::read(body).into_iter().for_each(|card| self.hear(header, card, now, sink));
    }
}

impl Peer {
    #[inline(always)]
    pub(super) fn needs_tending(&self, now: Micros) -> bool {
        self.sender.has_more_to_send()
            || self.receiver.deadline() <= now
            || self.state != State::Open
    }

    /// Tells `sink` that the posted sends need only the next `transmit`. False if there are none.
    #[inline(always)]
    fn report_posted(&mut self, conn: Conn, sink: &mut dyn Sink) -> bool {
        let has_news = self.posted > 0;
        if has_news {
            sink.sent(conn, std::mem::take(&mut self.posted) as usize);
        }
        has_news
    }

    /// False if the packet is malformed.
    #[inline(always)]
    fn deliver(&mut self, conn: Conn, mut records: Span<'_>, sink: &mut dyn Sink) -> bool {
        if self.state != State::Open {
            return true;
        }
        self.report_posted(conn, sink);
        while let Some(record) = record::read(&mut records) {
            if !record.continued && self.partial.is_empty() {
                sink.message(conn, record.kind, record.word, record.body);
                continue;
            }
            if self.partial.len() + record.body.len() > MAX_MESSAGE {
                return false;
            }
            record.body.append_to(&mut self.partial);
            if !record.continued {
                sink.message(conn, record.kind, record.word, self.partial[..].into());
                self.partial.clear();
            }
        }
        records.is_empty()
    }
}
