//! The registrations of the user's buffers.

use super::device::{Device, Region, Rights};
use crate::Services;
use crate::pin::Pinner;
use parking_lot::Mutex;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::task::Poll;
use ucs::Result;
use ucs::fork::Generation;
use ucs::rcache::Cache;

pub type Pin = crate::pin::Pin<Region>;

/// They all count against one limit, the process's on locked memory.
static ALL: Mutex<Vec<(Generation, Weak<Memory>)>> = Mutex::new(Vec::new());

/// Makes a slow call that locks memory. If it fails, every cache makes room and it tries again.
pub fn making_room<T>(call: impl Fn() -> Result<T>) -> Result<T> {
    call().or_else(|_| {
        let all = ALL.lock().clone();
        let ours = all.iter().filter(|(generation, _)| generation.is_current());
        for memory in ours.filter_map(|(_, memory)| memory.upgrade()) {
            memory.sources.clear();
            memory.targets.clear();
        }
        call()
    })
}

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

impl Memory {
    pub fn new(device: Arc<dyn Device>, max_cached: usize) -> Arc<Self> {
        let [sources, targets] = [max_cached / 2; 2].map(Cache::new);
        let (memory, mut all) = (Arc::new(Self { device, sources, targets }), ALL.lock());
        all.retain(|(_, memory)| memory.strong_count() > 0);
        all.push((Generation::current(), Arc::downgrade(&memory)));
        memory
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
