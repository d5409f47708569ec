//! Memory for RMA that peers on the host map for themselves.
//!
//! A key is unpacked without talking to its owner, so the peer opens the owner's memfd through
//! `/proc`. A page in front of the data holds a cookie, which proves that it is the right file.

use crate::{Registration, SharedMemory};
use rustix::fs::{self, Mode, OFlags};
use rustix::process::{Resource, getrlimit};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use ucs::segment::{self, Pages, Segment};
use ucs::{OsContext, Result, SpanMut, bail, error, fork::Fd};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const COOKIE: usize = 0;
const RETIRED: usize = 1;
/// Half of the mappings that Linux gives a process by default. An allocator aborts without one.
const MAX_ATTACHED: usize = 32_000;

static ATTACHED: AtomicUsize = AtomicUsize::new(0);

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
        let descriptor = file.as_fd().as_raw_fd() as u32;
        // A region can do without one, and a connection or a file of the program's cannot.
        if getrlimit(Resource::Nofile)
            .current
            .is_some_and(|most| u64::from(descriptor) > most / 4 * 3)
        {
            bail!(LimitExceeded, "few descriptors are left; raise `ulimit -n`");
        }
        segment::commit(&file, len.saturating_add(page))?;
        let (segment, cookie) = (Segment::map(&file)?, ucs::random()?);
        segment.words()[COOKIE].store(cookie, SeqCst);
        // SAFETY: the caller's promise.
        let placed = at.map(|_| unsafe { Pages::map(len, at, Some((&file, page))) }).transpose()?;
        let key = Key {
            pid: std::process::id().into(),
            descriptor: descriptor.into(),
            cookie: cookie.into(),
        };
        Ok(Self { key, segment, placed, file: Some(file) })
    }

    pub fn attach(key: &[u8]) -> Result<Self> {
        let gone = || error!(InvalidKey, "it has gone, or its owner is in another PID namespace");
        let key = Key::read_from_bytes(key).map_err(|_| gone())?;
        if ATTACHED.load(SeqCst) >= MAX_ATTACHED {
            bail!(LimitExceeded, "{MAX_ATTACHED} keys are mapped already");
        }
        let path = format!("/proc/{}/fd/{}", key.pid, key.descriptor);
        let name = fs::readlink(&path, Vec::new()).context(format_args!("read {path}"))?;
        // Opening a stranger's device or pipe could have effects.
        if !name.to_str().is_ok_and(segment::is_ours) {
            return Err(gone());
        }
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = Fd::open(format_args!("open {path}"), || fs::open(&path, flags, Mode::empty()))?;
        let segment = Segment::map(file)?;
        if segment.words().len() <= RETIRED || key.cookie != segment.words()[COOKIE].load(SeqCst) {
            return Err(gone());
        }
        ATTACHED.fetch_add(1, SeqCst);
        Ok(Self { key, segment, placed: None, file: None })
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
        if self.file.is_none() {
            ATTACHED.fetch_sub(1, SeqCst);
        } else if self.key.pid == std::process::id() {
            self.retired().store(1, SeqCst);
        }
    }
}
