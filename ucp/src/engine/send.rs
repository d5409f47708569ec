//! Sending tagged messages, active messages and stream bytes.

use super::budget::charge;
use super::buffer::Buffer;
use super::hub::{Hub, Waiter};
use super::lane::{Lane, Stalled, Step};
use super::link::{Awaited, Link};
use super::rendezvous::Offered;
use super::select::Thresholds;
use super::wire::{Offer, kind};
use std::task::Poll;
use ucs::{Span, SpanMut, error, log, slab::Id};
use uct::{Exposure, Message};
use zerocopy::{FromZeros, IntoBytes};

/// What is being sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A tagged message.
    Tag,
    /// A tagged message that completes only once it has been matched.
    Synchronous,
    /// An active message.
    Active,
    /// Bytes of the endpoint's stream.
    Stream,
}

/// A caller's say in the choice of protocol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Delivery {
    /// Whichever is cheapest for the size.
    #[default]
    BySize,
    /// The same, but eager up to a greater size, since the caller is blocked until it completes.
    Prompt,
    /// [`Prompt`](Self::Prompt) within a host, and otherwise [`BySize`](Self::BySize).
    PromptNearby,
    /// The data comes with the message.
    Eager,
    /// The data stays until the receiver asks for it.
    Rendezvous,
}

pub struct Outgoing {
    pub class: Class,
    pub word: u64,
    /// An active message's header.
    pub header: Vec<u8>,
    pub buffer: Buffer,
    pub delivery: Delivery,
    pub waiter: Waiter,
    pub stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// The peer has seen nothing of it.
    Fresh,
    Exposing(Exposure),
    /// It was cancelled meanwhile.
    Withdrawn(Exposure),
    /// This much of the payload has gone.
    Flowing(usize),
}

impl Outgoing {
    pub fn new(class: Class, word: u64, buffer: Buffer, waiter: Waiter) -> Self {
        Self {
            class,
            word,
            header: Vec::new(),
            buffer,
            delivery: Delivery::BySize,
            waiter,
            stage: Stage::Fresh,
        }
    }
}

impl Link {
    pub fn advance_send(
        &mut self,
        hub: &mut Hub,
        lane: &mut Lane<'_>,
        send: &mut Outgoing,
    ) -> Step {
        if let Stage::Withdrawn(exposure) = send.stage {
            lane.transport.conceal(lane.conn, exposure);
            hub.complete(send.waiter, error!(Cancelled, "the send was cancelled").into());
            return Ok(());
        } else if send.class == Class::Stream {
            self.send_stream(lane, send)?;
        } else if !matches!(send.stage, Stage::Flowing(_)) && !self.send_first(lane, send)? {
            return Ok(());
        }
        if let Stage::Flowing(sent) = &mut send.stage {
            self.emit_data(lane, 0, &send.buffer, sent, send.buffer.len())?;
        }
        self.complete_when_sent(hub, send.waiter);
        Ok(())
    }

    /// Sends the message that the peer matches. Returns false if it now waits for an answer.
    fn send_first(&mut self, lane: &mut Lane<'_>, send: &mut Outgoing) -> Step<bool> {
        if self.credit <= 0 {
            return Err(Stalled::ForNews);
        }
        let (len, is_active) = (send.buffer.len(), send.class == Class::Active);
        let is_whole = 8 + send.header.len() + len <= lane.carrier.capabilities.max_message
            && send.buffer.pieces().is_none();
        let is_eager = lane.carrier.thresholds.is_eager(len, send.delivery);
        let first = |kind, header| Message::new(kind, send.word, header, Span::EMPTY);
        let is_local = send.class != Class::Synchronous;
        if !is_eager || !(is_whole || is_local) {
            return self.send_offer(lane, send).map(|()| false);
        } else if !is_local {
            let id = self.expect_match(send.waiter, (send.word, len), self.busy_since);
            let step = self.emit_gathered(
                lane,
                first(kind::TAG_SYNC, &id.0.to_le_bytes()),
                &[],
                &send.buffer,
                0..len,
            );
            step.inspect_err(|_| drop(self.awaited.remove(id)))?;
        } else if is_whole {
            let kind = if is_active { kind::ACTIVE } else { kind::TAG };
            self.emit_gathered(lane, first(kind, &[]), &send.header, &send.buffer, 0..len)?;
        } else {
            let kind = if is_active { kind::ACTIVE_START } else { kind::TAG_START };
            let len = (len as u64).to_le_bytes();
            let start = Message::new(kind, send.word, &len, send.header[..].into());
            self.emit(lane, &Message { is_preamble: true, ..start })?;
            send.stage = Stage::Flowing(0);
        }
        self.credit -= charge(send.header.len() + len) as i64;
        Ok(is_local)
    }

    /// Notes a synchronous message, and returns the id for the reply to it.
    #[inline(always)]
    pub(super) fn expect_match(
        &mut self,
        waiter: Waiter,
        (tag, len): (u64, usize),
        since: u32,
    ) -> Id {
        let (old_value, send) = (SpanMut::EMPTY, Some((tag, len as u32, since)));
        self.awaited.insert_with(|| Awaited::Reply { waiter, writes: 0, old_value, send })
    }

    fn send_offer(&mut self, lane: &mut Lane<'_>, send: &mut Outgoing) -> Step {
        let mut offer = Offer::new_zeroed();
        offer.len.set(send.buffer.len() as u64);
        let exposure = self.expose(lane, send, &mut offer)?;
        let offered = Offered {
            buffer: Buffer::EMPTY,
            waiter: send.waiter,
            exposure,
            answer: None,
            tag: send.word,
            since: self.busy_since,
        };
        let id = self.awaited.insert(Awaited::Offered(offered));
        offer.id.set(id.0);
        let kind = if send.class == Class::Active { kind::ACTIVE_OFFER } else { kind::TAG_OFFER };
        let step = self
            .emit(lane, &Message::new(kind, send.word, offer.as_bytes(), send.header[..].into()));
        step.inspect_err(|_| drop(self.awaited.remove(id)))?;
        if let Some(Awaited::Offered(offered)) = self.awaited.get_mut(id) {
            std::mem::swap(&mut offered.buffer, &mut send.buffer);
        }
        self.credit -= charge(send.header.len()) as i64;
        Ok(())
    }

    /// Lets the peer read the payload, where that pays and works, and says how in `offer`.
    fn expose(
        &mut self,
        lane: &mut Lane<'_>,
        send: &mut Outgoing,
        offer: &mut Offer,
    ) -> Step<Option<Exposure>> {
        let Thresholds { get, get_in_bulk, .. } = lane.carrier.thresholds;
        // One that has been exposed stays so, whatever has ended while it waited for room.
        let is_lone = self.awaited.is_empty() && !matches!(send.stage, Stage::Exposing(_));
        let pays =
            |bytes: &SpanMut<'_>| bytes.len() >= if is_lone { get } else { get_in_bulk }.max(1);
        let Some(bytes) = send.buffer.contiguous().filter(pays) else { return Ok(None) };
        let transport = &mut *lane.transport;
        let exposure = match send.stage {
            Stage::Exposing(exposure) => Ok(exposure),
            // SAFETY: the operation ends only after `conceal`, or once the connection has closed.
            _ => unsafe { transport.expose(lane.conn, bytes.as_span()) },
        };
        let Ok(exposure) = exposure else { return Ok(None) };
        send.stage = Stage::Exposing(exposure);
        match transport.exposure_key(lane.conn, exposure) {
            Poll::Pending => return Err(Stalled::Blindly),
            Poll::Ready(Ok(key)) => {
                offer.key_len = Span::from(key).copy_to((&mut offer.key[..]).into()) as u8;
                offer.address.set(bytes.as_ptr() as u64);
            }
            Poll::Ready(Err(why)) => log!(Debug, "sending a buffer by messages: {why}"),
        }
        Ok(Some(exposure))
    }

    fn send_stream(&mut self, lane: &mut Lane<'_>, send: &mut Outgoing) -> Step {
        let mut sent = if let Stage::Flowing(sent) = send.stage { sent } else { 0 };
        while sent < send.buffer.len() {
            if self.credit <= 0 {
                return Err(Stalled::ForNews);
            }
            let end = send.buffer.len().min(sent + lane.carrier.capabilities.max_message);
            let message = Message::new(kind::STREAM, 0, &[], Span::EMPTY);
            self.emit_gathered(lane, message, &[], &send.buffer, sent..end)?;
            self.credit -= charge(end - sent) as i64;
            (sent, send.stage) = (end, Stage::Flowing(end));
        }
        Ok(())
    }
}
