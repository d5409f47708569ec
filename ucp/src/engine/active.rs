//! Receiving active messages.

use super::Engine;
use super::budget::{Account, charge};
use super::buffer::{Buffer, reserve};
use super::hub::{Event, Hub, Outcome, Waiter};
use super::link::{Inflow, Link};
use super::passing::{Passer, Passing};
use super::rendezvous::fit;
use super::wire::{self, Envelope, MAX_ACTIVE_HEADER, Offer, kind};
use std::ptr::NonNull;
use ucs::{Error, Result, Span, slab::Id};
use uct::Lendable;
use zerocopy::little_endian::U64;

/// Room before the data for a pointer back to the message. It keeps the data aligned.
const HEADROOM: usize = 16;
/// Data of this length or more begins on a cache line, for the sake of whoever copies it out.
const ALIGNED_FROM: usize = 1024;
const LINE: usize = 64;
const LEAST_ROOM: usize = uct::LineSent::LONGEST;
const MAX_SPARE: usize = 128;
const MAX_SPARE_CAPACITY: usize = 32 << 10;

/// An active message that has arrived. It counts against the worker's budget until released.
pub struct ActiveMessage(Box<Contents>);

struct Contents {
    envelope: Envelope,
    endpoint: Id,
    header: Vec<u8>,
    /// The headroom, any padding, and then the data.
    bytes: Vec<u8>,
    len: usize,
    /// What it counts for in the budget.
    charge: usize,
    account: Account,
    offer: Option<Offer>,
}

impl ActiveMessage {
    /// Which handler it is for.
    pub fn id(&self) -> u16 {
        self.0.envelope.id
    }

    /// The sender's flags, which mean nothing to the protocols.
    pub fn flags(&self) -> u16 {
        self.0.envelope.flags
    }

    /// The endpoint that leads back to the sender.
    pub fn endpoint(&self) -> Id {
        self.0.endpoint
    }

    /// The sender's header.
    pub fn header(&self) -> &[u8] {
        &self.0.header
    }

    /// The data, unless it is still with the sender.
    pub fn data(&self) -> Option<&[u8]> {
        self.is_eager().then(|| &self.0.bytes[self.start()..])
    }

    /// Whether the data has come along.
    pub fn is_eager(&self) -> bool {
        self.0.offer.is_none()
    }

    /// The length of the data, wherever it is.
    pub fn data_len(&self) -> usize {
        self.0.len
    }

    /// Moves the data, if it has come along, up to the next multiple of `alignment`.
    pub(crate) fn align(&mut self, alignment: usize) -> Result<()> {
        let shift = |data: &[u8]| data.as_ptr().addr().wrapping_neg() & (alignment - 1);
        if self.data().is_none_or(|data| shift(data) == 0) {
            return Ok(());
        }
        let (start, bytes) = (self.start(), &mut self.0.bytes);
        reserve(bytes, alignment - 1)?;
        let (end, shift) = (bytes.len(), shift(&bytes[start..]));
        bytes.resize(end + shift, 0);
        bytes.copy_within(start..end, start + shift);
        Ok(())
    }

    /// A pointer to the data that also stands for the message, even if there is no data.
    pub fn into_raw(self) -> NonNull<u8> {
        let (start, contents) = (self.start(), Box::into_raw(self.0));
        // SAFETY: the box is ours, and its data always follows the headroom.
        unsafe {
            let data = (*contents).bytes.as_mut_ptr().add(start);
            data.sub(HEADROOM).cast::<*mut Contents>().write_unaligned(contents);
            NonNull::new_unchecked(data)
        }
    }

    /// # Safety
    /// `data` must come from [`ActiveMessage::into_raw`], and be used only once.
    pub unsafe fn from_raw(data: NonNull<u8>) -> Self {
        // SAFETY: `into_raw` left the pointer there.
        Self(unsafe { Box::from_raw(data.sub(HEADROOM).cast::<*mut Contents>().read_unaligned()) })
    }

    #[cold]
    fn replacing(_unfit: Option<Self>) -> Self {
        let mut bytes = Vec::with_capacity(HEADROOM + LEAST_ROOM);
        bytes.resize(HEADROOM, 0);
        let (envelope, endpoint) = (Envelope::from_word(0), Id(0));
        let header = Vec::new();
        Self(Box::new(Contents {
            envelope,
            endpoint,
            header,
            bytes,
            len: 0,
            charge: 0,
            account: Account::default(),
            offer: None,
        }))
    }

    /// Where in its bytes the data begins, or would if it had come along.
    fn start(&self) -> usize {
        self.0.bytes.len().saturating_sub(self.0.len).max(HEADROOM)
    }

    fn buffered_len(&self) -> usize {
        self.0.header.len() + self.0.bytes.len() - self.start()
    }
}

impl Hub {
    /// A message to hold `len` bytes. The budget counts lengths, so its room must not be far more.
    #[inline(always)]
    fn blank_message(&mut self, len: usize) -> ActiveMessage {
        match self.spare_messages.pop() {
            Some(spare) if spare.0.bytes.capacity() / 4 <= len.max(LINE) => spare,
            unfit => ActiveMessage::replacing(unfit),
        }
    }

    /// A message that is short and has no header. Its charge is for the caller to enter.
    #[inline(always)]
    pub fn short_message(
        &mut self,
        (endpoint, account): (Id, Account),
        word: u64,
        data: Span<'_>,
    ) -> Option<ActiveMessage> {
        let envelope = Envelope::from_word(word);
        if envelope.header_len != 0 || data.len() > LEAST_ROOM {
            return None;
        }
        let mut message = self.blank_message(0);
        let contents = &mut *message.0;
        (contents.envelope, contents.endpoint, contents.account) = (envelope, endpoint, account);
        (contents.len, contents.charge) = (data.len(), charge(data.len()));
        data.append_to(&mut contents.bytes);
        Some(message)
    }

    /// A message with the header from `body`, and the rest of `body`, to which `more` will be added.
    #[inline]
    fn open_message<'a>(
        &mut self,
        endpoint: Id,
        word: u64,
        body: Span<'a>,
        more: usize,
    ) -> Result<(ActiveMessage, Span<'a>)> {
        let envelope = Envelope::from_word(word);
        if envelope.header_len > body.len().min(MAX_ACTIVE_HEADER) {
            return Err(wire::malformed());
        }
        let mut message = self.blank_message(body.len().saturating_add(more));
        (message.0.envelope, message.0.endpoint) = (envelope, endpoint);
        body.take(envelope.header_len).append_to(&mut message.0.header);
        Ok((message, body.skip(envelope.header_len)))
    }

    #[inline(always)]
    fn recycle(&mut self, mut message: ActiveMessage) {
        self.budget.refund(message.0.account, message.0.charge);
        if self.spare_messages.len() < MAX_SPARE && message.0.bytes.capacity() <= MAX_SPARE_CAPACITY
        {
            message.0.header.clear();
            message.0.bytes.truncate(HEADROOM);
            self.spare_messages.push(message);
        }
    }
}

impl Link {
    #[inline]
    fn announce(&mut self, hub: &mut Hub, mut message: ActiveMessage) {
        (message.0.charge, message.0.account) = (charge(message.buffered_len()), self.account);
        self.buffered(hub, message.buffered_len());
        hub.events.push_back(Event::Active(message));
    }

    pub fn on_active(&mut self, hub: &mut Hub, word: u64, body: Span<'_>) -> Result<()> {
        let (mut message, data) = hub.open_message(self.id, word, body, 0)?;
        let Contents { bytes, len, .. } = &mut *message.0;
        let slack = if data.len() < ALIGNED_FROM { 0 } else { LINE - 1 };
        reserve(bytes, slack + data.len())?;
        bytes.resize(HEADROOM + (bytes.as_ptr_range().end.addr().wrapping_neg() & slack), 0);
        data.append_to(bytes);
        *len = data.len();
        self.announce(hub, message);
        Ok(())
    }

    /// Returns false, having done nothing, unless it may pass the queue.
    #[inline(always)]
    pub fn on_lendable_active(
        &mut self,
        hub: &mut Hub,
        word: u64,
        body: Lendable<'_>,
        passing: &mut Passing,
    ) -> bool {
        let passes = hub.lets_pass() && passing.borrow(self.id, word, body);
        if passes {
            self.consumed(hub, body.bytes().len());
        }
        passes
    }

    pub fn on_active_start(&mut self, hub: &mut Hub, word: u64, body: Span<'_>) -> Result<()> {
        let (len, body) = wire::split::<U64>(body)?;
        let (mut message, _) = hub.open_message(self.id, word, body, len.get() as usize)?;
        message.0.len = len.get() as usize;
        reserve(&mut message.0.bytes, message.0.len)?;
        self.begin_inflow(|| Ok(Inflow::Active(message)))?;
        self.continue_active(hub, Span::EMPTY)
    }

    pub fn continue_active(&mut self, hub: &mut Hub, more: Span<'_>) -> Result<()> {
        let Inflow::Active(ActiveMessage(contents)) = &mut self.inflow else { return Ok(()) };
        let missing = contents.len - (contents.bytes.len() - HEADROOM);
        if more.len() > missing {
            return Err(wire::malformed());
        }
        more.append_to(&mut contents.bytes);
        if more.len() == missing
            && let Inflow::Active(message) = std::mem::take(&mut self.inflow)
        {
            self.announce(hub, message);
        }
        Ok(())
    }

    pub fn on_active_offer(&mut self, hub: &mut Hub, word: u64, body: Span<'_>) -> Result<()> {
        let (offer, body) = wire::split::<Offer>(body)?;
        let (mut message, _) = hub.open_message(self.id, word, body, 0)?;
        (message.0.len, message.0.offer) = (offer.len.get() as usize, Some(offer));
        self.announce(hub, message);
        Ok(())
    }
}

impl Engine {
    /// Turns passing messages into ones that can be kept, at the head of the events.
    pub fn detain<'a>(&mut self, passers: impl Iterator<Item = Passer<'a>>) {
        for (place, Passer { endpoint, envelope, body }) in passers.enumerate() {
            let account =
                self.state.link(endpoint).map(|(link, _)| link.account).unwrap_or_default();
            let hub = &mut self.state.hub;
            let Ok((mut message, data)) =
                hub.open_message(endpoint, envelope.word(), body.as_span(), 0)
            else {
                continue;
            };
            data.append_to(&mut message.0.bytes);
            (message.0.len, message.0.account) = (data.len(), account);
            message.0.charge = charge(message.buffered_len());
            hub.budget.spend(account, message.0.charge);
            hub.events.insert(place.min(hub.events.len()), Event::Active(message));
        }
    }

    /// Drops a message. If its data is still with the sender, that send completes.
    #[inline(always)]
    pub fn release_active(&mut self, mut message: ActiveMessage) {
        if !message.is_eager() {
            self.decline_offer(&mut message, None);
        }
        self.state.hub.recycle(message);
    }

    /// Ends the send, if it still waits: with the `refusal`, or else as a success.
    #[inline(never)]
    pub fn decline_offer(&mut self, message: &mut ActiveMessage, refusal: Option<&Error>) {
        if let Some(offer) = message.0.offer.take()
            && let Some((link, hub)) = self.state.link(message.endpoint())
        {
            match refusal {
                Some(why) => link.refuse(hub, offer.id.get(), why),
                None => link.reply(hub, kind::REPLY, offer.id.get(), &[]),
            }
        }
    }

    pub fn receive_active(
        &mut self,
        mut message: ActiveMessage,
        buffer: Buffer,
        waiter: Waiter,
    ) -> Option<Outcome> {
        let outcome = self.read_active(&mut message, buffer, waiter);
        self.state.hub.recycle(message);
        outcome
    }

    pub fn read_active(
        &mut self,
        message: &mut ActiveMessage,
        mut buffer: Buffer,
        waiter: Waiter,
    ) -> Option<Outcome> {
        match message.0.offer.take() {
            Some(offer) => self.receive_offer(message.endpoint(), offer, 0, buffer, waiter),
            None => {
                let outcome = fit(&mut buffer, 0, message.data_len());
                buffer.write(0, message.0.bytes[message.start()..].into());
                Some(outcome)
            }
        }
    }
}
