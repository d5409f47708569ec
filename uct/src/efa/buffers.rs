//! Packet buffers, registered where the provider demands it.

use super::libfabric::{Device, Region, Usage};
use std::sync::Arc;
use ucs::segment::Pages;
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
    _memory: Pages,
}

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
    fn grow(&mut self) -> Result<()> {
        // The extra line keeps the headers out of each other's cache sets.
        let stride = self.size.next_multiple_of(64) + 64;
        // SAFETY: no address is asked for. The block keeps the memory for longer than its region
        // and its buffers.
        let (memory, all, region) = unsafe {
            let memory = Pages::map(stride * GROWTH, None, None)?;
            let all = memory.bytes().detach();
            let device = self.register_with.as_ref();
            let region = device.map(|device| device.register(all.as_span(), Usage::Local));
            (memory, all, region.transpose()?)
        };
        let block = self.blocks.len();
        let buffer = |index| Buffer { bytes: all.skip(index * stride).take(self.size), block };
        self.free.extend((0..GROWTH).rev().map(buffer));
        self.blocks.push(Block { region, _memory: memory });
        Ok(())
    }
}
