//! Posted receives.
//!
//! Most are matched in the order in which they were posted. So the newest wait in a small ring,
//! and move on to the matching queue only when something has to search them.

use super::buffer::Buffer;
use super::matching::{Node, Posted};
use crate::raw::Request;
use ucs::SpanMut;

/// A posted receive.
pub struct Wanted<B = Buffer> {
    pub buffer: B,
    pub request: Request,
    pub since: u32,
}

/// One into a single run of bytes, with its tag and mask.
type Plain = (u64, u64, Wanted<SpanMut<'static>>);

pub struct Receives {
    /// All of these are newer than any in `older`. The indexes wrap by themselves.
    recent: Box<[Option<Plain>; 256]>,
    first: u8,
    end: u8,
    older: Posted<Wanted>,
}

impl Default for Receives {
    fn default() -> Self {
        Self { recent: Box::new([const { None }; _]), first: 0, end: 0, older: Posted::default() }
    }
}

impl Receives {
    /// Whether a glance shows that no receive matches `tag`.
    #[inline(always)]
    pub fn rules_out(&self, tag: u64) -> bool {
        self.recent[usize::from(self.first)].is_none() && self.older.rules_out(tag)
    }

    /// Posts what `wanted` may give, if the ring has room.
    #[inline(always)]
    pub fn push_plain(
        &mut self,
        (tag, mask): (u64, u64),
        wanted: impl FnOnce() -> Option<Wanted<SpanMut<'static>>>,
    ) -> Option<Request> {
        let end = self.end;
        let slot @ None = &mut self.recent[usize::from(end)] else { return None };
        let request = slot.insert((tag, mask, wanted()?)).2.request;
        self.end = end.wrapping_add(1);
        Some(request)
    }

    /// Takes the oldest receive of all, if it is plain, matches `tag` and has room for `len` bytes.
    #[inline(always)]
    pub fn take_plain(&mut self, tag: u64, len: usize) -> Option<Wanted<SpanMut<'static>>> {
        let (first, is_oldest) = (self.first, self.older.is_empty());
        let (.., wanted) = self.recent[usize::from(first)].take_if(|(wanted, mask, receive)| {
            is_oldest && (tag ^ *wanted) & *mask == 0 && len <= receive.buffer.len()
        })?;
        self.first = first.wrapping_add(1);
        Some(wanted)
    }

    #[inline(always)]
    fn queue(&mut self) -> &mut Posted<Wanted> {
        if self.recent[usize::from(self.first)].is_some() {
            self.empty_ring();
        }
        &mut self.older
    }

    #[inline(never)]
    fn empty_ring(&mut self) {
        while let Some((tag, mask, plain)) = self.recent[usize::from(self.first)].take() {
            let Wanted { buffer, request, since } = plain;
            let wanted = Wanted { buffer: buffer.into(), request, since };
            request.set_place(self.older.push(tag, mask, wanted).into());
            self.first = self.first.wrapping_add(1);
        }
    }

    #[inline(always)]
    pub fn push(&mut self, tag: u64, mask: u64, wanted: Wanted) {
        wanted.request.set_place(self.queue().push(tag, mask, wanted).into());
    }

    /// Takes the oldest receive that a message with `tag` matches.
    #[inline(always)]
    pub fn take(&mut self, tag: u64) -> Option<Wanted> {
        self.queue().take(tag)
    }

    /// Withdraws the receive of `request`, and says whether it was there.
    pub fn cancel(&mut self, request: Request) -> bool {
        let (queue, node) = (self.queue(), request.place() as Node);
        queue.get(node).is_some_and(|wanted| wanted.request == request)
            && queue.remove(node).is_some()
    }

    /// The tag, mask, room and posting time of each, oldest first.
    pub fn describe(&self) -> impl Iterator<Item = (u64, u64, usize, u32)> {
        let older = self.older.iter().map(|(_, it)| (it.tag, it.mask, &it.value));
        let recent = (0..=u8::MAX)
            .map_while(|step| self.recent[usize::from(self.first.wrapping_add(step))].as_ref());
        older
            .map(|(tag, mask, it)| (tag, mask, it.buffer.len(), it.since))
            .chain(recent.map(|(tag, mask, it)| (tag & mask, *mask, it.buffer.len(), it.since)))
    }
}
