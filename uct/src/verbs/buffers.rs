//! Registered buffers: a pool to send from, and sets that are kept posted to receive into.

use super::device::{BATCH, Device, Receive, Region, Rights, Segment};
use super::jobs::Jobs;
use crate::Services;
use memmap2::{Advice, MmapOptions, MmapRaw};
use std::sync::Arc;
use ucs::{OsContext, Result, Span, SpanMut, log};

/// Buffers of one size, in one region.
struct Chunk {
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
        Ok(Self { region: device.register(bytes, Rights::Local)?, memory, size })
    }

    fn buffers(&self) -> impl Iterator<Item = Buffer> {
        (0..self.memory.len() / self.size).map(|index| self.buffer(index))
    }

    fn buffer(&self, index: usize) -> Buffer {
        assert!((index + 1) * self.size <= self.memory.len());
        let address = (self.memory.as_ptr() as usize + index * self.size) as u64;
        Buffer(Segment { address, len: self.size as u32, key: self.region.local_key })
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

/// Beyond this many bytes, a pool grows only for peers that hold none of it.
const PLENTY: usize = 16 << 20;

/// Buffers to send from. It grows when it runs out, so a silent peer cannot starve the rest.
pub struct Pool {
    free: Vec<Buffer>,
    chunks: Vec<Chunk>,
    per_chunk: usize,
    device: Arc<dyn Device>,
    growth: Jobs<Result<Chunk>>,
    may_grow: bool,
}

impl Pool {
    pub fn new(
        device: &Arc<dyn Device>,
        services: &Arc<Services>,
        size: usize,
        count: usize,
    ) -> Result<Self> {
        let chunk = Chunk::new(&**device, size, count)?;
        Ok(Self {
            free: chunk.buffers().collect(),
            chunks: vec![chunk],
            per_chunk: count,
            device: device.clone(),
            growth: Jobs::new(services),
            may_grow: true,
        })
    }

    /// Whether `count` are free. If not, more are ordered.
    #[inline]
    pub fn reserve(&mut self, count: usize, holds_none: bool) -> bool {
        if self.free.len() < count
            && (holds_none || self.chunks.len() * self.chunks[0].memory.len() < PLENTY)
            && std::mem::take(&mut self.may_grow)
        {
            let (device, size, count) = (self.device.clone(), self.chunks[0].size, self.per_chunk);
            self.growth.run(move || Chunk::new(&*device, size, count));
        }
        self.free.len() >= count
    }

    #[inline]
    pub fn take(&mut self) -> Option<Buffer> {
        self.reserve(1, true);
        self.free.pop()
    }

    /// A free buffer, for what the device copies while it is posted.
    #[inline]
    pub fn peek(&self) -> Option<&Buffer> {
        self.free.last()
    }

    #[inline]
    pub fn put(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    #[inline]
    pub fn is_half_used(&self) -> bool {
        2 * self.free.len() < self.chunks.len() * self.per_chunk
    }

    /// Takes delivery of what was ordered, and says whether anything came.
    pub fn restock(&mut self) -> bool {
        match self.growth.take_finished().pop() {
            Some(Ok(chunk)) => {
                self.free.extend(chunk.buffers());
                self.chunks.push(chunk);
                self.may_grow = true;
                return true;
            }
            Some(Err(why)) => log!(Warn, "RDMA sends will wait for buffers: {why}"),
            None => {}
        }
        false
    }
}

/// Marks the id of a receive. The low 16 bits are then the number of its buffer.
pub const RECEIVE: u64 = 1 << 63;

/// Buffers for one receive queue.
pub struct Receives {
    chunk: Chunk,
    unposted: Vec<Receive>,
}

impl Receives {
    pub fn new(device: &dyn Device, size: usize, count: usize) -> Result<Self> {
        Ok(Self { chunk: Chunk::new(device, size, count)?, unposted: Vec::with_capacity(count) })
    }

    /// Takes every buffer to be unposted. `tag` goes into their ids, above the low 16 bits.
    pub fn reset(&mut self, tag: u64) {
        let receive =
            |(buffer, index): (Buffer, u64)| Receive { id: RECEIVE | tag | index, into: buffer.0 };
        self.unposted = self.chunk.buffers().zip(0..).map(receive).collect();
    }

    /// What a completed receive holds.
    ///
    /// # Safety
    /// The span is valid until the next [`refill`](Self::refill), or the drop of `self`.
    #[inline]
    pub unsafe fn consume(&mut self, id: u64, len: u32) -> Span<'static> {
        let buffer = self.chunk.buffer(usize::from(id as u16));
        self.unposted.push(Receive { id, into: buffer.0 });
        // SAFETY: the caller's promise.
        unsafe { buffer.bytes().as_span().take(len as usize).detach() }
    }

    /// Posts the consumed buffers again, once there are `at_least` of them.
    #[inline]
    pub fn refill(
        &mut self,
        at_least: usize,
        post: impl Fn(&[Receive]) -> Result<()>,
    ) -> Result<()> {
        if self.unposted.len() < at_least { Ok(()) } else { self.post(post) }
    }

    #[inline(never)]
    fn post(&mut self, post: impl Fn(&[Receive]) -> Result<()>) -> Result<()> {
        let posted = self.unposted.chunks(BATCH).try_for_each(post);
        self.unposted.clear();
        posted
    }
}
