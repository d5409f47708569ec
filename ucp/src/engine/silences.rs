//! Where dials over RDMA have gone unanswered, so that not every endpoint waits to find out.

use foldhash::HashMap;

/// After this many milliseconds a silence is forgotten, and RDMA is tried first again.
const MEMORY: u64 = 600_000;
/// If so many hosts are silent and none has ever answered, the fault is at this end.
const TELLING: usize = 3;

/// A host is silent only if it has answered over TCP, and so is alive. One record serves `rc`, `ud`
/// and `dc`, which all begin with datagrams on the same port.
#[derive(Default)]
pub struct Silences {
    /// When each was silent, or `None` for one that has answered, and so can only have been slow.
    hosts: HashMap<u64, Option<u64>>,
    has_answers: bool,
}

impl Silences {
    pub fn note_answer(&mut self, host: u64) {
        self.hosts.insert(host, None);
        self.has_answers = true;
    }

    pub fn note_silence(&mut self, host: u64, now: u64) {
        if let Some(date) = self.hosts.entry(host).or_insert(Some(now)) {
            *date = now;
        }
    }

    pub fn expects_none(&self, host: u64, now: u64) -> bool {
        let is_recent = |date: &&Option<u64>| date.is_some_and(|it| now < it + MEMORY);
        self.hosts.get(&host).filter(is_recent).is_some()
            || (!self.has_answers && self.hosts.values().filter(is_recent).count() >= TELLING)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silence_is_held_against_a_host_for_a_while_unless_it_has_answered() {
        let (mut silences, then) = (Silences::default(), u64::from(u32::MAX));
        silences.note_answer(2);
        [1, 2].into_iter().for_each(|host| silences.note_silence(host, then));
        let expected = |now| [1, 2, 3].map(|host| silences.expects_none(host, now));
        assert_eq!(expected(then + MEMORY - 1), [true, false, false]);
        assert_eq!([then + MEMORY, then + (1 << 32)].map(expected), [[false; 3]; 2]);
    }

    #[test]
    fn a_few_silent_hosts_speak_for_all_until_one_answers() {
        let mut silences = Silences::default();
        for host in 1..=TELLING as u64 {
            assert!(!silences.expects_none(9, 0));
            silences.note_silence(host, 0);
        }
        assert!(silences.expects_none(9, 0) && !silences.expects_none(9, MEMORY));
        silences.note_answer(8);
        assert!(!silences.expects_none(9, 0) && silences.expects_none(1, 0));
    }
}
