//! Which puts to ask a device, or a peer, to report.
//!
//! A report costs a completion or a message, and only that of the last put before a flush or a fence is of use.
//! If that put was silent, the wait needs a request of its own. Programs tend to put as many times
//! between two waits as they did before, so those are the places to ask at.

#[derive(Default)]
pub struct Cadence {
    /// Since the last wait.
    puts: u32,
    /// How many came before the last put, at each of the last two waits.
    earlier: [u32; 2],
}

impl Cadence {
    /// Whether a wait is likely to follow the next put.
    #[inline(always)]
    pub fn expects_wait(&self) -> bool {
        self.earlier.contains(&self.puts)
    }

    #[inline(always)]
    pub fn note_put(&mut self) {
        self.puts = self.puts.wrapping_add(1);
    }

    #[inline(always)]
    pub fn note_wait(&mut self) {
        if let Some(before_last) = self.puts.checked_sub(1) {
            *self = Self { puts: 0, earlier: [before_last, self.earlier[0]] };
        }
    }
}

#[cfg(test)]
mod tests {
    /// How many puts are reported, and how many waits follow a silent one.
    fn costs(runs: impl IntoIterator<Item = u32>) -> (usize, usize) {
        let (mut cadence, mut reports, mut misses) = (super::Cadence::default(), 0, 0);
        for run in runs {
            let mut is_silent = false;
            for _ in 0..run {
                is_silent = !cadence.expects_wait();
                reports += usize::from(!is_silent);
                cadence.note_put();
            }
            misses += usize::from(is_silent);
            cadence.note_wait();
        }
        (reports, misses)
    }

    #[test]
    fn a_pattern_of_one_length_or_two_is_learned_at_once() {
        assert_eq!(costs([1; 100]), (100, 0));
        assert_eq!(costs([8; 100]), (101, 1));
        assert_eq!(costs([8, 0].repeat(100)), (101, 1));
        assert_eq!(costs([26, 2].repeat(50)), (149, 2));
        assert_eq!(costs([1000]), (1, 1));
    }
}
