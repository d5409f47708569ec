//! The registrations of the user's buffers.

use super::device::{Device, Region, Rights};
use crate::Services;
use crate::pin::{self, Caches, Pinner, making_room};
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;
use ucs::Result;
use ucs::rcache::Cache;

pub type Pin = crate::pin::Pin<Region>;

/// The registrations of one device.
pub struct Memory {
    device: Arc<dyn Device>,
    /// Apart, because a source may be read-only, and a target should not be open to peers.
    sources: Cache<Region>,
    targets: Cache<Region>,
}

impl Pinner for Memory {
    type Region = Region;
    type Usage = Rights;

    fn cache(&self, rights: Rights) -> &Cache<Region> {
        if rights == Rights::Source { &self.sources } else { &self.targets }
    }

    fn register(&self, bytes: Range<usize>, rights: Rights) -> Result<Region> {
        making_room(|| self.device.register(bytes.clone(), rights))
    }
}

impl Caches for Memory {
    fn clear(&self) {
        self.sources.clear();
        self.targets.clear();
    }
}

impl Memory {
    pub fn new(device: Arc<dyn Device>, max_cached: usize) -> Arc<Self> {
        let [sources, targets] = [max_cached / 2; 2].map(Cache::new);
        pin::enrol(Self { device, sources, targets })
    }

    /// Drops a pin. Ending a registration is slow, so that happens outside the lock.
    pub fn unpin(self: &Arc<Self>, pin: Pin, services: &Arc<Services>) {
        let is_last = matches!(pin.region(), Poll::Ready(Ok(it)) if Arc::strong_count(it) == 1);
        let last = is_last.then_some(pin);
        if is_last || self.sources.has_garbage() || self.targets.has_garbage() {
            let memory = self.clone();
            services.run_unlocked(move || {
                drop(last);
                memory.sources.collect();
                memory.targets.collect();
            });
        }
    }
}
