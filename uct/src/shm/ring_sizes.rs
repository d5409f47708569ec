//! How large a listener makes the rings of a new connection.

use super::{ring::max_body, shared_copy::MAX_PIECE};
use std::fmt;
use ucs::{processor::Design, settings::RingSize};

const USUAL: usize = 256 << 10;
// Or else the two ends of a growing ring could disagree on the size of a piece.
const _: () = assert!(max_body(USUAL) >= MAX_PIECE);

#[derive(Clone, Copy)]
pub struct RingSizes {
    pub first: usize,
    /// What a ring may grow to. It is larger only where that was measured to pay.
    pub full: usize,
}

impl RingSizes {
    pub fn new(setting: Option<RingSize>, design: Design) -> Self {
        match (setting, design) {
            (Some(size), _) => Self::fixed(size.get()),
            (None, Design::EarlyZen) => Self { first: USUAL, full: 512 << 10 },
            (None, Design::Zen4) => Self { first: USUAL, full: 2 << 20 },
            (None, _) => Self::fixed(USUAL),
        }
    }

    fn fixed(size: usize) -> Self {
        Self { first: size, full: size }
    }
}

impl fmt::Display for RingSizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a ring of {} KiB each way for each peer", self.first >> 10)?;
        if self.full > self.first {
            write!(f, ", of which a few may grow to {} KiB", self.full >> 10)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_that_was_set_never_grows() {
        let RingSizes { first, full } = RingSizes::new(RingSize::new(64 << 10), Design::Zen4);
        assert_eq!([first, full], [64 << 10; 2]);
    }
}
