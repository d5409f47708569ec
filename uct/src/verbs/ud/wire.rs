//! The packets of `ud`. Each starts with a [`Header`].

use super::reliability::{Ack, Label};
use crate::verbs::contact::Contact;
use ucs::{Span, SpanMut};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes, Unaligned};

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    /// The connection, as the receiver knows it.
    pub to: u64,
    pub kind: Kind,
    pub label: Label,
    pub ack: Ack,
}

/// Where each little-endian field of a header lies. They go one by one between registers and the
/// packet, since a copy of the whole would pass through the stack.
mod place {
    pub const TO: usize = 0;
    pub const KIND: usize = 8;
    pub const ACK_NOW: usize = 9;
    pub const STAMP: usize = 10;
    pub const SEQUENCE: usize = 12;
    pub const NEXT: usize = 16;
    pub const ECHO: usize = 20;
}

impl Header {
    pub const LEN: usize = place::ECHO + 2;

    #[inline(always)]
    pub fn read(packet: Span<'_>) -> Option<Self> {
        let packet = packet.exactly(Self::LEN)?;
        let at = |place| packet.skip(place);
        Some(Self {
            to: u64::from_le_bytes(at(place::TO).array()?),
            kind: zerocopy::try_transmute!(at(place::KIND).array::<1>()?).ok()?,
            label: Label {
                sequence: u32::from_le_bytes(at(place::SEQUENCE).array()?),
                stamp: u16::from_le_bytes(at(place::STAMP).array()?),
                ack_now: at(place::ACK_NOW).array()? != [0],
            },
            ack: Ack {
                next: u32::from_le_bytes(at(place::NEXT).array()?),
                echo: u16::from_le_bytes(at(place::ECHO).array()?),
            },
        })
    }

    /// Returns the rest of the `packet`, which must have room.
    #[inline(always)]
    pub fn write(self, packet: SpanMut<'_>) -> SpanMut<'_> {
        assert!(packet.len() >= Self::LEN);
        let put = |place, bytes: &[u8]| Span::from(bytes).copy_to(packet.skip(place));
        put(place::TO, &self.to.to_le_bytes());
        put(place::KIND, &[self.kind as u8]);
        put(place::ACK_NOW, &[self.label.ack_now.into()]);
        put(place::STAMP, &self.label.stamp.to_le_bytes());
        put(place::SEQUENCE, &self.label.sequence.to_le_bytes());
        put(place::NEXT, &self.ack.next.to_le_bytes());
        put(place::ECHO, &self.ack.echo.to_le_bytes());
        packet.skip(Self::LEN)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_has_its_bytes_and_no_others_are_one() {
        let label = Label { sequence: 0x0f0e_0d0c, stamp: 0x0b0a, ack_now: true };
        let ack = Ack { next: 0x1312_1110, echo: 0x1514 };
        let header = Header { to: 0x0706_0504_0302_0100, kind: Kind::Reset, label, ack };
        let mut bytes = [0xff; Header::LEN];
        assert!(header.write(bytes[..].as_mut().into()).is_empty());
        assert_eq!(
            bytes,
            std::array::from_fn(|at| if at == place::ACK_NOW { 1 } else { at as u8 })
        );
        assert_eq!(Header::read(bytes[..].into()), Some(header));
        assert_eq!(Header::read(bytes[..Header::LEN - 1].into()), None);
        bytes[place::KIND] += 1;
        assert_eq!(Header::read(bytes[..].into()), None);
    }
}
