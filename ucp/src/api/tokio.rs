//! Sleeping in tokio's event loop, and tokio's I/O traits.

use crate::raw::Reactor;
use crate::{Result, Stream, Threading, Worker};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, unix::AsyncFd};
use ucs::{OsContext, bail};

impl<M: Threading> Worker<M> {
    /// Has this worker's futures sleep on its descriptor in the current tokio runtime. Without
    /// this, Ferrule's async thread wakes them, which costs a further switch of threads.
    ///
    /// # Panics
    /// If the runtime was built without I/O.
    pub fn attach_to_tokio(&self) -> Result<()> {
        if tokio::runtime::Handle::try_current().is_err() {
            bail!(InvalidInput, "call attach_to_tokio from inside a tokio runtime");
        }
        // SAFETY: the worker drops its reactor before it closes the descriptor.
        let descriptor = unsafe {
            AsyncFd::register_with_interest(self.as_fd().as_raw_fd(), Interest::READABLE)
        };
        if !self.0.raw.set_reactor(Box::new(descriptor.context("attach a worker to tokio")?)) {
            bail!(InvalidInput, "the worker is attached to a runtime already");
        }
        Ok(())
    }
}

impl Reactor for AsyncFd<RawFd> {
    fn wake_when_readable(&self, waker: &Waker) -> Option<bool> {
        let mut has_fired = false;
        loop {
            match self.poll_read_ready(&mut Context::from_waker(waker)) {
                Poll::Ready(Ok(mut earlier)) => earlier.clear_ready(),
                Poll::Ready(Err(_)) => return None,
                Poll::Pending => return Some(has_fired),
            }
            has_fired = true;
        }
    }
}

impl<M: Threading> AsyncRead for Stream<M> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_mut().poll_take(context, buffer.remaining()).map_ok(|it| buffer.put_slice(it))
    }
}

impl<M: Threading> AsyncWrite for Stream<M> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Self::poll_write(self.get_mut(), context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Self::poll_flush(self.get_mut(), context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Self::poll_close(self.get_mut(), context)
    }
}

#[cfg(test)]
mod tests {
    use crate::raw::WorkerOptions;
    use crate::{Context, Settings, Worker};
    use std::time::{Duration, Instant};

    /// A peer that only gives room back wakes the task, brings it nothing, and uses its arming up.
    /// The async thread would make up for a task that then slept unarmed, so there is none.
    #[tokio::test]
    async fn a_task_that_is_woken_for_nothing_arms_again() {
        let context = Context::with_settings(Settings::default().set("TLS", "shm").unwrap());
        let [alice, bob]: [Worker; 2] = [(); 2].map(|()| {
            let simulated = Some(uct::Identity::generate().unwrap());
            let options = WorkerOptions { simulated, ..WorkerOptions::default() };
            Worker::with_options(context.as_ref().unwrap(), options).unwrap()
        });
        let [to_bob, to_alice] =
            [(&alice, &bob), (&bob, &alice)].map(|(from, to)| from.connect(to.address()).unwrap());
        let establishing = [&to_bob, &to_alice].map(|endpoint| endpoint.start_establish());
        while !establishing.iter().all(|it| it.is_complete()) {
            for worker in [&alice, &bob] {
                worker.raw().services().service_soon();
                worker.turn(Instant::now());
            }
        }
        alice.attach_to_tokio().unwrap();
        (0..20).for_each(|_| to_bob.send(1, &[0; 8000]).unwrap());

        let worker = alice.clone();
        let tasks = tokio::task::LocalSet::new();
        let sleeper = tasks.spawn_local(async move { worker.start_recv(2, vec![0]).await });
        let pause = || tasks.run_until(tokio::time::sleep(Duration::from_millis(20)));
        pause().await;
        (0..20).for_each(|_| assert!(bob.recv(1, &mut [0; 8000]).is_ok()));
        pause().await;
        to_alice.send(2, &[7]).unwrap();
        let woken = tasks.run_until(tokio::time::timeout(Duration::from_secs(10), sleeper)).await;
        assert_eq!(woken.expect("a lost wake-up").unwrap().unwrap().1, [7]);
    }
}
