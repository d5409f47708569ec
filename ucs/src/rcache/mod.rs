//! The registration cache. It keeps a registration only while something reports unmaps: the
//! program, through [`report_unmap`], or else userfaultfd.

mod mappings;
mod pools;
mod program;
mod unmaps;
mod userfault;

use crate::Result;
use parking_lot::Mutex;
pub use pools::Pool;
use pools::Window;
pub use program::{Check, doubt_external_reports, munmap_is_reported, set_external_reports};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
pub use unmaps::report_unmap;
use userfault::Monitor;

/// Devices have room for a limited number of regions.
const MAX_REGIONS: usize = 16 << 10;
/// The least recently used of so many makes room.
const CANDIDATES: usize = 32;

/// Registrations of type `R`, by address. One ends when its last `Arc` is dropped.
pub struct Cache<R> {
    max_bytes: usize,
    regions: Mutex<Regions<R>>,
    /// Held while garbage is dropped, so that whoever makes room returns only once there is some.
    collecting: Mutex<()>,
}

struct Regions<R> {
    /// None contains another, so they are sorted by their ends too.
    by_start: BTreeMap<usize, Region<R>>,
    bytes: usize,
    uses: u64,
    /// The address from which the next candidates are taken.
    hand: usize,
    unmaps: unmaps::Reader,
    /// Ending a registration is slow, so lookups leave it for [`Cache::collect`].
    garbage: Vec<Arc<R>>,
}

struct Region<R> {
    end: usize,
    last_use: u64,
    registration: Arc<R>,
}

impl<R> Cache<R> {
    /// A cache that keeps up to `max_bytes` registered.
    pub fn new(max_bytes: usize) -> Self {
        let (by_start, unmaps) = (BTreeMap::new(), unmaps::Reader::new());
        let regions = Regions { by_start, bytes: 0, uses: 0, hand: 0, unmaps, garbage: Vec::new() };
        Self { max_bytes, regions: Mutex::new(regions), collecting: Mutex::new(()) }
    }

    /// A registration that covers `range`. Quick enough to call under a worker's lock.
    pub fn lookup(&self, range: Range<usize>) -> Option<Arc<R>> {
        if !Monitor::is_settled() {
            return None;
        }
        let regions = &mut *self.regions.lock();
        regions.forget_unmapped();
        let (_, region) = regions.by_start.range_mut(..=range.start).next_back()?;
        regions.uses += 1;
        (region.end >= range.end).then(|| {
            region.last_use = regions.uses;
            region.registration.clone()
        })
    }

    /// Like [`lookup`](Self::lookup), but on a miss calls `register` with the pages of `range`,
    /// which must stay mapped for as long as `is_wanted` holds. Within a [`Pool`] it asks for more.
    pub fn acquire(
        &self,
        range: Range<usize>,
        register: impl Fn(Range<usize>) -> Result<R>,
        is_wanted: impl FnOnce() -> bool,
    ) -> Result<Arc<R>> {
        if let Some(hit) = self.lookup(range.clone()) {
            return Ok(hit);
        }
        self.collect();
        let (pages, doubts) = (pages_of(range), program::doubts());
        let is_sound = || is_wanted() && program::doubts() == doubts;
        if let Some(mut window) = Window::around(&pages)
            && window.pages.len() <= self.max_bytes / 8
            && !window.is_disturbed()
        {
            let wide = window.pages.clone();
            if let Some(Ok(registration)) = is_watched(&wide).then(|| register(wide.clone())) {
                return Ok(self.keep(wide, registration, || is_sound() && !window.is_disturbed()));
            }
            window.give_up();
        }
        let may_keep = pages.len() <= self.max_bytes && is_watched(&pages);
        let registration = register(pages.clone())?;
        Ok(self.keep(pages, registration, || may_keep && is_sound()))
    }

    fn keep(
        &self,
        pages: Range<usize>,
        registration: R,
        is_sound: impl FnOnce() -> bool,
    ) -> Arc<R> {
        let (registration, mut regions) = (Arc::new(registration), self.regions.lock());
        // In this order, no report that is passed over can be about these pages.
        regions.forget_unmapped();
        if is_sound() {
            regions.insert(pages, registration.clone(), self.max_bytes);
        }
        drop(regions);
        self.collect();
        registration
    }

    /// Whether it keeps no memory registered.
    pub fn is_empty(&self) -> bool {
        let regions = self.regions.lock();
        regions.by_start.is_empty() && regions.garbage.is_empty()
    }

    /// Whether [`collect`](Self::collect) has work to do.
    pub fn has_garbage(&self) -> bool {
        let mut regions = self.regions.lock();
        regions.forget_unmapped();
        !regions.garbage.is_empty()
    }

    /// Ends the registrations of memory that is gone. Slow.
    pub fn collect(&self) {
        let _turn = self.collecting.lock();
        let garbage = std::mem::take(&mut self.regions.lock().garbage);
        drop(garbage);
    }

    /// Ends every registration that is not in use. Slow.
    pub fn clear(&self) {
        self.regions.lock().forget(0..usize::MAX);
        self.collect();
    }
}

/// Whether anything would report unmaps, as far as can be told without memory to watch.
pub fn hears_of_unmaps() -> bool {
    program::has_promised() || Monitor::is_possible()
}

fn pages_of(bytes: Range<usize>) -> Range<usize> {
    let page = rustix::param::page_size();
    bytes.start / page * page..bytes.end.next_multiple_of(page)
}

/// Whether whoever unmaps `pages` will be heard of.
fn is_watched(pages: &Range<usize>) -> bool {
    program::reports_unmaps() || Monitor::get().is_some_and(|monitor| monitor.watch(pages))
}

impl<R> Regions<R> {
    fn insert(&mut self, pages: Range<usize>, registration: Arc<R>, max_bytes: usize) {
        let before = self.by_start.range(..=pages.start).next_back();
        if before.is_some_and(|(_, region)| region.end >= pages.end) {
            return;
        }
        while let Some((&start, region)) = self.by_start.range(pages.start..).next()
            && region.end <= pages.end
        {
            self.remove(start);
        }
        while (self.by_start.len() >= MAX_REGIONS || self.bytes + pages.len() > max_bytes)
            && let Some(victim) = self.next_victim()
        {
            self.remove(victim);
        }
        self.uses += 1;
        self.bytes += pages.len();
        let region = Region { end: pages.end, last_use: self.uses, registration };
        self.by_start.insert(pages.start, region);
    }

    fn next_victim(&mut self) -> Option<usize> {
        let all = self.by_start.range(self.hand..).chain(self.by_start.range(..self.hand));
        let candidates = all.take(CANDIDATES).inspect(|(start, _)| self.hand = *start + 1);
        candidates.min_by_key(|(_, region)| region.last_use).map(|(&start, _)| start)
    }

    fn forget_unmapped(&mut self) {
        while let Some(unmapped) = self.unmaps.next() {
            self.forget(unmapped);
        }
    }

    fn forget(&mut self, range: Range<usize>) {
        while let Some((&start, region)) = self.by_start.range(..range.end).next_back()
            && region.end > range.start
        {
            self.remove(start);
        }
    }

    fn remove(&mut self, start: usize) {
        if let Some(region) = self.by_start.remove(&start) {
            self.bytes -= region.end - start;
            self.garbage.push(region.registration);
        }
    }
}
