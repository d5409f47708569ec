//! The keys of exposures, each of which carries a [pledge](crate::pledge).

use super::libfabric::{Device, KEY_LEN, Region, Usage, locate};
use super::port::Place;
use super::wire::Pledged;
use crate::pledge::{Pledge, Pledges};
use crate::{Conn, Registration, Remote};
use std::sync::Arc;
use ucs::Result;
use zerocopy::{FromBytes, IntoBytes};

pub struct Pledging {
    /// Closed before the pledges are freed.
    region: Region,
    pub pledges: Pledges,
    /// The key that was last asked for.
    key: [u8; KEY_LEN + size_of::<Pledged>()],
}

impl Pledging {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let pledges = Pledges::new()?;
        // SAFETY: the pledges outlive their region.
        let region = unsafe { device.register(pledges.bytes().detach(), Usage::RemoteRead) }?;
        Ok(Self { region, pledges, key: [0; _] })
    }

    /// The key for exposing the region that has `region_key` to `conn`.
    pub fn key(&mut self, conn: Conn, region_key: &[u8]) -> Result<&[u8]> {
        let (address, pledge) = self.pledges.give(conn);
        let place = locate(Remote { address, base: address, key: self.region.key() })?;
        let pledged = Pledged { offset: place.offset.into(), key: place.key.into(), pledge };
        self.key[..KEY_LEN].copy_from_slice(region_key);
        self.key[KEY_LEN..].copy_from_slice(pledged.as_bytes());
        Ok(&self.key)
    }
}

/// How the provider addresses `remote` and, if that is an exposure, the count of its pledge.
pub fn locate_with_pledge(remote: Remote<'_>) -> Result<(Place, Option<(Place, Pledge)>)> {
    let (key, rest) = remote.key.split_at(remote.key.len().min(KEY_LEN));
    let pledged = Pledged::read_from_bytes(rest).ok();
    let count = pledged.map(|it| (Place { offset: it.offset.get(), key: it.key.get() }, it.pledge));
    Ok((locate(Remote { key, ..remote })?, count))
}
