//! The registrations of the user's buffers.

use super::device::{Device, Region, Rights};
use crate::pin::{self, Pinner, making_room};
use std::ops::Range;
use std::sync::Arc;
use ucs::Result;
use ucs::rcache::Cache;

pub type Pin = crate::pin::Pin<Region>;

/// The registrations of one device.
pub struct Memory {
    device: Arc<dyn Device>,
    /// Of targets and of sources: a source may be read-only, and a target should not be open to peers.
    caches: [Cache<Region>; 2],
}

impl Pinner for Memory {
    type Region = Region;
    type Usage = Rights;

    fn caches(&self) -> &[Cache<Region>] {
        &self.caches
    }

    fn cache(&self, rights: Rights) -> &Cache<Region> {
        &self.caches[usize::from(rights == Rights::Source)]
    }

    fn register(&self, bytes: Range<usize>, rights: Rights) -> Result<Region> {
        making_room(|| self.device.register(bytes.clone(), rights))
    }
}

impl Memory {
    pub fn new(device: Arc<dyn Device>, max_cached: usize) -> Arc<Self> {
        pin::enrol(Self { device, caches: [max_cached / 2; 2].map(Cache::new) })
    }
}
