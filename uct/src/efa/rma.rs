//! Reads and writes of a peer's memory: splitting and queueing them.

use super::buffers::Buffer;
use super::link::{Link, PeerId};
use super::pinning::Pin;
use super::port::{Action, Offer, Operation, Place, Tag};
use super::wire::Token;
use crate::pledge::Pledge;
use crate::{Exposure, Registration};
use std::collections::VecDeque;
use std::task::Poll;
use ucs::slab::{Id, Slab};
use ucs::{Result, SpanMut, error};

/// Up to this length, copying through registered buffers is cheaper than pinning the user's.
const MAX_COPIED: usize = 256 << 10;
/// Short enough that probes get their turn between the pieces.
const MAX_PIECE: usize = 4 << 20;
const MAX_IN_FLIGHT: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// How the provider reaches the user's buffer.
pub enum Path {
    Direct,
    Copied,
    Pinned(Pin),
}

impl Path {
    /// Whether a transfer of `len` bytes goes through our buffers, where memory must be pinned.
    pub fn is_worth_copying(len: usize) -> bool {
        len <= MAX_COPIED
    }

    fn end(self, link: &mut Link) {
        if let Self::Pinned(pin) = self {
            link.spent_pins.push(pin);
        }
    }
}

/// A get or a put.
pub struct Transfer {
    pub direction: Direction,
    pub path: Path,
    /// What is still to be posted.
    pub local: SpanMut<'static>,
    pub remote: Place,
    pub token: u64,
    /// For a read of an exposure: where its count is, and what that must be afterwards.
    pub pledged: Option<(Place, Pledge)>,
}

struct Progress {
    transfer: Transfer,
    in_flight: usize,
    result: Result<u64>,
    /// Once the payload has been read: its pledge, and room for the count.
    check: Option<(Pledge, Box<[u8; Pledge::LEN]>)>,
}

/// The part of a transfer that one operation moves.
pub struct Piece {
    pub owner: Token,
    transfer: Id,
    local: SpanMut<'static>,
    copy: Option<Buffer>,
}

/// One connection's transfers and exposures.
#[derive(Default)]
pub struct Accesses {
    transfers: Slab<Progress>,
    waiting: VecDeque<Id>,
    in_flight: usize,
    /// The puts that have not succeeded.
    writes: usize,
    exposures: Slab<Pin>,
}

impl Accesses {
    pub fn expose(&mut self, pin: Pin) -> Exposure {
        Exposure(self.exposures.insert(pin).0)
    }

    pub fn key(&self, exposure: Exposure) -> Poll<Result<&[u8]>> {
        match self.exposures.get(Id(exposure.0)) {
            Some(pin) => pin.region().map_ok(|region| region.key()),
            None => Poll::Ready(Err(error!(InvalidKey, "the exposure has ended"))),
        }
    }

    pub fn has_exposures(&self) -> bool {
        !self.exposures.is_empty()
    }

    pub fn conceal(&mut self, exposure: Exposure) -> Option<Pin> {
        self.exposures.remove(Id(exposure.0))
    }

    pub fn push(&mut self, transfer: Transfer) {
        self.writes += usize::from(transfer.direction == Direction::Write);
        let progress = Progress { transfer, in_flight: 0, result: Ok(0), check: None };
        self.waiting.push_back(self.transfers.insert(progress));
    }

    /// Whether a message could pass a put, since the device keeps no order.
    pub fn is_writing(&self) -> bool {
        self.writes > 0
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether the provider holds none of the user's buffers. It cannot be made to give one back.
    pub fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    /// Posts what can be posted, up to a transfer that has failed. Returns how many steps that took.
    pub fn post(
        &mut self,
        link: &mut Link,
        pieces: &mut Slab<Piece>,
        to: (Token, PeerId),
    ) -> usize {
        let mut steps = 0;
        while self.in_flight < MAX_IN_FLIGHT
            && let Some(&id) = self.waiting.front()
            && let Some(progress) = self.transfers.get_mut(id).filter(|it| it.result.is_ok())
        {
            match progress.transfer.post_piece(link, pieces, to, id, self.in_flight == 0) {
                Ok(Offer::Busy) => break,
                Ok(Offer::Taken) => {
                    progress.in_flight += 1;
                    self.in_flight += 1;
                    if progress.transfer.local.is_empty() {
                        self.waiting.pop_front();
                    }
                }
                Err(error) => progress.result = Err(error),
            }
            steps += 1;
        }
        steps
    }

    /// Like [`post`](Self::post), but it ends those that have failed, and goes on.
    pub fn advance(
        &mut self,
        link: &mut Link,
        pieces: &mut Slab<Piece>,
        (owner, peer): (Token, PeerId),
        mut report: impl FnMut(u64, Result<u64>),
    ) -> usize {
        let mut steps = self.post(link, pieces, (owner, peer));
        while let Some(&id) = self.waiting.front()
            && let Some(failed) = self.transfers.get_mut(id).filter(|it| it.result.is_err())
        {
            failed.transfer.local = SpanMut::EMPTY;
            self.waiting.pop_front();
            self.finish(link, (owner, id), &mut report);
            steps += 1 + self.post(link, pieces, (owner, peer));
        }
        steps
    }

    /// Takes the completion of a piece.
    pub fn complete(
        &mut self,
        link: &mut Link,
        piece: Piece,
        result: Result<usize>,
        report: impl FnMut(u64, Result<u64>),
    ) {
        let Some(progress) = self.transfers.get_mut(piece.transfer) else { return };
        if let Some(copy) = piece.copy {
            if progress.transfer.direction == Direction::Read && result.is_ok() {
                copy.bytes.as_span().copy_to(piece.local);
            }
            link.buffers.put(copy);
        }
        if let (Ok(_), Err(error)) = (&progress.result, result) {
            progress.result = Err(error);
        }
        progress.in_flight -= 1;
        self.in_flight -= 1;
        self.finish(link, (piece.owner, piece.transfer), report);
    }

    fn finish(
        &mut self,
        link: &mut Link,
        (owner, id): (Token, Id),
        mut report: impl FnMut(u64, Result<u64>),
    ) {
        let is_done = |it: &&mut Progress| it.in_flight == 0 && it.transfer.local.is_empty();
        let Some(Progress { transfer, result, check, .. }) =
            self.transfers.get_mut(id).filter(is_done)
        else {
            return;
        };
        if let Some((place, pledge)) = transfer.pledged.take().filter(|_| result.is_ok()) {
            let (_, count) = check.insert((pledge, Box::default()));
            // SAFETY: the box lasts as long as the transfer, and is read only at its end.
            transfer.local = unsafe { SpanMut::from(&mut count[..]).detach() };
            transfer.remote = place;
            std::mem::replace(&mut transfer.path, Path::Copied).end(link);
            self.waiting.push_front(id);
        } else if let Some(Progress { transfer, result, check, .. }) = self.transfers.remove(id) {
            transfer.path.end(link);
            match (transfer.direction, &result) {
                (Direction::Write, Ok(_)) => self.writes -= 1,
                (Direction::Write, Err(why)) => link.failures.push((owner, why.clone())),
                (Direction::Read, _) => {}
            }
            let judge =
                |value| check.map_or(Ok(value), |(pledge, count)| pledge.judge(count[..].into()));
            report(transfer.token, result.and_then(judge));
        }
    }
}

impl Transfer {
    fn post_piece(
        &mut self,
        link: &mut Link,
        pieces: &mut Slab<Piece>,
        (owner, peer): (Token, PeerId),
        transfer: Id,
        is_alone: bool,
    ) -> Result<Offer> {
        let action = match self.direction {
            Direction::Read => Action::Read(link.address(peer), self.remote),
            Direction::Write => Action::Write(link.address(peer), self.remote),
        };
        // Memory that cannot be pinned, as when `ulimit -l` is reached, can still be copied.
        if let Path::Pinned(pin) = &self.path
            && matches!(pin.region(), Poll::Ready(Err(_)))
        {
            self.path = Path::Copied;
        }
        let mut local = self.local.take(link.limits.transfer.min(MAX_PIECE));
        let (buffer, region, copy) = match &self.path {
            Path::Direct => (local, None, None),
            Path::Pinned(pin) => match pin.region()? {
                Poll::Ready(region) => (local, Some(&**region), None),
                Poll::Pending => return Ok(Offer::Busy),
            },
            Path::Copied => {
                let copy = link.buffers.take()?;
                local = local.take(copy.bytes.len());
                if self.direction == Direction::Write {
                    local.as_span().copy_to(copy.bytes);
                }
                (copy.bytes.take(local.len()), link.buffers.region(&copy), Some(copy))
            }
        };
        let id = pieces.insert(Piece { owner, transfer, local, copy });
        let operation = Operation { action, buffer, region, tag: Tag::Transfer(id), is_alone };
        // SAFETY: a transfer is neither reported nor dropped while it has a piece in flight.
        let offer = unsafe { link.port.post(operation) };
        if offer == Ok(Offer::Taken) {
            self.local = self.local.skip(local.len());
            self.remote.offset = self.remote.offset.wrapping_add(local.len() as u64);
        } else if let Some(copy) = pieces.remove(id).and_then(|piece| piece.copy) {
            link.buffers.put(copy);
        }
        offer
    }
}
