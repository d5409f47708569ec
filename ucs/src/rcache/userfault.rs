//! Hears of unmaps from the kernel.
//!
//! Ranges are registered for write protection and never protected, so they raise no faults.
//! Whoever unmaps one waits until the monitor has read the event, perhaps with the allocator
//! locked: the monitor's thread must never allocate, free or take a lock.

use super::{mappings, report_unmap};
use crate::fork::{Fd, Generation, PerProcess};
use crate::host;
use crate::{Error, ErrorKind, OsContext, Result, bail, log, poller};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Once, OnceLock};
use std::{io, thread};

// From linux/userfaultfd.h.
const API_VERSION: u64 = 0xaa;
const USER_MODE_ONLY: u32 = 1;
const FEATURE_WRITE_PROTECT: u64 = 1;
const FEATURES_REMAP_REMOVE_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const MODE_WRITE_PROTECT: u64 = 1 << 1;
const EVENT_REMAP: u8 = 0x14;
const API: u32 = 0x3f;
const REGISTER: u32 = 0x00;
const WRITE_PROTECT: u32 = 0x06;

static MONITOR: OnceLock<Option<Arc<Monitor>>> = OnceLock::new();

fn explain(why: &Error) {
    static EXPLAINED: Once = Once::new();
    EXPLAINED.call_once(|| log!(Info, "memory is registered for each transfer: {why}"));
}

pub(super) struct Monitor {
    descriptor: Fd,
    generation: Generation,
    /// Set from before an event is read, which releases its cause, until it is reported.
    busy: AtomicBool,
}

impl Monitor {
    /// Starts the monitor on first use, or on a later one after a shortage. A forked child has none.
    pub fn get() -> Option<&'static Self> {
        static STARTING: PerProcess<()> = PerProcess::new();
        if MONITOR.get().is_none() {
            let _alone = STARTING.lock();
            match MONITOR.get().is_none().then(Self::start) {
                Some(Ok(monitor)) => _ = MONITOR.set(Some(monitor)),
                Some(Err(why)) => {
                    explain(&why);
                    if !matches!(why.kind(), ErrorKind::LimitExceeded | ErrorKind::OutOfMemory) {
                        _ = MONITOR.set(None);
                    }
                }
                None => {}
            }
        }
        MONITOR.get()?.as_deref().filter(|monitor| monitor.generation.is_current())
    }

    /// Whether [`get`](Self::get) would give one. It starts no thread.
    pub fn is_possible() -> bool {
        match MONITOR.get() {
            Some(_) => Self::get().is_some(),
            None => Self::open().inspect_err(explain).is_ok(),
        }
    }

    fn open() -> Result<Self> {
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
        // SAFETY: the descriptor is never used to change memory.
        let open = |more| unsafe { userfaultfd(flags | UserfaultfdFlags::from_bits_retain(more)) };
        // Before Linux 5.11 the flag is unknown, and needless.
        let descriptor = Fd::open("open a userfaultfd", || match open(USER_MODE_ONLY) {
            Err(Errno::INVAL) => open(0),
            opened => opened,
        })?;
        let (generation, busy) = (Generation::current(), AtomicBool::new(true));
        let monitor = Self { descriptor, generation, busy };
        let [_, features, _] = monitor
            .control(API, [API_VERSION, FEATURES_REMAP_REMOVE_UNMAP, 0])
            .context("ask userfaultfd for unmap events")?;
        if features & FEATURE_WRITE_PROTECT == 0 {
            bail!(
                Unsupported,
                "watching for unmaps takes Linux 5.7 on x86-64, and 6.10 on aarch64"
            );
        }
        Ok(monitor)
    }

    fn start() -> Result<Arc<Self>> {
        let monitor = Arc::new(Self::open()?);
        let served = monitor.clone();
        host::spawn("ferrule-unmaps", move || served.run())?;
        // A thread allocates as it starts, so nothing may be watched until it has.
        while monitor.busy.load(SeqCst) {
            thread::yield_now();
        }
        Ok(monitor)
    }

    fn run(&self) {
        loop {
            self.busy.store(false, SeqCst);
            poller::wait_for(&self.descriptor, PollFlags::IN, None);
            self.busy.store(true, SeqCst);
            let mut event = [0; 32];
            while rustix::io::read(&self.descriptor, &mut event) == Ok(event.len()) {
                let (words, _) = event.as_chunks();
                let [start, end, len] = [1, 2, 3].map(|at| u64::from_ne_bytes(words[at]) as usize);
                report_unmap(start, if event[0] == EVENT_REMAP { len } else { end - start });
            }
        }
    }

    /// False for memory that cannot be watched, such as a mapped file.
    ///
    /// It watches whole mappings. Watching a part would split one for good: the program could no
    /// longer `mremap` it, and might run out of mappings.
    pub fn watch(&self, pages: &Range<usize>) -> bool {
        !mappings::are_many()
            && mappings::stable_around(pages).is_some_and(|whole| {
                let request = [whole.start as u64, whole.len() as u64, MODE_WRITE_PROTECT, 0];
                self.control(REGISTER, request)
                    .context("have userfaultfd watch it")
                    .inspect_err(explain)
                    .is_ok()
            })
    }

    /// Whether every unmap so far has been reported.
    ///
    /// One thread can map an address again before another's unmap of it has raised its event.
    /// In that gap the kernel answers `EAGAIN` even to an empty request.
    pub fn is_settled() -> bool {
        let Some(Some(monitor)) = MONITOR.get() else { return true };
        if !monitor.generation.is_current() {
            return true;
        }
        let answer = monitor.control(WRITE_PROTECT, [0; 3]);
        !answer.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            && !monitor.busy.load(SeqCst)
    }

    fn control<const N: usize>(&self, number: u32, mut argument: [u64; N]) -> io::Result<[u64; N]> {
        let request = libc::_IOWR::<[u64; N]>(API_VERSION as u32, number);
        // SAFETY: the request carries the size of its argument, which is plain numbers.
        match unsafe { libc::ioctl(self.descriptor.as_fd().as_raw_fd(), request, &mut argument) } {
            0 => Ok(argument),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
