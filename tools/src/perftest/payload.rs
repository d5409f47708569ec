//! Buffers in either layout, and the pattern that `--verify` puts in them.

use anyhow::{Result, bail};
use std::sync::LazyLock;
use ucp::{Buf, BufMut, Slice};

/// A prime, so that bytes which land a power of two away from their place do not match.
const PERIOD: usize = 65_521;

/// Two periods, so that one can be cut from any phase.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let byte = |n: u64| (n.wrapping_mul(n).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (1..=PERIOD as u64).map(byte).collect::<Vec<_>>().repeat(2)
});

/// The bytes of one block, from some offset on.
#[derive(Clone, Copy)]
pub struct Pattern {
    block: u64,
    offset: usize,
}

impl Pattern {
    pub fn of(block: u64) -> Self {
        Self { block, offset: 0 }
    }

    pub fn skip(self, len: usize) -> Self {
        Self { offset: self.offset + len, ..self }
    }

    fn advance(&mut self, len: usize) -> &'static [u8] {
        let phase = ((self.block % PERIOD as u64) as usize * 4099 + self.offset) % PERIOD;
        self.offset += len;
        &NOISE[phase..][..len]
    }

    pub fn write(&mut self, bytes: &mut [u8]) {
        bytes.chunks_mut(PERIOD).for_each(|run| run.copy_from_slice(self.advance(run.len())));
    }

    /// Checks the next bytes of the block.
    pub fn check(&mut self, bytes: &[u8]) -> Result<()> {
        for run in bytes.chunks(PERIOD) {
            let (Self { block, offset }, due) = (*self, self.advance(run.len()));
            if run != due {
                let at = run.iter().zip(due).take_while(|(found, due)| found == due).count();
                let (byte, found, due) = (offset + at, run[at], due[at]);
                bail!("byte {byte} of block {block} is {found:#04x}, where {due:#04x} was sent");
            }
        }
        Ok(())
    }

    /// Fills registered memory.
    pub fn store(mut self, memory: &Slice) -> Result<()> {
        for offset in (0..memory.len()).step_by(PERIOD) {
            memory.write(offset, self.advance(PERIOD.min(memory.len() - offset)))?;
        }
        Ok(())
    }

    /// Checks registered memory.
    pub fn check_stored(mut self, memory: &Slice) -> Result<()> {
        (0..memory.len()).step_by(PERIOD).try_for_each(|offset| {
            self.check(&memory.slice(offset..memory.len().min(offset + PERIOD))?.to_vec())
        })
    }
}

/// A message's buffer: contiguous, or a list of parts.
pub trait Payload: Buf + BufMut {
    fn with_parts(sizes: &[usize]) -> Self;

    fn parts(&mut self) -> &mut [Vec<u8>];

    fn stamp(&mut self, block: u64) {
        let mut pattern = Pattern::of(block);
        self.parts().iter_mut().for_each(|part| pattern.write(part));
    }

    fn verify(&mut self, block: u64) -> Result<()> {
        let mut pattern = Pattern::of(block);
        self.parts().iter().try_for_each(|part| pattern.check(part))
    }
}

impl Payload for Vec<u8> {
    fn with_parts(sizes: &[usize]) -> Self {
        // Not zeroes, which would all be read from the kernel's one page of them.
        vec![0xff; sizes.iter().sum()]
    }

    fn parts(&mut self) -> &mut [Vec<u8>] {
        std::slice::from_mut(self)
    }
}

impl Payload for Vec<Vec<u8>> {
    fn with_parts(sizes: &[usize]) -> Self {
        sizes.iter().map(|&size| Payload::with_parts(&[size])).collect()
    }

    fn parts(&mut self) -> &mut [Vec<u8>] {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layouts_agree_and_a_wrong_byte_or_block_is_named() {
        let mut parts = <Vec<Vec<u8>>>::with_parts(&[3, 0, 70_000, 9]);
        parts.stamp(5);
        let mut joined = parts.concat();
        joined.verify(5).unwrap();
        assert!(joined.verify(6).is_err());
        joined[66_000] ^= 1;
        let error = joined.verify(5).unwrap_err().to_string();
        assert!(error.starts_with("byte 66000 of block 5 is"), "{error}");
    }
}
