//! Level-triggered epoll sets, and an event counter to put in them.
//!
//! Mio's are edge-triggered. A worker's descriptor must stay readable until it is served,
//! since programs hand it to `poll` and to their own event loops.

use crate::{OsContext, Result, bail, fork::Fd};
use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec, epoll};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

pub use epoll::EventFlags as Interest;

/// A set of descriptors that is itself readable while one of them is ready.
#[derive(Debug)]
pub struct Poller(Fd);

impl Poller {
    /// An empty set.
    pub fn new() -> Result<Self> {
        Fd::open("create an epoll set", || epoll::create(epoll::CreateFlags::CLOEXEC)).map(Self)
    }

    /// Watches `source` until it is removed or closed.
    pub fn add(&self, source: impl AsFd, token: u64, interest: Interest) -> Result<()> {
        watched(epoll::add(self, source, epoll::EventData::new_u64(token), interest))
    }

    /// Changes what is watched on `source`.
    pub fn modify(&self, source: impl AsFd, token: u64, interest: Interest) -> Result<()> {
        watched(epoll::modify(self, source, epoll::EventData::new_u64(token), interest))
    }

    /// Stops watching `source`, if it was watched.
    pub fn remove(&self, source: impl AsFd) {
        let _ = epoll::delete(self, source);
    }

    /// The tokens of up to `N` ready descriptors. Never waits.
    pub fn ready<const N: usize>(&self) -> impl Iterator<Item = u64> + use<N> {
        let mut events = [const { MaybeUninit::<libc::epoll_event>::uninit() }; N];
        let (set, start) = (self.as_fd().as_raw_fd() as usize, events.as_mut_ptr());
        // Rustix's call leaves junk in the last argument, which valgrind reports to our users.
        // SAFETY: there is room for `N` events. The zeroes are no timeout and no signal mask.
        let count =
            unsafe { libc::syscall(libc::SYS_epoll_pwait, set, start, N, 0, 0_usize, 0_usize) };
        // SAFETY: the kernel has written that many.
        (0..count.max(0) as usize).map(move |index| unsafe { events[index].assume_init() }.u64)
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Explains why an epoll set did not take a descriptor.
pub(crate) fn watched(outcome: Result<(), impl Into<io::Error>>) -> Result<()> {
    match outcome.map_err(Into::into) {
        Err(why) if why.raw_os_error() == Some(libc::ENOSPC) => {
            bail!(LimitExceeded, "cannot watch a descriptor; raise fs.epoll.max_user_watches")
        }
        outcome => outcome.context("watch a descriptor"),
    }
}

/// Waits until `source` shows one of `events`, hangs up or fails, and says whether it did.
/// A signal ends the wait early.
pub fn wait_for(source: impl AsFd, events: PollFlags, timeout: Option<Duration>) -> bool {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    event::poll(&mut [PollFd::new(&source, events)], timeout.as_ref()).is_ok_and(|ready| ready > 0)
}

/// A descriptor that any thread can make readable.
#[derive(Debug)]
pub struct Signal(Fd);

impl Signal {
    /// A signal that is not raised.
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Fd::open("create an eventfd", || event::eventfd(0, flags)).map(Self)
    }

    /// Makes it readable.
    pub fn raise(&self) {
        // A full counter is readable already.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    /// Lowers it, and says whether it was raised.
    pub fn take(&self) -> bool {
        rustix::io::read(self, &mut [0; 8]).is_ok()
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
