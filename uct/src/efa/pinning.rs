//! Registering the user's buffers for one transfer, through the cache and outside the lock.

use super::libfabric::{Device, Region, Usage};
use crate::Services;
use parking_lot::Mutex;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use ucs::rcache::Cache;
use ucs::{Result, Span};

const USAGES: usize = 4;

/// A device, and the registrations that its workers share.
pub struct Registrar {
    /// One for each [`Usage`], so that no region allows more than it must.
    caches: [Cache<Region>; USAGES],
    pub device: Arc<Device>,
}

/// A registration that may still be under way.
pub struct Pinning(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// Locked while the memory is being registered, so that it is not given back meanwhile.
    abandoned: Mutex<bool>,
    region: OnceLock<Result<Arc<Region>>>,
}

impl Registrar {
    /// The caches together keep at most `max_bytes` pinned.
    pub fn new(device: Arc<Device>, max_bytes: usize) -> Arc<Self> {
        Arc::new(Self { caches: std::array::from_fn(|_| Cache::new(max_bytes / USAGES)), device })
    }

    /// Registers `memory`. Where that is slow, give the `services` to do it through.
    ///
    /// # Safety
    /// `memory` must be valid for `usage` until the result is dropped.
    pub unsafe fn pin(
        self: &Arc<Self>,
        memory: Span<'static>,
        usage: Usage,
        services: Option<&Arc<Services>>,
    ) -> Pinning {
        let ready = |region| Pinning(Arc::new(Shared { region, ..Shared::default() }));
        let Some(services) = services else {
            // SAFETY: the caller's promise.
            return ready(unsafe { self.device.register(memory, usage) }.map(Arc::new).into());
        };
        let range = memory.as_ptr().addr()..memory.as_ptr().addr() + memory.len();
        if let Some(hit) = self.caches[usage as usize].lookup(range.clone()) {
            return ready(Ok(hit).into());
        }
        let (registrar, shared) = (self.clone(), Arc::<Shared>::default());
        let pinning = Pinning(shared.clone());
        services.run_unlocked(move || {
            // SAFETY: the pages hold `memory`, and the cache forgets them when they are unmapped.
            let register = |pages: Range<usize>| unsafe {
                let pages = Span::new(memory.as_ptr().with_addr(pages.start), pages.len());
                registrar.device.register(pages, usage)
            };
            let abandoned = shared.abandoned.lock();
            if !*abandoned {
                let cache = &registrar.caches[usage as usize];
                let _ = shared.region.set(cache.acquire(range, register, || true));
            }
        });
        pinning
    }

    /// Unpins memory that has been unmapped.
    pub fn tidy(self: &Arc<Self>, services: &Arc<Services>) {
        if self.caches.iter().any(Cache::has_garbage) {
            let registrar = self.clone();
            services.run_unlocked(move || registrar.caches.iter().for_each(Cache::collect));
        }
    }
}

impl Pinning {
    pub fn region(&self) -> Poll<Result<&Region>> {
        match self.0.region.get() {
            Some(outcome) => Poll::Ready(outcome.as_deref().map_err(Clone::clone)),
            None => Poll::Pending,
        }
    }
}

impl Drop for Pinning {
    fn drop(&mut self) {
        *self.0.abandoned.lock() = true;
    }
}
