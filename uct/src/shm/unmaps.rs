//! A count of unmapped regions, which spares a peer from asking before each direct read.
//!
//! A [`Witness`] that is read after the data shows too late that a key is stale: the buffer is
//! spoilt by then. So it is also read before, unless it has stood since the count last changed.

use crate::Witness;
use parking_lot::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};
use ucs::segment::Segment;

/// Which word of a worker's doorbell holds the count.
const COUNT: usize = 1;

/// The doorbells of a context's workers.
#[derive(Clone, Default)]
pub struct Unmaps(Arc<Mutex<Vec<Weak<Segment>>>>);

impl Unmaps {
    pub fn publish_in(&self, doorbell: &Arc<Segment>) {
        let mut doorbells = self.0.lock();
        doorbells.retain(|it| it.strong_count() > 0);
        doorbells.push(Arc::downgrade(doorbell));
    }

    /// Follows the spoiling of a witness.
    pub fn count(&self) {
        for doorbell in self.0.lock().iter().filter_map(Weak::upgrade) {
            doorbell.words()[COUNT].fetch_add(1, Release);
        }
    }
}

/// A few of one peer's witnesses by their values, each with the count at which it last stood.
#[derive(Default)]
pub struct Standing([Option<(u64, u64)>; 8]);

impl Standing {
    /// Whether the witness stands. If that is not known, `look` says.
    pub fn check(
        &mut self,
        witness: Witness,
        doorbell: &Segment,
        look: impl FnOnce() -> bool,
    ) -> bool {
        let now = doorbell.words().get(COUNT).map(|count| (witness.value, count.load(Acquire)));
        let known = &mut self.0[witness.value as usize % 8];
        if *known != now {
            *known = now.filter(|_| look());
        }
        known.is_some()
    }
}
