//! A message that is too long to pack ahead, so that progress packs each piece when it is wanted.
//!
//! Its *feeder* waits in the send's group. When the endpoint runs out of pieces or the send ends,
//! the feeder is delivered as an event, packs outside the lock, and is parked again.

use super::Engine;
use super::hub::{Event, Hub, Waiter};
use super::lane::Carrier;
use super::pieces::{Packer, Supply};
use super::send::{Class, Delivery};
use crate::raw::Request;
use ucs::{Result, slab::Id};

/// Up to this length, a datatype may be in a buffer whole at either end. A longer one would leave
/// the caches, and have malloc fetch new pages.
pub const MAX_BUFFERED: usize = 1 << 20;

/// How long the piece at `offset` of a longer one is. Two first pieces fit a ring, and one repays a
/// socket's calls. They grow, or MPICH would take quadratic time: it seeks through an indexed type
/// from its start for each.
pub fn piece_at(offset: usize, is_on_network: bool) -> usize {
    (offset / 128).next_power_of_two().max(if is_on_network { 512 << 10 } else { 128 << 10 })
}

pub struct Feeder {
    /// Dropping it runs the caller's code, which only [`finish`](Self::finish) may do.
    packer: Option<Box<dyn Packer + Send>>,
    pub supply: Supply,
    packed: usize,
    is_on_network: bool,
}

impl Feeder {
    /// Runs the caller's code, unless no more is wanted.
    pub fn pack(&mut self) -> Result<Option<Vec<u8>>> {
        let packer = self.packer.as_mut().filter(|_| self.supply.is_wanted());
        let wanted = piece_at(self.packed, self.is_on_network);
        let piece = packer.map(|packer| packer.pack(wanted)).transpose()?;
        self.packed += piece.as_ref().map_or(0, Vec::len);
        Ok(piece)
    }

    pub fn has_more(&self) -> bool {
        self.packer.as_ref().is_some_and(|packer| packer.left() > 0)
    }

    /// Runs the caller's code.
    pub fn finish(&mut self) {
        self.packer = None;
    }
}

impl Drop for Feeder {
    fn drop(&mut self) {
        self.packer.iter_mut().for_each(|packer| packer.abandon());
    }
}

impl Engine {
    /// Whether a send would be eager over the endpoint's transport, or over any while it has none.
    pub fn may_be_eager(&mut self, endpoint: Id, len: usize, delivery: Delivery) -> bool {
        let is_eager = |carrier: &Carrier| carrier.thresholds.is_eager(len, delivery);
        match self.state.link(endpoint).and_then(|(link, _)| link.lane) {
            Some(route) => is_eager(&self.carriers[route.transport]),
            None => self.carriers.iter().any(is_eager),
        }
    }

    /// Offers a tagged message of which nothing has been packed. Unless it fails, it takes `packer`.
    pub fn begin_feeding(
        &mut self,
        endpoint: Id,
        (class, tag): (Class, u64),
        packer: &mut Option<Box<dyn Packer + Send>>,
        request: Request,
    ) -> Result<()> {
        let message = (class, tag, packer.as_ref().map_or(0, |packer| packer.left()));
        let supply = self.begin_packing(endpoint, message, Delivery::Rendezvous, request)?;
        let feeder = Feeder { packer: packer.take(), supply, packed: 0, is_on_network: false };
        let unparked = self.park(Box::new(feeder));
        self.state.hub.events.extend(unparked.map(Event::Feed));
        Ok(())
    }

    /// Keeps a feeder until it has more to do, or gives it back if its send has ended.
    pub fn park(&mut self, feeder: Box<Feeder>) -> Option<Box<Feeder>> {
        let group = self.state.hub.groups.get_mut(feeder.supply.group);
        let Some(group) = group.filter(|group| group.left > 1) else { return Some(feeder) };
        group.feeder = Some(feeder);
        None
    }
}

impl Hub {
    /// Whether `waiter`'s message is packed only once it is [woken](Self::wake_feeder).
    pub fn has_feeder(&self, waiter: Waiter) -> bool {
        let Waiter::Group(id) = waiter else { return false };
        self.groups.get(id).is_some_and(|group| group.feeder.is_some())
    }

    /// Has the next piece of `waiter`'s message packed. False if that is on its way anyhow.
    pub fn wake_feeder(&mut self, waiter: Waiter, is_on_network: bool) -> bool {
        let Waiter::Group(id) = waiter else { return false };
        let Some(mut feeder) = self.groups.get_mut(id).and_then(|group| group.feeder.take()) else {
            return false;
        };
        feeder.is_on_network = is_on_network;
        self.events.push_back(Event::Feed(feeder));
        true
    }
}
