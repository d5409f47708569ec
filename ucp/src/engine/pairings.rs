//! Numbering the endpoints to each worker, and forgetting workers that have ended.

use super::endpoints::{CLIENT_SERVER, TWIN};
use foldhash::HashMap;
use std::collections::hash_map::Entry;
use uct::Caller;

/// One word, since there is one for each peer of a job. From the top:
/// - how many endpoints the application has ever created to the worker;
/// - whether the worker has ended;
/// - whether one of ours has failed unbeknown to the worker;
/// - how many are in the table now, passive ones too. That sticks at its most, and the tally stays.
#[derive(Clone, Copy, Default)]
struct Tally(u64);

impl Tally {
    const CREATED: u64 = 1 << 16;
    const ENDED: u64 = 1 << 15;
    const FAILED: u64 = 1 << 14;
    const PRESENT: u64 = Self::FAILED - 1;

    fn created(self) -> u64 {
        self.0 / Self::CREATED
    }

    fn add_present(&mut self, change: i64) {
        if self.0 & Self::PRESENT != Self::PRESENT {
            self.0 = self.0.wrapping_add_signed(change);
        }
    }

    fn is_needed(self) -> bool {
        self.0 & Self::PRESENT != 0 || (self.0 & Self::ENDED == 0 && self.created() != 0)
    }
}

/// A count outlives the worker's last endpoint unless the worker has ended, since the worker keeps
/// its own. It always lasts as long as an endpoint, whose pairing would else be given out again.
#[derive(Default)]
pub struct Pairings(HashMap<u64, Tally>);

/// Twins are counted apart.
fn key(peer: Caller) -> u64 {
    peer.worker ^ (peer.pairing & TWIN)
}

impl Pairings {
    /// The peer of the next endpoint that the application creates to `worker`.
    pub fn next(&mut self, worker: u64, is_twin: bool) -> Caller {
        let mark = if is_twin { TWIN } else { 0 };
        let tally = self.0.entry(key(Caller { worker, pairing: mark })).or_default();
        let pairing = tally.created() | mark;
        tally.0 = tally.0.wrapping_add(Tally::CREATED);
        Caller { worker, pairing }
    }

    pub fn was_created(&self, peer: Caller) -> bool {
        self.0.get(&key(peer)).is_some_and(|tally| peer.pairing & !TWIN < tally.created())
    }

    pub fn note_failed(&mut self, peer: Caller) {
        self.update(key(peer), |tally| tally.0 |= Tally::FAILED);
    }

    /// Only the worker is remembered, so this may speak of another endpoint to it.
    pub fn may_have_failed(&self, peer: Caller) -> bool {
        self.0.get(&key(peer)).is_some_and(|tally| tally.0 & Tally::FAILED != 0)
    }

    pub fn note_inserted(&mut self, peer: Caller) {
        if peer.pairing & CLIENT_SERVER == 0 {
            self.0.entry(key(peer)).or_default().add_present(1);
        }
    }

    pub fn note_removed(&mut self, peer: Caller) {
        if peer.pairing & CLIENT_SERVER == 0 {
            self.update(key(peer), |tally| tally.add_present(-1));
        }
    }

    pub fn note_ended(&mut self, worker: u64) {
        self.update(worker, |tally| tally.0 |= Tally::ENDED);
    }

    fn update(&mut self, key: u64, change: impl FnOnce(&mut Tally)) {
        let Entry::Occupied(mut entry) = self.0.entry(key) else { return };
        change(entry.get_mut());
        if !entry.get().is_needed() {
            entry.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ended_worker_is_forgotten_with_its_last_endpoint_and_never_before() {
        for count in [1, 2, Tally::PRESENT - 1, Tally::PRESENT, 3 * Tally::PRESENT] {
            let mut pairings = Pairings::default();
            let peers = Vec::from_iter((0..count).map(|_| pairings.next(7, false)));
            assert!(peers.iter().map(|peer| peer.pairing).eq(0..count));
            peers.iter().for_each(|&peer| pairings.note_inserted(peer));
            pairings.note_ended(7);
            for &peer in &peers {
                assert!(pairings.was_created(peer));
                pairings.note_removed(peer);
            }
            assert_eq!(pairings.0.is_empty(), count < Tally::PRESENT);
        }
    }
}
