//! Payloads that move after matching, and the pieces of any long transfer.
//!
//! The receiver of an offer reads the payload with the transport's `get` and replies, or else
//! pulls it as data messages. A `get` that fails falls back on those.

use super::buffer::Buffer;
use super::errands::Task;
use super::hub::{Hub, Outcome, Waiter};
use super::link::{Awaited, Inflow, Link, Push, Source};
use super::passed_flushes::Culprit;
use super::wire::{self, Offer, Pull, kind};
use ucs::{Error, ErrorKind, Result, Span, SpanMut, error, log, slab::Id};
use uct::{Conn, Exposure, Remote, Transport};

/// A send whose offer is with the peer.
pub struct Offered {
    pub buffer: Buffer,
    pub waiter: Waiter,
    pub tag: u64,
    pub since: u32,
    pub exposure: Option<Exposure>,
    /// The peer has the payload, or wants it sent, or has refused it.
    pub answer: Option<Result<Option<Pull>>>,
}

impl Offered {
    /// Queues its completion ahead of whatever the peer sends next, which MPICH relies on. The
    /// exposure ends among the chores, and so before that is delivered.
    #[inline(always)]
    pub fn succeed(&mut self, hub: &mut Hub) {
        let waiter = std::mem::replace(&mut self.waiter, Waiter::Nobody);
        match self.buffer.borrowed() {
            Some(_) => hub.succeed(waiter, (0, 0), false),
            None => hub.complete(waiter, Outcome::default()),
        }
    }
}

/// Bytes on their way into a buffer.
pub struct Transfer {
    pub buffer: Buffer,
    pub waiter: Waiter,
    /// What to report once they are there.
    pub outcome: Outcome,
    pub received: usize,
    /// How many will come. Those beyond the buffer are dropped.
    pub expected: usize,
    pub origin: Origin,
    pub since: u32,
}

pub enum Origin {
    /// An offer that is to be fetched, or is being read with `get`.
    Offer(Offer),
    /// Data messages for a receive.
    Data,
    /// Data messages for an RMA get.
    Get,
}

/// Makes room in `buffer` for a message of `len` bytes, and says how receiving it will end.
pub fn fit(buffer: &mut Buffer, tag: u64, len: usize) -> Outcome {
    match buffer.prepare(len) {
        Ok(room) if room == len => Outcome { error: None, word: tag, len },
        Ok(room) => {
            let error = error!(Truncated, "a message of {len} bytes met a buffer of {room}");
            Outcome { error: Some(error), word: tag, len }
        }
        Err(error) => Outcome { word: tag, ..error.into() },
    }
}

impl Transfer {
    pub fn new(
        hub: &Hub,
        mut buffer: Buffer,
        waiter: Waiter,
        tag: u64,
        len: usize,
        origin: Origin,
    ) -> Self {
        Self {
            outcome: fit(&mut buffer, tag, len),
            buffer,
            waiter,
            received: 0,
            expected: len,
            origin,
            since: hub.clock.now(),
        }
    }

    pub fn is_get(&self) -> bool {
        matches!(self.origin, Origin::Get)
    }

    /// Who waits, and the tag and the length, if it owns nothing and leaves nothing to settle.
    #[inline(always)]
    fn plain_success(&self) -> Option<(Waiter, (u64, usize))> {
        let is_plain = self.outcome.error.is_none()
            && self.buffer.borrowed().is_some()
            && matches!(self.waiter, Waiter::Request(request) if request.has_nothing_to_settle());
        is_plain.then_some((self.waiter, (self.outcome.word, self.outcome.len)))
    }

    /// Takes `len` bytes, for which it has room: `bytes`, or without them what has landed.
    fn take(&mut self, hub: &mut Hub, len: usize, bytes: Span<'_>) {
        self.received += len;
        let Some(intake) = self.buffer.intake() else {
            return self.buffer.write(self.received - len, bytes);
        };
        let before = intake.handed_over();
        if bytes.is_empty() {
            // SAFETY: a transport writes to its last landing, and then says how much.
            unsafe { intake.advance(len) };
        } else if let Err(error) = intake.write(bytes) {
            (self.buffer, self.outcome.error, self.outcome.len) = (Buffer::EMPTY, Some(error), 0);
            return;
        }
        if self.received == self.expected {
            intake.end_part();
        } else if intake.handed_over() > before {
            hub.note_advance(self.waiter, intake.handed_over());
        }
    }

    /// Completes it, with `error` if it was cut short.
    pub fn finish(self, hub: &mut Hub, error: Option<Error>) {
        let word = self.outcome.word;
        hub.complete(
            self.waiter,
            error.map_or(self.outcome, |error| Outcome { word, ..error.into() }),
        );
    }
}

impl Link {
    /// Has the payload of a matched offer brought into `buffer`.
    pub fn accept_offer(
        &mut self,
        hub: &mut Hub,
        offer: Offer,
        tag: u64,
        mut buffer: Buffer,
        waiter: Waiter,
    ) {
        let len = usize::try_from(offer.len.get()).unwrap_or(usize::MAX);
        buffer.expect_offer(len, || {
            self.lane.is_none_or(|it| hub.routes[it.transport].kind.is_network())
        });
        let mut transfer = Transfer::new(hub, buffer, waiter, tag, len, Origin::Offer(offer));
        transfer.expected = transfer.outcome.len.min(transfer.buffer.len());
        if let Some(failure) = &self.closing.failure {
            transfer.finish(hub, Some(failure.clone()));
        } else if transfer.expected == 0 {
            self.reply(hub, kind::REPLY, offer.id.get(), &[]);
            transfer.finish(hub, None);
        } else {
            let id = self.awaited.insert(Awaited::Transfer(transfer));
            self.see_to(hub, id.0, Task::Rendezvous);
        }
    }

    /// Takes the step of a rendezvous that needs the transport, on either side.
    #[inline(never)]
    pub fn act_on_offer(
        &mut self,
        hub: &mut Hub,
        transport: &mut dyn Transport,
        conn: Conn,
        id: Id,
    ) {
        match self.awaited.get(id) {
            Some(Awaited::Transfer(Transfer {
                origin: Origin::Offer(offer),
                buffer,
                expected,
                ..
            })) => {
                let target = buffer.contiguous().filter(|_| self.can_get && offer.address != 0);
                let started =
                    target.zip(offer.key.get(..offer.key_len.into())).map(|(target, key)| {
                        let from =
                            Remote { address: offer.address.get(), base: offer.address.get(), key };
                        // SAFETY: the transfer ends only on `completed`, or once the connection has closed.
                        unsafe { transport.get(conn, target.take(*expected), from, id.0) }
                    });
                match started {
                    Some(Ok(())) => {}
                    Some(Err(why)) => self.fall_back(hub, id, &why),
                    None => self.pull(hub, id),
                }
            }
            Some(&Awaited::Offered(Offered { exposure, ref buffer, ref answer, .. })) => {
                exposure.into_iter().for_each(|exposure| transport.conceal(conn, exposure));
                if matches!(answer, Some(Ok(None))) && buffer.borrowed().is_some() {
                    self.awaited.forget(id);
                } else {
                    self.follow_answer(hub, transport, conn, id);
                }
                self.reconsider(hub);
            }
            _ => {}
        }
    }

    /// Ends a send whose offer has been answered, or starts to push its payload.
    #[inline(never)]
    fn follow_answer(&mut self, hub: &mut Hub, transport: &mut dyn Transport, conn: Conn, id: Id) {
        let Some(Awaited::Offered(offered)) = self.awaited.remove(id) else { return };
        match offered.answer.unwrap_or(Ok(None)) {
            Ok(Some(Pull { id, len })) => {
                let len = len.get() as usize;
                // No other transfer hides a lone one's extra round trip, so it must be longer.
                let is_lone = self.awaited.is_empty() && self.pushes.is_empty();
                let zero_copy = offered.buffer.contiguous().is_some()
                    && transport.prefers_zero_copy(conn, len >> u8::from(is_lone));
                let source = Source::Message(offered.buffer, offered.waiter);
                self.pushes.push_back(Push { id: id.get(), source, sent: 0, len, zero_copy });
                self.schedule(hub);
            }
            result => hub.complete(offered.waiter, result.map(drop).into()),
        }
    }

    fn fall_back(&mut self, hub: &mut Hub, id: Id, why: &Error) {
        // A broken pledge concerns one offer, and may be a neighbour's that shares its count.
        if why.kind() != ErrorKind::Cancelled && std::mem::replace(&mut self.can_get, false) {
            log!(Info, "large messages from a peer will be copied in pieces: {why}");
        }
        self.pull(hub, id);
    }

    fn pull(&mut self, hub: &mut Hub, id: Id) {
        if let Some(Awaited::Transfer(transfer)) = self.awaited.get_mut(id)
            && let Origin::Offer(offer) = std::mem::replace(&mut transfer.origin, Origin::Data)
        {
            let wanted = [id.0, transfer.expected as u64];
            self.reply(hub, kind::PULL, offer.id.get(), &wanted);
        }
    }

    pub fn on_pull(&mut self, hub: &mut Hub, id: u64, body: Span<'_>) -> Result<()> {
        let (pull, _) = wire::split::<Pull>(body)?;
        match self.awaited.get_mut(Id(id)) {
            Some(Awaited::Offered(offered))
                if offered.answer.is_none() && pull.len <= offered.buffer.len() as u64 =>
            {
                offered.answer = Some(Ok(Some(pull)));
                self.see_to(hub, id, Task::Rendezvous);
                Ok(())
            }
            _ => Err(wire::malformed()),
        }
    }

    /// The transport has finished reading an offer.
    #[inline(never)]
    pub fn end_read(&mut self, hub: &mut Hub, id: Id, result: Result<u64>, in_place: bool) {
        let Some(Awaited::Transfer(transfer)) = self.awaited.get(id) else { return };
        let offer = match (&transfer.origin, result) {
            (_, Err(why)) => return self.fall_back(hub, id, &why),
            (Origin::Offer(offer), _) => offer.id.get(),
            _ => return,
        };
        if let Some((waiter, received)) = transfer.plain_success() {
            self.awaited.forget(id);
            hub.succeed(waiter, received, in_place);
            self.reconsider(hub);
        } else {
            self.end_transfer(hub, id, None);
        }
        self.see_to(hub, offer, Task::ACKNOWLEDGE);
    }

    pub fn end_transfer(&mut self, hub: &mut Hub, id: Id, error: Option<Error>) {
        if let Some(Awaited::Transfer(transfer)) = self.awaited.remove(id) {
            self.ordering.reads -= usize::from(transfer.is_get());
            match error {
                Some(error) if transfer.is_get() => {
                    self.fail_started(hub, Culprit::Awaited(id), transfer.waiter, error)
                }
                error => transfer.finish(hub, error),
            }
            self.reconsider(hub);
        }
    }

    pub(super) fn transfer(&mut self, id: u64) -> Option<&mut Transfer> {
        match (self.awaited.get_mut(Id(id)), &mut self.inflow) {
            (Some(Awaited::Transfer(transfer)), _) => {
                Some(transfer).filter(|transfer| !matches!(transfer.origin, Origin::Offer(_)))
            }
            (None, Inflow::Receive(transfer)) if id == 0 => Some(transfer),
            _ => None,
        }
    }

    /// Where the next data for `id` belongs, if it can be written there directly.
    pub fn landing(&mut self, hub: &mut Hub, id: u64) -> Option<SpanMut<'static>> {
        if let Inflow::Put { region, address, left, refusal: None, .. } = self.inflow
            && id == 0
        {
            return hub.regions.resolve(region, address, left, uct::Access::ReadWrite).ok();
        }
        let transfer = self.transfer(id)?;
        let run = match transfer.buffer.intake() {
            // SAFETY: the part stays open until what has landed is told of.
            Some(intake) => unsafe { intake.room().ok()?.detach() },
            None => transfer.buffer.run(transfer.received),
        };
        let run = run.take(transfer.expected - transfer.received);
        // A system call for each small run of an iov would cost more than the copy.
        Some(run).filter(|run| run.len() >= 4096)
    }

    /// Takes `len` bytes of data for `id`: `bytes`, or without them what has landed.
    pub fn on_data(&mut self, hub: &mut Hub, id: u64, len: usize, bytes: Span<'_>) -> Result<()> {
        if let Some(transfer) = self.transfer(id) {
            if len > transfer.expected - transfer.received {
                return Err(wire::malformed());
            }
            transfer.take(hub, len, bytes);
            if transfer.received < transfer.expected {
                return Ok(());
            } else if id != 0 {
                self.end_transfer(hub, Id(id), None);
            } else if let Inflow::Receive(transfer) = std::mem::take(&mut self.inflow) {
                transfer.finish(hub, None);
            }
            return Ok(());
        }
        match self.inflow {
            Inflow::Unexpected { .. } if id == 0 => self.continue_unexpected(hub, bytes),
            Inflow::Active(_) if id == 0 => self.continue_active(hub, bytes),
            Inflow::Put { .. } if id == 0 => self.continue_put(hub, len, bytes),
            _ => Err(wire::malformed()),
        }
    }

    /// Begins a message whose rest follows. The one before must be whole.
    pub fn begin_inflow(&mut self, inflow: impl FnOnce() -> Result<Inflow>) -> Result<()> {
        let Inflow::None = self.inflow else { return Err(wire::malformed()) };
        self.inflow = inflow()?;
        Ok(())
    }
}
