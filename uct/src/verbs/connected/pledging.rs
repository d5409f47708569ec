//! The keys of exposures. Over `dc` they carry a [pledge](crate::pledge), and over `rc` they may
//! offer [paths](super::paths).

use crate::Conn;
use crate::pin::making_room;
use crate::pledge::{Pledge, Pledges};
use crate::verbs::device::{Device, Far, Region, Rights};
use ucs::Result;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The length of a region's key, with which every key begins.
pub const REGION_KEY: usize = size_of::<U32>();

pub type Key = [u8; REGION_KEY + size_of::<Pledged>()];

/// What follows the region's key: a count's place, and its pledge.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Pledged {
    address: U64,
    key: U32,
    pub pledge: Pledge,
}

impl Pledged {
    pub fn count(&self) -> Far {
        Far { address: self.address.get(), key: self.key.get() }
    }
}

pub struct Pledging {
    /// Dropped first, so that the device lets go of the pledges before they are freed.
    region: Region,
    pub pledges: Pledges,
}

impl Pledging {
    pub fn new(device: &dyn Device) -> Result<Self> {
        let pledges = Pledges::new()?;
        let (start, len) = (pledges.bytes().as_ptr() as usize, pledges.bytes().len());
        let region = making_room(|| device.register(start..start + len, Rights::Source))?;
        Ok(Self { region, pledges })
    }
}

/// Writes the key for exposing `region` to `conn`, and returns the part that is used.
pub fn write_key<'a>(
    key: &'a mut Key,
    region: &Region,
    conn: Conn,
    pledging: Option<&Pledging>,
    paths: u8,
) -> &'a [u8] {
    key[..REGION_KEY].copy_from_slice(&region.remote_key.to_le_bytes());
    let Some(Pledging { region, pledges }) = pledging else {
        key[REGION_KEY] = paths;
        return &key[..REGION_KEY + usize::from(paths > 1)];
    };
    let (address, pledge) = pledges.give(conn);
    let pledged = Pledged { address: address.into(), key: region.remote_key.into(), pledge };
    key[REGION_KEY..].copy_from_slice(pledged.as_bytes());
    key
}
