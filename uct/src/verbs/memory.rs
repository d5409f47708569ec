//! Registering the user's buffers, through the cache and outside the worker's lock.

use super::device::{Device, Region, Rights};
use crate::Services;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use ucs::rcache::Cache;
use ucs::{Result, Span};

/// The registrations of one device.
pub struct Memory {
    device: Arc<dyn Device>,
    /// Apart, because a source may be read-only, and a target should not be open to peers.
    sources: Cache<Region>,
    targets: Cache<Region>,
}

/// A buffer's registration.
pub enum Pin {
    Cached(Arc<Region>),
    Ordered(Arc<OnceLock<Result<Arc<Region>>>>),
}

impl Pin {
    pub fn region(&self) -> Poll<Result<&Region>> {
        match self {
            Self::Cached(region) => Poll::Ready(Ok(region)),
            Self::Ordered(order) => match order.get() {
                Some(result) => Poll::Ready(result.as_deref().map_err(Clone::clone)),
                None => Poll::Pending,
            },
        }
    }
}

impl Memory {
    pub fn new(device: Arc<dyn Device>, max_cached: usize) -> Self {
        Self { device, sources: Cache::new(max_cached / 2), targets: Cache::new(max_cached / 2) }
    }

    fn cache(&self, rights: Rights) -> &Cache<Region> {
        if rights == Rights::Source { &self.sources } else { &self.targets }
    }

    /// Slow. If it fails, what is cached makes room and it tries again.
    pub fn register(&self, bytes: Range<usize>, rights: Rights) -> Result<Region> {
        self.device.register(bytes.clone(), rights).or_else(|_| {
            self.sources.clear();
            self.targets.clear();
            self.device.register(bytes, rights)
        })
    }

    /// If the pin is pending, `service` is called when it no longer is.
    pub fn pin(
        self: &Arc<Self>,
        buffer: Span<'_>,
        rights: Rights,
        services: &Arc<Services>,
    ) -> Pin {
        let bytes = buffer.as_ptr() as usize..buffer.as_ptr() as usize + buffer.len();
        if let Some(region) = self.cache(rights).lookup(bytes.clone()) {
            return Pin::Cached(region);
        }
        let (order, memory) = (Arc::new(OnceLock::new()), self.clone());
        let pin = Pin::Ordered(order.clone());
        services.run_unlocked(move || {
            let register = |pages| memory.register(pages, rights);
            let is_wanted = || Arc::strong_count(&order) > 1;
            order.get_or_init(|| memory.cache(rights).acquire(bytes, register, is_wanted));
        });
        pin
    }

    pub fn unpin(self: &Arc<Self>, pin: Pin, services: &Arc<Services>) {
        let is_last = match &pin {
            Pin::Cached(region) => Arc::strong_count(region) == 1,
            Pin::Ordered(order) => {
                matches!(order.get(), Some(Ok(it)) if Arc::strong_count(it) == 1)
            }
        };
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
