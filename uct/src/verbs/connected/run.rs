//! Short puts, or short gets, side by side in one buffer.

use crate::verbs::buffers::Buffer;
use crate::verbs::device::{Far, Segment};
use ucs::{Span, SpanMut};

/// What stands before an access's bytes.
struct Head {
    address: u64,
    key: u32,
    len: u32,
    /// These two are a get's: where its bytes go once they have landed, and what to report.
    target: u64,
    token: u64,
}

const HEAD: usize = size_of::<Head>();

pub struct Run {
    pub buffer: Buffer,
    /// The part of it that is yet to be posted.
    start: usize,
    end: usize,
}

impl Run {
    #[inline(always)]
    pub fn new(buffer: Buffer) -> Self {
        Self { buffer, start: 0, end: 0 }
    }

    #[inline(always)]
    pub fn has_room_for(&self, len: usize) -> bool {
        self.end + HEAD + len <= self.buffer.bytes().len()
    }

    #[inline(always)]
    pub fn push_put(&mut self, source: Span<'_>, to: Far) {
        source.copy_to(self.push(to, source.len(), (0, 0)));
    }

    /// # Safety
    /// `target` must stay valid for as long as the get can be [landed](Landings::land).
    #[inline(always)]
    pub unsafe fn push_get(&mut self, target: SpanMut<'_>, from: Far, token: u64) {
        self.push(from, target.len(), (target.as_ptr() as u64, token));
    }

    /// Returns the place for the bytes. There must be room.
    #[inline(always)]
    fn push(&mut self, far: Far, len: usize, (target, token): (u64, u64)) -> SpanMut<'_> {
        assert!(self.has_room_for(len));
        let place = self.end;
        self.end += HEAD + len;
        // SAFETY: it lies in the buffer, as was just checked.
        unsafe {
            let head = self.buffer.bytes().as_ptr().add(place).cast::<Head>();
            let Far { address, key } = far;
            head.write_unaligned(Head { address, key, len: len as u32, target, token });
            SpanMut::new(head.add(1).cast(), len)
        }
    }

    /// The oldest access. Its bytes stay where they are for as long as the buffer is held.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<(Far, Segment)> {
        let record = self.landings().0;
        // SAFETY: a head is here, in the buffer, unless the run is empty.
        let Head { address, key, len, .. } = (!self.is_empty()).then(|| unsafe { read(record) })?;
        self.start += HEAD + len as usize;
        let bytes = Segment { address: record + HEAD as u64, ..self.buffer.segment(0) };
        Some((Far { address, key }, Segment { len, ..bytes }))
    }

    /// Those of the gets that are popped next.
    #[inline(always)]
    pub fn landings(&self) -> Landings {
        Landings(self.buffer.bytes().as_ptr() as u64 + self.start as u64)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }
}

/// The address of the next get to land, among some of a run that have been posted.
pub struct Landings(u64);

impl Landings {
    /// Hands the next get its bytes, if it `has_succeeded`, and returns its token.
    ///
    /// # Safety
    /// That get must have been popped and have ended, and the run's buffer must still be held.
    #[inline(always)]
    pub unsafe fn land(&mut self, has_succeeded: bool) -> u64 {
        // SAFETY: the caller's promise, and that of `push_get`'s. The device wrote only the bytes.
        unsafe {
            let Head { len, target, token, .. } = read(self.0);
            let bytes = Span::new((self.0 as *const u8).add(HEAD), len as usize);
            self.0 += (HEAD + bytes.len()) as u64;
            if has_succeeded {
                bytes.copy_to(SpanMut::new(target as *mut u8, bytes.len()));
            }
            token
        }
    }
}

/// # Safety
/// A head must be at `address`.
#[inline(always)]
unsafe fn read(address: u64) -> Head {
    // SAFETY: the caller's promise.
    unsafe { (address as *const Head).read_unaligned() }
}
