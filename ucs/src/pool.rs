//! A pool of equal blocks at stable addresses.

use crate::{Result, error};
use std::alloc::{self, Layout};
use std::ptr::NonNull;

/// Where in a free block the next free one is named. Unlike a stack beside the blocks, that lets the
/// processor know early where a return will store, so the loads that follow need not wait for it.
pub const LINK: usize = 8;

type Link = Option<NonNull<u8>>;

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
        let stride = size
            .max(LINK + size_of::<Link>())
            .checked_next_multiple_of(64)
            .ok_or_else(exhausted)?;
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

/// Blocks that keep their contents between uses, but for the word at [`LINK`]. The warmest is reused first.
#[derive(Default)]
pub struct Pool {
    free: Link,
    chunks: Vec<Chunk>,
}

// SAFETY: the pool owns its chunks and touches only the free blocks.
unsafe impl Send for Pool {}

impl Pool {
    /// A free block, or `None` if the pool must [`grow`](Self::grow).
    #[inline(always)]
    pub fn take(&mut self) -> Option<NonNull<u8>> {
        // SAFETY: `put` has written the link of every free block.
        self.free.inspect(|block| self.free = unsafe { block.add(LINK).cast().read() })
    }

    /// Returns a block.
    ///
    /// # Safety
    /// It must have been taken from this pool, and not be returned twice.
    #[inline(always)]
    pub unsafe fn put(&mut self, block: NonNull<u8>) {
        // SAFETY: the block is ours again, and has room for the link.
        unsafe { block.add(LINK).cast().write(self.free.replace(block)) };
    }

    /// Adds the blocks of `chunk`.
    pub fn grow(&mut self, chunk: Chunk) {
        // SAFETY: they are new, and the pool keeps them from here on.
        chunk.blocks().rev().for_each(|block| unsafe { self.put(block) });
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
