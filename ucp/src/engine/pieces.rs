//! A message that leaves while it is still being packed.
//!
//! Its sender packs a piece, outside the lock, and hands it over. A piece ends between two elements,
//! which its message tells the receiver. So one unpacks while the other packs.

use super::Engine;
use super::hub::{Event, Group, Hub, Waiter};
use super::lane::{Lane, Stalled, Step, data_for};
use super::link::Link;
use super::send::{Class, Outgoing};
use super::wire::kind;
use crate::raw::{Buffer, Request};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use ucs::{Error, Result, Span, slab::Id};
use uct::{Capabilities, Message};

/// Shorter pieces cost more than their overlap saves. Longer ones do not fit what a transport
/// buffers, so they would stand still while the next is packed.
const SHORTEST: usize = 8 << 10;
const LONGEST: usize = 128 << 10;
/// A message that would need more is packed whole, since MPICH seeks through an indexed type from
/// its start for each piece.
const MAX_COUNT: usize = 32;

/// The pieces that have been packed and not sent. Both sides use it only under the worker's lock.
#[derive(Clone, Default)]
pub struct Pieces(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    pieces: VecDeque<Vec<u8>>,
    /// Where in the message the first of them begins.
    start: usize,
}

/// The packer's part in a send, which does not complete without it.
pub struct Supply {
    endpoint: Id,
    group: Id,
    pieces: Pieces,
}

impl Engine {
    /// How long the pieces of a message should be, if it is worth sending in pieces.
    pub fn piece_len(&mut self, id: Id, len: usize) -> Option<usize> {
        let is_to_self = self.state.endpoints.get(id)?.peer.worker == self.services.identity.worker;
        let route = self.state.link(id)?.0.lane.filter(|_| !is_to_self)?;
        let best = self.carriers[route.transport].capabilities.max_divisible;
        let piece = (len / 16).clamp(SHORTEST, LONGEST).max(best / 2).next_multiple_of(64);
        (2 * piece..=MAX_COUNT * piece).contains(&len).then_some(piece)
    }

    /// Starts a tagged message of `len` bytes with its `first` piece.
    pub fn begin_packing(
        &mut self,
        endpoint: Id,
        (class, tag, len): (Class, u64, usize),
        first: Vec<u8>,
        request: Request,
    ) -> Result<Supply> {
        let group = self.state.hub.groups.insert(Group { request, left: 2, error: None });
        let supply = Supply { endpoint, group, pieces: Pieces::default() };
        supply.add(first);
        let buffer = Buffer::in_pieces(supply.pieces.clone(), len);
        match self.submit_send(endpoint, Outgoing::new(class, tag, buffer, Waiter::Group(group))) {
            Ok(()) => Ok(supply),
            Err(error) => {
                self.state.hub.groups.remove(group);
                Err(error)
            }
        }
    }

    /// The peer waits for the rest of a message that has `failed`, so its endpoint fails too.
    pub fn end_packing(&mut self, supply: Supply, failed: Option<Error>) {
        if let Some((error, (link, hub))) = failed.clone().zip(self.state.link(supply.endpoint)) {
            link.fail_gently(hub, error);
        }
        self.state.hub.leave_group(supply.group, failed);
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
            let rest = Span::from(&pieces.front().ok_or(Stalled)?[..]).skip(*sent - *start);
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
        if !bytes.is_empty()
            && let Some(transfer) = self.transfer(id).filter(|it| it.outcome.error.is_none())
            && let Waiter::Request(request) = transfer.waiter
            && !request.has_nothing_to_settle()
        {
            hub.events
                .pop_back_if(|last| matches!(last, Event::Advanced(its, _) if *its == request));
            hub.events.push_back(Event::Advanced(request, transfer.received));
        }
        Ok(())
    }
}
