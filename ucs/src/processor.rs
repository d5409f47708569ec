//! Which design of processor this is, for the few choices that no quick measurement can make.

use std::sync::LazyLock;

/// The designs that differ in how they best copy bytes and move cache lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Design {
    /// AMD's Zen 1 and 2, and whatever AMD made before.
    EarlyZen,
    /// AMD's Zen 3.
    Zen3,
    /// AMD's Zen 4.
    Zen4,
    /// AMD's Zen 5, and whatever follows.
    Zen5,
    /// Any other maker's.
    Other,
}

impl Design {
    /// This machine's.
    #[inline]
    pub fn here() -> Self {
        static HERE: LazyLock<Design> = LazyLock::new(identify);
        *HERE
    }

    /// Whether it is one of AMD's.
    #[inline]
    pub fn is_amd(self) -> bool {
        self != Self::Other
    }
}

#[cfg(target_arch = "x86_64")]
fn identify() -> Design {
    use std::arch::x86_64::__cpuid;
    #[allow(unused_unsafe, reason = "it is safe from Rust 1.94 on")]
    // SAFETY: every x86-64 processor has these leaves.
    let (vendor, version) = unsafe { (__cpuid(0).ebx, __cpuid(1).eax) };
    match (version >> 8 & 0xf) + (version >> 20 & 0xff) {
        _ if vendor.to_le_bytes() != *b"Auth" => Design::Other,
        ..0x19 => Design::EarlyZen,
        // The two share a family.
        0x19 if is_x86_feature_detected!("avx512f") => Design::Zen4,
        0x19 => Design::Zen3,
        _ => Design::Zen5,
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn identify() -> Design {
    Design::Other
}
