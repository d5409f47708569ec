//! A context's regions, and each worker's private view of them.
//!
//! Workers resolve remote addresses through their own cache, so they share no lock while they
//! serve. Unmapping takes the region out of the table and then out of each cache, under that
//! worker's lock, which also waits out any access in progress.

use super::key::Description;
use super::{Bounds, range};
use crate::raw::Context;
use foldhash::HashMap;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst, fence};
use ucs::rcache::Pool;
use ucs::segment::Pages;
use ucs::{Result, SpanMut, error, log};
use uct::{Access, Registration, SharedMemory};

#[derive(Clone, Copy)]
struct View {
    bytes: SpanMut<'static>,
    bounds: Bounds,
}

/// Each region by its id, with whether any worker has cached it.
#[derive(Clone, Default)]
pub struct Regions(Arc<Mutex<HashMap<u64, (View, bool)>>>);

pub struct RegionCache {
    all: Regions,
    cached: HashMap<u64, View>,
    /// The one of those that was last used.
    recent: Option<(u64, View)>,
}

impl RegionCache {
    pub fn new(all: Regions) -> Self {
        Self { all, cached: HashMap::default(), recent: None }
    }

    /// The bytes that a peer names. They are good until the worker's lock is released.
    #[inline(always)]
    pub fn resolve(
        &mut self,
        region: u64,
        address: u64,
        len: usize,
        needed: Access,
    ) -> Result<SpanMut<'static>> {
        let view = match self.recent {
            Some((recent, view)) if recent == region => view,
            _ => self.look_up(region, address, len)?,
        };
        Ok(view.bytes.skip(view.bounds.check(address, len, needed)?).take(len))
    }

    #[inline(never)]
    fn look_up(&mut self, region: u64, address: u64, len: usize) -> Result<View> {
        let view = match self.cached.get(&region) {
            Some(view) => *view,
            None => self.fetch(region, address, len)?,
        };
        self.recent = Some((region, view));
        Ok(view)
    }

    #[cold]
    fn fetch(&mut self, region: u64, address: u64, len: usize) -> Result<View> {
        let mut all = self.all.0.lock();
        let (view, is_cached) = all.get_mut(&region).ok_or_else(|| {
            let asked = range(address, len as u64);
            error!(
                InvalidKey,
                "cannot access {asked}: the key's region has been unmapped, or is another process's"
            )
        })?;
        *is_cached = true;
        self.cached.insert(region, *view);
        Ok(*view)
    }

    pub fn evict(&mut self, region: u64) {
        self.cached.remove(&region);
        self.recent = None;
    }
}

/// Memory that peers can access until this is dropped.
pub struct Region {
    id: u64,
    /// For peers to read: the id's complement, which nothing else holds, until the region ends.
    witness: Box<AtomicU64>,
    view: View,
    _pool: Option<Pool>,
    // Dropped in this order: devices let go of the memory before it is freed.
    registrations: Vec<(u8, Box<dyn Registration>)>,
    shared: Option<(u8, Box<dyn SharedMemory>)>,
    _private: Option<Pages>,
    context: Arc<Context>,
}

impl Region {
    /// Maps the caller's memory.
    ///
    /// # Safety
    /// `bytes` must stay valid until the region is dropped. They need be writable only if
    /// `access` says so.
    pub unsafe fn map(
        context: &Arc<Context>,
        bytes: SpanMut<'static>,
        access: Access,
    ) -> Result<Self> {
        ucs::headroom::claim("another region", 512, context.regions.0.lock().len())?;
        let mut registrations = Vec::new();
        for (kind, domain) in context.domains().filter(|_| !bytes.is_empty()) {
            // SAFETY: the registration is dropped with the region.
            match unsafe { domain.register(bytes, access) } {
                Ok(registration) => registrations.extend(registration.map(|it| (kind.id, it))),
                Err(why) => log!(Info, "{} will reach a region by messages: {why}", kind.name()),
            }
        }
        let bounds = Bounds { address: bytes.as_ptr() as u64, len: bytes.len() as u64, access };
        let (id, view) = (ucs::random()?, View { bytes, bounds });
        context.regions.0.lock().insert(id, (view, false));
        let (witness, start) = (Box::new(AtomicU64::new(!id)), bytes.as_ptr().addr());
        Ok(Self {
            id,
            witness,
            view,
            _pool: (!registrations.is_empty()).then(|| Pool::new(start..start + bytes.len())),
            registrations,
            shared: None,
            _private: None,
            context: context.clone(),
        })
    }

    /// Allocates zeroed memory, which peers on this host can map if shm is in use.
    ///
    /// # Safety
    /// With `at`, whatever is mapped there is replaced.
    pub unsafe fn allocate(
        context: &Arc<Context>,
        len: usize,
        at: Option<*mut u8>,
        access: Access,
    ) -> Result<Self> {
        let wanted = context.domains().filter(|_| len > 0);
        let shared = wanted.into_iter().find_map(|(kind, domain)| {
            // SAFETY: the caller's promise.
            match unsafe { domain.allocate(len, at) } {
                Ok(memory) => Some((kind.id, memory?)),
                Err(why) => {
                    log!(Info, "peers will reach a region by messages: {why}");
                    None
                }
            }
        });
        // SAFETY: the caller's promise.
        let private = (shared.is_none() && len > 0)
            .then(|| unsafe { Pages::map(len, at, None) })
            .transpose()?;
        let bytes =
            shared.as_ref().map(|(_, it)| it.bytes()).or(private.as_ref().map(Pages::bytes));
        // SAFETY: the memory moves into the region, and so lasts as long.
        let mut region = unsafe {
            let nothing = SpanMut::new(at.unwrap_or_default(), 0);
            Self::map(context, bytes.unwrap_or(nothing).take(len).detach(), access)?
        };
        (region.shared, region._private) = (shared, private);
        Ok(region)
    }

    /// The memory.
    pub fn bytes(&self) -> SpanMut<'_> {
        self.view.bytes
    }

    /// The key that lets peers access it.
    pub fn pack_key(&self) -> Vec<u8> {
        let device_atomics =
            self.context.settings().values().nic_atomics && !self.registrations.is_empty();
        let description = Description {
            owner: self.context.number,
            region: self.id,
            host: self.context.host,
            bounds: self.view.bounds,
            device_atomics,
            witness: self.witness.as_ptr() as u64,
        };
        let shared = self.shared.iter().map(|(id, memory)| (*id, memory.key()));
        description.pack(shared.chain(self.registrations.iter().map(|(id, it)| (*id, it.key()))))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // Volatile, since no thread of this process reads it before it is freed.
        // SAFETY: the word is ours.
        unsafe { self.witness.as_ptr().write_volatile(0) };
        fence(SeqCst);
        if !self.context.generation.is_current() {
            return std::mem::forget(std::mem::take(&mut self.registrations));
        }
        self.context.domains().for_each(|(_, domain)| domain.note_unmap(!self.id));
        let removed = self.context.regions.0.lock().remove(&self.id);
        if let Some((_, true)) = removed {
            self.context.workers().for_each(|worker| worker.evict(self.id));
        }
    }
}
