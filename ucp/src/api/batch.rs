//! Many puts and gets with one completion.

use crate::{Endpoint, RemoteKey, Result, Sending, Single, Slice, Threading};
use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

/// One transfer of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// The offset in the local memory.
    pub local: usize,
    /// The offset in the peer's region.
    pub remote: usize,
    /// How many bytes.
    pub len: usize,
}

/// Transfers in progress. It gives a result for each, in their order, and one that is refused
/// fails alone, unless it is a device that refuses it.
/// [`wait`](Self::wait) for it or `.await` it; dropped, it goes on.
#[must_use = "the results are lost unless it is waited for"]
pub struct Batch<M: Threading = Single> {
    results: Vec<Result<()>>,
    pending: VecDeque<(usize, Sending<Slice, M>)>,
}

super::opaque_debug!(Batch<M: Threading>);

impl<M: Threading> Endpoint<M> {
    /// Starts a [`put`](Self::put) for each transfer.
    pub fn start_put_batch(
        &self,
        key: &RemoteKey,
        local: &Slice,
        transfers: &[Transfer],
    ) -> Batch<M> {
        Batch::start(local, transfers, |remote, part| self.start_put(key, remote, part))
    }

    /// Starts a [`get`](Self::get) for each transfer.
    pub fn start_get_batch(
        &self,
        key: &RemoteKey,
        local: &Slice,
        transfers: &[Transfer],
    ) -> Batch<M> {
        Batch::start(local, transfers, |remote, part| self.start_get(key, remote, part))
    }
}

impl<M: Threading> Batch<M> {
    fn start(
        local: &Slice,
        transfers: &[Transfer],
        start: impl Fn(usize, Slice) -> Sending<Slice, M>,
    ) -> Self {
        let mut pending = VecDeque::new();
        let begin = |(index, transfer): (usize, &Transfer)| {
            let request = start(transfer.remote, local.part(transfer.local, transfer.len)?);
            if request.is_complete() {
                request.wait()?;
            } else {
                pending.push_back((index, request));
            }
            Ok(())
        };
        Self { results: transfers.iter().enumerate().map(begin).collect(), pending }
    }

    /// Blocks until all have ended or `timeout` has passed, and says which.
    pub fn completes_within(&self, timeout: Duration) -> bool {
        let start = Instant::now();
        let mut left = self.pending.iter().filter(|(_, request)| !request.is_complete());
        left.all(|(_, request)| request.completes_within(timeout.saturating_sub(start.elapsed())))
    }

    /// Blocks until all have ended.
    pub fn wait(mut self) -> Vec<Result<()>> {
        for (index, request) in self.pending {
            self.results[index] = request.wait().map(drop).map_err(Into::into);
        }
        self.results
    }
}

impl<M: Threading> Future for Batch<M> {
    type Output = Vec<Result<()>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { results, pending } = self.get_mut();
        while let Some((index, request)) = pending.front_mut() {
            results[*index] = ready!(Pin::new(request).poll(context)).map(drop).map_err(Into::into);
            pending.pop_front();
        }
        Poll::Ready(std::mem::take(results))
    }
}
