//! A message that leaves while it is still being packed.
//!
//! Its sender packs a piece, outside the lock, and hands it over. A piece ends between two elements,
//! which its message tells the receiver. So one unpacks while the other packs.

use super::Engine;
use super::hub::{Event, Group, Hub, Waiter};
use super::lane::{Lane, Stalled, Step, data_for};
use super::link::Link;
use super::send::{Class, Delivery, Outgoing};
use super::wire::kind;
use crate::raw::{Buffer, Request};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use ucs::{Error, Result, Span, slab::Id};
use uct::{Capabilities, Message};

/// Shorter pieces cost more than their overlap saves.
const SHORTEST: usize = 8 << 10;

/// A message whose bytes the caller's code makes, in order.
pub trait Packer {
    /// How many bytes are still to come.
    fn left(&self) -> usize;

    /// At least one of them, and about `wanted`. They end between two elements.
    fn pack(&mut self, wanted: usize) -> Result<Vec<u8>>;

    /// The worker has ended, and no code of the client's may run when this is dropped.
    fn abandon(&mut self) {}
}

/// The pieces that have been packed and not sent. Both sides use it only under the worker's lock.
#[derive(Clone, Default)]
pub struct Pieces(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    pieces: VecDeque<Vec<u8>>,
    /// Where in the message the first of them begins.
    start: usize,
}

impl Pieces {
    pub fn are_spent(&self) -> bool {
        self.0.lock().pieces.is_empty()
    }
}

/// The packer's part in a send, which does not complete without it.
pub struct Supply {
    endpoint: Id,
    pub(super) group: Id,
    pieces: Pieces,
}

impl Engine {
    /// How long the pieces of a message should be, if it is worth sending in pieces.
    pub fn piece_len(&mut self, id: Id, len: usize) -> Option<usize> {
        let is_to_self = self.state.endpoints.get(id)?.peer.worker == self.services.identity.worker;
        let route = self.state.link(id)?.0.lane.filter(|_| !is_to_self)?;
        let best = self.carriers[route.transport].capabilities.max_divisible;
        let piece = (len / 16).max(SHORTEST).max(best / 2).next_multiple_of(64);
        (len >= 2 * piece).then_some(piece)
    }

    /// Starts a tagged message of `len` bytes, whose pieces are to follow.
    pub fn begin_packing(
        &mut self,
        endpoint: Id,
        (class, tag, len): (Class, u64, usize),
        delivery: Delivery,
        request: Request,
    ) -> Result<Supply> {
        let group = self.state.hub.groups.insert(Group::new(request, 2));
        let supply = Supply { endpoint, group, pieces: Pieces::default() };
        let buffer = Buffer::in_pieces(supply.pieces.clone(), len);
        let send = Outgoing { delivery, ..Outgoing::new(class, tag, buffer, Waiter::Group(group)) };
        match self.submit_send(endpoint, send) {
            Ok(()) => Ok(supply),
            Err(error) => {
                self.state.hub.groups.remove(group);
                Err(error)
            }
        }
    }

    /// The peer waits for the rest of a message that has `failed`, so its endpoint fails too.
    /// Returns the send's completion, if that has waited only for this.
    pub fn end_packing(&mut self, supply: &Supply, failed: Option<Error>) -> Option<Event> {
        if let Some((error, (link, hub))) = failed.clone().zip(self.state.link(supply.endpoint)) {
            link.fail_gently(hub, error);
        }
        self.state.hub.depart(supply.group, failed)
    }
}

impl Supply {
    pub fn add(&self, piece: Vec<u8>) {
        self.pieces.0.lock().pieces.push_back(piece);
    }

    /// False once the send has failed, or its receive has taken all that it has room for.
    pub fn is_wanted(&self) -> bool {
        Arc::strong_count(&self.pieces.0) > 1
    }
}

impl Link {
    /// Sends from `*sent` to `len` as data for the peer's `id`, and stalls for a piece that is not there.
    pub(super) fn emit_packed(
        &mut self,
        lane: &mut Lane<'_>,
        id: u64,
        pieces: &Pieces,
        sent: &mut usize,
        len: usize,
    ) -> Step {
        let Queue { pieces, start } = &mut *pieces.0.lock();
        let Capabilities { max_message, max_divisible, .. } = lane.carrier.capabilities;
        while *sent < len {
            let rest =
                Span::from(&pieces.front().ok_or(Stalled::Blindly)?[..]).skip(*sent - *start);
            let ends_piece = rest.len() <= max_message.min(len - *sent);
            let message = if ends_piece {
                Message::new(kind::PIECE, id, &[], rest)
            } else {
                let payload = rest.take(rest.len() - 1).take(max_divisible.min(len - *sent));
                Message { payload, ..data_for(id) }
            };
            self.emit(lane, &message)?;
            *sent += message.payload.len();
            if ends_piece {
                pieces.pop_front();
                *start = *sent;
            }
        }
        Ok(())
    }

    /// Takes data, and has a receive that is to be unpacked told how far it may go.
    pub(super) fn on_piece(&mut self, hub: &mut Hub, id: u64, bytes: Span<'_>) -> Result<()> {
        self.on_data(hub, id, bytes.len(), bytes)?;
        let Some(transfer) = self.transfer(id).filter(|_| !bytes.is_empty()) else { return Ok(()) };
        match transfer.buffer.intake() {
            Some(intake) => intake.end_piece(),
            None if transfer.outcome.error.is_some() => return Ok(()),
            None => {}
        }
        hub.note_advance(transfer.waiter, transfer.received);
        Ok(())
    }
}

impl Hub {
    /// Has the first `len` bytes of a receive unpacked, if it is of that kind.
    pub(super) fn note_advance(&mut self, waiter: Waiter, len: usize) {
        if let Waiter::Request(request) = waiter
            && !request.has_nothing_to_settle()
        {
            self.events
                .pop_back_if(|last| matches!(last, Event::Advanced(its, _) if *its == request));
            self.events.push_back(Event::Advanced(request, len));
        }
    }
}
