//! One established connection: coalescing on the way out, landing in place on the way in.

use super::frames::{HEADER, Header, Parser};
use super::{socket, splice::Splicer};
use crate::{Conn, Message, Sent, Sink, coalescing::Coalescing};
use rustix::{event::PollFlags, io::Errno};
use std::time::Duration;
use ucs::{OsContext, Result, Span, SpanMut, bail, fork::Fd, log, poller::wait_for};
use zerocopy::IntoBytes;

/// Longer messages are written from the user's buffer, as a copy would cost more than a call.
const MAX_COALESCED: usize = 16 << 10;
/// A burst is written once it is this long.
const MAX_BURST: usize = 60 << 10;
const IDLE_ROOM: usize = 4 << 10;
const PADDING: u8 = 128;

/// The padding for a payload at `address` that has `ahead` bytes before it in its write.
///
/// An idle socket's data starts at a page's beginning, or a few short frames into it. And on AMD's
/// processors, the kernel's copy is three times slower if its target lies 1 to 31 bytes further into
/// a page than its source, which is where a header would put a page-aligned buffer.
fn padding(ahead: usize, address: usize) -> u8 {
    let beyond_harm = ahead.wrapping_sub(address).wrapping_sub(32).wrapping_add(PADDING.into());
    if beyond_harm % 4096 < PADDING.into() { PADDING } else { 0 }
}

pub struct Stream {
    pub socket: Fd,
    parser: Parser,
    /// What the kernel has not taken, from `written` on.
    outbox: Vec<u8>,
    written: usize,
    /// Where each posted message in the outbox ends.
    posted: Vec<usize>,
    /// The posted messages that have left it, and that the sink has not heard of.
    pub unreported: usize,
    /// A message has gone out since the last progress, so the next ones may wait for company.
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
            posted: Vec::new(),
            unreported: 0,
            in_burst: false,
            blocked: false,
            broken: false,
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    /// Whether its outbox has more memory than an idle connection should keep.
    pub fn is_roomy(&self) -> bool {
        self.outbox.capacity() > IDLE_ROOM
    }

    pub fn shrink_if_flushed(&mut self) {
        if self.is_flushed() {
            self.outbox.shrink_to_fit();
            self.posted.shrink_to_fit();
        }
    }

    pub fn send(
        &mut self,
        message: &Message<'_>,
        splicer: &mut Splicer,
        coalescing: &mut Coalescing,
    ) -> Sent {
        if self.blocked || self.broken {
            return Sent::Retry;
        }
        let (mut header, mut uncopied) = (Header::of(message), message.payload);
        let follows =
            std::mem::replace(&mut self.in_burst, true) && uncopied.len() <= MAX_COALESCED;
        let may_wait = message.is_preamble || (follows && coalescing.defers());
        let is_copied = uncopied.len() <= if may_wait { MAX_COALESCED } else { 1024 };
        if !is_copied {
            let ahead = self.outbox.len() + HEADER + message.header.len();
            header.padding = padding(ahead, uncopied.as_ptr().addr());
        }
        self.outbox.extend_from_slice(header.as_bytes());
        self.outbox.resize(self.outbox.len() + usize::from(header.padding), 0);
        self.outbox.extend_from_slice(message.header);
        if is_copied {
            std::mem::replace(&mut uncopied, Span::EMPTY).append_to(&mut self.outbox);
        }
        if !(may_wait && uncopied.is_empty() && self.outbox.len() < MAX_BURST) {
            coalescing.pause();
            self.write(uncopied, (message.zero_copy && !is_copied).then_some(splicer));
            coalescing.resume();
            if self.is_flushed() && !self.broken {
                return Sent::Done;
            }
        }
        // The answer to the next message then stands for both.
        if message.is_preamble && self.posted.is_empty() {
            return Sent::Done;
        }
        self.posted.push(self.outbox.len());
        Sent::Posted
    }

    /// Adds a message with no header to a burst that is waiting, and has room for it.
    #[inline(always)]
    pub fn append(&mut self, message: &Message<'_>) -> bool {
        let len = message.payload.len();
        let joins = !(self.posted.is_empty() || self.blocked || self.broken)
            && len <= MAX_COALESCED
            && self.outbox.len() + HEADER + len < MAX_BURST;
        if joins {
            self.outbox.extend_from_slice(Header::of(message).as_bytes());
            message.payload.append_to(&mut self.outbox);
            self.posted.push(self.outbox.len());
        }
        joins
    }

    /// Writes the outbox and then `more`, and keeps what the kernel does not take.
    fn write(&mut self, more: Span<'_>, splicer: Option<&mut Splicer>) {
        let waiting = &self.outbox[self.written..];
        let outcome = match splicer {
            Some(splicer) => splicer.write(&self.socket, waiting.into(), more),
            None => socket::write(&self.socket, waiting.into(), more),
        };
        let taken = match outcome {
            Ok(taken) => taken,
            // Our own copy raises the signal, which the program may handle.
            Err(Errno::FAULT) if !more.is_empty() => 0,
            Err(why) => return self.stop_writing(why),
        };
        let gone = self.posted.partition_point(|&end| end <= self.written + taken);
        self.unreported += self.posted.drain(..gone).len();
        if let Some(beyond) = taken.checked_sub(waiting.len()) {
            self.outbox.clear();
            self.written = 0;
            more.skip(beyond).append_to(&mut self.outbox);
        } else {
            self.written += taken;
            more.append_to(&mut self.outbox);
        }
        self.blocked = !self.is_flushed();
    }

    #[cold]
    fn stop_writing(&mut self, why: Errno) {
        log!(Debug, "cannot send to a peer: {why}");
        // The fault may be ours alone, and then only the peer's hanging up ends the reading.
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
        (self.broken, self.blocked, self.written) = (true, false, 0);
        self.outbox.clear();
    }

    /// Writes what is waiting, and says whether it could.
    pub fn flush(&mut self) -> bool {
        // A writable socket has a third of its buffer free, so that what follows goes uncopied.
        let writable = || wait_for(&self.socket, PollFlags::OUT, Some(Duration::ZERO));
        let ready = !self.is_flushed() && (!self.blocked || writable());
        if ready {
            self.write(Span::EMPTY, None);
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
        let in_place = landing.map(|(landing, word, left)| {
            // Taking only the next header lets its frame land in place too.
            let header = HEADER + usize::from(PADDING);
            let next = &mut scratch[..if landing.len() == left { header } else { 0 }];
            (socket::read(&self.socket, landing, next.into()), Some((word, landing.len())))
        });
        let (received, landed) = match in_place {
            // Where the kernel may not write, our own copy raises the signal.
            None | Some((Err(Errno::FAULT), _)) => {
                (socket::read(&self.socket, scratch.into(), SpanMut::EMPTY), None)
            }
            Some(read) => read,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_that_the_kernel_took_are_reported_while_others_wait() {
        const FRAME: usize = HEADER + 1000;
        let (near, _far) = std::os::unix::net::UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        rustix::net::sockopt::set_socket_send_buffer_size(&near, 8 << 10).unwrap();
        let mut stream = Stream::new(Fd::try_open(|| Ok::<_, ()>(near.into())).unwrap());
        let message = Message::new(1, 0, &[], [0; FRAME - HEADER][..].into());
        let mut settings = ucs::Settings::default();
        settings.set("COALESCE", "y").unwrap();
        let coalescing = &mut Coalescing::new(settings.values());
        stream.in_burst = true;
        while !stream.blocked {
            assert_eq!(stream.send(&message, &mut Splicer::default(), coalescing), Sent::Posted);
        }
        assert!(stream.written > FRAME && !stream.posted.is_empty());
        assert_eq!(stream.unreported, stream.written / FRAME);
    }

    #[test]
    fn no_payload_lands_just_beyond_its_own_place_in_a_page() {
        for (address, earlier) in (0..8192).flat_map(|address| [(address, 0), (address, 56)]) {
            let place = earlier + HEADER + usize::from(padding(HEADER, address));
            assert!(!(1..32).contains(&(place.wrapping_sub(address) % 4096)), "from {address}");
        }
    }
}
