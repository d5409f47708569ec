//! The registration cache, told of unmaps by the program. One test, since reports are global.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use ucs::rcache::{
    Cache, doubt_external_reports, munmap_is_reported, report_unmap, set_external_reports,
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
    assert!(!holds(2..5), "a cache that missed reports keeps nothing");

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
