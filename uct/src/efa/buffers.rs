//! Packet buffers, registered where the provider demands it.

use super::libfabric::{Device, Region, Usage};
use std::sync::Arc;
use ucs::pool::Chunk;
use ucs::{Result, SpanMut};

/// How many are allocated and registered at a time.
const GROWTH: usize = 128;

/// A buffer that has been taken from [`Buffers`].
#[derive(Debug)]
pub struct Buffer {
    pub bytes: SpanMut<'static>,
    block: usize,
}

struct Block {
    // Deregistered before it is freed.
    region: Option<Region>,
    _memory: Chunk,
}

// SAFETY: a block owns its memory, and never looks inside it.
unsafe impl Send for Block {}

/// A pool that grows, so that packets stuck on their way to one peer never hold up another.
pub struct Buffers {
    free: Vec<Buffer>,
    blocks: Vec<Block>,
    size: usize,
    register_with: Option<Arc<Device>>,
}

impl Buffers {
    pub fn new(size: usize, register_with: Option<Arc<Device>>) -> Self {
        Self { free: Vec::new(), blocks: Vec::new(), size, register_with }
    }

    /// The warmest free buffer. It is valid for as long as the pool is.
    #[inline]
    pub fn take(&mut self) -> Result<Buffer> {
        loop {
            match self.free.pop() {
                Some(buffer) => return Ok(buffer),
                None => self.grow()?,
            }
        }
    }

    #[inline]
    pub fn put(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    #[inline]
    pub fn region(&self, buffer: &Buffer) -> Option<&Region> {
        self.blocks[buffer.block].region.as_ref()
    }

    /// Adds a block of free buffers.
    #[cold]
    pub fn grow(&mut self) -> Result<()> {
        // The extra line keeps the headers out of each other's cache sets.
        let stride = self.size.next_multiple_of(64) + 64;
        let memory = Chunk::new(stride * GROWTH, 1)?;
        let start = memory.blocks().next().expect("a chunk has a block").as_ptr();
        // SAFETY: the block keeps the memory for longer than its region and its buffers.
        let (all, region) = unsafe {
            let all = SpanMut::new(start, stride * GROWTH);
            let device = self.register_with.as_ref();
            (all, device.map(|device| device.register(all.as_span(), Usage::Local)).transpose()?)
        };
        let block = self.blocks.len();
        let buffer = |index| Buffer { bytes: all.skip(index * stride).take(self.size), block };
        self.free.extend((0..GROWTH).rev().map(buffer));
        self.blocks.push(Block { region, _memory: memory });
        Ok(())
    }
}
