//! The real barrier pair, which loom can only model.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use ucs::lock::AdaptiveLock;

/// Loses a count if two threads are ever inside at once.
fn bump(count: &mut u64) {
    *count = std::hint::black_box(*count) + 1;
}

#[test]
fn an_owner_in_a_tight_loop_neither_meets_nor_starves_its_guests() {
    const GUEST_TURNS: u64 = 3000;
    for lock in [AdaptiveLock::biased(0), AdaptiveLock::new(0)] {
        let done = AtomicBool::new(false);
        let owner_turns = std::thread::scope(|scope| {
            let owner = scope.spawn(|| {
                // SAFETY: only this thread is the owner.
                let turn = |_| bump(&mut *unsafe { lock.lock_as_owner() });
                (0u64..).take_while(|_| !done.load(Relaxed)).map(turn).count() as u64
            });
            while *lock.lock() == 0 {}
            let guest = || (0..GUEST_TURNS).for_each(|_| bump(&mut lock.lock()));
            for guest in [scope.spawn(guest), scope.spawn(guest)] {
                guest.join().unwrap();
            }
            done.store(true, Relaxed);
            owner.join().unwrap()
        });
        assert_eq!(*lock.lock(), owner_turns + 2 * GUEST_TURNS);
    }
}

#[test]
fn a_bias_may_end_while_its_claimant_is_in_a_tight_loop() {
    for _ in 0..200 {
        let (lock, start) = (AdaptiveLock::biased(0), std::sync::Barrier::new(2));
        // SAFETY: nobody locks it as the owner in another way.
        let turn = |_| bump(&mut *unsafe { lock.claim() });
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| (start.wait(), (0..2000).for_each(turn)));
            }
        });
        assert_eq!(*lock.lock(), 4000);
    }
}
