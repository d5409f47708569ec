//! Hints that start a cache line on its way. Any address will do.

macro_rules! prefetch {
    ($address:expr, x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        // SAFETY: a hint, which cannot fault and which processors without it ignore.
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        unsafe {
            std::arch::asm!(
                #[cfg(target_arch = "x86_64")] $x86_64,
                #[cfg(target_arch = "aarch64")] $aarch64,
                in(reg) $address,
                options(nostack, readonly, preserves_flags),
            );
        }
    };
}

/// Starts to bring the line in.
#[inline(always)]
pub fn to_read(address: *const u8) {
    prefetch!(address, x86_64: "prefetcht0 [{}]", aarch64: "prfm pldl1keep, [{}]");
}

/// Starts to take the line from other cores.
#[inline(always)]
pub fn to_write(address: *const u8) {
    prefetch!(address, x86_64: "prefetchw [{}]", aarch64: "prfm pstl1keep, [{}]");
}
