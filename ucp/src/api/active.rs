//! Active messages: a header and data, queued by id instead of matched by tag.

use super::lending::Start;
use crate::raw::{self, ActiveSend, Id};
use crate::{
    Buf, Endpoint, Next, Received, Receiving, RecvBuf, Result, Sending, Single, Threading, Worker,
};

#[inline(always)]
fn send(endpoint: Id, id: u16, header: &[u8]) -> impl Start {
    let message = ActiveSend { id, header, ..ActiveSend::default() };
    move |raw, buffer| raw.send_active(endpoint, message, buffer, || raw.request())
}

impl<M: Threading> Endpoint<M> {
    /// Sends an active message, with a header of up to 8,192 bytes. Large data is on its way only
    /// when the peer asks for it, as with [`send`](Self::send).
    #[inline]
    pub fn send_active(&self, id: u16, header: &[u8], data: &[u8]) -> Result<()> {
        self.worker().write_from(data, send(self.id, id, header))
    }

    /// Starts a [`send_active`](Self::send_active). The header is copied.
    #[inline]
    pub fn start_send_active<B: Buf>(&self, id: u16, header: &[u8], data: B) -> Sending<B, M> {
        self.worker().start_writing(data, send(self.id, id, header))
    }
}

impl<M: Threading> Worker<M> {
    /// The next active message that was sent with `id`. Messages wait until they are asked for.
    pub fn next_active(&self, id: u16) -> Next<'_, ActiveMessage<M>, M> {
        Next::new(self, [id.into(), 0], |worker, [id, _]| {
            let message = worker.0.mailbox.take_message(id as u16)?;
            Some(ActiveMessage {
                sender: Endpoint::lent(worker, message.endpoint()),
                message: Some(message),
            })
        })
    }
}

/// An active message that has arrived. Dropping it discards its data.
pub struct ActiveMessage<M: Threading = Single> {
    sender: Endpoint<M>,
    message: Option<raw::ActiveMessage>,
}

super::opaque_debug!(ActiveMessage<M: Threading>);

impl<M: Threading> ActiveMessage<M> {
    /// The sender's header.
    pub fn header(&self) -> &[u8] {
        self.message.as_ref().map_or(&[], raw::ActiveMessage::header)
    }

    /// The data, if it came along. Large data stays with the sender until [`recv`](Self::recv).
    pub fn data(&self) -> Option<&[u8]> {
        self.message.as_ref()?.data()
    }

    /// How many bytes of data there are, wherever they are.
    pub fn data_len(&self) -> usize {
        self.message.as_ref().map_or(0, raw::ActiveMessage::data_len)
    }

    /// An endpoint on which to reply. It works until the sender closes its own.
    pub fn sender(&self) -> &Endpoint<M> {
        &self.sender
    }

    /// Receives the data, wherever it is. Afterwards the message is empty but for its sender.
    pub fn recv(&mut self, buffer: &mut [u8]) -> Result<Received> {
        self.sender.worker().read_into(buffer, receive(&mut self.message))
    }

    /// Starts a [`recv`](Self::recv).
    pub fn start_recv<B: RecvBuf>(&mut self, buffer: B) -> Receiving<B, M> {
        self.sender.worker().start_reading(buffer, receive(&mut self.message))
    }
}

fn receive(slot: &mut Option<raw::ActiveMessage>) -> impl Start {
    |raw, buffer| {
        let request = slot.is_some().then(|| raw.request()).transpose()?;
        let taken = || ucs::error!(InvalidInput, "the message's data has been received already");
        let (message, request) = slot.take().zip(request).ok_or_else(taken)?;
        Ok(raw.receive_active(message, buffer, request))
    }
}

impl<M: Threading> Drop for ActiveMessage<M> {
    #[inline]
    fn drop(&mut self) {
        if let Some(message) = self.message.take() {
            self.sender.worker().raw().release_active(message);
        }
    }
}
