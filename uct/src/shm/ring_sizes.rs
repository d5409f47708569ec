//! How large a listener makes the rings of a new connection.

use super::mapped::CAPACITIES;
use std::fmt;
use ucs::settings::{Size, Value};
use ucs::{Result, bail, processor::Design};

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
    pub fn new(setting: Option<Size>, design: Design) -> Result<Self> {
        Ok(match setting {
            Some(size) if !size.0.is_power_of_two() || !CAPACITIES.contains(&size.0) => {
                let size = size.show();
                bail!(
                    InvalidInput,
                    "FERRULE_SHM_RING_SIZE={size} is not a power of two from 64K to 16M"
                )
            }
            Some(Size(size)) => Self { for_few: size, for_more: size },
            None if design == Design::EarlyZen => Self { for_few: 2 * USUAL, for_more: USUAL },
            None => Self { for_few: USUAL, for_more: USUAL },
        })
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
            let sizes = RingSizes::new(setting, design).ok()?;
            Some([1, FEW, FEW + 1].map(|connections| sizes.among(connections) >> 10))
        };
        assert_eq!(kib(None, Design::EarlyZen), Some([512, 512, 256]));
        assert_eq!(kib(None, Design::Other), Some([256; 3]));
        assert_eq!(kib(Some(Size(64 << 10)), Design::EarlyZen), Some([64; 3]));
        for size in [0, 32 << 10, 100 << 10, 32 << 20] {
            assert_eq!(kib(Some(Size(size)), Design::Other), None, "{size}");
        }
    }
}
