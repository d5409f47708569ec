//! Copying bytes, by the quickest way for each length and processor.

use std::{mem::MaybeUninit, ptr};

/// From about here the C library may turn to a string instruction.
const LONG: usize = 2048;

/// Sixteen bytes, in the widest register that every processor of the architecture has.
#[cfg(target_arch = "x86_64")]
type Wide = std::arch::x86_64::__m128i;
#[cfg(not(target_arch = "x86_64"))]
type Wide = u128;

/// `memmove`, without the call for the short lengths that decide latency.
///
/// # Safety
/// `len` bytes must be readable at `from` and writable at `to`.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// Copies from one to two times the size of `[W; N]`, as two of those that may overlap.
    /// Each word is a value of its own, since a longer one would pass through the stack.
    #[inline(always)]
    unsafe fn both_ends<W: Copy, const N: usize>(from: *const u8, to: *mut u8, len: usize) {
        let starts = [0, len - size_of::<[W; N]>()];
        // SAFETY: all words lie within `len` bytes.
        unsafe {
            let mut words = [[MaybeUninit::<W>::uninit(); N]; 2];
            for end in 0..2 {
                for nth in 0..N {
                    words[end][nth] =
                        from.add(starts[end]).cast::<MaybeUninit<W>>().add(nth).read_unaligned();
                }
            }
            for end in 0..2 {
                for nth in 0..N {
                    to.add(starts[end])
                        .cast::<MaybeUninit<W>>()
                        .add(nth)
                        .write_unaligned(words[end][nth]);
                }
            }
        }
    }
    // SAFETY: the caller vouches for `len` bytes at both ends.
    unsafe {
        if (8..=16).contains(&len) {
            return both_ends::<u64, 1>(from, to, len);
        }
        match len {
            LONG.. => copy_long(from, to, len),
            65.. => ptr::copy(from, to, len),
            33.. => both_ends::<Wide, 2>(from, to, len),
            17.. => both_ends::<Wide, 1>(from, to, len),
            4.. => both_ends::<u32, 1>(from, to, len),
            2.. => both_ends::<u16, 1>(from, to, len),
            1 => both_ends::<u8, 1>(from, to, len),
            0 => {}
        }
    }
}

#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if vectors::are_quicker(len) && from.addr().abs_diff(to.addr()) >= len {
        // SAFETY: the caller's promise, and the two checks.
        return unsafe { vectors::copy(from, to, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { ptr::copy(from, to, len) }
}

/// On AMD's processors `rep movsb`, which older C libraries choose, is slow on lines that another
/// core holds, and ten times slower at some distances between source and target.
#[cfg(target_arch = "x86_64")]
mod vectors {
    use std::arch::x86_64::{__cpuid, __m256i};
    use std::{mem::MaybeUninit, sync::LazyLock};

    type Vector = MaybeUninit<__m256i>;
    const WIDTH: usize = size_of::<Vector>();
    const STEP: usize = 4 * WIDTH;
    /// Beyond this, stores that pass the caches by may be better, and the C library knows when.
    const LONGEST: usize = 8 << 20;

    pub fn are_quicker(len: usize) -> bool {
        static SUIT_PROCESSOR: LazyLock<bool> = LazyLock::new(|| {
            #[allow(unused_unsafe, reason = "it is safe from Rust 1.94 on")]
            // SAFETY: every x86-64 processor has this leaf.
            let vendor = unsafe { __cpuid(0) }.ebx;
            vendor.to_le_bytes() == *b"Auth" && is_x86_feature_detected!("avx2")
        });
        len <= LONGEST && *SUIT_PROCESSOR
    }

    /// # Safety
    /// The processor must have AVX2, and the two runs of at least [`STEP`] bytes must be apart.
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: every step lies within `len` bytes.
        let step = |at: usize| unsafe {
            let (from, to) = (from.add(at).cast::<Vector>(), to.add(at).cast::<Vector>());
            let vectors = [0, 1, 2, 3].map(|nth| from.add(nth).read_unaligned());
            // Or the compiler would see a `memcpy` in the loop, and call that.
            std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
            (0..4).for_each(|nth| to.add(nth).write_unaligned(vectors[nth]));
        };
        let mut at = to.addr().wrapping_neg() % WIDTH;
        if at > 0 {
            step(0);
        }
        while at + STEP < len {
            step(at);
            at += STEP;
        }
        step(len - STEP);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_and_alignment_copies_exactly() {
        let pattern: Vec<u8> = (0..3 * LONG).map(|at| (at % 251) as u8).collect();
        for len in (0..=80).chain(LONG - 1..LONG + 130) {
            // Apart at every alignment, and overlapping either way.
            for (from, to) in (0..33).map(|shift| (1, LONG + 200 + shift)).chain([(0, 7), (7, 0)]) {
                let (mut bytes, mut expected) = (pattern.clone(), pattern.clone());
                expected.copy_within(from..from + len, to);
                let start = bytes.as_mut_ptr();
                // SAFETY: `copy_within` has checked both runs.
                unsafe { copy(start.add(from), start.add(to), len) };
                assert!(bytes == expected, "{len} bytes from {from} to {to}");
            }
        }
    }
}
