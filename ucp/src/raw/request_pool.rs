//! A worker's pool of requests.

use super::Request;
use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ptr::NonNull;
use ucs::lock::AdaptiveLock;
use ucs::pool::{Chunk, Pool};
use ucs::{Result, headroom};

const CHUNK: usize = 64;
/// About what the engine keeps for a pending request.
const QUEUED: usize = 256;

/// The client's bytes in each pooled request. They keep their contents between uses.
#[derive(Clone, Copy, Default)]
pub struct ClientArea {
    /// How many there are.
    pub size: usize,
    /// Runs once on each, before its first use.
    pub init: Option<unsafe extern "C" fn(*mut c_void)>,
    /// Runs once on each, when the worker ends.
    pub cleanup: Option<unsafe extern "C" fn(*mut c_void)>,
}

/// The async thread never touches requests, so only a shared worker's pool needs a lock.
pub struct RequestPool {
    pool: UnsafeCell<Pool>,
    lock: Option<AdaptiveLock<()>>,
    area: ClientArea,
}

// SAFETY: without the lock, the worker's creator has promised that calls do not overlap.
unsafe impl Sync for RequestPool {}

impl RequestPool {
    pub fn new(area: ClientArea, is_shared: bool) -> Self {
        Self {
            pool: UnsafeCell::default(),
            lock: is_shared.then(|| AdaptiveLock::biased(())),
            area,
        }
    }

    #[inline(always)]
    fn with<T>(&self, change: impl FnOnce(&mut Pool) -> T) -> T {
        // SAFETY: only the claimant locks it in another way.
        let _guard = self.lock.as_ref().map(|lock| unsafe { lock.claim() });
        // SAFETY: calls do not overlap, and no `change` re-enters.
        change(unsafe { &mut *self.pool.get() })
    }

    /// The handle of a free request.
    #[inline(always)]
    pub fn take(&self) -> Result<NonNull<u8>> {
        loop {
            match self.with(Pool::take) {
                Some(block) => return Ok(handle_in(block)),
                None => self.grow()?,
            }
        }
    }

    /// Like [`take`](Self::take), but only if that needs no allocation.
    ///
    /// # Safety
    /// The worker must not be shared, or else the pool locked.
    #[inline(always)]
    pub unsafe fn take_alone(&self) -> Option<NonNull<u8>> {
        // SAFETY: calls do not overlap.
        unsafe { &mut *self.pool.get() }.take().map(handle_in)
    }

    /// The same for a shared worker, if that needs no waiting either.
    #[inline(always)]
    pub fn take_as_claimant(&self) -> Option<NonNull<u8>> {
        let lock = self.lock.as_ref().filter(|lock| lock.is_claimant())?;
        // SAFETY: this is the claimant, and then it has the lock.
        unsafe {
            let _guard = lock.glance()?;
            self.take_alone()
        }
    }

    /// # Safety
    /// `handle` must come from [`take`](Self::take), and be used no more.
    #[inline(always)]
    pub unsafe fn put(&self, handle: NonNull<u8>) {
        // SAFETY: the caller's promise.
        self.with(|pool| unsafe { pool.put(handle.sub(Request::OFFSET)) });
    }

    /// # Safety
    /// As for [`put`](Self::put), and the worker must not be shared.
    #[inline(always)]
    pub unsafe fn put_alone(&self, handle: NonNull<u8>) {
        // SAFETY: calls do not overlap.
        unsafe { (*self.pool.get()).put(handle.sub(Request::OFFSET)) }
    }

    #[cold]
    fn grow(&self) -> Result<()> {
        let size = Request::OFFSET.saturating_add(self.area.size);
        let chunks = self.with(|pool| pool.chunks());
        headroom::claim(
            "more requests",
            size.saturating_add(QUEUED).saturating_mul(CHUNK),
            chunks,
        )?;
        let chunk = Chunk::new(size, CHUNK)?;
        if let Some(init) = self.area.init {
            // SAFETY: the client's function, on an area of the size that it asked for.
            chunk.blocks().for_each(|block| unsafe { init(handle_in(block).as_ptr().cast()) });
        }
        self.with(|pool| pool.grow(chunk));
        Ok(())
    }

    /// Ends every request and frees the pool.
    ///
    /// # Safety
    /// No request may be used again, by the client or by the engine.
    pub unsafe fn dismantle(&self) {
        let pool = self.with(std::mem::take);
        for handle in pool.blocks().map(handle_in) {
            // SAFETY: the caller's promise.
            unsafe {
                Request::from_handle(handle).dismantle();
                self.area.cleanup.into_iter().for_each(|cleanup| cleanup(handle.as_ptr().cast()));
            }
        }
    }
}

#[inline(always)]
fn handle_in(block: NonNull<u8>) -> NonNull<u8> {
    // SAFETY: every block is at least this long.
    unsafe { block.add(Request::OFFSET) }
}
