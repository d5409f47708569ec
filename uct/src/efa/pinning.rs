//! The registrations of the user's buffers.

use super::libfabric::{Device, Region, Usage};
use crate::pin::{self, Pinner};
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use ucs::rcache::Cache;
use ucs::{Result, Span};

pub type Pin = crate::pin::Pin<Region>;

const USAGES: usize = 4;

/// A device, and the registrations that its workers share.
pub struct Registrar {
    /// One for each [`Usage`], so that no region allows more than it must.
    caches: [Cache<Region>; USAGES],
    pub device: Arc<Device>,
}

impl Pinner for Registrar {
    type Region = Region;
    type Usage = Usage;

    fn caches(&self) -> &[Cache<Region>] {
        &self.caches
    }

    fn cache(&self, usage: Usage) -> &Cache<Region> {
        &self.caches[usage as usize]
    }

    fn register(&self, pages: Range<usize>, usage: Usage) -> Result<Region> {
        let start = std::ptr::with_exposed_provenance(pages.start);
        // SAFETY: registering touches no byte, and a region is used only through a pin of
        // memory that is still there, since the cache forgets what is unmapped.
        unsafe { self.device.register(Span::new(start, pages.len()), usage) }
    }
}

impl Registrar {
    /// The caches together keep at most `max_bytes` pinned.
    pub fn new(device: Arc<Device>, max_bytes: usize) -> Arc<Self> {
        pin::enrol(Self { caches: std::array::from_fn(|_| Cache::new(max_bytes / USAGES)), device })
    }

    /// Registers `memory` here and now, for a provider that pins nothing.
    ///
    /// # Safety
    /// `memory` must be valid for `usage` until the result is dropped.
    pub unsafe fn pin_at_once(&self, memory: Span<'static>, usage: Usage) -> Pin {
        // SAFETY: the caller's promise.
        let region = unsafe { self.device.register(memory, usage) };
        Pin::Ordered(Arc::new(OnceLock::from(region.map(Arc::new))))
    }
}
