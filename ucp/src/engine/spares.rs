//! The vectors of unexpected messages that have been received, kept for the next ones.

use ucs::Span;

const MAX_COUNT: usize = 128;
const MAX_BYTES: usize = 512 << 10;

#[derive(Default)]
pub struct Spares {
    vectors: Vec<Vec<u8>>,
    bytes: usize,
}

impl Spares {
    /// A copy of `bytes` in the warmest vector, if that fits without much waste. The budget
    /// counts lengths, so a short message must not hold a long vector.
    #[inline(always)]
    pub fn fill(&mut self, bytes: Span<'_>) -> Option<Vec<u8>> {
        let mut vector = self.vectors.pop()?;
        self.bytes -= vector.capacity();
        if !(bytes.len()..=bytes.len() + bytes.len() / 4).contains(&vector.capacity()) {
            return None;
        }
        vector.clear();
        bytes.append_to(&mut vector);
        Some(vector)
    }

    #[inline(always)]
    pub fn keep(&mut self, vector: Vec<u8>) {
        if self.vectors.len() < MAX_COUNT && self.bytes + vector.capacity() <= MAX_BYTES {
            self.bytes += vector.capacity();
            self.vectors.push(vector);
        }
    }
}
