//! Messages inside packets. A burst of short ones shares a packet; a long one may take several.

use crate::Message;
use crate::coalescing::Coalescing;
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

/// Writes all of a message, which must fit, and returns the bytes used.
#[inline(always)]
pub fn write_whole(message: &Message<'_>, room: SpanMut<'_>) -> usize {
    let len = message.body_len();
    // Ahead of the copies, this spares each of them its own check.
    assert!(room.len() >= OVERHEAD && room.len() - OVERHEAD >= len);
    write_head(message, len as u16, room);
    let mut body = room.skip(OVERHEAD);
    if !message.header.is_empty() {
        body = body.skip(Span::from(message.header).copy_to(body));
    }
    if !message.payload.is_empty() {
        message.payload.copy_to(body);
    }
    OVERHEAD + len
}

#[inline(always)]
fn write_head(message: &Message<'_>, len: u16, room: SpanMut<'_>) {
    Span::from(&len.to_le_bytes()[..]).copy_to(room);
    Span::from(&[message.kind][..]).copy_to(room.skip(2));
    Span::from(&message.word.to_le_bytes()[..]).copy_to(room.skip(3));
}

/// The length with its mark, and the record with all that follows as its body.
#[inline(always)]
fn read_head(packet: Span<'_>) -> Option<(u16, Record<'_>)> {
    let (fields, body) = (packet.exactly(OVERHEAD)?, packet.skip(OVERHEAD));
    let head = u16::from_le_bytes(fields.array()?);
    let ([kind], word) = (fields.skip(2).array()?, u64::from_le_bytes(fields.skip(3).array()?));
    Some((head, Record { kind, word, body, continued: head & CONTINUED != 0 }))
}

/// Takes a record off the front of `packet`. If there is none, what is left is malformed.
#[inline(always)]
pub fn read<'a>(packet: &mut Span<'a>) -> Option<Record<'a>> {
    let (head, record) = read_head(*packet)?;
    let body = record.body.exactly((head & !CONTINUED).into())?;
    *packet = record.body.skip(body.len());
    Some(Record { body, ..record })
}

/// The record that fills `packet`, if one does and it ends its message.
#[inline(always)]
pub fn read_whole(packet: Span<'_>) -> Option<Record<'_>> {
    let (head, record) = read_head(packet)?;
    (!record.continued && usize::from(head) == record.body.len()).then_some(record)
}

/// Tells a lone send, which must not wait, from a burst, which is cheaper sent together.
#[derive(Default)]
pub struct Burst {
    sends: u32,
}

impl Burst {
    /// A longer send does not wait.
    pub const LONGEST: usize = 2048;

    /// Counts a send of `len` bytes, and says whether it should wait for progress.
    #[inline]
    pub fn defers(&mut self, len: usize, coalescing: &mut Coalescing) -> bool {
        self.sends = self.sends.saturating_add(1);
        self.sends > 1 && len <= Self::LONGEST && coalescing.defers()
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

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(record: Option<Record<'_>>) -> Option<(u8, u64, Vec<u8>, bool)> {
        record.map(|it| (it.kind, it.word, it.body.to_vec(), it.continued))
    }

    #[test]
    fn only_a_record_that_fills_its_packet_and_ends_its_message_is_whole() {
        let message = Message::new(7, u64::MAX - 1, b"ab", b"cde"[..].into());
        let mut packet = [0; 2 * OVERHEAD + 5];
        let len = write_whole(&message, packet[..].as_mut().into());
        let expected = Some((7, u64::MAX - 1, b"abcde".to_vec(), false));
        for cut in 0..=packet.len() {
            let mut bytes = Span::from(&packet[..cut]);
            assert_eq!(parts(read_whole(bytes)), expected.clone().filter(|_| cut == len));
            assert_eq!(parts(read(&mut bytes)), expected.clone().filter(|_| cut >= len));
            assert_eq!(bytes.len(), cut.checked_sub(len).unwrap_or(cut));
        }

        let len = write(&mut { message }, packet[..OVERHEAD + 3].as_mut().into());
        let mut first_part = Span::from(&packet[..len]);
        assert!(read_whole(first_part).is_none());
        assert_eq!(parts(read(&mut first_part)), Some((7, u64::MAX - 1, b"abc".to_vec(), true)));
    }
}
