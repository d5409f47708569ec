//! Loom reports overlapping access to the value as a race, and a lost wake-up as a deadlock.

use super::AdaptiveLock;
use loom::{sync::Arc, thread};

/// An owner that locks `owner_turns` times against `guests` that lock once each.
fn contend(make: fn(usize) -> AdaptiveLock<usize>, owner_turns: usize, guests: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(if guests == 1 { 4 } else { 2 });
    model.check(move || {
        let lock = Arc::new(make(0));
        let spawn_guest = |_| {
            let lock = lock.clone();
            thread::spawn(move || *lock.lock() += 1)
        };
        let threads: Vec<_> = (0..guests).map(spawn_guest).collect();
        for _ in 0..owner_turns {
            // SAFETY: only this thread is the owner.
            *unsafe { lock.lock_as_owner() } += 1;
        }
        threads.into_iter().for_each(|guest| guest.join().unwrap());
        assert_eq!(*lock.lock(), owner_turns + guests);
    });
}

#[test]
fn biased_lock_excludes_and_wakes_a_guest() {
    contend(AdaptiveLock::biased, 2, 1);
}

/// Loom's timers never fire, so this also shows that the next visit does the waking.
#[test]
fn a_glance_excludes_a_guest() {
    loom::model(|| {
        let lock = Arc::new(AdaptiveLock::biased(0));
        let guest = thread::spawn({
            let lock = lock.clone();
            move || *lock.lock() += 1
        });
        // SAFETY: only this thread is the owner.
        let glanced = unsafe { lock.glance() }.map(|mut value| *value += 1).is_some();
        // SAFETY: as above.
        *unsafe { lock.lock_as_owner() } += 1;
        guest.join().unwrap();
        assert_eq!(*lock.lock(), 2 + usize::from(glanced));
    });
}

#[test]
fn biased_lock_serves_two_guests() {
    contend(AdaptiveLock::biased, 1, 2);
}

/// Either may come first, and a guest may meet the lock before, during or after the end of its bias.
#[test]
fn a_second_claimant_ends_the_bias() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let lock = Arc::new(AdaptiveLock::biased(0));
        // SAFETY: nobody locks it as the owner in another way.
        let claim_twice =
            |lock: &AdaptiveLock<_>| (0..2).for_each(|_| *unsafe { lock.claim() } += 1);
        let (one, other) = (lock.clone(), lock.clone());
        let threads =
            [thread::spawn(move || claim_twice(&one)), thread::spawn(move || *other.lock() += 1)];
        claim_twice(&lock);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!((*lock.lock(), lock.biased.load(super::Relaxed)), (5, false));
    });
}

#[test]
fn unbiased_lock_excludes_and_wakes() {
    contend(AdaptiveLock::new, 2, 2);
}

#[test]
fn a_parked_thread_is_served_before_the_holder_returns() {
    loom::model(|| {
        let lock = Arc::new(AdaptiveLock::new(false));
        let held = lock.lock();
        let waiter = thread::spawn({
            let lock = lock.clone();
            move || *lock.lock() = true
        });
        while !lock.gate.has_parked() {
            thread::yield_now();
        }
        drop(held);
        assert!(*lock.lock(), "the holder overtook a parked thread");
        waiter.join().unwrap();
    });
}
