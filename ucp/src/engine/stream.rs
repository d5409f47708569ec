//! Receiving an endpoint's stream of bytes.

use super::Engine;
use super::buffer::Buffer;
use super::hub::{Hub, Outcome, Waiter, would_wait};
use super::link::Link;
use std::collections::VecDeque;
use ucs::{Error, Result, Span, error, slab::Id};

/// The most memory that a stream keeps once its bytes have been taken.
const IDLE_ROOM: usize = 16 << 10;

/// When a stream receive is complete.
#[derive(Clone, Copy, Debug)]
pub enum Fill {
    /// When the buffer is full.
    All,
    /// As soon as it holds some whole elements of this size.
    Elements(usize),
    /// As soon as there are bytes to take. Its buffer must be empty, so it leaves them all.
    Readable,
}

pub struct Read {
    buffer: Buffer,
    fill: Fill,
    filled: usize,
    pub waiter: Waiter,
}

#[derive(Default)]
pub struct Stream {
    pub bytes: VecDeque<u8>,
    pub reads: VecDeque<Read>,
    /// Why no more bytes will come, if the peer has said so.
    pub ending: Option<Error>,
    /// Nobody will read it.
    is_discarded: bool,
    is_listed: bool,
    /// Unless some receive could take bytes and end later, no events need searching.
    has_deferred_reads: bool,
}

impl Read {
    /// Takes what it wants of `front` and then `back`, and returns how much.
    fn take(&mut self, front: Span<'_>, back: Span<'_>) -> usize {
        if matches!(self.fill, Fill::Readable) && front.len() + back.len() > 0 {
            self.fill = Fill::All;
        }
        let mut end = self.buffer.len().min(self.filled + front.len() + back.len());
        if let Fill::Elements(size @ 2..) = self.fill
            && end - end % size > self.filled
        {
            end -= end % size;
        }
        let start = self.filled;
        for bytes in [front, back] {
            let bytes = bytes.take(end - self.filled);
            self.buffer.write(self.filled, bytes);
            self.filled += bytes.len();
        }
        end - start
    }

    fn is_complete(&self) -> bool {
        match self.fill {
            Fill::Readable => false,
            Fill::Elements(size) if self.filled > 0 && self.filled.is_multiple_of(size.max(1)) => {
                true
            }
            _ => self.filled == self.buffer.len(),
        }
    }
}

impl Stream {
    fn finish_front(&mut self, hub: &mut Hub) -> bool {
        let finished = self.reads.pop_front_if(|read| read.is_complete());
        finished
            .map(|read| {
                hub.complete(read.waiter, Outcome { len: read.filled, ..Outcome::default() })
            })
            .is_some()
    }

    /// Serves the receives from the buffered bytes.
    fn serve(&mut self, hub: &mut Hub) {
        while let Some(read) = self.reads.front_mut() {
            let (front, back) = self.bytes.as_slices();
            let taken = read.take(front.into(), back.into());
            self.bytes.drain(..taken);
            hub.budget.refund_leaving(taken, self.bytes.len());
            if !self.finish_front(hub) && taken == 0 {
                break;
            }
        }
        if self.bytes.is_empty() && self.bytes.capacity() > IDLE_ROOM {
            self.bytes = VecDeque::new();
        }
    }

    /// Fails the receives that the buffered bytes could not complete.
    pub fn fail_reads(&mut self, hub: &mut Hub, error: &Error) {
        for read in self.reads.drain(..) {
            hub.complete(read.waiter, Outcome { len: read.filled, ..error.clone().into() });
        }
    }

    pub fn end(&mut self, hub: &mut Hub, why: Error) {
        let why = self.ending.get_or_insert(why).clone();
        self.fail_reads(hub, &why);
    }

    /// Ends a receive. One that has taken bytes succeeds with those, so that none are lost.
    pub fn cancel(&mut self, hub: &mut Hub, index: usize) {
        if let Some(read) = self.reads.remove(index) {
            let error = (read.filled == 0).then(|| error!(Cancelled, "the receive was cancelled"));
            hub.complete(read.waiter, Outcome { error, word: 0, len: read.filled });
            self.serve(hub);
        }
    }

    pub fn discard(&mut self, hub: &mut Hub) {
        self.is_discarded = true;
        hub.budget.refund_leaving(std::mem::take(&mut self.bytes).len(), 0);
    }
}

pub fn ended() -> Error {
    error!(EndOfStream, "the peer has closed its endpoint")
}

/// Unlike [`ended`], this does not say that all the stream has arrived.
pub fn unpaired() -> Error {
    error!(Disconnected, "the peer's endpoint had closed or failed before this one connected")
}

pub fn cut_short() -> Error {
    error!(Disconnected, "the peer's worker ended before all of its stream had left")
}

impl Link {
    /// Takes over the whole stream of an endpoint that the peer has closed.
    pub fn inherit_stream(&mut self, hub: &mut Hub, bytes: VecDeque<u8>) {
        self.stream = Stream { bytes, ending: Some(ended()), is_listed: true, ..Stream::default() };
        hub.readable.push_back(self.id);
    }

    /// Whether a receive may have bytes that the program has not been told of. Later ones must wait.
    pub(super) fn has_untold_read(&self, hub: &Hub) -> bool {
        self.stream.has_deferred_reads && hub.events.iter().any(|it| it.is_stream_read_of(self.id))
    }

    fn list_as_readable(&mut self, hub: &mut Hub) {
        if !std::mem::replace(&mut self.stream.is_listed, true) {
            hub.readable.push_back(self.id);
        }
    }

    /// An endpoint that is over may have been kept only for the bytes that are about to be read.
    fn note_reading(&mut self, hub: &mut Hub) {
        if self.closing.is_over && !self.stream.bytes.is_empty() {
            self.schedule(hub);
        }
    }

    pub fn on_stream(&mut self, hub: &mut Hub, all: Span<'_>) -> Result<()> {
        let (stream, mut bytes) = (&mut self.stream, all);
        while let Some(read) = stream.reads.front_mut().filter(|_| !bytes.is_empty()) {
            bytes = bytes.skip(read.take(bytes, Span::EMPTY));
            stream.finish_front(hub);
        }
        stream.serve(hub);
        if !bytes.is_empty() && !stream.is_discarded {
            let exhausted = |_| error!(OutOfMemory, "cannot buffer more of a stream");
            stream.bytes.try_reserve(bytes.len()).map_err(exhausted)?;
            stream.bytes.extend(&bytes.to_vec());
            hub.budget.used += bytes.len();
            self.has_buffered = true;
            self.list_as_readable(hub);
        }
        self.consumed(hub, all.len());
        Ok(())
    }
}

impl Engine {
    pub fn receive_stream(
        &mut self,
        endpoint: Id,
        mut buffer: Buffer,
        (fill, may_wait): (Fill, bool),
        waiter: Waiter,
    ) -> Result<()> {
        buffer.prepare(usize::MAX)?;
        let (link, hub) = self.state.activate(endpoint)?;
        let needed = match fill {
            Fill::All => buffer.len(),
            Fill::Elements(size) => size.max(1).min(buffer.len()),
            Fill::Readable => 1,
        };
        let has_enough = link.stream.reads.is_empty() && link.stream.bytes.len() >= needed;
        if may_wait {
            link.stream.has_deferred_reads |= !matches!(fill, Fill::Readable);
        } else if !(has_enough || link.end_of_stream().is_some()) || link.has_untold_read(hub) {
            return Err(would_wait());
        }
        link.stream.reads.push_back(Read { buffer, fill, filled: 0, waiter });
        link.note_reading(hub);
        link.stream.serve(hub);
        if let Some(error) = link.end_of_stream() {
            link.stream.fail_reads(hub, &error);
        }
        Ok(())
    }

    /// Takes whatever has been buffered, behind `headroom` zeroes. `None` if nothing has, or if
    /// the end of an earlier receive must be delivered first.
    pub fn take_stream(&mut self, endpoint: Id, headroom: usize) -> Result<Option<Vec<u8>>> {
        let (link, hub) = self.state.activate(endpoint)?;
        if link.has_untold_read(hub) {
            link.list_as_readable(hub);
            return Ok(None);
        } else if link.stream.bytes.is_empty() {
            return link.end_of_stream().map_or(Ok(None), Err);
        }
        let exhausted = |_| error!(OutOfMemory, "cannot make room before a stream's bytes");
        link.stream.bytes.try_reserve_exact(headroom).map_err(exhausted)?;
        link.note_reading(hub);
        let mut bytes = std::mem::take(&mut link.stream.bytes);
        hub.budget.refund_leaving(bytes.len(), 0);
        (0..headroom).for_each(|_| bytes.push_front(0));
        Ok(Some(bytes.into()))
    }

    /// An endpoint whose stream has got bytes since it was last returned.
    pub fn next_readable(&mut self) -> Option<Id> {
        // Those that the application has yet to create, or cannot read yet, wait at the back.
        for _ in 0..self.state.hub.readable.len() {
            let id = self.state.hub.readable.pop_front()?;
            let is_created =
                self.state.endpoints.get(id).is_some_and(|endpoint| endpoint.is_created);
            match self.state.link(id) {
                Some((link, hub)) if !is_created || link.has_untold_read(hub) => {
                    hub.readable.push_back(id);
                }
                Some((link, _)) => {
                    link.stream.is_listed = false;
                    if !link.stream.bytes.is_empty() {
                        return Some(id);
                    }
                }
                None => {}
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_elements_are_taken_wherever_the_bytes_wrap() {
        let (bytes, mut room) = (*b"abcdefghi", [0; 64]);
        for (front, back) in (0..=bytes.len()).map(|at| bytes.split_at(at)) {
            // SAFETY: the room outlives the read.
            let buffer = unsafe { Buffer::new(room.as_mut_ptr(), room.len()) };
            let mut read =
                Read { buffer, fill: Fill::Elements(4), filled: 0, waiter: Waiter::Nobody };
            assert_eq!((read.take(front.into(), back.into()), read.is_complete()), (8, true));
            assert_eq!(room[..9], *b"abcdefgh\0");
        }
    }
}
