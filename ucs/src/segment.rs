//! Shared memory without a name: sealed memfds, which no kill can leave behind.

use crate::{OsContext, Result, SpanMut, bail, fork::Fd};
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicU64;

/// Creates `len` zeroed bytes whose size nobody can change.
pub fn create(len: usize) -> Result<Fd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = Fd::open("create shared memory", || fs::memfd_create("ferrule", flags))?;
    fs::ftruncate(&file, len as u64).context(format_args!("size {len} bytes of shared memory"))?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
        .context("seal shared memory")?;
    Ok(file)
}

/// A mapping of a whole sealed file.
#[derive(Debug)]
pub struct Segment(MmapRaw);

impl Segment {
    /// Maps `file`, which may come from a peer.
    pub fn map(file: impl AsFd) -> Result<Self> {
        // A file that could shrink would let its maker end us with SIGBUS.
        if !fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            bail!(Protocol, "the peer's shared memory is not sealed");
        }
        MmapOptions::new().map_raw(file.as_fd().as_raw_fd()).map(Self).context("map shared memory")
    }

    /// All of it.
    #[inline]
    pub fn bytes(&self) -> SpanMut<'_> {
        // SAFETY: the mapping is writable, and lives as long as `self`.
        unsafe { SpanMut::new(self.0.as_mut_ptr(), self.0.len()) }
    }

    /// All of it, as atomic words.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: a mapping is page-aligned, and atomics allow any contents and any writer.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) }
    }
}
