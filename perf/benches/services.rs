//! Locks and pools, each beside the usual alternative.

use criterion::{Criterion, criterion_main};
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use ucs::lock::AdaptiveLock;
use ucs::pool::{Chunk, Pool};
use ucs::slab::Slab;

const BLOCK: usize = 256;

fn uncontended(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("lock/uncontended");
    let biased = AdaptiveLock::biased(0u64);
    group.bench_function("biased, owner", |bench| {
        // SAFETY: only this thread locks as the owner, and the guard ends with the statement.
        bench.iter(|| *unsafe { black_box(&biased).lock_as_owner() } += 1)
    });
    group.bench_function("biased, guest", |bench| bench.iter(|| *black_box(&biased).lock() += 1));
    let unbiased = AdaptiveLock::new(0u64);
    group.bench_function("unbiased", |bench| bench.iter(|| *black_box(&unbiased).lock() += 1));
    let mutex = parking_lot::Mutex::new(0u64);
    group.bench_function("parking_lot", |bench| bench.iter(|| *black_box(&mutex).lock() += 1));
}

fn contended(criterion: &mut Criterion) {
    let (adaptive, mutex) = (AdaptiveLock::new(0u64), parking_lot::Mutex::new(0u64));
    let locks: [(&str, &(dyn Fn() + Sync)); 2] =
        [("unbiased", &|| *adaptive.lock() += 1), ("parking_lot", &|| *mutex.lock() += 1)];
    let mut group = criterion.benchmark_group("lock/two threads");
    for (name, increment) in locks {
        group.bench_function(name, |bench| {
            let finished = AtomicBool::new(false);
            thread::scope(|scope| {
                scope.spawn(|| {
                    while !finished.load(Relaxed) {
                        increment();
                    }
                });
                bench.iter(increment);
                finished.store(true, Relaxed);
            });
        });
    }
}

fn pools(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("take and return");
    let mut pool = Pool::default();
    pool.grow(Chunk::new(BLOCK, 64).expect("a small chunk can be allocated"));
    group.bench_function("pool", |bench| {
        bench.iter(|| {
            let block = black_box(&mut pool).take().expect("every block was returned");
            // SAFETY: it has just been taken.
            unsafe { pool.put(black_box(block)) };
        })
    });
    let mut slab = Slab::default();
    group.bench_function("slab", |bench| {
        bench.iter(|| {
            let id = slab.insert(black_box(0u64));
            slab.remove(black_box(id))
        })
    });
    group.bench_function("malloc", |bench| bench.iter(Box::<[u8; BLOCK]>::new_uninit));
}

fn all() {
    let mut criterion = Criterion::default().configure_from_args();
    uncontended(&mut criterion);
    contended(&mut criterion);
    pools(&mut criterion);
}

criterion_main!(all);
