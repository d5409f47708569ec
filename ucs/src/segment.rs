//! Shared memory without a name: sealed memfds, which no kill can leave behind.

use crate::{OsContext, Result, SpanMut, bail, fork::Fd, rcache::report_unmap};
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::retry_on_intr;
use rustix::process::{Resource, getrlimit};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicU64;

const NAME: &str = "ferrule";

/// Whether a path that `/proc` shows is that of a file from [`create`].
pub fn is_ours(path: &str) -> bool {
    path.trim_end_matches(" (deleted)").strip_prefix("/memfd:") == Some(NAME)
}

/// Creates `len` zeroed bytes whose size nobody can change.
pub fn create(len: usize) -> Result<Fd> {
    // The kernel would answer with SIGXFSZ.
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| len as u64 > limit) {
        bail!(
            LimitExceeded,
            "{len} bytes of shared memory exceed `ulimit -f` of {limit}; raise that"
        );
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = Fd::open("create shared memory", || fs::memfd_create(NAME, flags))?;
    fs::ftruncate(&file, len as u64).context(format_args!("size {len} bytes of shared memory"))?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
        .context("seal shared memory")?;
    Ok(file)
}

/// Holds a file of `len` bytes to the kernel's rule for private memory. The kernel itself would
/// refuse only a first touch, by SIGBUS or by killing a process.
pub fn commit(file: &Fd, len: usize) -> Result<()> {
    match std::fs::read("/proc/sys/vm/overcommit_memory").as_deref() {
        Ok(b"1\n") => Ok(()),
        Ok(b"2\n") => take_pages(file, len),
        _ if len as u128 <= memory_and_swap() => Ok(()),
        _ => bail!(OutOfMemory, "{len} bytes are more than this host's memory and swap"),
    }
}

fn memory_and_swap() -> u128 {
    let host = rustix::system::sysinfo();
    (u128::from(host.totalram) + u128::from(host.totalswap)) * u128::from(host.mem_unit)
}

fn take_pages(file: &Fd, len: usize) -> Result<()> {
    // A signal undoes a whole call, so a long one might never end under a profiler.
    const PIECE: usize = 256 << 10;
    let take = |at: usize| {
        fs::fallocate(file, FallocateFlags::empty(), at as u64, PIECE.min(len - at) as u64)
    };
    (0..len)
        .step_by(PIECE)
        .try_for_each(|at| retry_on_intr(|| take(at)))
        .context(format_args!("commit {len} bytes of shared memory"))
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

/// A writable mapping at an address of the caller's choice, which `memmap2` does not offer.
#[derive(Debug)]
pub struct Pages(SpanMut<'static>);

impl Pages {
    /// Maps `len` bytes, of a file from an offset or else private and zeroed.
    ///
    /// # Safety
    /// With `at`, whatever is mapped there is replaced.
    pub unsafe fn map(len: usize, at: Option<*mut u8>, file: Option<(&Fd, usize)>) -> Result<Self> {
        use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
        let (hint, access) = (at.unwrap_or_default().cast(), ProtFlags::READ | ProtFlags::WRITE);
        let fixed = if at.is_some() { MapFlags::FIXED } else { MapFlags::empty() };
        at.inspect(|at| report_unmap(at.addr(), len));
        // SAFETY: a new mapping harms nothing but what the caller has given up.
        let start = unsafe {
            match file {
                Some((file, from)) => {
                    mmap(hint, len, access, fixed | MapFlags::SHARED, file, from as u64)
                }
                None => mmap_anonymous(hint, len, access, fixed | MapFlags::PRIVATE),
            }
        };
        let start = start.context(format_args!("map {len} bytes"))?;
        // SAFETY: mapped until `drop`.
        Ok(Self(unsafe { SpanMut::new(start.cast(), len) }))
    }

    /// All of it.
    pub fn bytes(&self) -> SpanMut<'_> {
        self.0
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // These calls bypass libc, where a program that reports unmaps has its hooks.
        report_unmap(self.0.as_ptr().addr(), self.0.len());
        // SAFETY: mapped by `map`, and no span of it outlives `self`.
        let _ = unsafe { rustix::mm::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}
