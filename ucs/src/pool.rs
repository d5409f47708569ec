//! A pool of equal blocks at stable addresses.

use crate::{Result, error};
use std::alloc::{self, Layout};
use std::ptr::NonNull;

/// A run of zeroed blocks, allocated apart from its [`Pool`] so that they can be prepared
/// while the pool is unlocked.
pub struct Chunk {
    start: NonNull<u8>,
    layout: Layout,
    stride: usize,
}

impl Chunk {
    /// Allocates `count` blocks of `size` bytes, each starting a cache line.
    pub fn new(size: usize, count: usize) -> Result<Self> {
        let exhausted = || error!(OutOfMemory, "cannot allocate {count} blocks of {size} bytes");
        let stride = size.max(1).checked_next_multiple_of(64).ok_or_else(exhausted)?;
        let layout = Layout::from_size_align(stride.saturating_mul(count.max(1)), 64)
            .map_err(|_| exhausted())?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(exhausted)?;
        Ok(Self { start, layout, stride })
    }

    /// The start of each block.
    pub fn blocks(&self) -> impl DoubleEndedIterator<Item = NonNull<u8>> {
        // SAFETY: every offset lies within the allocation.
        (0..self.layout.size()).step_by(self.stride).map(|at| unsafe { self.start.add(at) })
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: allocated in `new` with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}

/// Blocks that keep their contents between uses. The warmest is reused first.
#[derive(Default)]
pub struct Pool {
    free: Vec<NonNull<u8>>,
    chunks: Vec<Chunk>,
    blocks: usize,
}

// SAFETY: the pool owns its chunks and never looks inside a block.
unsafe impl Send for Pool {}

impl Pool {
    /// A free block, or `None` if the pool must [`grow`](Self::grow).
    #[inline(always)]
    pub fn take(&mut self) -> Option<NonNull<u8>> {
        self.free.pop()
    }

    /// Returns a block that was taken from this pool.
    #[inline(always)]
    pub fn put(&mut self, block: NonNull<u8>) {
        // There is room for every block, and saying so keeps the allocator off this path.
        if self.free.len() < self.free.capacity() {
            self.free.push(block);
        }
    }

    /// Adds the blocks of `chunk`.
    pub fn grow(&mut self, chunk: Chunk) {
        self.blocks += chunk.blocks().count();
        self.free.reserve(self.blocks - self.free.len());
        self.free.extend(chunk.blocks().rev());
        self.chunks.push(chunk);
    }

    /// How many chunks it has grown by.
    pub fn chunks(&self) -> usize {
        self.chunks.len()
    }

    /// Every block, free or not.
    pub fn blocks(&self) -> impl Iterator<Item = NonNull<u8>> {
        self.chunks.iter().flat_map(Chunk::blocks)
    }
}
