//! One established connection: coalescing on the way out, landing in place on the way in.

use super::frames::{HEADER, Header, Parser};
use super::socket;
use crate::{Conn, Message, Sent, Sink};
use rustix::event::PollFlags;
use std::time::Duration;
use ucs::{OsContext, Result, Span, SpanMut, bail, fork::Fd, poller::wait_for};
use zerocopy::IntoBytes;

/// Longer messages are written from the user's buffer, as a copy would cost more than a call.
const MAX_COALESCED: usize = 16 << 10;
/// A burst is written once it is this long.
const MAX_BURST: usize = 60 << 10;

pub struct Stream {
    pub socket: Fd,
    parser: Parser,
    /// What the kernel has not taken, from `written` on.
    outbox: Vec<u8>,
    written: usize,
    /// The posted messages in the outbox.
    posted: usize,
    /// The posted messages that have left it, and that the sink has not heard of.
    pub unreported: usize,
    /// A message has gone out since the last progress, so the next ones wait for company.
    pub in_burst: bool,
    /// The kernel took less than it was offered.
    pub blocked: bool,
    /// A write has failed. Reading goes on, since what had arrived must stay receivable.
    broken: bool,
}

impl Stream {
    pub fn new(socket: Fd) -> Self {
        Self {
            socket,
            parser: Parser::default(),
            outbox: Vec::new(),
            written: 0,
            posted: 0,
            unreported: 0,
            in_burst: false,
            blocked: false,
            broken: false,
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    pub fn send(&mut self, message: &Message<'_>) -> Sent {
        if self.blocked || self.broken {
            return Sent::Retry;
        }
        self.outbox.extend_from_slice(Header::of(message).as_bytes());
        self.outbox.extend_from_slice(message.header);
        let mut uncopied = message.payload;
        let may_wait = std::mem::replace(&mut self.in_burst, true);
        if uncopied.len() <= if may_wait { MAX_COALESCED } else { 1024 } {
            std::mem::replace(&mut uncopied, Span::EMPTY).append_to(&mut self.outbox);
        }
        if !(may_wait && uncopied.is_empty() && self.outbox.len() < MAX_BURST) {
            self.write(uncopied);
            if self.is_flushed() && !self.broken {
                return Sent::Done;
            }
        }
        self.posted += 1;
        Sent::Posted
    }

    /// Writes the outbox and then `more`, and keeps what the kernel does not take.
    fn write(&mut self, more: Span<'_>) {
        let waiting = &self.outbox[self.written..];
        let Ok(taken) = socket::write(&self.socket, waiting.into(), more) else {
            (self.broken, self.blocked, self.written) = (true, false, 0);
            return self.outbox.clear();
        };
        if let Some(beyond) = taken.checked_sub(waiting.len()) {
            self.outbox.clear();
            self.written = 0;
            self.unreported += std::mem::take(&mut self.posted);
            more.skip(beyond).append_to(&mut self.outbox);
        } else {
            self.written += taken;
            more.append_to(&mut self.outbox);
        }
        self.blocked = !self.is_flushed();
    }

    /// Writes what is waiting, and says whether it could.
    pub fn flush(&mut self) -> bool {
        // A writable socket has a third of its buffer free, so that what follows goes uncopied.
        let writable = || wait_for(&self.socket, PollFlags::OUT, Some(Duration::ZERO));
        let ready = !self.is_flushed() && (!self.blocked || writable());
        if ready {
            self.write(Span::EMPTY);
        }
        ready
    }

    /// Reads once, and says whether anything came.
    pub fn receive(&mut self, scratch: &mut [u8], conn: Conn, sink: &mut dyn Sink) -> Result<bool> {
        let divided = self.parser.divided;
        let landing = divided.and_then(|(header, left)| {
            let landing = sink.landing(conn, header.kind, header.word.get())?.take(left);
            (!landing.is_empty()).then_some((landing, header.word.get(), left))
        });
        let (received, landed) = match landing {
            None => (socket::read(&self.socket, scratch.into(), SpanMut::EMPTY), None),
            Some((landing, word, left)) => {
                // Taking only the next header lets its frame land in place too.
                let next = &mut scratch[..if landing.len() == left { HEADER } else { 0 }];
                (socket::read(&self.socket, landing, next.into()), Some((word, landing.len())))
            }
        };
        let Some(mut len) = received.context("receive from the peer")? else { return Ok(false) };
        if len == 0 {
            bail!(Disconnected, "the peer has closed or exited");
        }
        if let Some((word, room)) = landed {
            sink.landed(conn, word, len.min(room));
            self.parser.advance(len.min(room));
            len = len.saturating_sub(room);
        }
        self.parser.feed(&scratch[..len], conn, sink).map(|()| true)
    }

    /// Takes a step towards closing, and says whether the peer's kernel has all that was sent.
    ///
    /// Closing sooner could lose data: unread input makes the kernel reset the connection.
    pub fn drain(&mut self, scratch: &mut [u8]) -> bool {
        self.flush();
        let input = socket::read(&self.socket, scratch.into(), SpanMut::EMPTY);
        if self.is_flushed() {
            let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
        }
        let is_gone = self.broken || matches!(input, Err(_) | Ok(Some(0)));
        is_gone || (self.is_flushed() && socket::unacknowledged(&self.socket) <= 1)
    }
}
