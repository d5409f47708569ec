//! An endpoint's stream behind the standard I/O traits.

use super::cooperation::Turn;
use super::request::timed_out;
use super::stream::receive;
use crate::raw::{Buffer, Fill};
use crate::{Endpoint, Error, ErrorKind, Request, Result, Sending, Single, Threading};
use std::io::{self, BufRead, Cursor, Read};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

/// The most that one asynchronous or timed write copies.
const MAX_WRITE: usize = 256 << 10;

fn unless_at_end<T: Default>(error: Error) -> Result<T> {
    if error.kind() == ErrorKind::EndOfStream { Ok(T::default()) } else { Err(error) }
}

impl<M: Threading> Endpoint<M> {
    /// Wraps the endpoint in the standard I/O traits.
    pub fn into_stream(self) -> Stream<M> {
        Stream {
            endpoint: Some(self),
            unread: Cursor::default(),
            writing: None,
            spare: Vec::new(),
            readable: None,
            reader: None,
            turn: Turn::default(),
            closing: None,
            timeout: None,
        }
    }
}

/// An endpoint's stream as [`Read`] and [`Write`](io::Write), and with the features `tokio` or
/// `futures-io` as their `AsyncRead` and `AsyncWrite`.
///
/// It reads as ended once the peer has closed, and fails if the peer has died. Shutting it down
/// closes both directions, and discards what has yet to be read: a later read fails. As on a socket,
/// each write goes by itself, so put a `BufWriter` before many short ones.
pub struct Stream<M: Threading = Single> {
    /// Ends when there are bytes, so that what happens on other endpoints wakes no reader. It is
    /// first, to be cancelled before the endpoint closes.
    readable: Option<Request<(), (), M>>,
    endpoint: Option<Endpoint<M>>,
    unread: Cursor<Vec<u8>>,
    writing: Option<Sending<Vec<u8>, M>>,
    spare: Vec<u8>,
    /// A task that waits to read, since another may shut the stream down.
    reader: Option<Waker>,
    turn: Turn,
    closing: Option<Request<(), (), M>>,
    timeout: Option<Duration>,
}

super::opaque_debug!(Stream<M: Threading>);

impl<M: Threading> Unpin for Stream<M> {}

impl<M: Threading> Stream<M> {
    /// The endpoint, unless the stream has been shut down.
    pub fn endpoint(&self) -> Option<&Endpoint<M>> {
        self.endpoint.as_ref()
    }

    /// Has each blocking read, write and flush fail as [timed out](io::ErrorKind::TimedOut) after
    /// `timeout`. Such a call has moved no bytes, and can be repeated. Writes are then copied, so
    /// it is the next write or flush that waits for one, and reports its failure.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Takes some of `bytes`, which it copies. The last write must have ended.
    fn start_write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (mut copy, len) = (std::mem::take(&mut self.spare), bytes.len().min(MAX_WRITE));
        copy.clear();
        copy.extend_from_slice(&bytes[..len]);
        self.writing = Some(self.open_endpoint()?.start_stream_send(copy));
        Ok(len)
    }

    fn open_endpoint(&self) -> io::Result<&Endpoint<M>> {
        self.endpoint().ok_or_else(|| {
            io::Error::new(io::ErrorKind::BrokenPipe, "the stream has been shut down")
        })
    }

    /// A stream that has been shut down has not ended: what the peer sends is lost.
    fn take_unread(&mut self, most: usize) -> io::Result<&[u8]> {
        let start = self.unread.position() as usize;
        let len = most.min(self.unread.get_ref().len() - start);
        if len == 0 && most > 0 {
            self.open_endpoint()?;
        }
        self.unread.consume(len);
        Ok(&self.unread.get_ref()[start..][..len])
    }

    /// The endpoint, if it is there that the next bytes must come from.
    fn source(&self) -> Option<&Endpoint<M>> {
        self.endpoint().filter(|_| self.unread.position() == self.unread.get_ref().len() as u64)
    }
}

/// What the asynchronous traits of tokio and of `futures` share.
#[cfg_attr(not(any(feature = "tokio", feature = "futures-io")), allow(dead_code))]
impl<M: Threading> Stream<M> {
    /// Takes up to `most` bytes, or none at the end.
    pub(super) fn poll_take(
        &mut self,
        context: &mut Context<'_>,
        most: usize,
    ) -> Poll<io::Result<&[u8]>> {
        if self.source().is_some() && most > 0 {
            let polled = self.poll_bytes(context);
            self.reader = polled.is_pending().then(|| context.waker().clone());
            self.unread = Cursor::new(ready!(polled).or_else(unless_at_end)?);
        }
        Poll::Ready(self.take_unread(most))
    }

    fn poll_bytes(&mut self, context: &mut Context<'_>) -> Poll<Result<Vec<u8>>> {
        while let Some(endpoint) = &self.endpoint {
            ready!(poll_slot(&mut self.readable, context))?;
            if let Some(bytes) = ready!(self.turn.take(context, || endpoint.stream_data().now())) {
                return Poll::Ready(bytes);
            }
            let watch = |raw: &_| receive(endpoint.id, Fill::Readable)(raw, Buffer::EMPTY);
            self.readable =
                Some(Request::without_result(endpoint.worker(), watch).cancelled_on_drop());
        }
        Poll::Ready(Ok(Vec::new()))
    }

    /// Takes some of `bytes`, once the last write is on its way.
    pub(super) fn poll_write(
        &mut self,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(context))?;
        Poll::Ready(self.start_write(bytes))
    }

    /// Waits until the last write is on its way.
    pub(super) fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(spare) = ready!(poll_slot(&mut self.writing, context))? {
            self.spare = spare;
        }
        Poll::Ready(Ok(()))
    }

    /// Flushes and closes.
    pub(super) fn poll_close(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(context))?;
        self.readable = None;
        if let Some(endpoint) = self.endpoint.take() {
            self.closing = Some(endpoint.start_close());
        }
        self.reader.take().into_iter().for_each(Waker::wake);
        poll_slot(&mut self.closing, context).map_ok(drop).map_err(Into::into)
    }
}

fn poll_slot<T, B: Send, M: Threading>(
    slot: &mut Option<Request<T, B, M>>,
    context: &mut Context<'_>,
) -> Poll<Result<Option<T>>> {
    let Some(request) = slot else { return Poll::Ready(Ok(None)) };
    let result = ready!(Pin::new(request).poll(context));
    *slot = None;
    Poll::Ready(Ok(Some(result?)))
}

impl<M: Threading> Read for Stream<M> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(endpoint) = self.source() else {
            return self.take_unread(buffer.len())?.read(buffer);
        };
        if let Some(timeout) = self.timeout.filter(|_| !buffer.is_empty()) {
            let bytes = endpoint.stream_data().wait_timeout(timeout)?;
            self.unread = Cursor::new(bytes.or_else(unless_at_end)?);
            return self.unread.read(buffer);
        }
        let received = endpoint.worker().read_into(buffer, receive(endpoint.id, Fill::Elements(1)));
        Ok(received.map(|received| received.len).or_else(unless_at_end)?)
    }
}

impl<M: Threading> io::Write for Stream<M> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush()?;
        if self.timeout.is_some() {
            return self.start_write(bytes);
        }
        self.open_endpoint()?.stream_send(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if let (Some(writing), Some(timeout)) = (&self.writing, self.timeout)
            && !writing.completes_within(timeout)
        {
            return Err(timed_out(timeout).into());
        }
        if let Some(writing) = self.writing.take() {
            self.spare = writing.wait()?;
        }
        Ok(())
    }
}

#[cfg(feature = "futures-io")]
impl<M: Threading> futures_io::AsyncRead for Stream<M> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(ready!(self.get_mut().poll_take(context, buffer.len()))?.read(buffer))
    }
}

#[cfg(feature = "futures-io")]
impl<M: Threading> futures_io::AsyncWrite for Stream<M> {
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

    fn poll_close(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Self::poll_close(self.get_mut(), context)
    }
}
