//! Numbering the endpoints to each worker, and forgetting workers that have ended.

use super::endpoints::CLIENT_SERVER;
use foldhash::HashMap;
use std::collections::hash_map::Entry;
use uct::Caller;

#[derive(Default)]
struct Tally {
    /// How many endpoints the application has ever created to the worker.
    created: u64,
    /// How many are in the table now, passive ones too.
    present: u32,
    has_ended: bool,
}

/// A count outlives the worker's last endpoint unless the worker has ended, since the worker keeps
/// its own. It always lasts as long as an endpoint, whose pairing would else be given out again.
#[derive(Default)]
pub struct Pairings(HashMap<u64, Tally>);

impl Pairings {
    /// The peer of the next endpoint that the application creates to `worker`.
    pub fn next(&mut self, worker: u64) -> Caller {
        let created = &mut self.0.entry(worker).or_default().created;
        Caller { worker, pairing: std::mem::replace(created, *created + 1) }
    }

    pub fn was_created(&self, peer: Caller) -> bool {
        self.0.get(&peer.worker).is_some_and(|tally| peer.pairing < tally.created)
    }

    pub fn note_inserted(&mut self, peer: Caller) {
        if peer.pairing & CLIENT_SERVER == 0 {
            self.0.entry(peer.worker).or_default().present += 1;
        }
    }

    pub fn note_removed(&mut self, peer: Caller) {
        if peer.pairing & CLIENT_SERVER == 0 {
            self.update(peer.worker, |tally| tally.present -= 1);
        }
    }

    pub fn note_ended(&mut self, worker: u64) {
        self.update(worker, |tally| tally.has_ended = true);
    }

    fn update(&mut self, worker: u64, change: impl FnOnce(&mut Tally)) {
        let Entry::Occupied(mut entry) = self.0.entry(worker) else { return };
        let tally = entry.get_mut();
        change(tally);
        if tally.present == 0 && (tally.has_ended || tally.created == 0) {
            entry.remove();
        }
    }
}
