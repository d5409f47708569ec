//! Cutting a byte stream into messages. No I/O happens here.

use crate::{Conn, Message, Sink};
use ucs::{Result, Span, bail};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAX_MESSAGE: usize = 32 << 10;
pub const HEADER: usize = size_of::<Header>();

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    len: U32,
    pub kind: u8,
    divisible: u8,
    /// How many bytes to skip before the body.
    pub padding: u8,
    reserved: u8,
    pub word: U64,
}

impl Header {
    pub fn of(message: &Message<'_>) -> Self {
        Self {
            len: (message.body_len() as u32).into(),
            kind: message.kind,
            divisible: message.divisible.into(),
            padding: 0,
            reserved: 0,
            word: message.word.into(),
        }
    }
}

/// The state of the stream between two reads.
#[derive(Default)]
pub struct Parser {
    /// The start of a header, or of a frame that must arrive whole.
    partial: Vec<u8>,
    /// The divisible frame in progress, and how much of it is still to come.
    pub divided: Option<(Header, usize)>,
}

impl Parser {
    /// Counts `len` bytes of the divisible frame as delivered.
    pub fn advance(&mut self, len: usize) {
        self.divided =
            self.divided.map(|(header, left)| (header, left - len)).filter(|&(_, left)| left > 0);
    }

    /// Delivers what `bytes` complete, and keeps the rest.
    pub fn feed(&mut self, mut bytes: &[u8], conn: Conn, sink: &mut dyn Sink) -> Result<()> {
        while !bytes.is_empty() {
            let used = if let Some((header, left)) = self.divided {
                let piece = Span::from(bytes).take(left);
                sink.message(conn, header.kind, header.word.get(), piece);
                self.advance(piece.len());
                piece.len()
            } else if self.partial.is_empty() && unit_len(bytes)? <= bytes.len() {
                self.deliver_unit(bytes, conn, sink)?
            } else {
                let missing = (unit_len(&self.partial)? - self.partial.len()).min(bytes.len());
                self.partial.extend_from_slice(&bytes[..missing]);
                if unit_len(&self.partial)? == self.partial.len() {
                    let mut unit = std::mem::take(&mut self.partial);
                    self.deliver_unit(&unit, conn, sink)?;
                    unit.clear();
                    self.partial = unit;
                }
                missing
            };
            bytes = &bytes[used..];
        }
        Ok(())
    }

    fn deliver_unit(&mut self, bytes: &[u8], conn: Conn, sink: &mut dyn Sink) -> Result<usize> {
        let len = unit_len(bytes)?;
        if let Ok((header, padded)) = Header::read_from_prefix(&bytes[..len]) {
            let body = &padded[header.padding.into()..];
            if header.len.get() as usize == body.len() {
                sink.message(conn, header.kind, header.word.get(), body.into());
            } else {
                self.divided = Some((header, header.len.get() as usize));
            }
        }
        Ok(len)
    }
}

/// How many bytes must be together, from the start of `bytes`, as far as they tell.
fn unit_len(bytes: &[u8]) -> Result<usize> {
    let Ok((header, _)) = Header::read_from_prefix(bytes) else { return Ok(HEADER) };
    match if header.divisible == 0 { header.len.get() as usize } else { 0 } {
        len @ ..=MAX_MESSAGE => Ok(HEADER + usize::from(header.padding) + len),
        len => bail!(Protocol, "the peer sent a frame of {len} bytes, above {MAX_MESSAGE}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conformance::Recorder;
    use proptest::{collection::vec, prelude::*};

    proptest! {
        #[test]
        fn any_cutting_gives_the_same_messages(
            messages in vec((any::<bool>(), vec(any::<u8>(), 0..100)), 0..8),
            cut in 1..50usize,
            padding in prop_oneof![Just(0), any::<u8>()],
        ) {
            let mut stream = Vec::new();
            for (word, (divisible, body)) in (0..).zip(&messages) {
                let message = Message { divisible: *divisible, ..Message::new(3, word, &[], body[..].into()) };
                let header = Header { padding, ..Header::of(&message) };
                stream.extend([header.as_bytes(), &vec![0; padding.into()], body].concat());
            }
            let (mut parser, mut sink) = (Parser::default(), Recorder::default());
            stream.chunks(cut).for_each(|bytes| parser.feed(bytes, Conn(0), &mut sink).unwrap());
            for (word, (divisible, body)) in (0..).zip(&messages) {
                let pieces: Vec<_> = sink.messages.iter().filter(|got| got.word == word).map(|got| &got.body[..]).collect();
                assert!(pieces.len() == 1 || (*divisible && pieces.len() > 1));
                assert_eq!(&pieces.concat(), body);
            }
        }

        #[test]
        fn junk_is_refused_or_kept_small(junk in vec(vec(0..3u8, 0..64), 0..16)) {
            let (mut parser, mut sink) = (Parser::default(), Recorder::default());
            let _ = junk.iter().try_for_each(|bytes| parser.feed(bytes, Conn(0), &mut sink));
            assert!(parser.partial.len() <= HEADER + usize::from(u8::MAX) + MAX_MESSAGE);
        }
    }
}
