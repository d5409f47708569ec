//! The records that a reader keeps on loan, as it names them to the writer.

use super::LINE;
use std::ops::Range;

/// Their offsets in the ring. They recur on every lap.
pub struct Hole {
    offsets: Range<u64>,
    capacity: u64,
}

impl Hole {
    /// The word for no hole.
    pub const NONE: u64 = 0;

    /// The word for the records between two positions of one lap.
    pub fn word(Range { start, end }: Range<u64>, capacity: u64) -> u64 {
        let offset = start % capacity;
        offset | (offset + end - start) << 32
    }

    /// Whatever the word, it is whole lines within the ring.
    pub fn from_word(word: u64, capacity: u64) -> Self {
        let offset = |half: u64| u64::from(half as u32).min(capacity) & !(LINE as u64 - 1);
        Self { offsets: offset(word)..offset(word >> 32), capacity }
    }

    /// Where it next stands, from `position` on.
    pub fn next(&self, position: u64) -> Range<u64> {
        if self.offsets.is_empty() {
            return u64::MAX..u64::MAX;
        }
        let start = position + (self.offsets.start.wrapping_sub(position) & (self.capacity - 1));
        start..start + self.offsets.end - self.offsets.start
    }

    /// The same, or the ring's end if that comes first.
    pub fn or_end(&self, position: u64) -> Range<u64> {
        let (next, end) = (self.next(position), (position | (self.capacity - 1)) + 1);
        if next.start < end { next } else { end..end }
    }

    /// Where `size` bytes first fit from the start of `free` on, or else a place beyond it.
    pub fn first_place(&self, free: Range<u64>, size: u64) -> u64 {
        let mut place = free.start;
        while let obstacle = self.or_end(place)
            && place + size > obstacle.start
            && place < free.end
        {
            place = obstacle.end;
        }
        place
    }
}

#[cfg(test)]
mod tests {
    use super::super::{max_body, max_hole, record_size, stride_beside_hole};
    use super::*;

    #[test]
    fn the_longest_record_finds_room_in_an_empty_ring_wherever_the_hole_lies() {
        const CAPACITY: usize = 256 * LINE;
        let (lap, size) = (CAPACITY as u64, record_size(max_body(CAPACITY)) as u64);
        // A short record may be taken before room is seen to be due.
        let unpublished = stride_beside_hole(CAPACITY) + 2 * LINE as u64;
        for start in (0..=lap - max_hole(CAPACITY)).step_by(LINE) {
            let hole = Hole::from_word(Hole::word(start..start + max_hole(CAPACITY), lap), lap);
            for position in (start + max_hole(CAPACITY)..=start + lap).step_by(LINE) {
                let free = position..position + lap - unpublished;
                assert!(
                    hole.first_place(free.clone(), size) + size <= free.end,
                    "{start} {free:?}"
                );
            }
        }
    }
}
