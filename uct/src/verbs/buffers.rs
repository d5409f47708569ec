//! Registered buffers: a pool to send from, and sets that are kept posted to receive into.

use super::device::{BATCH, Device, Receive, Region, Rights, Segment};
use super::jobs::Jobs;
use super::supply::Supply;
use crate::Services;
use crate::pin::making_room;
use memmap2::{Advice, MmapOptions, MmapRaw};
use std::sync::Arc;
use ucs::{Error, OsContext, Result, Span, SpanMut};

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

    fn buffers(&self) -> impl Iterator<Item = Buffer> {
        (0..self.memory.len() / self.size).map(|index| {
            let address = (self.memory.as_ptr() as usize + index * self.size) as u64;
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

/// Beyond this many bytes, a pool grows only for peers that hold none of it.
const PLENTY: usize = 16 << 20;

/// Buffers to send from. It grows when it runs out, so a silent peer cannot starve the rest.
pub struct Pool {
    free: Vec<Buffer>,
    chunks: Vec<Chunk>,
    total: usize,
    per_chunk: usize,
    device: Arc<dyn Device>,
    growth: Jobs<Result<Chunk>>,
    supply: Supply,
}

impl Pool {
    /// It has `first` buffers, and grows by `count`.
    pub fn new(
        device: &Arc<dyn Device>,
        services: &Arc<Services>,
        size: usize,
        [first, count]: [usize; 2],
    ) -> Result<Self> {
        let chunk = Chunk::new(&**device, size, first)?;
        Ok(Self {
            free: chunk.buffers().collect(),
            chunks: vec![chunk],
            total: first,
            per_chunk: count,
            device: device.clone(),
            growth: Jobs::new(services),
            supply: Supply::default(),
        })
    }

    /// The same, and one more buffer that is the caller's for as long as the pool lives.
    pub fn with_spare(
        device: &Arc<dyn Device>,
        services: &Arc<Services>,
        size: usize,
        [first, count]: [usize; 2],
    ) -> Result<(Self, Buffer)> {
        let mut pool = Self::new(device, services, size, [first + 1, count])?;
        pool.total = first;
        let spare = pool.free.remove(first);
        Ok((pool, spare))
    }

    /// Whether `count` are free. If not, more are ordered.
    #[inline]
    pub fn reserve(&mut self, count: usize, holds_none: bool) -> bool {
        if self.free.len() < count && (holds_none || self.total * self.chunks[0].size < PLENTY) {
            self.order();
        }
        self.free.len() >= count
    }

    /// Orders more, if it has only its first few.
    pub fn expect_traffic(&mut self) {
        if self.total < self.per_chunk {
            self.order();
        }
    }

    #[cold]
    fn order(&mut self) {
        if self.supply.order() {
            let (device, size, count) = (self.device.clone(), self.chunks[0].size, self.per_chunk);
            self.growth.run(move || Chunk::new(&*device, size, count));
        }
    }

    #[inline]
    pub fn take(&mut self) -> Option<Buffer> {
        self.reserve(1, true);
        self.free.pop()
    }

    /// The same, if that leaves `reserved` free.
    #[inline]
    pub fn take_beyond(&mut self, reserved: usize, holds_none: bool) -> Option<Buffer> {
        self.reserve(reserved + 1, holds_none).then(|| self.free.pop())?
    }

    /// The one that [`take`](Self::take) will give.
    #[inline]
    pub fn next(&self) -> Option<&Buffer> {
        self.free.last()
    }

    pub fn take_all(&mut self) -> Vec<Buffer> {
        std::mem::take(&mut self.free)
    }

    #[inline]
    pub fn put(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    #[inline]
    pub fn runs_low(&self, reserved: usize) -> bool {
        self.free.len() <= reserved || 2 * self.free.len() < self.total
    }

    /// Why it could not grow when it last tried.
    pub fn refusal(&self) -> Option<&Error> {
        self.supply.refusal()
    }

    /// Whether it has fewer than `count` buffers in all, and has just been refused more.
    pub fn cannot_have(&self, count: usize) -> bool {
        count > self.total && self.supply.is_cut_off()
    }

    /// Takes delivery of what was ordered, and says whether that has come or been refused.
    pub fn restock(&mut self) -> bool {
        let Some(answer) = self.growth.take_finished().pop() else { return false };
        if let Some(chunk) = self.supply.take(answer, "RDMA sends will wait for buffers") {
            self.free.extend(chunk.buffers());
            self.chunks.push(chunk);
            self.total += self.per_chunk;
        }
        true
    }
}

/// Marks the id of a receive. The low 16 bits are then the number of its buffer.
pub const RECEIVE: u64 = 1 << 63;

/// Buffers for one receive queue.
pub struct Receives {
    chunks: Vec<Chunk>,
    buffers: Vec<Segment>,
    /// Their ids.
    unposted: Vec<u64>,
    /// How many of those a refill leaves out.
    resting: usize,
    batch: Vec<Receive>,
    /// How many it has been asked to have, and how many its queue takes.
    wanted: usize,
    most: usize,
    supply: Supply,
    /// The completions that the polls have found since one last emptied its queue.
    streak: usize,
}

impl Receives {
    pub fn new(device: &dyn Device, size: usize, count: usize) -> Result<Self> {
        let (chunks, buffers, unposted, batch, supply) = Default::default();
        let (wanted, most) = (count, count);
        let mut receives =
            Self { chunks, buffers, unposted, resting: 0, batch, wanted, most, supply, streak: 0 };
        receives.add(Chunk::new(device, size, count)?);
        Ok(receives)
    }

    /// Like [`new`](Self::new), with only the first few of the `most` that it may [grow](Self::grow) to.
    pub fn idle(device: &dyn Device, size: usize, most: usize) -> Result<Self> {
        Ok(Self { most, ..Self::new(device, size, while_idle(size, most))? })
    }

    /// The slow call that brings it to `count` buffers, or to an earlier count that it lacks.
    pub fn grow(
        &mut self,
        device: &Arc<dyn Device>,
        count: usize,
    ) -> Option<impl FnOnce() -> Result<Chunk> + use<>> {
        self.wanted = self.wanted.max(count.min(self.most));
        let more = Some(self.wanted - self.buffers.len())
            .filter(|&more| more > 0 && self.supply.order())?;
        let (device, size) = (device.clone(), self.chunks[0].size);
        Some(move || Chunk::new(&*device, size, more))
    }

    /// Takes what [`grow`](Self::grow) has made, for the next refill to post.
    pub fn complete(&mut self, more: Result<Chunk>) {
        // A smaller order may fit.
        if more.is_err() {
            self.wanted = self.wanted.midpoint(self.buffers.len());
        }
        let consequence = "RDMA will be slow, with few buffers to receive into";
        self.supply.take(more, consequence).into_iter().for_each(|chunk| self.add(chunk));
    }

    /// Counts a poll's completions, and says whether they have piled up as if half its buffers were full.
    #[inline(always)]
    pub fn is_swamped(&mut self, completions: usize) -> bool {
        self.streak = if completions == BATCH { self.streak + BATCH } else { 0 };
        2 * self.streak >= self.wanted
    }

    fn add(&mut self, chunk: Chunk) {
        for Buffer(into) in chunk.buffers() {
            self.unposted.push(RECEIVE | self.buffers.len() as u64);
            self.buffers.push(into);
        }
        self.chunks.push(chunk);
    }

    /// Keeps only `count` in use. They are used in turn, so the fewer there are, the warmer.
    pub fn circulate(&mut self, count: usize) {
        self.resting = self.buffers.len().saturating_sub(count);
    }

    /// Takes every buffer to be unposted. `tag` goes into their ids, above the low 16 bits.
    pub fn reset(&mut self, tag: u64) {
        self.unposted = (0..self.buffers.len() as u64).map(|index| RECEIVE | tag | index).collect();
    }

    /// What a completed receive holds.
    ///
    /// # Safety
    /// The span is valid until the next [`refill`](Self::refill), or the drop of `self`.
    #[inline]
    pub unsafe fn consume(&mut self, id: u64, len: u32) -> Span<'static> {
        self.release(id);
        // SAFETY: the caller's promise.
        unsafe { self.peek(id, len) }
    }

    /// The first half of [`consume`](Self::consume).
    ///
    /// # Safety
    /// The same, from when it has been released.
    #[inline]
    pub unsafe fn peek(&self, id: u64, len: u32) -> Span<'static> {
        let buffer = Buffer(self.buffers[usize::from(id as u16)]);
        // SAFETY: the caller's promise.
        unsafe { buffer.bytes().as_span().take(len as usize).detach() }
    }

    /// The second half: the next refill may post it again.
    #[inline]
    pub fn release(&mut self, id: u64) {
        self.unposted.push(id);
    }

    /// Posts the consumed buffers again, once there are `at_least` of them.
    #[inline]
    pub fn refill(
        &mut self,
        at_least: usize,
        post: impl Fn(&[Receive]) -> Result<()>,
    ) -> Result<()> {
        if self.unposted.len() < self.resting + at_least { Ok(()) } else { self.post(post) }
    }

    #[inline(never)]
    fn post(&mut self, post: impl Fn(&[Receive]) -> Result<()>) -> Result<()> {
        let posted = self.unposted[self.resting..].chunks(BATCH).try_for_each(|ids| {
            let receive = |&id| Receive { id, into: self.buffers[usize::from(id as u16)] };
            self.batch.clear();
            self.batch.extend(ids.iter().map(receive));
            post(&self.batch)
        });
        self.unposted.truncate(self.resting);
        posted
    }
}
