//! The table of endpoints.
//!
//! The nth endpoint that one worker creates to another pairs with the other's nth endpoint back,
//! and the two share a connection. If the peer's comes first, ours begins as a passive one, which
//! the application takes over when it creates its own.

use super::hub::{Event, Hub};
use super::link::Link;
use super::pairings::Pairings;
use super::wireup::Wireup;
use super::withholding::Withheld;
use crate::address::{Address, Trimmed};
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use std::hash::BuildHasher;
use ucs::slab::{Id, Slab};
use ucs::{Error, Result, error, headroom};
use uct::Caller;

/// Set in the pairing of endpoints that met through a listener. The rest of it is random.
pub const CLIENT_SERVER: u64 = 1 << 63;

/// Set in the pairing of a worker's endpoint to itself that is not its own peer. Its peer is the
/// one whose pairing differs in the lowest bit.
pub const TWIN: u64 = 1 << 62;

/// All that an unused endpoint has. It owns no other block, whose cost would depend on the address.
pub struct Endpoint {
    /// Made on first use.
    pub link: Option<Box<Link>>,
    /// The peer's worker, and the pairing.
    pub peer: Caller,
    /// The peer's address, if we may dial it.
    pub address: Option<Trimmed>,
    /// Whether the application has created it, and not yet closed it.
    pub is_created: bool,
    /// Whether the application wants an event when it fails.
    pub is_watched: bool,
}

impl Endpoint {
    pub fn address(&self) -> Option<Address> {
        self.address.map(|trimmed| trimmed.restore(self.peer.worker))
    }
}

pub struct State {
    pub endpoints: Slab<Endpoint>,
    pub hub: Hub,
    pub worker: u64,
    /// The slots of the endpoints that a caller can still pair with, by their `peer`. A map would
    /// keep that twice, and every unused endpoint is here.
    pairs: HashTable<u32>,
    hasher: RandomState,
    pub pairings: Pairings,
    pub withheld: Withheld,
    /// The worker is ending, and takes no more messages or callers.
    pub is_ending: bool,
    /// Whether to log the failures that only a status code would otherwise tell of.
    pub logs_failures: bool,
}

/// How an endpoint is created.
#[derive(Clone, Copy, Default)]
pub struct Opening {
    /// Endpoints to the worker itself are each other's peers, two by two, and not their own.
    pub avoids_loopback: bool,
    /// It starts to connect without waiting for its first use.
    pub is_prompt: bool,
}

fn claim_link() -> Result<()> {
    headroom::claim("another connection", 4 * size_of::<Link>(), 0)
}

#[cold]
pub fn gone() -> Error {
    error!(Disconnected, "the endpoint is closed")
}

impl State {
    pub fn new(worker: u64, hub: Hub, logs_failures: bool) -> Self {
        let (endpoints, pairs, hasher, pairings, withheld, is_ending) = Default::default();
        Self { endpoints, hub, worker, pairs, hasher, pairings, withheld, is_ending, logs_failures }
    }

    #[inline(always)]
    pub fn link(&mut self, id: Id) -> Option<(&mut Link, &mut Hub)> {
        Some((self.endpoints.get_mut(id)?.link.as_deref_mut()?, &mut self.hub))
    }

    /// An endpoint that nobody has created or used.
    pub fn insert(&mut self, peer: Caller) -> Id {
        let endpoint =
            Endpoint { link: None, peer, address: None, is_created: false, is_watched: false };
        self.pairings.note_inserted(peer);
        self.endpoints.insert(endpoint)
    }

    /// The endpoint that a call from `peer` is for.
    pub fn paired(&self, peer: Caller) -> Option<Id> {
        let is_for_peer = |&slot: &u32| peer_in(&self.endpoints, slot) == Some(peer);
        let slot = self.pairs.find(self.hasher.hash_one(Some(peer)), is_for_peer)?;
        self.endpoints.id_at(*slot as usize)
    }

    /// Makes `id` the endpoint that its peer's calls are for.
    pub fn pair(&mut self, id: Id) {
        let earlier = self.endpoints.get(id).and_then(|endpoint| self.paired(endpoint.peer));
        earlier.into_iter().for_each(|earlier| self.unpair(earlier));
        let hash = |&slot: &u32| self.hasher.hash_one(peer_in(&self.endpoints, slot));
        let slot = id.index() as u32;
        self.pairs.insert_unique(hash(&slot), slot, hash);
    }

    pub fn find_or_insert(&mut self, peer: Caller) -> Id {
        self.paired(peer).unwrap_or_else(|| {
            let id = self.insert(peer);
            self.pair(id);
            id
        })
    }

    /// Creates an endpoint, without any I/O. A failure takes no place in the order of pairing.
    pub fn create(&mut self, address: &Address, opening: Opening) -> Result<Id> {
        headroom::claim("another endpoint", 256, self.endpoints.len())?;
        if opening.is_prompt {
            claim_link()?;
        }
        let is_twin = address.worker_id() == self.worker && opening.avoids_loopback;
        let peer = self.pairings.next(address.worker_id(), is_twin);
        let mut id = self.find_or_insert(peer);
        // A passive endpoint that is following its peer out is good only for its unread stream.
        if let Some((link, hub)) = self.link(id)
            && link.closing.is_ending()
            && (link.closing.heard_done || link.stream.bytes.is_empty())
        {
            let unread = std::mem::take(&mut link.stream.bytes);
            link.schedule(hub);
            self.unpair(id);
            id = self.find_or_insert(peer);
            if !unread.is_empty()
                && let Ok((link, hub)) = self.activate(id)
            {
                link.inherit_stream(hub, unread);
            }
        }
        if opening.is_prompt {
            self.activate(id)?;
        }
        if let Some(endpoint) = self.endpoints.get_mut(id) {
            endpoint.address = Some(address.trimmed());
            // Whoever watched it as a passive one may have heard of its failure already.
            (endpoint.is_created, endpoint.is_watched) = (true, false);
        }
        Ok(id)
    }

    /// Asks for an event when the endpoint fails, or now if it has.
    pub fn watch(&mut self, id: Id) {
        let has_failed = self.endpoints.get_mut(id).is_none_or(|endpoint| {
            let is_over = endpoint.link.as_ref().is_some_and(|link| link.closing.is_over);
            !std::mem::replace(&mut endpoint.is_watched, true) && is_over
        });
        if has_failed {
            self.hub.events.push_back(Event::EndpointFailed(id));
        }
    }

    /// The endpoint's link, which starts to connect if this is its first use.
    pub fn activate(&mut self, id: Id) -> Result<(&mut Link, &mut Hub)> {
        let peer = self.endpoints.get(id).ok_or_else(gone)?.peer;
        // The lower id chooses between crossed connections. A server's client is its only caller.
        let chooses = match peer.pairing & (CLIENT_SERVER | TWIN) {
            0 => self.worker <= peer.worker,
            TWIN => peer.pairing.is_multiple_of(2),
            _ => self.paired(peer) == Some(id),
        };
        let (endpoint, hub) = (self.endpoints.get_mut(id).ok_or_else(gone)?, &mut self.hub);
        if endpoint.link.is_none() && endpoint.is_created {
            claim_link()?;
        }
        let link = endpoint.link.get_or_insert_with(|| {
            let mut link =
                Box::new(Link::new(id, hub.budget.open_account(id), Wireup::new(chooses)));
            link.schedule(hub);
            link.start_timer(hub);
            link
        });
        Ok((link, hub))
    }

    /// Makes a new endpoint the application's, and activates it. If that fails, it is removed.
    pub fn start_created(&mut self, id: Id) -> Result<()> {
        self.endpoints.get_mut(id).ok_or_else(gone)?.is_created = true;
        self.activate(id).map(drop).inspect_err(|_| self.remove(id))
    }

    /// Like [`State::activate`], for starting an operation.
    pub fn usable(&mut self, id: Id) -> Result<(&mut Link, &mut Hub)> {
        let (link, hub) = self.activate(id)?;
        match &link.closing.failure {
            Some(failure) => Err(failure.clone()),
            None if link.closing.is_released => Err(gone()),
            None => Ok((link, hub)),
        }
    }

    /// Frees an endpoint, and now and then the entries that freed ones have left in lists.
    pub fn remove(&mut self, id: Id) {
        self.unpair(id);
        let (endpoints, hub) = (&mut self.endpoints, &mut self.hub);
        endpoints.remove(id).into_iter().for_each(|it| self.pairings.note_removed(it.peer));
        let (most, exists) = (2 * endpoints.len() + 16, |&id: &Id| endpoints.get(id).is_some());
        for list in [&mut hub.unsettled, &mut hub.set_aside, &mut hub.reliant] {
            if list.len() > most {
                list.retain(exists);
            }
        }
        if hub.readable.len() > most {
            hub.readable.retain(exists);
        }
    }

    /// Lets the next caller with this endpoint's pairing have a new one.
    pub fn unpair(&mut self, id: Id) {
        let Some(endpoint) = self.endpoints.get(id) else { return };
        let hash = self.hasher.hash_one(Some(endpoint.peer));
        if let Ok(entry) = self.pairs.find_entry(hash, |&slot| slot as usize == id.index()) {
            entry.remove();
            if endpoint.link.as_deref().is_some_and(Link::may_have_failed_unnoticed)
                && self.pairings.was_created(endpoint.peer)
            {
                self.pairings.note_failed(endpoint.peer);
            }
        }
    }
}

fn peer_in(endpoints: &Slab<Endpoint>, slot: u32) -> Option<Caller> {
    Some(endpoints.get(endpoints.id_at(slot as usize)?)?.peer)
}
