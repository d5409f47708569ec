//! When a ring grows into the rest of its memory.
//!
//! A writer wins a line sooner once the reader's own cache has passed it on to the shared one,
//! which takes a ring larger than the former. That costs memory and page faults, so only the first
//! few to carry much get it.
//!
//! Growing moves no record and needs no handshake. On each lap of the full size, the first
//! positions lie at the same offsets under both sizes. The reader grows as it first gives back
//! room among those. The writer cannot get beyond them without that word, which tells it to follow.

use std::sync::{Arc, Weak};

/// How many of a worker's rings may have grown at once.
const FEW: usize = 4;
/// Shorter records gain little, since their lines are won well ahead.
const LEAST_MEAN_SIZE: u64 = 512;

/// A worker's right to let rings grow. Each that has grown shares it.
#[derive(Default)]
pub struct Allowance(Arc<()>);

/// What a reader keeps in order to decide.
#[derive(Default)]
pub struct Growth {
    allowance: Weak<()>,
    share: Option<Arc<()>>,
    /// The position that the writer was last given.
    published: u64,
    /// How many records had come at the last chance.
    records: u64,
}

impl Growth {
    pub fn within(allowance: &Allowance) -> Self {
        Self { allowance: Arc::downgrade(&allowance.0), ..Self::default() }
    }

    pub fn has_happened(&self) -> bool {
        self.share.is_some()
    }

    pub fn note_published(&mut self, position: u64) {
        self.published = position;
    }

    /// Whether to grow from `now` to `full` bytes, given the oldest position that is still
    /// `needed` and how many `records` have come in all.
    pub fn try_grant(&mut self, (now, full): (u64, u64), needed: u64, records: u64) -> bool {
        if now == full || self.published >= needed & !(full - 1) {
            return false;
        }
        let were_long =
            (records - std::mem::replace(&mut self.records, records)) * LEAST_MEAN_SIZE <= full;
        // Doubling costs so few faults that any records are worth them.
        let pays = were_long || full == 2 * now;
        self.share = self.allowance.upgrade().filter(|it| pays && Arc::strong_count(it) <= 1 + FEW);
        self.has_happened()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZES: (u64, u64) = (256 << 10, 2 << 20);

    #[test]
    fn only_long_records_make_a_ring_grow_and_only_as_a_lap_begins() {
        let (allowance, lap) = (Allowance::default(), SIZES.1);
        let mut growth = Growth::within(&allowance);
        assert!(!growth.try_grant(SIZES, lap, lap / 64));
        growth.note_published(lap);
        assert!(!growth.try_grant(SIZES, 2 * lap - 64, lap / 64 + 1));
        assert!(growth.try_grant(SIZES, 2 * lap, lap / 64 + lap / 4096));
    }

    #[test]
    fn a_few_grow_and_the_end_of_one_makes_way_for_another() {
        let allowance = Allowance::default();
        let grow = || {
            let mut growth = Growth::within(&allowance);
            growth.try_grant(SIZES, SIZES.1, 1).then_some(growth)
        };
        let mut grown = Vec::from_iter(std::iter::from_fn(grow).take(100));
        assert_eq!(grown.len(), FEW);
        grown.pop();
        assert!(grow().is_some());
    }
}
