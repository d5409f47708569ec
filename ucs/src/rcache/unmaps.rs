//! A fixed ring of the latest unmaps, which each cache reads at its own pace.
//!
//! Writers never wait. A reader that meets an entry that is overwritten, or not yet written,
//! takes everything to be unmapped.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// So many unmaps take about as long as registering a program's buffers again.
const CAPACITY: u64 = 16 << 10;
/// No thread is taken to be held up for longer than so many, between its report and its unmap.
const LATEST: u64 = 1024;
const PAGE_BITS: u32 = 12;
/// Each word holds a page number and, above it, the lap in which it was written.
const LAP_SHIFT: u32 = 57 - PAGE_BITS;
const LAST_PAGE: u64 = (1 << LAP_SHIFT) - 1;

/// Starts in the second lap, so that the zeroed ring holds no entry.
static HEAD: AtomicU64 = AtomicU64::new(CAPACITY);
static RING: [[AtomicU64; 2]; CAPACITY as usize] =
    [const { [const { AtomicU64::new(0) }; 2] }; CAPACITY as usize];

fn entry(position: u64) -> (&'static [AtomicU64; 2], u64) {
    (&RING[(position % CAPACITY) as usize], (position / CAPACITY) << LAP_SHIFT)
}

/// Tells every cache that the `len` bytes at `address` are about to lose their pages.
///
/// It neither allocates nor locks, so an allocator's hooks may call it.
pub fn report_unmap(address: usize, len: usize) {
    let first = address as u64 >> PAGE_BITS;
    let end = (address.saturating_add(len) as u64).div_ceil(1 << PAGE_BITS);
    let (words, lap) = entry(HEAD.fetch_add(1, SeqCst));
    words[0].store(lap | first.min(LAST_PAGE), SeqCst);
    words[1].store(lap | end.min(LAST_PAGE), SeqCst);
}

pub(super) struct Reader {
    position: u64,
}

impl Reader {
    pub fn new() -> Self {
        Self { position: HEAD.load(SeqCst) }
    }

    /// One that has only the latest of those which this one has yet to read.
    pub fn latest(&self) -> Self {
        Self { position: self.position.max(HEAD.load(SeqCst) - LATEST) }
    }
}

impl Iterator for Reader {
    type Item = Range<usize>;

    fn next(&mut self) -> Option<Range<usize>> {
        let head = HEAD.load(SeqCst);
        if self.position == head {
            return None;
        }
        let (words, lap) = entry(self.position);
        let [first, end] = [0, 1].map(|word| words[word].load(SeqCst) ^ lap);
        if head - self.position > CAPACITY || first.max(end) > LAST_PAGE {
            self.position = head;
            return Some(0..usize::MAX);
        }
        self.position += 1;
        Some((first << PAGE_BITS) as usize..(end << PAGE_BITS) as usize)
    }
}
