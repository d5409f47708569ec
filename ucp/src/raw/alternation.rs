//! Sees through calls of progress that come after every put or get.
//!
//! Open MPI makes those once it has started a thousand accesses. Each would end a burst, so that
//! over TCP every access took a system call. They wait for nothing, since the accesses have no requests.

/// So many accesses in a row, each with a call of its own, make a habit.
const HABIT: u32 = 4;
/// One call in this many polls all the same.
const POLL_EVERY: u32 = 32;

#[derive(Default)]
pub struct Alternation {
    /// Since the last call of progress.
    accesses: u32,
    /// How many calls in a row have followed just one access. Those that followed none are left out.
    turns: u32,
}

impl Alternation {
    /// Counts a put or a get that has no request.
    #[inline(always)]
    pub fn note_access(&mut self) {
        self.accesses = self.accesses.wrapping_add(1);
    }

    /// Keeps the next call of progress from being passed over.
    #[inline(always)]
    pub fn note_wait(&mut self) {
        self.accesses = 0;
    }

    #[inline(always)]
    pub fn follows_access(&self) -> bool {
        self.accesses > 0
    }

    /// Counts a call that [follows an access](Self::follows_access), and says whether it need not poll.
    pub fn spares_poll(&mut self) -> bool {
        let follows_one = std::mem::take(&mut self.accesses) == 1;
        self.turns = if follows_one { self.turns.wrapping_add(1) } else { 0 };
        self.turns > HABIT && !self.turns.is_multiple_of(POLL_EVERY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The calls of progress that poll, by their places among all in a `script` of calls.
    fn polls(script: &str) -> Vec<usize> {
        let mut alternation = Alternation::default();
        let calls = script.chars().filter_map(|call| {
            match call {
                'a' => alternation.note_access(),
                'f' => alternation.note_wait(),
                _ => return Some(!(alternation.follows_access() && alternation.spares_poll())),
            }
            None
        });
        calls.enumerate().filter_map(|(place, polls)| polls.then_some(place)).collect()
    }

    #[test]
    fn only_a_habit_of_one_call_for_each_access_is_passed_over_and_not_for_long() {
        assert_eq!(polls(&"ap".repeat(70)), [0, 1, 2, 3, 31, 63]);
        for (then, expected) in [("p", &[6][..]), ("pap", &[6]), ("afp", &[6]), ("aapap", &[6, 7])]
        {
            assert_eq!(polls(&("ap".repeat(6) + then))[4..], *expected, "{then}");
        }
        assert_eq!(polls(&"aap".repeat(70)).len(), 70);
    }
}
