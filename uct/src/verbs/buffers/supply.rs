//! Orders for more buffers. One that is refused is made again, as what took the memory may give it back.

use std::time::{Duration, Instant};
use ucs::{Error, Result, log};

/// The pause doubles, since each refusal empties the process's registration caches.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(64);

#[derive(Default)]
pub struct Supply {
    is_ordered: bool,
    /// The last answer, if it was one.
    refusal: Option<Refusal>,
}

struct Refusal {
    why: Error,
    since: Instant,
    pause: Duration,
}

impl Supply {
    /// Notes an order, unless one is under way or has just been refused.
    pub fn order(&mut self) -> bool {
        let may = !self.is_ordered
            && self.refusal.as_ref().is_none_or(|it| it.since.elapsed() >= it.pause);
        self.is_ordered |= may;
        may
    }

    /// Takes the order's answer. The first of a row of refusals warns of its `consequence`.
    pub fn take<T>(&mut self, answer: Result<T>, consequence: &str) -> Option<T> {
        self.is_ordered = false;
        let longer = self.refusal.take().map(|earlier| LONGEST_PAUSE.min(2 * earlier.pause));
        let refuse = |why| {
            if longer.is_none() {
                log!(Warn, "{consequence}: {why}");
            }
            self.refusal =
                Some(Refusal { why, since: Instant::now(), pause: longer.unwrap_or(FIRST_PAUSE) });
        };
        answer.map_err(refuse).ok()
    }

    pub fn refusal(&self) -> Option<&Error> {
        self.refusal.as_ref().map(|refusal| &refusal.why)
    }

    /// Whether the last order was refused, and none has followed.
    pub fn is_cut_off(&self) -> bool {
        self.refusal.is_some() && !self.is_ordered
    }
}
