//! How a thread sleeps until its worker has news.

use anyhow::Result;
use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::task::{Context, Wake, Waker};
use std::time::Duration;
use ucp::{Endpoint, Threading};

/// Its thread calls [`arm`](Self::arm), looks once more for what it wants, and then sleeps.
pub struct Sleeper<'a, M: Threading> {
    endpoint: &'a Endpoint<M>,
    /// For a worker with other threads, whose progress would take the news off its descriptor.
    bell: Option<(Waker, Receiver<()>)>,
}

impl<'a, M: Threading> Sleeper<'a, M> {
    pub fn new(endpoint: &'a Endpoint<M>, has_company: bool) -> Self {
        let (bell, rings) = mpsc::sync_channel(1);
        Self { endpoint, bell: has_company.then(|| (Arc::new(Bell(bell)).into(), rings)) }
    }

    pub fn arm(&self) {
        if let Some((waker, _)) = &self.bell {
            // A thread may await several things, so it waits for a failure, which any work wakes.
            let _ = pin!(self.endpoint.failure()).poll(&mut Context::from_waker(waker));
        }
    }

    /// Returns false if it slept for all of `limit`.
    pub fn sleep(&self, limit: Duration) -> Result<bool> {
        match &self.bell {
            Some((_, rings)) => Ok(rings.recv_timeout(limit).is_ok()),
            None => Ok(self.endpoint.worker().wait(Some(limit))?),
        }
    }
}

struct Bell(SyncSender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.try_send(());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_wakes_when_another_thread_has_completed_its_request() -> Result<()> {
        let context =
            ucp::Context::with_settings(ucp::Settings::default().set("UCX_TLS", "self")?)?;
        let worker = context.shared_worker()?;
        let endpoint = worker.connect(worker.address())?;
        endpoint.establish()?;
        let (receiving, sleeper) = (worker.start_recv(7, vec![0u8]), Sleeper::new(&endpoint, true));
        sleeper.arm();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                endpoint.send(7, &[1]).unwrap();
                while worker.progress() {}
            });
        });
        assert!(receiving.is_complete() && sleeper.sleep(Duration::from_secs(30))?);
        Ok(())
    }
}
