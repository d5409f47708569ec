//! The program's own reports of unmaps, which spare the cache userfaultfd.

use super::unmaps::{Reader, report_unmap};
use crate::log;
use crossbeam_utils::atomic::AtomicCell;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// Says whether a promise of reports is still kept.
pub type Check = fn() -> bool;

static PROMISE: AtomicCell<Option<Check>> = AtomicCell::new(None);
static DOUBTS: AtomicUsize = AtomicUsize::new(0);

/// With a `check`, promises that the program calls [`report_unmap`] for all memory that it unmaps,
/// moves or discards from now on. It is made before each registration is cached, since Open MPI
/// stops reporting without a word.
pub fn set_external_reports(check: Option<Check>) {
    if PROMISE.swap(check).is_some() && check.is_none() {
        doubt();
    }
}

/// The reports may be about to stop, so nothing stays cached without a new check.
pub fn doubt_external_reports() {
    if has_promised() {
        doubt();
    }
}

fn doubt() {
    DOUBTS.fetch_add(1, SeqCst);
    report_unmap(0, usize::MAX);
}

/// Changes whenever an earlier check has ceased to count.
pub(super) fn doubts() -> usize {
    DOUBTS.load(SeqCst)
}

/// The [`Check`] for a program that hooks libc.
pub fn munmap_is_reported() -> bool {
    let Ok(page) = memmap2::MmapMut::map_anon(1) else { return false };
    let (address, mut reports) = (page.as_ptr().addr(), Reader::new());
    drop(page);
    reports.any(|unmapped| unmapped.contains(&address))
}

pub(super) fn has_promised() -> bool {
    PROMISE.load().is_some()
}

pub(super) fn reports_unmaps() -> bool {
    let Some(check) = PROMISE.load() else { return false };
    let is_kept = check();
    if !is_kept {
        log!(Info, "the program has stopped reporting what it unmaps, so the kernel is asked");
        set_external_reports(None);
    }
    is_kept
}
