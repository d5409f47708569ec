//! The registration cache, told of unmaps by the program. One test, since reports are global.

use std::ops::Range;
use std::sync::Arc;
use ucs::rcache::{Cache, report_unmap, set_external_reports};
use ucs::segment::Pages;

#[test]
fn registrations_last_until_unmapped_evicted_or_unwatched() {
    let page = rustix::param::page_size();
    let bytes = |pages: Range<usize>| pages.start * page..pages.end * page;
    let cache = Cache::new(8 * page);
    let acquire = |pages| cache.acquire(bytes(pages), Ok, || true).unwrap();
    let holds = |pages| cache.lookup(bytes(pages)).is_some();

    acquire(1..3);
    assert!(!holds(1..3), "nothing watches memory that is not mapped");

    set_external_reports(true);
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
    set_external_reports(false);
    assert!(!holds(2..5));
}
