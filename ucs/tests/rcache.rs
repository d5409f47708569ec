//! The registration cache, told of unmaps by the program. One test, since reports are global.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use ucs::rcache::{
    Cache, Pool, doubt_external_reports, munmap_is_reported, report_unmap, set_external_reports,
};
use ucs::segment::Pages;

static IS_HOOKED: AtomicBool = AtomicBool::new(false);

/// Stands for libc's, as Open MPI patches it.
#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(address: *mut libc::c_void, len: usize) -> libc::c_int {
    if IS_HOOKED.load(Relaxed) {
        report_unmap(address.addr(), len);
    }
    // SAFETY: the same contract.
    unsafe { libc::syscall(libc::SYS_munmap, address, len) as _ }
}

#[test]
fn registrations_last_until_unmapped_evicted_or_unwatched() {
    let page = rustix::param::page_size();
    let bytes = |pages: Range<usize>| pages.start * page..pages.end * page;
    let cache = Cache::new(8 * page);
    let acquire = |pages| cache.acquire(bytes(pages), Ok, || true).unwrap();
    let holds = |pages| cache.lookup(bytes(pages)).is_some();

    acquire(1..3);
    assert!(!holds(1..3), "nothing watches memory that is not mapped");

    set_external_reports(Some(|| true));
    let first = acquire(1..3);
    assert!(Arc::ptr_eq(&first, &cache.acquire(page + 1..2 * page + 1, Ok, || true).unwrap()));
    acquire(2..5);
    assert!(holds(1..3) && holds(2..5) && !holds(1..5), "overlapping regions coexist");

    report_unmap(page + 7, 1);
    assert!(!holds(1..3) && holds(2..5) && cache.has_garbage());
    cache.collect();
    assert_eq!(Arc::strong_count(&first), 1);

    cache.acquire(bytes(7..8), Ok, || false).unwrap();
    assert!(!holds(7..8), "what is abandoned may have been unmapped while it was registered");

    acquire(10..14);
    assert!(holds(2..5));
    acquire(20..24);
    assert!(holds(2..5) && !holds(10..14), "the least recently used makes room");

    (0..5000).for_each(|_| report_unmap(100 * page, page));
    assert!(holds(2..5));
    (0..20_000).for_each(|_| report_unmap(100 * page, page));
    assert!(!holds(2..5), "a cache that missed reports keeps nothing");

    thousands_of_buffers_stay_cached();
    a_miss_in_a_pool_registers_a_window();
    a_window_gives_way_to_the_pages_alone();

    // SAFETY: nothing is replaced.
    let own = unsafe { Pages::map(page, None, None) }.unwrap();
    let first = own.bytes().as_ptr().addr() / page;
    acquire(first..first + 1);
    assert!(holds(first..first + 1));
    drop(own);
    assert!(!holds(first..first + 1), "the program's hooks cannot see our own unmaps");

    acquire(2..5);
    set_external_reports(None);
    assert!(!holds(2..5));

    set_external_reports(Some(munmap_is_reported));
    IS_HOOKED.store(true, Relaxed);
    acquire(2..5);
    assert!(holds(2..5));
    doubt_external_reports();
    assert!(!holds(2..5));
    cache
        .acquire(bytes(2..5), |pages| Ok(pages).inspect(|_| doubt_external_reports()), || true)
        .unwrap();
    assert!(!holds(2..5), "its check came before the doubt");
    acquire(2..5);
    IS_HOOKED.store(false, Relaxed);
    acquire(7..8);
    assert!(!holds(7..8) && !holds(2..5), "a hook that is gone vouches for nothing");
}

const MIB: usize = 1 << 20;

fn mib(range: Range<usize>) -> Range<usize> {
    range.start * MIB..range.end * MIB
}

fn thousands_of_buffers_stay_cached() {
    let cache = Cache::new(usize::MAX);
    let holds = |nth: usize| cache.lookup(mib(nth..nth + 1)).is_some();
    for nth in 0..20_000 {
        cache.acquire(mib(nth..nth + 1), Ok, || true).unwrap();
        assert!(holds(0), "one that is in use makes no room");
    }
    assert_eq!((0..20_000).filter(|&nth| holds(nth)).count(), 16 << 10);
}

fn a_miss_in_a_pool_registers_a_window() {
    let cache = Cache::new(usize::MAX);
    let registered = |range| (*cache.acquire(mib(range), Ok, || true).unwrap()).clone();
    report_unmap(100 * MIB, 100 * MIB);
    let (pool, _nested) = (Pool::new(mib(101..131)), Pool::new(mib(104..105)));
    assert_eq!(registered(105..106), mib(104..108), "what was there before is no matter");
    assert_eq!(registered(107..108), mib(104..108));
    assert_eq!(registered(107..109), mib(104..112));
    assert_eq!([registered(102..103), registered(129..130)], [mib(101..104), mib(128..131)]);
    assert_eq!(registered(130..132), mib(130..132), "it is not within the pool");
    drop(pool);
    assert_eq!(registered(121..122), mib(121..122));
}

fn a_window_gives_way_to_the_pages_alone() {
    let (cache, _pool) = (Cache::new(usize::MAX), Pool::new(mib(100..200)));
    let registered = |range, register: fn(_) -> _| -> Range<usize> {
        Arc::unwrap_or_clone(cache.acquire(mib(range), register, || true).unwrap())
    };
    report_unmap(103 * MIB, 1);
    assert_eq!(registered(100..101, Ok), mib(100..101), "that unmap may be yet to happen");

    let amid_an_unmap = |pages| Ok(pages).inspect(|_| report_unmap(107 * MIB, 1));
    assert_eq!(registered(104..105, amid_an_unmap), mib(104..108));
    assert!(cache.lookup(mib(104..105)).is_none());

    let narrow_only = |pages: Range<usize>| match pages.len() {
        ..=MIB => Ok(pages),
        _ => Err(ucs::error!(LimitExceeded, "it is too long")),
    };
    assert_eq!(registered(108..109, narrow_only), mib(108..109));
    assert_eq!(registered(112..113, Ok), mib(112..113), "a refusal is not asked for again");
}
