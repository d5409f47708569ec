//! How large a listener makes the rings of a new connection.

use std::fmt;
use ucs::{processor::Design, settings::RingSize};

const USUAL: usize = 256 << 10;
/// Zen 1 and 2 win a line sooner from the shared cache than from the reader's own, so there a ring
/// is as large as that one. The rings of more peers than this fill it together.
const FEW: usize = 4;

#[derive(Clone, Copy)]
pub struct RingSizes {
    for_few: usize,
    for_more: usize,
}

impl RingSizes {
    pub fn new(setting: Option<RingSize>, design: Design) -> Self {
        match setting.map(RingSize::get) {
            Some(size) => Self { for_few: size, for_more: size },
            None if design == Design::EarlyZen => Self { for_few: 2 * USUAL, for_more: USUAL },
            None => Self { for_few: USUAL, for_more: USUAL },
        }
    }

    /// The capacity of each ring, for a worker that then has so many connections.
    pub fn among(self, connections: usize) -> usize {
        if connections <= FEW { self.for_few } else { self.for_more }
    }
}

impl fmt::Display for RingSizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a ring of {} KiB each way for each peer", self.for_more >> 10)?;
        if self.for_few != self.for_more {
            write!(f, ", or {} KiB for the first {FEW}", self.for_few >> 10)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_few_rings_are_larger_and_none_than_was_set() {
        let kib = |setting, design| {
            [1, FEW, FEW + 1].map(|peers| RingSizes::new(setting, design).among(peers) >> 10)
        };
        assert_eq!(kib(None, Design::EarlyZen), [512, 512, 256]);
        assert_eq!(kib(None, Design::Other), [256; 3]);
        assert_eq!(kib(RingSize::new(64 << 10), Design::EarlyZen), [64; 3]);
    }
}
