//! Memory for RMA that peers on the host map for themselves.
//!
//! A key is unpacked without talking to its owner, so the peer opens the owner's memfd through
//! `/proc`. A page in front of the data holds a cookie, which proves that it is the right file.

use crate::{Registration, SharedMemory};
use rustix::fs::{self, Mode, OFlags};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use ucs::segment::{self, Pages, Segment};
use ucs::{Result, SpanMut, fork::Fd};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const COOKIE: usize = 0;
const RETIRED: usize = 1;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Key {
    pid: U32,
    descriptor: U32,
    cookie: U64,
}

pub struct Allocation {
    key: Key,
    segment: Segment,
    /// The data once more, where the owner asked for it.
    placed: Option<Pages>,
    /// Held by the owner alone.
    file: Option<Fd>,
}

impl Allocation {
    /// # Safety
    /// With `at`, whatever is mapped there is replaced.
    pub unsafe fn new(len: usize, at: Option<*mut u8>) -> Result<Self> {
        let page = rustix::param::page_size();
        let file = segment::create(len.saturating_add(page))?;
        segment::commit(&file, len.saturating_add(page))?;
        let (segment, cookie) = (Segment::map(&file)?, ucs::random()?);
        segment.words()[COOKIE].store(cookie, SeqCst);
        // SAFETY: the caller's promise.
        let placed = at.map(|_| unsafe { Pages::map(len, at, Some((&file, page))) }).transpose()?;
        let descriptor = file.as_fd().as_raw_fd() as u32;
        let key = Key {
            pid: std::process::id().into(),
            descriptor: descriptor.into(),
            cookie: cookie.into(),
        };
        Ok(Self { key, segment, placed, file: Some(file) })
    }

    pub fn attach(key: &[u8]) -> Option<Self> {
        let key = Key::read_from_bytes(key).ok()?;
        let path = format!("/proc/{}/fd/{}", key.pid, key.descriptor);
        // Opening a stranger's device or pipe could have effects.
        if !fs::readlink(&path, Vec::new()).ok()?.as_bytes().starts_with(b"/memfd:ferrule") {
            return None;
        }
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let segment = Segment::map(fs::open(&path, flags, Mode::empty()).ok()?).ok()?;
        let genuine =
            segment.words().len() > RETIRED && key.cookie == segment.words()[COOKIE].load(SeqCst);
        genuine.then_some(Self { key, segment, placed: None, file: None })
    }
}

impl Registration for Allocation {
    fn key(&self) -> &[u8] {
        self.key.as_bytes()
    }
}

impl SharedMemory for Allocation {
    fn bytes(&self) -> SpanMut<'_> {
        let behind_the_cookie = || self.segment.bytes().skip(rustix::param::page_size());
        self.placed.as_ref().map_or_else(behind_the_cookie, Pages::bytes)
    }

    fn retired(&self) -> &AtomicU64 {
        &self.segment.words()[RETIRED]
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.file.is_some() && self.key.pid == std::process::id() {
            self.retired().store(1, SeqCst);
        }
    }
}
