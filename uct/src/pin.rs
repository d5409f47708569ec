//! The registration of a user's buffer for one transfer, which is made outside the worker's lock.

use crate::Services;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use ucs::rcache::Cache;
use ucs::{Result, Span};

/// A device that registers memory, and caches what it has registered.
pub trait Pinner: Send + Sync + 'static {
    type Region: Send + Sync;
    /// What a region allows.
    type Usage: Copy + Send;

    fn cache(&self, usage: Self::Usage) -> &Cache<Self::Region>;

    /// Slow. The pages may have been unmapped, if the pin has been dropped.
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
}
