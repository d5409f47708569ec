//! Atomics by the CPU.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use ucs::{Result, Span, SpanMut, bail};
use uct::AtomicOp;

/// Whether `width` bytes at `address` can be changed atomically.
#[inline(always)]
pub fn is_word(address: u64, width: usize) -> bool {
    matches!(width, 4 | 8) && address & (width as u64 - 1) == 0
}

#[inline(always)]
pub fn check(address: u64, width: usize) -> Result<()> {
    if !is_word(address, width) {
        bail!(InvalidInput, "an atomic needs 4 or 8 aligned bytes, not {width} at {address:#x}");
    }
    Ok(())
}

/// Applies `op` to `word`, and returns the old value.
#[inline(always)]
pub fn apply(word: SpanMut<'_>, op: AtomicOp) -> Result<u64> {
    macro_rules! apply_as {
        ($atomic:ty) => {{
            // SAFETY: the span is writable, and was checked to be one aligned word.
            let word = unsafe { <$atomic>::from_ptr(word.as_ptr().cast()) };
            match op {
                AtomicOp::Add(operand) => word.fetch_add(operand as _, SeqCst),
                AtomicOp::And(operand) => word.fetch_and(operand as _, SeqCst),
                AtomicOp::Or(operand) => word.fetch_or(operand as _, SeqCst),
                AtomicOp::Xor(operand) => word.fetch_xor(operand as _, SeqCst),
                AtomicOp::Swap(operand) => word.swap(operand as _, SeqCst),
                AtomicOp::CompareSwap { expected, new } => word
                    .compare_exchange(expected as _, new as _, SeqCst, SeqCst)
                    .unwrap_or_else(|old| old),
            }
        }};
    }
    check(word.as_ptr() as u64, word.len())?;
    Ok(if word.len() == 4 { apply_as!(AtomicU32).into() } else { apply_as!(AtomicU64) })
}

/// Writes an old value to a buffer of its width. An empty one takes nothing.
#[inline(always)]
pub fn store_result(target: SpanMut<'_>, old: u64) {
    match target.len() {
        4 => Span::from(&(old as u32).to_ne_bytes()[..]).copy_to(target),
        _ => Span::from(&old.to_ne_bytes()[..]).copy_to(target),
    };
}
