//! Receiving active messages.

use super::Engine;
use super::budget::charge;
use super::buffer::{Buffer, reserve};
use super::hub::{Event, Hub, Outcome, Waiter};
use super::link::{Inflow, Link};
use super::rendezvous::fit;
use super::wire::{self, Envelope, MAX_ACTIVE_HEADER, Offer, kind};
use std::ptr::NonNull;
use ucs::{Result, Span, slab::Id};
use zerocopy::little_endian::U64;

/// Room before the data for a pointer back to the message. It keeps the data aligned.
const HEADROOM: usize = 16;
const MAX_SPARE: usize = 128;
const MAX_SPARE_CAPACITY: usize = 32 << 10;

/// An active message that has arrived. It counts against the worker's budget until released.
pub struct ActiveMessage(Box<Contents>);

struct Contents {
    envelope: Envelope,
    endpoint: Id,
    header: Vec<u8>,
    /// The headroom and then the data.
    bytes: Vec<u8>,
    len: usize,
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
        self.0.bytes.get(HEADROOM..).filter(|_| self.0.offer.is_none())
    }

    /// The length of the data, wherever it is.
    pub fn data_len(&self) -> usize {
        self.0.len
    }

    /// A pointer to the data that also stands for the message, even if there is no data.
    pub fn into_raw(self) -> NonNull<u8> {
        let contents = Box::into_raw(self.0);
        // SAFETY: the box is ours, and its bytes always begin with the headroom.
        unsafe {
            let start = (*contents).bytes.as_mut_ptr();
            start.cast::<*mut Contents>().write_unaligned(contents);
            NonNull::new_unchecked(start.add(HEADROOM))
        }
    }

    /// # Safety
    /// `data` must come from [`ActiveMessage::into_raw`], and be used only once.
    pub unsafe fn from_raw(data: NonNull<u8>) -> Self {
        // SAFETY: `into_raw` left the pointer there.
        Self(unsafe { Box::from_raw(data.sub(HEADROOM).cast::<*mut Contents>().read_unaligned()) })
    }

    fn buffered_len(&self) -> usize {
        self.0.header.len() + self.0.bytes.len() - HEADROOM
    }
}

impl Hub {
    /// Queues a message that has no header, if a spare one has room for it.
    #[inline(always)]
    pub fn announce_short(&mut self, endpoint: Id, word: u64, data: Span<'_>) -> bool {
        let envelope = Envelope::from_word(word);
        let Some(mut message) = self.spare_messages.pop_if(|spare| {
            envelope.header_len == 0 && spare.0.bytes.spare_capacity_mut().len() >= data.len()
        }) else {
            return false;
        };
        (message.0.envelope, message.0.endpoint, message.0.len) = (envelope, endpoint, data.len());
        data.append_to(&mut message.0.bytes);
        self.events.push_back(Event::Active(message));
        true
    }

    /// A message with the header from `body`, and the rest of `body`.
    #[inline]
    fn open_message<'a>(
        &mut self,
        endpoint: Id,
        word: u64,
        body: Span<'a>,
    ) -> Result<(ActiveMessage, Span<'a>)> {
        let envelope = Envelope::from_word(word);
        if envelope.header_len > body.len().min(MAX_ACTIVE_HEADER) {
            return Err(wire::malformed());
        }
        let mut message = self.spare_messages.pop().unwrap_or_else(|| {
            let bytes = vec![0; HEADROOM];
            ActiveMessage(Box::new(Contents {
                envelope,
                endpoint,
                header: Vec::new(),
                bytes,
                len: 0,
                offer: None,
            }))
        });
        (message.0.envelope, message.0.endpoint) = (envelope, endpoint);
        body.take(envelope.header_len).append_to(&mut message.0.header);
        Ok((message, body.skip(envelope.header_len)))
    }

    #[inline(always)]
    fn recycle(&mut self, mut message: ActiveMessage) {
        self.budget.refund(charge(message.buffered_len()));
        if self.spare_messages.len() < MAX_SPARE && message.0.bytes.capacity() <= MAX_SPARE_CAPACITY
        {
            message.0.header.clear();
            message.0.bytes.truncate(HEADROOM);
            message.0.offer = None;
            self.spare_messages.push(message);
        }
    }
}

impl Link {
    #[inline]
    fn announce(&mut self, hub: &mut Hub, message: ActiveMessage) {
        self.buffered(hub, message.buffered_len());
        hub.events.push_back(Event::Active(message));
    }

    pub fn on_active(&mut self, hub: &mut Hub, word: u64, body: Span<'_>) -> Result<()> {
        let (mut message, data) = hub.open_message(self.id, word, body)?;
        message.0.len = data.len();
        reserve(&mut message.0.bytes, data.len())?;
        data.append_to(&mut message.0.bytes);
        self.announce(hub, message);
        Ok(())
    }

    pub fn on_active_start(&mut self, hub: &mut Hub, word: u64, body: Span<'_>) -> Result<()> {
        let (len, body) = wire::split::<U64>(body)?;
        let (mut message, _) = hub.open_message(self.id, word, body)?;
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
        let (mut message, _) = hub.open_message(self.id, word, body)?;
        (message.0.len, message.0.offer) = (offer.len.get() as usize, Some(offer));
        self.announce(hub, message);
        Ok(())
    }
}

impl Engine {
    /// Drops a message. If its data is still with the sender, that send completes.
    #[inline(always)]
    pub fn release_active(&mut self, message: ActiveMessage) {
        if let Some(offer) = &message.0.offer
            && let Some((link, hub)) = self.state.link(message.endpoint())
        {
            link.reply(hub, kind::REPLY, offer.id.get(), &[]);
        }
        self.state.hub.recycle(message);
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
                buffer.write(0, message.0.bytes[HEADROOM..].into());
                Some(outcome)
            }
        }
    }
}
