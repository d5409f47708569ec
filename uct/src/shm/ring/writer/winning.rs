//! Winning the lines of later records from the reader, before they are written.

use super::{MAX_LOOK_AHEAD, Writer};
use crate::shm::ring::{LINE, Line, Memory, Tactics, Win};
use std::sync::atomic::Ordering::Relaxed;
use ucs::seldom;

/// See [`Tactics::wins_long_by_store`].
const LONG: usize = 2560 + LINE;
/// A line this far after a record is soon needed, and its reader is not yet polling it.
const BEYOND_POLLING: usize = 4 * LINE;

/// More would not stay in the first cache, beside the bytes that are to go there.
const MAX_WON: usize = 12 << 10;

/// How many lines' worth of idle polls after a lone record are spent on the next one.
const IDLE_LINES: u32 = 1024;

/// The record that is expected next, and how far the winning of its lines has come.
#[derive(Clone, Copy, Default)]
pub struct Forecast {
    size: u32,
    next: u32,
    /// Of the [`IDLE_LINES`].
    left: u32,
}

/// How many records of a burst to win by stores at once, so that their misses overlap. The reader's
/// prefetcher soon takes back whatever is not written, and then each line is won twice.
fn group_of(size: usize) -> usize {
    match size / LINE {
        1 => 5,
        2 => 4,
        3 | 4 => 2,
        _ => 3,
    }
}

impl<M: Memory> Writer<M> {
    /// Follows a record of one line at `position`, which may be one of many.
    #[inline(always)]
    pub(super) fn look_past_line(&mut self, position: u64) {
        self.memory.line(position).prefetch(BEYOND_POLLING, true);
        if self.tactics.wins_by_store {
            self.win_group(LINE);
        }
    }

    /// Wins the very next records of this size, if the last group is used up.
    #[inline(always)]
    fn win_group(&mut self, size: usize) {
        if self.position >= self.group_end {
            seldom();
            let len = group_of(size) * size;
            self.store_to(self.position, len);
            self.group_end = self.position + len as u64;
        }
    }

    /// Sees to winning the lines of a later record of this size.
    #[inline(always)]
    pub(super) fn look_ahead(&mut self, size: usize) {
        if !std::mem::replace(&mut self.in_burst, true) {
            let left = if size > 2 * LINE && !self.streams(size, false) { IDLE_LINES } else { 0 };
            self.forecast = Forecast { size: size as u32, next: 0, left };
        } else if size <= MAX_LOOK_AHEAD && !self.streams(size, true) {
            match self.tactics.wins_by_store {
                true => self.win_group(size),
                false => self.prefetch(self.position + size as u64, size),
            }
        }
    }

    /// Spends an idle poll on winning some lines for a record like the last lone one.
    ///
    /// It goes round them again and again, since the reader's own prefetcher takes them back for
    /// as long as it is reading the record before. The two that the reader polls are left alone.
    #[inline(always)]
    pub fn idle(&mut self) {
        if self.forecast.left > 0 {
            self.win_some();
        }
    }

    #[inline(never)]
    fn win_some(&mut self) {
        let (size, next) = (self.forecast.size as usize, self.forecast.next as usize);
        let start = if (2 * LINE..size).contains(&next) { next } else { 2 * LINE };
        let Tactics { wins_by_store, wins_long_by_store, lines_a_turn, .. } = self.tactics;
        let end = size.min(start + usize::from(lines_a_turn) * LINE);
        let by_store = wins_by_store || (wins_long_by_store && size > LONG);
        self.win(by_store, self.position + start as u64, end - start);
        self.forecast.next = end as u32;
        self.forecast.left = self.forecast.left.saturating_sub(lines_a_turn.into());
    }

    /// Wins the lines for a lone record of `size`, last first: the reader's prefetcher may still be
    /// taking the first ones.
    pub fn win_now(&self, size: usize) {
        let lines = match size.min(MAX_WON) / LINE {
            _ if self.streams(size, false) => 1,
            lines @ ..=2 => lines,
            // Writing it takes a look at the header after it.
            lines => lines + 1,
        };
        (0..lines).rev().for_each(|nth| self.store_to(self.position + (nth * LINE) as u64, LINE));
    }

    /// These two stand around the delivery of a lone message. They start to win the first line of
    /// an answer, or two if that `is_wide`, while the application makes it.
    #[inline(always)]
    pub fn before_question(&self, when: Win, is_wide: bool) {
        if when == Win::StoreBefore {
            self.win_first(true, is_wide);
        }
    }

    #[inline(always)]
    pub fn after_question(&mut self, when: Win, is_wide: bool) {
        // One line makes no burst.
        (self.in_burst, self.group_end) = (false, self.position + 2 * LINE as u64);
        self.win_first(when == Win::StoreAfter, is_wide);
    }

    #[inline(always)]
    fn win_first(&self, by_store: bool, is_wide: bool) {
        self.win(by_store, self.position, LINE);
        if is_wide {
            seldom();
            self.win(by_store, self.position + LINE as u64, LINE);
        }
    }

    #[inline(always)]
    fn win(&self, by_store: bool, position: u64, size: usize) {
        match by_store {
            true => self.store_to(position, size),
            false => self.prefetch(position, size),
        }
    }

    /// Clears the header's place in those of these unwritten lines that the reader has given back.
    #[inline(always)]
    fn store_to(&self, position: u64, size: usize) {
        for nth in 0..size / LINE {
            let position = position + (nth * LINE) as u64;
            if position < self.limit {
                self.memory.line(position).set_header(0, Relaxed);
            }
        }
    }

    #[inline(always)]
    fn prefetch(&self, position: u64, size: usize) {
        let line = self.memory.line(position);
        (0..size / LINE).for_each(|ahead| line.prefetch(ahead * LINE, true));
    }
}
