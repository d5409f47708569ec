//! The worker, and its calls that move no data.

use super::{context::Context, mailbox::Mailbox};
use crate::raw::{self, Outcome, Parting, Started, WorkerOptions};
use crate::{Address, Endpoint, Request, Result, Single, Threading, Traffic};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::{fmt, time::Duration};

/// One end of communication: it has an address, matches messages and owns endpoints.
///
/// Clones refer to the same worker. It ends when they, its endpoints and its requests have all
/// been dropped: what is queued then has `FERRULE_CLOSE_TIMEOUT` to leave. A large message is
/// not queued while it waits for its receiver or is being read, and that receive then fails.
pub struct Worker<M: Threading = Single>(pub(super) M::Ref<Owner>);

pub(super) struct Owner {
    pub raw: Arc<raw::Worker>,
    pub mailbox: Arc<Mailbox>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: whatever could use the worker or a request holds the owner.
        unsafe { self.raw.end(Parting::Patient) };
    }
}

impl<M: Threading> Worker<M> {
    pub(super) fn new(context: &Context) -> Result<Self> {
        Self::with_options(context, WorkerOptions::default())
    }

    pub(super) fn with_options(context: &Context, options: WorkerOptions) -> Result<Self> {
        let options = WorkerOptions { is_shared: M::IS_SHARED, ..options };
        let mailbox = Arc::new(Mailbox::default());
        // SAFETY: an unshared worker is reached only through an `Rc`, and so by one thread.
        let raw = unsafe { raw::Worker::new(&context.0, options, mailbox.clone())? };
        Ok(Self(Owner { raw, mailbox }.into()))
    }

    #[inline(always)]
    pub(crate) fn raw(&self) -> &raw::Worker {
        &self.0.raw
    }

    /// Waits for an operation that `start` begins with a request from the pool.
    #[inline(always)]
    pub(super) fn block_on(
        &self,
        start: impl FnOnce(&raw::Worker) -> Result<Started>,
    ) -> Result<Outcome> {
        // SAFETY: every caller starts its operation on the worker that it is given.
        let outcome = unsafe { self.raw().finish(start(self.raw())?) };
        match outcome.error {
            None => Ok(outcome),
            Some(error) => Err(error),
        }
    }

    /// The context that it was made from.
    pub fn context(&self) -> Context {
        Context(self.raw().context().clone())
    }

    /// What a peer needs in order to [`connect`](Self::connect).
    pub fn address(&self) -> &Address {
        self.raw().address()
    }

    /// Creates an endpoint to a worker, which may be this one. The connection is made on first
    /// use, and the peer need not connect back in order to receive.
    pub fn connect(&self, address: &Address) -> Result<Endpoint<M>> {
        Ok(Endpoint::owning(self, self.raw().connect(address)?))
    }

    /// Moves data and completes requests, without waiting. Blocking calls and futures do this by
    /// themselves. Returns whether it did anything; amid a run of accesses it may not look for arrivals.
    #[inline]
    pub fn progress(&self) -> bool {
        self.raw().progress() > 0
    }

    /// Sleeps until [`progress`](Self::progress) has something to do or a [`Signaller`] signals,
    /// and then returns true; or until `timeout` has passed.
    ///
    /// A peer's put need not end the wait, so follow it with a message.
    ///
    /// It is for a worker's only thread. Another thread's progress could complete a request just
    /// before this one sleeps, and leave nothing to wake it. Threads that share a worker block on
    /// what they want instead, as with [`Request::completes_within`].
    pub fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        self.raw().wait(timeout)
    }

    /// For an event loop of your own: if this returns true, the worker's [descriptor](AsFd)
    /// becomes readable when there is something to do. If not, call progress and try again.
    pub fn arm(&self) -> Result<bool> {
        self.raw().arm()
    }

    /// Something with which any thread can end a [`wait`](Self::wait).
    pub fn signaller(&self) -> Signaller {
        Signaller(Arc::downgrade(&self.0.raw))
    }

    /// [Flushes](Endpoint::flush) every endpoint.
    pub fn flush(&self) -> Result<()> {
        self.block_on(|raw| raw.flush_all(|| raw.request())).map(drop)
    }

    /// Starts a [`flush`](Self::flush).
    pub fn start_flush(&self) -> Request<(), (), M> {
        Request::without_result(self, |raw| raw.flush_all(|| raw.request()))
    }

    /// On each endpoint, holds later operations until earlier puts, gets and atomics are complete
    /// at the target. It does not wait.
    pub fn fence(&self) -> Result<()> {
        self.raw().fence()
    }

    /// For `ferrule info`: the limits and protocols of each transport.
    #[doc(hidden)]
    pub fn transports(&self) -> Vec<raw::TransportInfo> {
        self.raw().transports()
    }

    /// How many messages each transport has carried.
    pub fn traffic(&self) -> Vec<Traffic> {
        self.raw().traffic()
    }

    /// For a person who wonders why something stalls: each endpoint's transport and why it was
    /// chosen, and every waiting operation with its tag, size and age. The layout may change.
    pub fn dump(&self) -> String {
        self.raw().dump(None)
    }
}

impl<M: Threading> Clone for Worker<M> {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Threading> AsFd for Worker<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.raw().descriptor()
    }
}

impl<M: Threading> fmt::Debug for Worker<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker({:016x})", self.address().worker_id())
    }
}

/// Wakes a worker from any thread.
#[derive(Clone, Debug)]
pub struct Signaller(Weak<raw::Worker>);

impl Signaller {
    /// Ends the worker's current [`wait`](Worker::wait), or else its next.
    pub fn signal(&self) {
        self.0.upgrade().iter().for_each(|worker| worker.signal());
    }
}
