//! Writing past the caches, for a reader that shares none with the writer.
//!
//! AMD's cores stand in groups, and a cache line moves between two groups more slowly than it goes
//! to memory and back. Which group a thread is in changes, and a hypervisor does not tell, so it
//! is measured. On other processors no reader counts as far.

use crate::{Span, SpanMut};

/// Whether the other core of a pair shares a cache with this one, judged by its recent words.
pub struct Distance {
    /// A bit for each of the last samples, set if it was slow.
    samples: u8,
    is_far: bool,
    can_tell: bool,
}

impl Default for Distance {
    fn default() -> Self {
        Self { samples: 0, is_far: false, can_tell: processor::can_judge() }
    }
}

impl Distance {
    /// One sample may have met an interrupt, so this many must agree.
    const AGREEING: u8 = 0b111;

    /// For tests: far, until samples say otherwise.
    pub const FAR: Self = Self { samples: !0, is_far: true, can_tell: true };

    /// Whether to write to that core by [`copy`].
    #[inline(always)]
    pub fn is_far(&self) -> bool {
        self.is_far
    }

    /// Whether this processor's distances are told apart at all.
    #[inline(always)]
    pub fn can_tell(&self) -> bool {
        self.can_tell
    }

    /// Reads a word that only the other core writes, and if `is_timed` takes that as a sample.
    /// Unless it is still `old`, it has had to cross.
    pub fn watch(&mut self, old: u64, is_timed: bool, load: impl FnOnce() -> u64) -> u64 {
        let (word, was_slow) = processor::judge(is_timed, load);
        if let Some(was_slow) = was_slow.filter(|_| word != old) {
            self.record(was_slow);
        }
        word
    }

    fn record(&mut self, was_slow: bool) {
        self.samples = self.samples << 1 | u8::from(was_slow);
        if [0, Self::AGREEING].contains(&(self.samples & Self::AGREEING)) {
            self.is_far = was_slow;
        }
    }
}

/// Like [`Span::copy_to`], for a long run of lines that a near reader may still hold.
#[inline(always)]
pub fn overwrite(source: Span<'_>, target: SpanMut<'_>) {
    // SAFETY: both spans are valid for that many bytes.
    unsafe {
        crate::copy::overwrite(source.as_ptr(), target.as_ptr(), source.len().min(target.len()))
    };
}

/// Like [`Span::store_to`], for bytes that no other core has just written. For those, the way of
/// [`overwrite`] pays sooner.
#[inline(always)]
pub fn copy_settled(source: Span<'_>, target: SpanMut<'_>) {
    if source.len() < 7 << 10 {
        source.store_to(target);
    } else {
        crate::seldom();
        overwrite(source, target);
    }
}

/// Like [`Span::copy_to`], but the whole lines of `target` go to memory. They are there before any
/// later store is seen.
#[inline(never)]
pub fn copy(source: Span<'_>, target: SpanMut<'_>) {
    const LINE: usize = 64;
    let source = source.take(target.len());
    let head = source.take(target.as_ptr().addr().wrapping_neg() % LINE).copy_to(target);
    let (source, target) = (source.skip(head), target.skip(head));
    let lines = source.len() / LINE * LINE;
    source.skip(lines).copy_to(target.skip(lines));
    // SAFETY: both spans have that many bytes, and unless there are none the target is aligned.
    unsafe { processor::stream(source.as_ptr(), target.as_ptr(), lines) };
}

#[cfg(target_arch = "x86_64")]
mod processor {
    use crate::processor::Design;
    use std::arch::x86_64::{_mm_clflush, _mm_lfence, _mm_mfence, _rdtsc};
    use std::sync::LazyLock;

    /// A load counts as slow from this many ticks on, if the processor is AMD's.
    static SLOW: LazyLock<Option<u64>> = LazyLock::new(|| {
        // A word in each of many pages, since some may lie in another node's memory.
        let pages = vec![[1u64; 512]; 16];
        let quickest = |is_flushed: bool| {
            // SAFETY: the words are ours.
            let time = |page: &[u64; 512]| unsafe {
                if is_flushed {
                    _mm_clflush(page.as_ptr().cast());
                }
                timed(true, || page.as_ptr().read_volatile()).1
            };
            pages.iter().chain(&pages).map(time).min().unwrap_or(0)
        };
        let (cache, memory) = Design::here().is_amd().then(|| (quickest(false), quickest(true)))?;
        // An emulator takes as long for both.
        (memory > 2 * cache).then(|| cache + (memory - cache) * 3 / 4)
    });

    /// The load stands once, behind a fence. A copy of it on an untimed branch would be run
    /// speculatively, and have fetched the word before the clock starts.
    fn timed(is_timed: bool, load: impl FnOnce() -> u64) -> (u64, u64) {
        // SAFETY: every x86-64 processor has these.
        unsafe {
            let now = || if is_timed { _rdtsc() } else { 0 };
            if is_timed {
                _mm_mfence();
                _mm_lfence();
            }
            let start = now();
            _mm_lfence();
            let word = load();
            _mm_lfence();
            (word, now().wrapping_sub(start))
        }
    }

    pub fn can_judge() -> bool {
        SLOW.is_some()
    }

    /// The word, and whether it took about as long as one from memory, or longer.
    pub fn judge(is_timed: bool, load: impl FnOnce() -> u64) -> (u64, Option<bool>) {
        let slow = SLOW.filter(|_| is_timed);
        let (word, ticks) = timed(slow.is_some(), load);
        (word, slow.map(|slow| ticks >= slow))
    }

    /// # Safety
    /// `len` bytes must be valid at both ends. They must be whole, aligned lines at `to`.
    pub unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
        // In assembly, since the bytes may be uninitialised, and no intrinsic takes such.
        // SAFETY: the caller's promise.
        unsafe {
            for at in (0..len).step_by(64) {
                std::arch::asm!(
                    ".irp at, 0, 16, 32, 48",
                    "movdqu {bytes}, [{from} + \\at]",
                    "movntdq [{to} + \\at], {bytes}",
                    ".endr",
                    from = in(reg) from.add(at),
                    to = in(reg) to.add(at),
                    bytes = out(xmm_reg) _,
                    options(nostack, preserves_flags),
                );
            }
            std::arch::asm!("sfence", options(nostack, preserves_flags));
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod processor {
    pub use crate::copy::copy as stream;

    pub fn can_judge() -> bool {
        false
    }

    pub fn judge(_is_timed: bool, load: impl FnOnce() -> u64) -> (u64, Option<bool>) {
        (load(), None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_and_alignment_streams_exactly() {
        let source: Vec<u8> = (1..=250).collect();
        for (len, at) in (0..=200).flat_map(|len| (0..64).map(move |at| (len, at))) {
            let (mut bytes, mut expected) = ([0; 320], [0; 320]);
            expected[at..at + len].copy_from_slice(&source[1..=len]);
            copy(source[1..].into(), (&mut bytes[at..at + len]).into());
            assert_eq!(bytes, expected, "{len} bytes at {at}");
        }
    }

    #[test]
    fn the_distance_changes_only_when_three_samples_agree() {
        let mut distance = Distance::default();
        let verdicts = [1, 1, 0, 1, 1, 1, 0, 0, 1, 0, 0, 0].map(|sample| {
            distance.record(sample == 1);
            u8::from(distance.is_far())
        });
        assert_eq!(verdicts, [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0]);
    }
}
