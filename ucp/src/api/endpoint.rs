//! The endpoint, and its calls that move no data.

use crate::raw::Id;
use crate::{Error, Next, Request, Result, Single, Threading, Worker};
use std::net::SocketAddr;

/// A worker's way to one peer. What is sent on it arrives in order.
///
/// If the peer dies or cannot be reached, the endpoint's operations fail and no others do.
/// Dropping it closes it in the background, after what has been queued.
pub struct Endpoint<M: Threading = Single> {
    worker: Worker<M>,
    pub(crate) id: Id,
    /// An active message's sender is only lent.
    is_owned: bool,
}

super::opaque_debug!(Endpoint<M: Threading>);

impl<M: Threading> Endpoint<M> {
    pub(super) fn owning(worker: &Worker<M>, id: Id) -> Self {
        Self { worker: worker.clone(), id, is_owned: true }
    }

    pub(super) fn lent(worker: &Worker<M>, id: Id) -> Self {
        Self { worker: worker.clone(), id, is_owned: false }
    }

    /// The worker that it belongs to.
    #[inline(always)]
    pub fn worker(&self) -> &Worker<M> {
        &self.worker
    }

    /// Connects now, instead of on first use, and waits for that.
    pub fn establish(&self) -> Result<()> {
        Ok(self.start_establish().wait()?)
    }

    /// Starts to [`establish`](Self::establish).
    pub fn start_establish(&self) -> Request<(), (), M> {
        Request::without_result(&self.worker, |raw| {
            raw.activate(self.id)?;
            raw.flush(self.id, || raw.request())
        })
    }

    /// Waits until earlier puts and atomics have taken effect, gets are complete, and messages are
    /// on their way. It fails if the target refused a posted access, if a device failed one, or if
    /// one failed whose request had been dropped.
    pub fn flush(&self) -> Result<()> {
        self.worker.block_on(|raw| raw.flush(self.id, || raw.request())).map(drop)
    }

    /// Starts a [`flush`](Self::flush).
    pub fn start_flush(&self) -> Request<(), (), M> {
        Request::without_result(&self.worker, |raw| raw.flush(self.id, || raw.request()))
    }

    /// Flushes and closes. It gives up on a peer that takes nothing for `FERRULE_CLOSE_TIMEOUT`.
    pub fn close(self) -> Result<()> {
        Ok(self.start_close().wait()?)
    }

    /// Starts to [`close`](Self::close).
    pub fn start_close(self) -> Request<(), (), M> {
        self.end(false)
    }

    /// Closes at once. Unfinished operations end as [cancelled](crate::ErrorKind::Cancelled).
    pub fn abort(self) {
        drop(self.end(true));
    }

    fn end(mut self, force: bool) -> Request<(), (), M> {
        Request::without_result(&self.worker, |raw| {
            let request = raw.request()?;
            self.is_owned = false;
            Ok(raw.close(self.id, force, request))
        })
    }

    /// The name of the transport of its short messages, such as `shm`, once it is connected.
    /// Later releases may add names.
    pub fn transport(&self) -> Option<&'static str> {
        self.worker.raw().endpoint_info(self.id)?.transport
    }

    /// The local and the peer's socket address, if it was made through a listener.
    pub fn socket_addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        self.worker.raw().endpoint_info(self.id)?.socket_addresses
    }

    /// Why it has failed, when it does. This connects it, so that the peer's death is seen, or
    /// else gives the reason why it cannot.
    ///
    /// A posted receive belongs to no endpoint, so wait for this beside one that only a single
    /// peer can serve.
    pub fn failure(&self) -> Next<'_, Error, M> {
        let is_refused = self.worker.raw().activate(self.id).is_err();
        Next::new(&self.worker, [self.id.0, is_refused.into()], |worker, [id, is_refused]| {
            if is_refused != 0
                && let Err(why) = worker.raw().activate(Id(id))
            {
                return Some(why);
            }
            match worker.raw().endpoint_info(Id(id)) {
                Some(info) => info.failure,
                None => Some(ucs::error!(Disconnected, "the peer has gone")),
            }
        })
    }
}

impl<M: Threading> Drop for Endpoint<M> {
    fn drop(&mut self) {
        if self.is_owned {
            self.worker.raw().close_detached(self.id);
        }
    }
}
