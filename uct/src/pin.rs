//! The registration of a user's buffer for one transfer, which is made outside the worker's lock.

use crate::Services;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};
use ucs::fork::PerProcess;
use ucs::rcache::Cache;
use ucs::{Result, Span};

/// Registrations that are kept only for speed.
trait Caches: Send + Sync {
    /// Ends those that are not in use. Slow.
    fn clear(&self);
}

impl<P: Pinner> Caches for P {
    fn clear(&self) {
        self.caches().iter().for_each(Cache::clear);
    }
}

/// Memory that the program has freed stays pinned, and counts against its cgroup, at most this long.
const TIDY_PERIOD: Duration = Duration::from_secs(1);

/// They all count against one limit, the process's on locked memory.
static ALL: PerProcess<Vec<Weak<dyn Caches>>> = PerProcess::new();

/// Puts its caches among those that [make room](making_room).
pub fn enrol<P: Pinner>(pinner: P) -> Arc<P> {
    let (pinner, mut all) = (Arc::new(pinner), ALL.lock());
    all.retain(|earlier| earlier.strong_count() > 0);
    all.push(Arc::downgrade(&pinner) as _);
    pinner
}

/// Makes a slow call that locks memory. If it fails, every cache is cleared and it tries again.
pub fn making_room<T>(call: impl Fn() -> Result<T>) -> Result<T> {
    call().or_else(|_| {
        let all = ALL.lock().clone();
        all.iter().filter_map(Weak::upgrade).for_each(|caches| caches.clear());
        call()
    })
}

/// A device that registers memory, and caches what it has registered.
pub trait Pinner: Send + Sync + 'static {
    type Region: Send + Sync;
    /// What a region allows.
    type Usage: Copy + Send;

    fn caches(&self) -> &[Cache<Self::Region>];

    fn cache(&self, usage: Self::Usage) -> &Cache<Self::Region>;

    /// Slow, and it [makes room](making_room). The pages may have been unmapped, if the pin has
    /// been dropped.
    fn register(&self, pages: Range<usize>, usage: Self::Usage) -> Result<Self::Region>;

    /// If the pin is pending, the transport's `service` is called when it no longer is.
    fn pin(
        self: &Arc<Self>,
        buffer: Span<'_>,
        usage: Self::Usage,
        services: &Arc<Services>,
    ) -> Pin<Self::Region> {
        let bytes = buffer.as_ptr() as usize..buffer.as_ptr() as usize + buffer.len();
        if let Some(region) = self.cache(usage).lookup(bytes.clone()) {
            return Pin::Cached(region);
        }
        let (order, pinner) = (Arc::new(OnceLock::new()), self.clone());
        let pin = Pin::Ordered(order.clone());
        services.run_unlocked(move || {
            let register = |pages| pinner.register(pages, usage);
            let is_wanted = || Arc::strong_count(&order) > 1;
            if is_wanted() {
                order.get_or_init(|| pinner.cache(usage).acquire(bytes, register, is_wanted));
            }
        });
        pin
    }

    /// Unpins memory that has been unmapped. It is for the transport's `service`, which it asks
    /// for again while anything is cached.
    fn tidy(self: &Arc<Self>, now: Instant, services: &Arc<Services>) {
        if self.caches().iter().any(Cache::has_garbage) {
            let pinner = self.clone();
            services.run_unlocked(move || pinner.caches().iter().for_each(Cache::collect));
        }
        if !self.caches().iter().all(Cache::is_empty) {
            services.service_by(now + TIDY_PERIOD);
        }
    }
}

/// A registration that may still be under way.
pub enum Pin<R> {
    Cached(Arc<R>),
    Ordered(Arc<OnceLock<Result<Arc<R>>>>),
}

impl<R> Pin<R> {
    pub fn region(&self) -> Poll<Result<&Arc<R>>> {
        match self {
            Self::Cached(region) => Poll::Ready(Ok(region)),
            Self::Ordered(order) => match order.get() {
                Some(result) => Poll::Ready(result.as_ref().map_err(Clone::clone)),
                None => Poll::Pending,
            },
        }
    }

    /// Drops it. Ending a registration is slow, so that happens outside the lock.
    pub fn release(self, services: &Arc<Services>)
    where
        R: Send + Sync + 'static,
    {
        if matches!(self.region(), Poll::Ready(Ok(it)) if Arc::strong_count(it) == 1) {
            services.run_unlocked(move || drop(self));
        }
    }
}
