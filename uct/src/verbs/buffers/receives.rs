//! Buffers that are kept posted to receive into.

use super::supply::Supply;
use super::{Buffer, Chunk, while_idle};
use crate::verbs::device::{BATCH, Device, Receive, Segment};
use std::sync::Arc;
use ucs::{Result, Span};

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
