//! The packets of `ud`. Each starts with a [`Header`].

use super::reliability::{Ack, Label};
use crate::verbs::contact::Contact;
use std::mem::offset_of;
use ucs::Span;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes, Unaligned};

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(u8)]
pub enum Kind {
    /// Records follow.
    Data,
    /// The bitmap of held packets follows.
    Ack,
    /// "Who is there?" A [`Card`] follows this and each kind below.
    Knock,
    /// The listener names its worker and version. It keeps no state yet.
    Greeting,
    /// The caller shows the key.
    Hello,
    /// The listener has accepted.
    Welcome,
    /// Asks for an `Ack`, or a `Reset`.
    Probe,
    /// The sender has closed. Asks for a `Reset`.
    Bye,
    /// There is no such connection.
    Reset,
}

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    /// The connection, as the receiver knows it.
    pub to: U64,
    pub kind: Kind,
    ack_now: u8,
    stamp: U16,
    sequence: U32,
    next: U32,
    echo: U16,
}

impl Header {
    pub const LEN: usize = size_of::<Self>();

    #[inline]
    pub fn new(kind: Kind, to: u64, label: Label, ack: Ack) -> Self {
        Self {
            to: to.into(),
            kind,
            ack_now: label.ack_now.into(),
            stamp: label.stamp.into(),
            sequence: label.sequence.into(),
            next: ack.next.into(),
            echo: ack.echo.into(),
        }
    }

    #[inline]
    pub fn read(packet: Span<'_>) -> Option<Self> {
        Self::try_read_from_bytes(&packet.array::<{ Self::LEN }>()?).ok()
    }

    /// The same, if it is a data packet's.
    #[inline(always)]
    pub fn read_data(packet: Span<'_>) -> Option<Self> {
        let is_data = packet.skip(offset_of!(Self, kind)).array() == Some([Kind::Data as u8]);
        if is_data { Self::read(packet) } else { None }
    }

    #[inline]
    pub fn label(&self) -> Label {
        Label { sequence: self.sequence.get(), stamp: self.stamp.get(), ack_now: self.ack_now != 0 }
    }

    #[inline]
    pub fn ack(&self, held: Option<u128>) -> Ack {
        Ack { next: self.next.get(), echo: self.echo.get(), held }
    }
}

/// Who sends a control packet: enough to answer it without a connection.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct Card {
    pub version: u8,
    /// The connection, as the sender knows it.
    pub from: U64,
    pub worker: U64,
    pub host: U64,
    /// Zero except in a `Hello`, like `pairing`.
    pub key: U64,
    pub pairing: U64,
    pub contact: [u8; Contact::MAX_LEN],
}

impl Card {
    pub fn read(body: Span<'_>) -> Option<Self> {
        body.array::<{ size_of::<Self>() }>().map(|bytes| zerocopy::transmute!(bytes))
    }
}
