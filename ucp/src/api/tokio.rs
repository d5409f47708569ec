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
        if !self.raw().set_reactor(Box::new(descriptor.context("attach a worker to tokio")?)) {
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
        Self::poll_read(self.get_mut(), context, buffer.initialize_unfilled())
            .map_ok(|len| buffer.advance(len))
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
