//! Each endpoint's stream of bytes, in which the borders between sends are not kept.

use super::lending::Start;
use super::tags::send;
use crate::raw::{Class, Fill, Id};
use crate::{Buf, BufMut, Endpoint, Failed, Next, Receiving, Result, Sending, Threading};

pub(super) fn receive(endpoint: Id, fill: Fill) -> impl Start {
    move |raw, buffer| Ok(raw.receive_stream(endpoint, buffer, (fill, true), raw.request()?))
}

/// The two ends of a stream are the endpoints that a listener joined, or else the first that each
/// of two workers created to the other, the second, and so on.
impl<M: Threading> Endpoint<M> {
    /// Adds `bytes` to the stream.
    #[inline]
    pub fn stream_send(&self, bytes: &[u8]) -> Result<()> {
        self.worker().write_from(bytes, send(self.id, Class::Stream, 0))
    }

    /// Starts a [`stream_send`](Self::stream_send).
    #[inline]
    pub fn start_stream_send<B: Buf>(&self, buffer: B) -> Sending<B, M> {
        self.worker().start_writing(buffer, send(self.id, Class::Stream, 0))
    }

    /// Fills all of `buffer` from the stream.
    pub fn stream_recv(&self, buffer: &mut [u8]) -> Result<()> {
        self.worker().read_into(buffer, receive(self.id, Fill::All)).map(drop)
    }

    /// Starts a [`stream_recv`](Self::stream_recv). If it is cancelled or times out after
    /// taking some bytes, it succeeds with those, and [`Received::len`](crate::Received::len) counts them.
    /// If the stream ends first, [`Failed::received`] does. If it is dropped they are lost, so in a
    /// `select!` prefer [`stream_data`](Self::stream_data).
    pub fn start_stream_recv<B: BufMut>(&self, buffer: B) -> Receiving<B, M> {
        let receiving = self.worker().start_reading(buffer, receive(self.id, Fill::All));
        receiving.concluded_by(|buffer, received, error| match error {
            None => Ok((received, buffer)),
            Some(error) => {
                Err(Failed { error, buffer, received: (received.len > 0).then_some(received) })
            }
        })
    }

    /// All the bytes that have arrived, once there are any and earlier receives are complete.
    /// At the stream's end it gives [`EndOfStream`](crate::ErrorKind::EndOfStream), and if bytes
    /// may have been lost, another error.
    pub fn stream_data(&self) -> Next<'_, Result<Vec<u8>>, M> {
        Next::new(self.worker(), [self.id.0, 0], |worker, [id, _]| {
            worker.raw().take_stream(Id(id), 0).transpose()
        })
    }
}
