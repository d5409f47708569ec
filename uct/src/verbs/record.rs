//! Messages inside packets. A burst of short ones shares a packet; a long one may take several.

use crate::Message;
use ucs::{Span, SpanMut};

/// The bytes ahead of each body: its length, kind and word.
pub const OVERHEAD: usize = 11;
const CONTINUED: u16 = 1 << 15;

pub struct Record<'a> {
    pub kind: u8,
    pub word: u64,
    pub body: Span<'a>,
    /// The next record holds more of the same message.
    pub continued: bool,
}

/// Writes as much of `message` as fits in `room`, leaves the rest in it, and returns the bytes
/// used. `room` holds more than [`OVERHEAD`] or all of the message, and less than 32 KiB.
#[inline(always)]
pub fn write(message: &mut Message<'_>, room: SpanMut<'_>) -> usize {
    assert!(room.len() >= OVERHEAD);
    let body = room.skip(OVERHEAD);
    let of_header = Span::from(message.header).copy_to(body);
    let of_payload = message.payload.copy_to(body.skip(of_header));
    message.header = &message.header[of_header..];
    message.payload = message.payload.skip(of_payload);
    let len = of_header + of_payload;
    let continued = if message.body_len() > 0 && !message.divisible { CONTINUED } else { 0 };
    write_head(message, len as u16 | continued, room);
    OVERHEAD + len
}

/// Writes a packet of a `header` and one message, which must fit, and returns its length.
#[inline(always)]
pub fn write_packet(header: &[u8], message: &Message<'_>, packet: SpanMut<'_>) -> usize {
    let (start, len) = (header.len() + OVERHEAD, message.body_len());
    // Ahead of the copies, this spares each of them its own check.
    assert!(packet.len() >= start && packet.len() - start >= len);
    Span::from(header).copy_to(packet);
    write_head(message, len as u16, packet.skip(header.len()));
    let mut body = packet.skip(start);
    if !message.header.is_empty() {
        body = body.skip(Span::from(message.header).copy_to(body));
    }
    if !message.payload.is_empty() {
        message.payload.copy_to(body);
    }
    start + len
}

#[inline(always)]
fn write_head(message: &Message<'_>, len: u16, room: SpanMut<'_>) {
    Span::from(&len.to_le_bytes()[..]).copy_to(room);
    Span::from(&[message.kind][..]).copy_to(room.skip(2));
    Span::from(&message.word.to_le_bytes()[..]).copy_to(room.skip(3));
}

/// Takes a record off the front of `packet`. If there is none, what is left is malformed.
#[inline]
pub fn read<'a>(packet: &mut Span<'a>) -> Option<Record<'a>> {
    let [low, high, kind, word @ ..] = packet.array::<OVERHEAD>()?;
    let head = u16::from_le_bytes([low, high]);
    let len = usize::from(head & !CONTINUED);
    let body = Some(packet.skip(OVERHEAD).take(len)).filter(|body| body.len() == len)?;
    *packet = packet.skip(OVERHEAD + len);
    Some(Record { kind, word: u64::from_le_bytes(word), body, continued: head & CONTINUED != 0 })
}

/// Tells a lone send, which must not wait, from a burst, which is cheaper sent together.
#[derive(Default)]
pub struct Burst {
    sends: u32,
}

impl Burst {
    /// Counts a send of `len` bytes, and says whether it should wait for progress.
    #[inline]
    pub fn defers(&mut self, len: usize) -> bool {
        self.sends = self.sends.saturating_add(1);
        self.sends > 1 && len <= 2048
    }

    /// How many sends there have been since the last progress.
    #[inline]
    pub fn sends(&self) -> u32 {
        self.sends
    }

    /// Counts one of the first few, which did not wait.
    #[inline]
    pub fn count(&mut self) {
        self.sends += 1;
    }

    #[inline]
    pub fn end(&mut self) {
        self.sends = 0;
    }
}
