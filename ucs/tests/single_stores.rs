//! A put of one word writes it once. Only x86 lets a program step through itself to see that.
#![cfg(target_arch = "x86_64")]

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use ucs::{Span, SpanMut, streaming::copy_settled};

static FLAG: AtomicU64 = AtomicU64::new(0);
static SIGHTINGS: AtomicUsize = AtomicUsize::new(0);

/// Runs after every instruction, as a peer that waits for the flag and clears it might.
extern "C" fn poll_and_clear(_signal: libc::c_int) {
    SIGHTINGS.fetch_add((FLAG.swap(0, SeqCst) != 0).into(), SeqCst);
}

fn toggle_stepping() {
    // SAFETY: only the trap flag changes, and its signal has a handler.
    unsafe { std::arch::asm!("pushfq", "xor qword ptr [rsp], 0x100", "popfq") };
}

#[test]
fn a_flag_that_is_cleared_at_once_stays_clear() {
    // SAFETY: the handler uses only atomics.
    unsafe { libc::signal(libc::SIGTRAP, poll_and_clear as *const () as libc::sighandler_t) };
    for len in [1, 2, 4, 8] {
        // SAFETY: the flag has 8 bytes, and only this thread touches it.
        let target = unsafe { SpanMut::new(FLAG.as_ptr().cast(), black_box(len)) };
        toggle_stepping();
        copy_settled(Span::from(&[1; 8][..]), target);
        toggle_stepping();
        assert_eq!(SIGHTINGS.swap(0, SeqCst), 1, "{len} bytes");
    }
}
