//! A queue pair, and what is under way on it.

use super::Access;
use crate::verbs::buffers::{Buffer, RECEIVE, Receives};
use crate::verbs::device::QueuePair;
use std::collections::VecDeque;
use std::sync::Arc;
use ucs::Result;
use ucs::slab::{Id, Slab};

/// At least one send in this many has a completion.
const SIGNAL_EVERY: usize = 64;

/// A posted request.
#[derive(Default)]
pub struct Flight {
    pub buffer: Option<Buffer>,
    /// What is over when this completes.
    pub access: Option<Access>,
    pub is_farewell: bool,
}

pub struct Queue {
    pub pair: Arc<dyn QueuePair>,
    /// On a device without shared receive queues.
    pub receives: Option<Box<Receives>>,
    pub holder: Option<Id>,
    pub flights: VecDeque<Flight>,
    pub max_inline: usize,
    /// Requests since the last signalled one.
    unsignalled: usize,
    /// Requests since its holder got it.
    pub used: usize,
    /// Names it in the ids of requests: 23 bits of generation and 24 of index, above 16 of count.
    pub tag: u64,
    /// The device has reported an error on it.
    pub has_failed: bool,
    /// The count of the oldest flight.
    oldest: u16,
}

impl Queue {
    pub fn new(pair: Arc<dyn QueuePair>, receives: Option<Box<Receives>>) -> Self {
        let (max_inline, flights) = (pair.max_inline(), VecDeque::new());
        Self {
            pair,
            receives,
            holder: None,
            flights,
            max_inline,
            unsignalled: 0,
            used: 0,
            tag: 0,
            has_failed: false,
            oldest: 0,
        }
    }

    #[inline]
    pub fn next_id(&self) -> u64 {
        self.tag | u64::from(self.oldest.wrapping_add(self.flights.len() as u16))
    }

    /// Notes a request, and returns its id.
    #[inline]
    pub fn launch(&mut self, flight: Flight) -> u64 {
        let id = self.next_id();
        self.flights.push_back(flight);
        self.used += 1;
        id
    }

    /// Counts requests that are posted together, and says whether the last needs a completion.
    #[inline]
    pub fn signals(&mut self, count: usize, is_awaited: bool, depth: usize) -> bool {
        self.unsignalled += count;
        let signals = is_awaited || self.unsignalled >= SIGNAL_EVERY.min(depth / 2);
        if signals {
            self.unsignalled = 0;
        }
        signals
    }

    /// How many flights are older than request `id`; `None` if it has landed.
    #[inline]
    pub fn position(&self, id: u64) -> Option<usize> {
        Some(usize::from((id as u16).wrapping_sub(self.oldest)))
            .filter(|&at| at < self.flights.len())
    }

    #[inline]
    pub fn land(&mut self) -> Option<Flight> {
        self.flights.pop_front().inspect(|_| self.oldest = self.oldest.wrapping_add(1))
    }

    /// Lands the oldest flights that hold nothing, `at_most` of them, and returns how many.
    pub fn land_idle(&mut self, at_most: usize) -> usize {
        let is_idle = |it: &&Flight| it.buffer.is_none() && it.access.is_none() && !it.is_farewell;
        let count = self.flights.iter().take(at_most).take_while(is_idle).count();
        self.flights.drain(..count);
        self.oldest = self.oldest.wrapping_add(count as u16);
        count
    }

    pub fn refill(&mut self) -> Result<()> {
        let Some(receives) = &mut self.receives else { return Ok(()) };
        // SAFETY: the buffers are read only once their receives have completed.
        receives.refill(1, |receives| unsafe { self.pair.post_receives(receives) })
    }
}

/// Stores `queue`, under a tag that no completion of an earlier one bears.
pub fn adopt(queues: &mut Slab<Queue>, queue: Queue) -> Id {
    let id = queues.insert(queue);
    if let Some(queue) = queues.get_mut(id) {
        queue.tag = (id.0 >> 32 << 40 | (id.index() as u64) << 16) & !RECEIVE;
        queue.receives.iter_mut().for_each(|receives| receives.reset(queue.tag));
    }
    id
}

/// The queue that request `id` was posted to.
#[inline]
pub fn find(queues: &mut Slab<Queue>, id: u64) -> Option<&mut Queue> {
    let found = queues.id_at((id >> 16 & 0xff_ffff) as usize)?;
    queues.get_mut(found).filter(|queue| queue.tag == id & !RECEIVE & !0xffff)
}
