//! Moving an endpoint's queues into its transport.

use super::buffer::Buffer;
use super::hub::{Hub, Route};
use super::link::{Awaited, Link, Op, Push, Source};
use super::passed_flushes::{MOST_PASSED, count_passed, note_overtaking};
use super::select::Thresholds;
use super::transports::Transports;
use super::wire::kind;
use ucs::{Span, log};
use uct::{Access, Capabilities, Conn, Message, Sent, Transport, registry::Kind};
use zerocopy::IntoBytes;

/// How many bytes one endpoint may send in one turn, which holds the worker's lock.
const TURN: usize = 1 << 20;
/// Shorter runs of an iov are gathered into one message.
const MIN_RUN: usize = 4096;

/// What is known of one of the worker's transports.
pub struct Carrier {
    pub kind: &'static Kind,
    pub capabilities: Capabilities,
    pub thresholds: Thresholds,
    /// The messages sent and received by endpoints that are gone.
    pub retired_counts: (u64, u64),
}

/// An endpoint's connection, for the length of one turn.
pub struct Lane<'a> {
    pub carrier: &'a Carrier,
    pub transport: &'a mut dyn Transport,
    pub conn: Conn,
    pub scratch: &'a mut Vec<u8>,
    /// How much has been done, in messages and in bytes.
    pub done: (usize, usize),
    /// A message has found no room, or the turn over.
    pub has_refused: bool,
}

impl<'a> Lane<'a> {
    #[inline(always)]
    pub fn new(
        Route { transport, conn }: Route,
        carriers: &'a [Carrier],
        transports: &'a mut Transports,
        scratch: &'a mut Vec<u8>,
    ) -> Self {
        let (carrier, transport) = (&carriers[transport], &mut transports[transport]);
        Self { carrier, transport, conn, scratch, done: (0, 0), has_refused: false }
    }

    #[inline(always)]
    pub fn is_over(&self) -> bool {
        self.done.1 >= TURN
    }

    /// Stalls if the turn is over.
    #[inline(always)]
    pub fn go_on(&mut self) -> Step {
        if self.is_over() { self.refuse() } else { Ok(()) }
    }

    fn refuse(&mut self) -> Step {
        self.has_refused = true;
        Err(Stalled::Blindly)
    }
}

/// Why an operation cannot go on for now.
#[derive(PartialEq)]
pub enum Stalled {
    /// Nothing will tell when it can, as when it waits for room. So it gets turns unasked.
    Blindly,
    /// It waits for an answer, credit or a completion, each of which has it [reconsidered](Link::reconsider).
    ForNews,
}

pub type Step<T = ()> = Result<T, Stalled>;

/// The last two pieces are of one size, so that the peer copies one while we copy the other.
fn next_piece(left: usize, most: usize) -> usize {
    if left <= most { left } else { most.min((left / 2).next_multiple_of(MIN_RUN)) }
}

pub fn data_for(id: u64) -> Message<'static> {
    Message { divisible: true, ..Message::new(kind::DATA, id, &[], Span::EMPTY) }
}

impl Link {
    /// Sends one message, or stalls if the transport has no room or the turn is over.
    pub fn emit(&mut self, lane: &mut Lane<'_>, message: &Message<'_>) -> Step {
        lane.go_on()?;
        match lane.transport.send(lane.conn, message) {
            Sent::Retry => return lane.refuse(),
            Sent::Posted => self.posted.0 += 1,
            Sent::Done => {}
        }
        self.sent += 1;
        lane.done = (lane.done.0 + 1, lane.done.1 + message.body_len() + 64);
        Ok(())
    }

    /// Sends a message whose payload is `prefix` and then `range` of `buffer`.
    pub fn emit_gathered(
        &mut self,
        lane: &mut Lane<'_>,
        message: Message<'_>,
        prefix: &[u8],
        buffer: &Buffer,
        range: std::ops::Range<usize>,
    ) -> Step {
        let run = buffer.run(range.start).as_span().take(range.len());
        if prefix.is_empty() && run.len() == range.len() {
            return self.emit(lane, &Message { payload: run, ..message });
        }
        let mut scratch = std::mem::take(lane.scratch);
        scratch.clear();
        scratch.extend_from_slice(prefix);
        buffer.gather(range.start, range.len(), &mut scratch);
        debug_assert!(!message.zero_copy, "the scratch buffer is reused at once");
        let step = self.emit(lane, &Message { payload: scratch[..].into(), ..message });
        *lane.scratch = scratch;
        step
    }

    /// Sends `buffer` from `*sent` to `len` as data for the peer's `id`.
    pub fn emit_data(
        &mut self,
        lane: &mut Lane<'_>,
        id: u64,
        buffer: &Buffer,
        sent: &mut usize,
        len: usize,
    ) -> Step {
        match buffer.pieces() {
            Some(pieces) => self.emit_packed(lane, id, pieces, sent, len),
            None => self.emit_divided(lane, data_for(id), buffer, sent, len),
        }
    }

    fn emit_divided(
        &mut self,
        lane: &mut Lane<'_>,
        message: Message<'_>,
        buffer: &Buffer,
        sent: &mut usize,
        len: usize,
    ) -> Step {
        let Capabilities { max_divisible, max_message, .. } = lane.carrier.capabilities;
        while *sent < len {
            let piece = match buffer.run(*sent).len() {
                ..MIN_RUN => max_message,
                run => run,
            };
            let end = *sent + next_piece(len - *sent, piece.min(max_divisible));
            self.emit_gathered(lane, message, &[], buffer, *sent..end)?;
            *sent = end;
        }
        Ok(())
    }

    /// Sends what can be sent. Returns whether anything is left that must ask for another turn.
    pub fn pump(&mut self, hub: &mut Hub, lane: &mut Lane<'_>) -> bool {
        if self.closing.is_silent {
            return self.send_replies(lane).is_err();
        } else if self.closing.has_begun() {
            self.ordering.ask_about_puts(lane.transport, lane.conn);
        }
        lane.done.0 += self.end_passed(hub);
        while let Some(id) = self.to_fetch.pop_front() {
            self.act_on_offer(hub, lane.transport, lane.conn, id);
            lane.done.0 += 1;
        }
        if self.send_foremost(hub, lane).is_err() {
            if self.backlog.is_empty() {
                self.enqueue(hub, Op::Answers);
            }
            return true;
        }
        let ordered = self.run_backlog(hub, lane, 0);
        let pushed = self.try_pushes(hub, lane);
        ordered == Err(Stalled::Blindly) || pushed.is_err() || !self.replies.is_empty()
    }

    pub(super) fn send_replies(&mut self, lane: &mut Lane<'_>) -> Step {
        while !self.replies.is_empty() {
            self.send_reply(lane)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn send_reply(&mut self, lane: &mut Lane<'_>) -> Step {
        let Some(reply) = self.replies.pop_front() else { return Ok(()) };
        let header = reply.words.0[..reply.words.1].as_bytes();
        let step =
            self.emit(lane, &Message::new(reply.kind, reply.word, header, reply.text[..].into()));
        step.inspect_err(|_| self.replies.push_front(reply))
    }

    /// Leaves the last `spared` operations where they are.
    pub(super) fn run_backlog(
        &mut self,
        hub: &mut Hub,
        lane: &mut Lane<'_>,
        spared: usize,
    ) -> Step {
        if self.backlog.is_empty() {
            return Ok(());
        }
        // Lifted out, so that an operation can be advanced in place. None of them enqueues.
        let mut backlog = std::mem::take(&mut self.backlog);
        let (mut step, mut passed) = (Ok(()), count_passed(&backlog));
        while backlog.len() > passed + spared {
            let may_be_passed = backlog.len() > passed + 1 && passed < MOST_PASSED;
            note_overtaking(&mut backlog, passed);
            let op = &mut backlog[passed];
            step = self.advance_op(hub, lane, op, passed == 0);
            if step.is_ok() {
                backlog.remove(passed);
                self.flushed_up_to = None;
                lane.done.0 += 1;
            } else if let (&Op::Flush(waiter), Err(Stalled::ForNews)) = (&*op, &step)
                && let Some(flush) = may_be_passed.then(|| self.let_pass(waiter)).flatten()
            {
                (*op, step) = (flush, Ok(()));
                passed += 1;
            } else {
                break;
            }
        }
        self.backlog = backlog;
        step
    }

    /// A flush or a close ends only if it `is_first`, with no passed flush ahead of it.
    #[inline(always)]
    fn advance_op(
        &mut self,
        hub: &mut Hub,
        lane: &mut Lane<'_>,
        op: &mut Op,
        is_first: bool,
    ) -> Step {
        let in_turn = |()| if is_first { Ok(()) } else { Err(Stalled::ForNews) };
        match op {
            Op::Notice(kind) => self.emit(lane, &Message::new(*kind, 0, &[], Span::EMPTY)),
            Op::Send(send) => self.advance_send(hub, lane, send),
            Op::Access(access) => self.advance_access(hub, lane, access),
            Op::Answers => Ok(()),
            Op::Fence => {
                self.ordering.ask_about_puts(lane.transport, lane.conn);
                self.ordering.pass_fence()
            }
            Op::Flush(waiter) => {
                self.settle(lane).and_then(in_turn).map(|()| self.ordering.report_to(hub, *waiter))
            }
            Op::PassedFlush(..) => Err(Stalled::ForNews),
            Op::Close(waiter) => {
                self.settle(lane).and_then(in_turn).map(|()| self.finish_close(hub, *waiter))
            }
        }
    }

    /// Those that wait for the application to pack are passed by. Only the first of them is fed, and
    /// the others are set aside until one such has ended.
    pub(super) fn run_pushes(&mut self, hub: &mut Hub, lane: &mut Lane<'_>) -> Step {
        let mut starved = 0;
        while let Some(mut push) = self.pushes.remove(starved) {
            if self.push(hub, lane, &mut push).is_err() {
                let (waiter, is_starved) = (push.waiter(), push.is_starved());
                if is_starved && starved > 0 && hub.has_feeder(waiter) {
                    self.unfed.push_back(push);
                    continue;
                }
                self.pushes.insert(starved, push);
                if !is_starved {
                    return Err(Stalled::Blindly);
                } else if starved == 0 && hub.wake_feeder(waiter, lane.carrier.kind.is_network()) {
                    lane.done.0 += 1;
                }
                starved += 1;
            } else if std::mem::take(&mut push.zero_copy) {
                let id = self.awaited.insert(Awaited::Receipt(push));
                self.reply(hub, kind::FLUSH, id.0, &[]);
                self.send_replies(lane)?;
            } else {
                self.closing.pushes_owed = self.closing.pushes_owed.saturating_sub(1);
                if let Some(next) = self.unfed.pop_front_if(|_| push.pieces().is_some()) {
                    self.pushes.insert(starved, next);
                }
            }
        }
        if starved == 0 { Ok(()) } else { Err(Stalled::Blindly) }
    }

    fn push(&mut self, hub: &mut Hub, lane: &mut Lane<'_>, push: &mut Push) -> Step {
        match push.source {
            Source::Message(ref buffer, _) if push.zero_copy => {
                let message = Message { zero_copy: true, ..data_for(push.id) };
                let all_but_one = push.len.saturating_sub(1);
                self.emit_divided(lane, message, buffer, &mut push.sent, all_but_one)?;
            }
            Source::Message(ref buffer, waiter) => {
                self.emit_data(lane, push.id, buffer, &mut push.sent, push.len)?;
                self.complete_when_sent(hub, waiter);
            }
            Source::Region { region, address } => {
                match hub.regions.resolve(region, address, push.len, Access::Read) {
                    Ok(bytes) => {
                        // SAFETY: unmapping waits for the worker's lock, which this turn holds.
                        let buffer = unsafe { Buffer::new(bytes.as_ptr(), bytes.len()) };
                        self.emit_data(lane, push.id, &buffer, &mut push.sent, push.len)?;
                    }
                    Err(refusal) => {
                        log!(Debug, "refused a get: {refusal}");
                        self.refuse(hub, push.id, &refusal);
                    }
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_sliver_ends_a_transfer() {
        let pieces =
            [100, 16_384, 16_400, 24_000, 1 << 20].map(|left| super::next_piece(left, 16_384));
        assert_eq!(pieces, [100, 16_384, 12_288, 12_288, 16_384]);
    }
}
