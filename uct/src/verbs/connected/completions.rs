//! What the device reports: packets that have arrived, and requests that have landed.

use super::control::Note;
use super::queue::{self, COPIED_PUT, Cargo, Flight};
use super::{Connected, Finished, HEADER, Header, Operation, Peer, STREAM_WINDOW, State, conn};
use crate::verbs::buffers::{Pool, RECEIVE};
use crate::verbs::device::{Completion, Status};
use crate::verbs::record;
use crate::{Conn, Services, Sink};
use std::sync::Arc;
use ucs::slab::Id;
use ucs::{Result, Span, error};

/// Shared receives are posted again this many at a time. No poll leaves twice as many waiting.
const REFILL: usize = 8;

impl Connected {
    /// Handles one batch of completions, and returns its size.
    #[inline(never)]
    pub(super) fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        // The receives that the last poll used: an answer has not had to wait for them.
        self.refill_shared(self.inbox.polls_to_drain.min(REFILL));
        let count = self.inbox.poll();
        self.is_quiet = count == 0 || (count == 1 && self.inbox.completion(0).id & RECEIVE == 0);
        (0..count).for_each(|index| self.complete(self.inbox.completion(index), sink));
        if count > REFILL {
            self.refill_shared(1);
        }
        if self.shared_receives.as_mut().is_some_and(|receives| receives.is_swamped(count)) {
            self.grow_shared((self.promised + 2 * REFILL).next_power_of_two());
        }
        count
    }

    /// Handles all the completions that are there now, and returns how many it has handled.
    pub(super) fn drain(&mut self, sink: &mut dyn Sink) -> usize {
        let polls = (0..self.inbox.polls_to_drain).map(|_| self.poll(sink));
        polls.take_while(|&count| count > 0).sum()
    }

    /// Only a worker that many send to at once needs a receive for all that it has promised.
    #[cold]
    pub(super) fn grow_shared(&mut self, count: usize) {
        let receives = self.shared_receives.as_mut();
        if let Some(make) = receives.and_then(|receives| receives.grow(&self.device, count)) {
            self.jobs.run(move || Finished::Receives(make()));
        }
    }

    /// The same after a quiet spell, which most often ends with a lone message that awaits an answer.
    #[inline(always)]
    pub(super) fn poll_one(&mut self, sink: &mut dyn Sink) -> usize {
        let Some(completion) = self.inbox.station.poll_one() else { return 0 };
        self.is_quiet = completion.id & RECEIVE == 0;
        self.complete(completion, sink);
        1
    }

    #[inline(always)]
    fn complete(&mut self, completion: Completion, sink: &mut dyn Sink) {
        match completion.id & RECEIVE {
            0 => self.complete_send(completion, sink),
            _ => self.complete_receive(completion, sink),
        }
    }

    /// Most lone requests have no flights, and nobody waits for the room that they took: a backlog
    /// that is neither dirty nor stalled has a full queue.
    #[inline(always)]
    fn complete_send(&mut self, Completion { id, status, .. }: Completion, sink: &mut dyn Sink) {
        self.tally.send_completions += 1;
        let Some(queue) = queue::find(&mut self.queues, id) else { return };
        let Some(holder) = queue.holder.filter(|_| queue.is_under_way(id)) else { return };
        let is_plain = status == Status::Done
            && queue.flights.is_empty()
            && queue.under_way() < self.depth
            && self.stalled.is_empty();
        if !is_plain {
            return self.complete_flights(holder, id, status, sink);
        }
        self.budget += queue.land(id);
        // More may be there already.
        self.is_quiet &= queue.under_way() == 0;
        self.land_lone(holder, id, sink);
    }

    #[inline(always)]
    fn land_lone(&mut self, holder: Id, id: u64, sink: &mut dyn Sink) {
        if self.berth.holds(id) {
            self.berth.land(sink);
        } else if id & COPIED_PUT != 0 {
            sink.puts_arrived(conn(holder));
        }
    }

    /// Keeps shared receives posted for so many `packets`, as far as they go.
    pub(super) fn promise(&mut self, packets: usize) {
        self.promised = packets;
        if let Some(receives) = &mut self.shared_receives {
            receives.circulate(packets + self.departed + 2 * REFILL);
            self.refill_shared(1);
        }
    }

    /// A peer has used half its window, with no packet of ours for a grant to ride on.
    #[inline(never)]
    fn grant_to_stream(&mut self, id: Id) {
        if let Some(peer) = self.peers.get_mut(id).filter(|_| self.shared_receives.is_some()) {
            let growth = peer.credits.widen(STREAM_WINDOW);
            self.promise(self.promised + growth as usize);
        }
        self.control.tell(id, Note::Grant);
    }

    #[inline(always)]
    fn refill_shared(&mut self, at_least: usize) {
        if let Some(receives) = &mut self.shared_receives {
            // SAFETY: the buffers are read only once their receives have completed.
            let post = |receives: &_| unsafe { self.inbox.station.post_receives(receives) };
            if let Err(why) = receives.refill(at_least, post) {
                self.break_down(&why);
            }
        }
    }

    #[inline(always)]
    fn complete_receive(&mut self, completion: Completion, sink: &mut dyn Sink) {
        let Some(receives) = &mut self.shared_receives else {
            return self.complete_private_receive(completion, sink);
        };
        // SAFETY: the packet is not used after `receive`.
        let packet = unsafe { receives.consume(completion.id, completion.len) };
        // A failure is also reported to the queue pair's holder, as a fault.
        if completion.status == Status::Done {
            self.receive(packet, sink);
        }
    }

    #[inline(never)]
    fn complete_private_receive(
        &mut self,
        Completion { id, status, len }: Completion,
        sink: &mut dyn Sink,
    ) {
        let Some(queue) = queue::find(&mut self.queues, id) else { return };
        let (Some(holder), Some(receives)) = (queue.holder, &mut queue.receives) else { return };
        if status != Status::Done {
            return self.end(holder, Some(status.error()));
        }
        // SAFETY: the packet is not used after `receive`, which drops no queue.
        let packet = unsafe { receives.consume(id, len) };
        self.receive(packet, sink);
        if let Some(Err(why)) = queue::find(&mut self.queues, id).map(|queue| queue.refill()) {
            self.end(holder, Some(why));
        }
    }

    #[inline(always)]
    fn receive(&mut self, packet: Span<'_>, sink: &mut dyn Sink) {
        let Some(header) = packet.array::<HEADER>() else { return };
        let Header { to, grant } = zerocopy::transmute!(header);
        let (id, mut records) = (Id(to.get()), packet.skip(HEADER));
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.was_opened) else {
            return self.receive_first(id, packet, sink);
        };
        self.tally.receive_completions += 1;
        peer.credits.accept_grant(grant.get());
        if peer.is_closed || records.is_empty() {
            return;
        }
        peer.report_sent(id, sink);
        while let Some(record) = record::read(&mut records) {
            sink.message(conn(id), record.kind, record.word, record.body);
        }
        if !records.is_empty() {
            self.end(id, Some(error!(Protocol, "the peer sent a malformed packet")));
        } else if peer.credits.consume() {
            self.grant_to_stream(id);
        }
    }

    /// A packet may overtake the news that its sender is ready.
    #[cold]
    #[inline(never)]
    fn receive_first(&mut self, id: Id, packet: Span<'_>, sink: &mut dyn Sink) {
        self.note_ready(id, sink);
        if self.peers.get(id).is_some_and(|peer| peer.was_opened) {
            self.receive(packet, sink);
        }
    }

    #[inline(never)]
    fn complete_flights(&mut self, holder: Id, id: u64, status: Status, sink: &mut dyn Sink) {
        self.is_quiet = false;
        let Some(queue) = queue::find(&mut self.queues, id) else { return };
        if queue.is_path {
            return self.complete_stripe(holder, id, status, sink);
        } else if status != Status::Done {
            queue.has_failed = true;
            if status == Status::Flushed {
                return self.end(holder, Some(status.error()));
            }
        }
        self.budget += queue.land(id);
        let mut has_parted = false;
        while let Some(flight) = queue.oldest_landed() {
            // Requests complete in order, so those before a failed one have succeeded.
            let has_failed = status != Status::Done && flight.is_of_request(id);
            flight.report(
                conn(holder),
                if has_failed { Err(status.error()) } else { Ok(()) },
                sink,
            );
            if flight.goes_on() {
                continue;
            }
            flight.recycle(&mut self.buffers, &self.services);
            has_parted |= matches!(flight.cargo, Cargo::Farewell);
            queue.flights.pop_front();
        }
        if status == Status::Done {
            self.land_lone(holder, id, sink);
        } else if self.berth.holds(id) {
            self.berth.fail(status.error(), sink);
        }
        let is_waiting = |peer: &Peer| !peer.backlog.is_empty();
        if self.dynamic.is_some() || self.peers.get(holder).is_some_and(is_waiting) {
            self.mark_dirty(holder);
        }
        if has_parted && self.peers.get(holder).is_some_and(|it| it.state == State::Draining) {
            self.end(holder, None);
        } else if status != Status::Done {
            self.end(holder, Some(error!(Disconnected, "{}", status.error())));
        }
        self.unstall();
    }
}

impl Flight {
    #[inline(always)]
    fn report(&mut self, conn: Conn, result: Result<()>, sink: &mut dyn Sink) {
        let access = match &mut self.cargo {
            Cargo::Access(access) => access,
            Cargo::Gets { next, .. } => {
                // SAFETY: it has ended, and the run's buffer is with this flight, a later one, or
                // the backlog of the queue's holder.
                let token = unsafe { next.land(result.is_ok()) };
                return sink.completed(conn, token, result.map(|()| 0));
            }
            Cargo::Report if result.is_ok() => return sink.puts_arrived(conn),
            Cargo::Piece => return sink.advanced(conn),
            Cargo::Report | Cargo::Stripe(_) | Cargo::Farewell | Cargo::None => return,
        };
        let landed = self.buffer.as_ref().map_or(Span::EMPTY, |buffer| buffer.bytes().as_span());
        if let (Operation::Get | Operation::GetPiece | Operation::PledgedGet(_), Ok(())) =
            (access.operation, &result)
        {
            landed.copy_to(access.local);
        }
        let old_value = match (result, access.operation) {
            (_, Operation::GetPiece) | (Ok(()), Operation::PledgedGet(_)) => {
                return sink.advanced(conn);
            }
            (Err(why), _) => Err(why),
            (_, Operation::Put | Operation::Get) => Ok(0),
            (_, Operation::Check(pledged)) => pledged.pledge.judge(landed),
            _ => Ok(landed.array().map_or(0, u64::from_ne_bytes)),
        };
        sink.completed(conn, access.token, old_value);
    }

    #[inline(always)]
    pub(super) fn recycle(&mut self, buffers: &mut Pool, services: &Arc<Services>) {
        self.buffer.take().into_iter().for_each(|buffer| buffers.put(buffer));
        if let Cargo::Access(access) = &mut self.cargo
            && let Some(pin) = access.pin.take()
        {
            pin.release(services);
        }
    }
}
