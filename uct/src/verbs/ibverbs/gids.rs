//! A port's table of GIDs, in which an entry may move.
//!
//! When an interface loses its address, the kernel keeps that entry's place for as long as a route or
//! a queue pair refers to it. So the same address comes back at another index.

use super::Owned;
use super::ports::Candidate;
use super::preference::Gid;
use rdma_sys::*;
use std::net::Ipv6Addr;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use ucs::{Result, error};

#[derive(Clone)]
pub struct Table {
    pub port: Candidate,
    pub len: usize,
}

impl Table {
    pub fn get(&self, context: &Owned<ibv_context>, index: u8) -> Option<Gid> {
        let mut gid = ibv_gid { raw: [0; 16] };
        // SAFETY: the context is open, and every GID is 16 bytes.
        let bytes = unsafe {
            let status = ibv_query_gid(context.raw(), self.port.number, index.into(), &mut gid);
            (status == 0).then_some(gid.raw)
        };
        Some(self.port.gid(index, bytes.filter(|bytes| bytes[8..] != [0; 8])?))
    }

    pub fn entries(&self, context: &Owned<ibv_context>) -> impl Iterator<Item = Gid> {
        (0..=u8::MAX).take(self.len).filter_map(|index| self.get(context, index))
    }
}

/// The GID that a port sends from.
pub struct Source {
    table: Table,
    pub gid: Gid,
    traits: Option<[String; 2]>,
    last_index: AtomicU8,
}

impl Source {
    pub fn new(table: Table, gid: Gid) -> Self {
        Self { traits: table.port.gid_traits(gid.index), table, gid, last_index: gid.index.into() }
    }

    pub fn last_index(&self) -> u8 {
        self.last_index.load(Relaxed)
    }

    /// Where it stands now.
    pub fn index(&self, context: &Owned<ibv_context>) -> Result<u8> {
        let is_alike = |gid: &Gid| gid.bytes == self.gid.bytes;
        let traits = |gid: &Gid| self.table.port.gid_traits(gid.index);
        let may_be_it =
            |gid: &Gid| traits(gid).zip(self.traits.as_ref()).is_none_or(|(now, was)| now == *was);
        let unmoved = self.table.get(context, self.last_index()).filter(is_alike).filter(may_be_it);
        let moved =
            || self.table.entries(context).filter(is_alike).find(|it| traits(it) == self.traits);
        let found = unmoved.or_else(moved).ok_or_else(|| {
            let (port, address) =
                (self.table.port.name(), Ipv6Addr::from(self.gid.bytes).to_canonical());
            error!(
                Unreachable,
                "{port} no longer has the address {address}; restore it, or open a new context"
            )
        })?;
        self.last_index.store(found.index, Relaxed);
        Ok(found.index)
    }
}
