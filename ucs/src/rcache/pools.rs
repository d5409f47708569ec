//! Regions that a device has pinned already. Programs transfer many slices of those, so a miss in
//! one registers a *window* around its pages.
//!
//! The region's own registration would not do. Its key may let peers write, and ends with it.

use super::unmaps::Reader;
use crate::fork::PerProcess;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const LEAST_WINDOW: usize = 4 << 20;
/// They must all fit a cache.
const MOST_WINDOWS: usize = super::MAX_REGIONS / 4;
/// A pool is not found behind more than so many others that begin within it.
const MOST_NESTED: usize = 16;

/// A pool's start, and a number of its own.
type Key = (usize, u64);

/// Each with its end, and the reports of unmaps from its beginning on.
static POOLS: PerProcess<BTreeMap<Key, (usize, Reader)>> = PerProcess::new();

/// While it lasts, the caches take these pages to be resident and in use for transfers.
pub struct Pool(Key);

impl Pool {
    /// Declares the pages of `bytes`.
    pub fn new(bytes: Range<usize>) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let pages = super::pages_of(bytes);
        let key = (pages.start, COUNT.fetch_add(1, Relaxed));
        POOLS.lock().insert(key, (pages.end, Reader::new()));
        Self(key)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        POOLS.lock().remove(&self.0);
    }
}

pub(super) struct Window {
    pub pages: Range<usize>,
    pool: Key,
    unmaps: Reader,
}

impl Window {
    /// `None` unless it would be more than `pages`.
    pub fn around(pages: &Range<usize>) -> Option<Self> {
        let pools = POOLS.lock();
        let mut nearest = pools.range(..=(pages.start, u64::MAX)).rev().take(MOST_NESTED);
        let (&pool, (end, unmaps)) = nearest.find(|(_, (end, _))| *end >= pages.end)?;
        let size = ((end - pool.0) / MOST_WINDOWS).next_power_of_two().max(LEAST_WINDOW);
        let wide =
            pool.0.max(pages.start / size * size)..pages.end.next_multiple_of(size).min(*end);
        // An unmap is reported before it happens, so a recent one may be yet to.
        (wide != *pages).then(|| Self { pages: wide, pool, unmaps: unmaps.latest() })
    }

    /// Whether any of it has been unmapped, lately or since the last call. Nobody vouches for the
    /// pages that the transfer does not use.
    pub fn is_disturbed(&mut self) -> bool {
        self.unmaps.any(|gone| gone.start < self.pages.end && self.pages.start < gone.end)
    }

    /// It cannot be watched or registered, so this pool gets no more.
    pub fn give_up(self) {
        POOLS.lock().remove(&self.pool);
    }
}
