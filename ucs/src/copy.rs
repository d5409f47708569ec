//! Copying bytes, by the quickest way for each length and processor.

#[cfg(target_arch = "x86_64")]
use crate::processor::Design;
use std::{mem::MaybeUninit, ptr};

/// From here on, the C library's copy may not be the quickest.
const LONG: usize = 640;

/// The widest word that stays in registers. An array of bytes would pass through the stack.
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
    // SAFETY: the caller vouches for `len` bytes at both ends.
    unsafe {
        if (8..=16).contains(&len) {
            return words::<u64, _>(from, to, [0, len - 8]);
        }
        match len {
            LONG.. => copy_long(from, to, len),
            65.. => ptr::copy(from, to, len),
            33.. => words::<Wide, _>(from, to, [0, 16, len - 32, len - 16]),
            17.. => words::<Wide, _>(from, to, [0, len - 16]),
            4.. => words::<u32, _>(from, to, [0, len - 4]),
            2.. => words::<u16, _>(from, to, [0, len - 2]),
            1 => words::<u8, _>(from, to, [0]),
            0 => {}
        }
    }
}

/// The same, but a word of 2, 4 or 8 bytes is stored once.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
pub unsafe fn store(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller vouches for `len` bytes at both ends.
    unsafe {
        match len {
            8 => words::<u64, _>(from, to, [0]),
            4 => words::<u32, _>(from, to, [0]),
            2 => words::<u16, _>(from, to, [0]),
            _ => copy(from, to, len),
        }
    }
}

/// Reads a `W` at each of the `places`, which may overlap, and then writes them all.
#[inline(always)]
unsafe fn words<W: Copy, const N: usize>(from: *const u8, to: *mut u8, places: [usize; N]) {
    let mut words = [MaybeUninit::<W>::uninit(); N];
    // SAFETY: every word lies within the bytes to be copied.
    unsafe {
        for nth in 0..N {
            words[nth] = from.add(places[nth]).cast::<MaybeUninit<W>>().read_unaligned();
        }
        for nth in 0..N {
            to.add(places[nth]).cast::<MaybeUninit<W>>().write_unaligned(words[nth]);
        }
    }
}

#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if are_apart(from, to, len) {
        if string::is_quicker(len) {
            // SAFETY: the caller's promise, and the check.
            return unsafe { string::copy(from, to, len) };
        } else if vectors::are_quicker(len) {
            // SAFETY: the caller's promise, and the two checks.
            return unsafe { vectors::copy(from, to, len) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe { ptr::copy(from, to, len) }
}

/// The same, for a long run of lines that a nearby core has read and this one has yet to win.
///
/// # Safety
/// As for [`copy`].
#[inline(never)]
pub unsafe fn overwrite(from: *const u8, to: *mut u8, len: usize) {
    // There the string instruction takes them without fetching them.
    #[cfg(target_arch = "x86_64")]
    if Design::here() == Design::Zen5 && are_apart(from, to, len) {
        // SAFETY: the caller's promise, and the check.
        return unsafe { string::copy(from, to, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { copy(from, to, len) }
}

#[cfg(target_arch = "x86_64")]
fn are_apart(from: *const u8, to: *mut u8, len: usize) -> bool {
    from.addr().abs_diff(to.addr()) >= len
}

/// On Zen 5 nothing beats `rep movsb` once it has got going, though C libraries may shun it.
#[cfg(target_arch = "x86_64")]
mod string {
    use super::Design;

    const SHORTEST: usize = 12 << 10;

    pub fn is_quicker(len: usize) -> bool {
        len >= SHORTEST && Design::here() == Design::Zen5
    }

    /// # Safety
    /// The two runs must be apart.
    pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise. Rust keeps the direction flag clear.
        unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rsi") from => _,
                inout("rdi") to => _,
                inout("rcx") len => _,
                options(nostack, preserves_flags),
            );
        }
    }
}

/// On AMD's processors `rep movsb`, which older C libraries choose, is slow on lines that another
/// core holds, and before Zen 5 ten times slower at some distances between source and target.
#[cfg(target_arch = "x86_64")]
mod vectors {
    use super::Design;
    use std::arch::x86_64::__m256i;
    use std::{mem::MaybeUninit, sync::LazyLock};

    type Vector = MaybeUninit<__m256i>;
    const WIDTH: usize = size_of::<Vector>();
    const STEP: usize = 4 * WIDTH;
    /// Beyond this, stores that pass the caches by may be better, and the C library knows when.
    const LONGEST: usize = 8 << 20;

    pub fn are_quicker(len: usize) -> bool {
        static SHORTEST: LazyLock<usize> = LazyLock::new(|| match Design::here() {
            _ if !is_x86_feature_detected!("avx2") => usize::MAX,
            Design::Other => usize::MAX,
            // There the library's own loop is slow too, on lines that another core holds.
            Design::EarlyZen => super::LONG,
            // From about here the library may turn to the string instruction.
            _ => 2048,
        });
        (*SHORTEST..=LONGEST).contains(&len)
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
        let pattern: Vec<u8> = (0..28 << 10).map(|at| (at % 251) as u8).collect();
        for len in (0..=80).chain(LONG - 1..LONG + 130).chain(2047..2178).chain(12_287..12_290) {
            // Apart at every alignment, and overlapping either way.
            let places = (0..33).map(|shift| (1, (14 << 10) + shift)).chain([(0, 7), (7, 0)]);
            for ((from, to), copy) in places.flat_map(|it| [copy, overwrite].map(|way| (it, way))) {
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
