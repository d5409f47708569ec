//! Tagged messages.

use super::lending::{Start, inlined};
use crate::raw::{Claimed, Class, Id};
use crate::{
    Buf, Endpoint, Growing, Next, Receiving, RecvBuf, Result, Sending, Single, Threading, Worker,
};

/// Which tags a receive takes. A plain `u64` converts to a filter for that tag alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filter {
    tag: u64,
    mask: u64,
}

impl Filter {
    /// Every tag.
    pub const ANY: Self = Self::masked(0, 0);

    /// The tags that equal `tag` in the bits that are set in `mask`.
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { tag: tag & mask, mask }
    }

    #[inline(always)]
    pub(super) fn receive(self) -> impl Start {
        inlined(
            #[inline(always)]
            move |raw, buffer| raw.receive_pooled(self.tag, self.mask, buffer),
        )
    }
}

impl From<u64> for Filter {
    #[inline(always)]
    fn from(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }
}

/// What a receive got, or a probe saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The sender's tag; zero for active messages and streams.
    pub tag: u64,
    /// How many bytes.
    pub len: usize,
}

#[inline(always)]
pub(super) fn send(endpoint: Id, class: Class, tag: u64) -> impl Start {
    inlined(
        #[inline(always)]
        move |raw, buffer| raw.send_pooled(endpoint, class, tag, buffer),
    )
}

impl<M: Threading> Endpoint<M> {
    /// Sends a message, and returns once it is on its way. A large one is on its way only when
    /// the peer receives it, so two peers must not both block in this before receiving.
    #[inline]
    pub fn send(&self, tag: u64, bytes: &[u8]) -> Result<()> {
        self.worker().write_from(bytes, send(self.id, Class::Tag, tag))
    }

    /// Starts a [`send`](Self::send).
    #[inline(always)]
    pub fn start_send<B: Buf>(&self, tag: u64, buffer: B) -> Sending<B, M> {
        self.worker().start_writing(buffer, send(self.id, Class::Tag, tag))
    }

    /// Sends a message, and returns once a receive has matched it.
    pub fn send_sync(&self, tag: u64, bytes: &[u8]) -> Result<()> {
        self.worker().write_from(bytes, send(self.id, Class::Synchronous, tag))
    }

    /// Starts a [`send_sync`](Self::send_sync).
    pub fn start_send_sync<B: Buf>(&self, tag: u64, buffer: B) -> Sending<B, M> {
        self.worker().start_writing(buffer, send(self.id, Class::Synchronous, tag))
    }
}

impl<M: Threading> Worker<M> {
    /// Receives the oldest message that passes `filter`, from any peer. Of several receives that
    /// it passes, a message goes to the oldest. One that is longer than the buffer fills it and
    /// gives [`Truncated`](crate::ErrorKind::Truncated).
    #[inline]
    pub fn recv(&self, filter: impl Into<Filter>, buffer: &mut [u8]) -> Result<Received> {
        self.read_into(buffer, filter.into().receive())
    }

    /// Starts a [`recv`](Self::recv).
    #[inline(always)]
    pub fn start_recv<B: RecvBuf>(&self, filter: impl Into<Filter>, buffer: B) -> Receiving<B, M> {
        self.start_reading(buffer, filter.into().receive())
    }

    /// Receives a message of any length, and returns its tag and its bytes.
    pub fn recv_vec(&self, filter: impl Into<Filter>) -> Result<(u64, Vec<u8>)> {
        let (received, bytes) = self.start_recv(filter, Growing::up_to(usize::MAX)).wait()?;
        Ok((received.tag, bytes.into_vec()))
    }

    /// The tag and length of the message that a receive would get. It stays where it is.
    pub fn probe(&self, filter: impl Into<Filter>) -> Next<'_, Received, M> {
        let Filter { tag, mask } = filter.into();
        Next::new(self, [tag, mask], |worker, [tag, mask]| {
            let found = worker.raw().probe_now(tag, mask);
            let (tag, len) = found.unwrap_or_else(|| worker.raw().probe(tag, mask))?;
            Some(Received { tag, len })
        })
    }

    /// The message that a receive would get, taken so that no receive can.
    pub fn claim(&self, filter: impl Into<Filter>) -> Next<'_, Message<M>, M> {
        let Filter { tag, mask } = filter.into();
        Next::new(self, [tag, mask], |worker, [tag, mask]| {
            let claimed = worker.raw().claim(tag, mask)?;
            let envelope = Received { tag: claimed.tag(), len: claimed.payload_len() };
            Some(Message { worker: worker.clone(), envelope, claimed: Some(claimed) })
        })
    }
}

/// A [claimed](Worker::claim) message. Dropping it discards it.
pub struct Message<M: Threading = Single> {
    worker: Worker<M>,
    envelope: Received,
    claimed: Option<Box<Claimed>>,
}

super::opaque_debug!(Message<M: Threading>);

impl<M: Threading> Message<M> {
    /// The sender's tag.
    pub fn tag(&self) -> u64 {
        self.envelope.tag
    }

    /// How many bytes it has.
    pub fn data_len(&self) -> usize {
        self.envelope.len
    }

    /// Receives it.
    pub fn recv(mut self, buffer: &mut [u8]) -> Result<Received> {
        self.worker.read_into(buffer, receive_claimed(&mut self.claimed))
    }

    /// Starts to receive it.
    pub fn start_recv<B: RecvBuf>(mut self, buffer: B) -> Receiving<B, M> {
        self.worker.start_reading(buffer, receive_claimed(&mut self.claimed))
    }
}

fn receive_claimed(claimed: &mut Option<Box<Claimed>>) -> impl Start {
    |raw, buffer| {
        let request = raw.request()?;
        Ok(raw.receive_claimed(
            claimed.take().expect("a message is received once"),
            buffer,
            request,
        ))
    }
}

impl<M: Threading> Drop for Message<M> {
    fn drop(&mut self) {
        self.claimed
            .take()
            .into_iter()
            .for_each(|claimed| self.worker.raw().release_claimed(claimed));
    }
}
