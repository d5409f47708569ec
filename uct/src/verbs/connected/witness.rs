//! How a reader over `dc` learns that what it has read was still on offer.
//!
//! Halting a queue pair of `rc` stops its peer's reads. A DC target serves every peer, and a cached
//! key outlives its exposure, so a read may find a buffer that has been given up and reused. Each
//! is therefore followed by a read of a count, which the owner raises before it gives one up.

use crate::verbs::device::{Device, Far, Region, Rights};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use ucs::slab::Id;
use ucs::{Result, error};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Connections that share a count only make each other's reads fall back to messages.
const COUNTS: usize = 1024;

/// It has its page to itself, since peers can read all of that.
#[repr(C, align(4096))]
struct Counts([AtomicU32; COUNTS]);

pub struct Witnesses {
    /// Dropped first, so that the device lets go of the counts before they are freed.
    region: Region,
    counts: Box<Counts>,
}

/// Where a count is, and what it must still be. It follows the region's key in an exposure's.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Witness {
    address: U64,
    key: U32,
    count: U32,
}

impl Witnesses {
    pub fn new(device: &dyn Device) -> Result<Self> {
        let counts = Box::new(Counts([const { AtomicU32::new(0) }; COUNTS]));
        let bytes = counts.0.as_ptr_range();
        let region = device.register(bytes.start as usize..bytes.end as usize, Rights::Source)?;
        Ok(Self { region, counts })
    }

    pub fn of(&self, peer: Id) -> Witness {
        let count = &self.counts.0[peer.index() % COUNTS];
        Witness {
            address: (count.as_ptr() as u64).into(),
            key: self.region.remote_key.into(),
            count: u32::from_le(count.load(SeqCst)).into(),
        }
    }

    /// Voids all that is exposed to `peer`.
    pub fn revoke(&self, peer: Id) {
        self.counts.0[peer.index() % COUNTS].fetch_add(1, SeqCst);
    }
}

impl Witness {
    pub const LEN: usize = size_of::<AtomicU32>();

    pub fn place(self) -> Far {
        Far { address: self.address.get(), key: self.key.get() }
    }

    pub fn judge(self, read: Option<[u8; Self::LEN]>) -> Result<u64> {
        match read == Some(self.count.to_bytes()) {
            true => Ok(0),
            false => Err(error!(Cancelled, "the sender has given up a buffer that it had offered")),
        }
    }
}
