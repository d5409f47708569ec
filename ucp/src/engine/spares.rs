//! The vectors of unexpected messages that have been received, kept for the next ones.

const MAX_COUNT: usize = 128;
const MAX_BYTES: usize = 512 << 10;

pub struct Spares {
    /// Those from `count` on have no memory.
    vectors: Box<[Vec<u8>; MAX_COUNT]>,
    count: usize,
    bytes: usize,
}

impl Default for Spares {
    fn default() -> Self {
        Self { vectors: Box::new([const { Vec::new() }; MAX_COUNT]), count: 0, bytes: 0 }
    }
}

impl Spares {
    /// The warmest vector, emptied, if `len` bytes fit it without much waste. The budget counts
    /// lengths, so a short message must not hold a long vector.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Option<Vec<u8>> {
        let mut vector = std::mem::take(self.vectors.get_mut(self.count.wrapping_sub(1))?);
        (self.count, self.bytes) = (self.count - 1, self.bytes - vector.capacity());
        vector.clear();
        (len..=len + len / 4).contains(&vector.capacity()).then_some(vector)
    }

    #[inline(always)]
    pub fn keep(&mut self, vector: Vec<u8>) {
        let bytes = self.bytes + vector.capacity();
        if let Some(place) = self.vectors.get_mut(self.count).filter(|_| bytes <= MAX_BYTES) {
            *place = vector;
            (self.count, self.bytes) = (self.count + 1, bytes);
        }
    }
}
