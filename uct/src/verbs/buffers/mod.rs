//! Registered buffers.

mod pool;
mod receives;
mod supply;

pub use pool::Pool;
pub use receives::{RECEIVE, Receives};

use super::device::{Device, Region, Rights, Segment};
use crate::pin::making_room;
use memmap2::{Advice, MmapOptions, MmapRaw};
use std::ops::Range;
use ucs::{OsContext, Result, SpanMut};

/// Buffers of one size, in one region.
pub struct Chunk {
    /// Dropped first, so that the device lets go of the memory before it is unmapped.
    region: Region,
    memory: MmapRaw,
    size: usize,
}

impl Chunk {
    fn new(device: &dyn Device, size: usize, count: usize) -> Result<Self> {
        let size = size.next_multiple_of(64);
        let memory = MmapOptions::new().len(size * count).map_anon();
        let memory = MmapRaw::from(memory.context("allocate RDMA buffers")?);
        // Before Linux 5.12, a fork leaves the device writing to the child's copy.
        memory.advise(Advice::DontFork).context("keep RDMA buffers from forked children")?;
        let bytes = memory.as_ptr() as usize..memory.as_ptr() as usize + memory.len();
        if let Some(node) = device.port().numa_node {
            ucs::topology::prefer_node(bytes.clone(), node);
        }
        let region = making_room(|| device.register(bytes.clone(), Rights::Local))?;
        Ok(Self { region, memory, size })
    }

    fn addresses(&self) -> Range<u64> {
        let start = self.memory.as_ptr() as u64;
        start..start + self.memory.len() as u64
    }

    fn buffers(&self) -> impl Iterator<Item = Buffer> {
        self.addresses().step_by(self.size).map(|address| {
            Buffer(Segment { address, len: self.size as u32, key: self.region.local_key })
        })
    }
}

/// One buffer of a [`Pool`], which must outlive it.
#[derive(Debug)]
pub struct Buffer(Segment);

impl Buffer {
    #[inline]
    pub fn bytes(&self) -> SpanMut<'_> {
        // SAFETY: the chunk outlives its buffers.
        unsafe { SpanMut::new(self.0.address as *mut u8, self.0.len as usize) }
    }

    /// Its first `len` bytes.
    #[inline]
    pub fn segment(&self, len: usize) -> Segment {
        Segment { len: self.0.len.min(len as u32), ..self.0 }
    }
}

/// What a pool, or a set of receives, has until its transport meets a peer. The device pins it.
/// It must do alone if the rest is refused, so it holds more than `rc` reserves, and as many
/// receives as are posted again together: 8 of `rc`'s, or 16 of `ud`'s.
pub const IDLE: usize = 80 << 10;

/// How many of `count` buffers of `size` bytes to begin with.
pub fn while_idle(size: usize, count: usize) -> usize {
    count.min(IDLE / size)
}
