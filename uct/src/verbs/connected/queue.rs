//! A queue pair, and what is under way on it.

use super::Access;
use super::run::Landings;
use crate::verbs::buffers::{Buffer, RECEIVE, Receives};
use crate::verbs::handles::PairHandle;
use std::collections::VecDeque;
use ucs::Result;
use ucs::slab::{Id, Slab};

/// Marks the id of a lone put, or of the last in a run. If it has a completion, the sink is told.
pub const COPIED_PUT: u64 = 1 << 62;
const MARKS: u64 = RECEIVE | COPIED_PUT;

/// What a posted request holds.
pub struct Flight {
    count: u16,
    pub buffer: Option<Buffer>,
    pub cargo: Cargo,
}

/// What is over when a request completes.
pub enum Cargo {
    None,
    Access(Access),
    /// A part of an access, but not its last.
    Piece,
    /// The next get of a run. The flight then stands for the request after it, while any are `left`.
    Gets {
        next: Landings,
        left: usize,
    },
    /// A part of the striped read that has this number.
    Stripe(u64),
    Farewell,
    /// The silent puts before it.
    Report,
}

impl Flight {
    #[inline(always)]
    pub fn new(cargo: Cargo, buffer: Option<Buffer>) -> Self {
        Self { count: 0, buffer, cargo }
    }

    #[inline(always)]
    pub fn is_of_request(&self, id: u64) -> bool {
        self.count == id as u16
    }

    /// Moves on from a request that has landed, and says whether it stands for another.
    #[inline(always)]
    pub fn goes_on(&mut self) -> bool {
        let Cargo::Gets { left, .. } = &mut self.cargo else { return false };
        (*left, self.count) = (*left - 1, self.count.wrapping_add(1));
        *left > 0
    }
}

pub struct Queue {
    pub pair: PairHandle,
    /// On a device without shared receive queues.
    pub receives: Option<Box<Receives>>,
    pub holder: Option<Id>,
    /// A lone inline request has none, nor has a put of a run.
    pub flights: VecDeque<Flight>,
    pub max_inline: usize,
    /// Requests since the last signalled one.
    unsignalled: usize,
    /// Requests since its holder got it.
    pub used: usize,
    /// Names it in the ids of requests: 22 bits of generation and 24 of index, above 16 of count.
    pub tag: u64,
    /// It is one of its holder's [paths](super::paths).
    pub is_path: bool,
    /// The device has reported an error on it.
    pub has_failed: bool,
    /// The device has said that it holds no shared receive.
    pub is_flushed: bool,
    /// The counts of the oldest request that is under way, and of the next.
    oldest: u16,
    next: u16,
}

impl Queue {
    pub fn new(pair: PairHandle, receives: Option<Box<Receives>>) -> Self {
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
            is_path: false,
            has_failed: false,
            is_flushed: false,
            oldest: 0,
            next: 0,
        }
    }

    pub fn path(pair: PairHandle, holder: Id) -> Self {
        Self { holder: Some(holder), is_path: true, ..Self::new(pair, None) }
    }

    /// How many requests are not known to have completed.
    #[inline]
    pub fn under_way(&self) -> usize {
        self.next.wrapping_sub(self.oldest).into()
    }

    /// Whether all that is under way has been posted, and none of it signalled.
    pub fn awaits_no_completion(&self) -> bool {
        self.under_way() == self.unsignalled
    }

    /// Whether `len` bytes are copied into their request.
    #[inline(always)]
    pub fn takes_inline(&self, len: usize) -> bool {
        (1..=self.max_inline).contains(&len)
    }

    #[inline]
    pub fn next_id(&self) -> u64 {
        self.tag | u64::from(self.next)
    }

    /// Notes a request that holds nothing, and returns its id.
    #[inline]
    pub fn count(&mut self) -> u64 {
        let id = self.next_id();
        self.next = self.next.wrapping_add(1);
        id
    }

    /// Notes a request, and returns its id.
    #[inline(always)]
    pub fn launch(&mut self, flight: Flight) -> u64 {
        self.flights.push_back(Flight { count: self.next, ..flight });
        self.used += 1;
        self.count()
    }

    /// Notes that the last `left` requests were gets of a run.
    #[inline(always)]
    pub fn launch_gets(&mut self, next: Landings, left: usize, buffer: Option<Buffer>) {
        let count = self.next.wrapping_sub(left as u16);
        self.flights.push_back(Flight { count, buffer, cargo: Cargo::Gets { next, left } });
        self.used += left;
    }

    /// Counts requests that are posted together, and says whether the last needs a completion.
    #[inline]
    pub fn signals(&mut self, count: usize, is_awaited: bool, every: usize) -> bool {
        self.unsignalled += count;
        let signals = is_awaited || self.unsignalled >= every;
        if signals {
            self.unsignalled = 0;
        }
        signals
    }

    #[inline]
    pub fn is_under_way(&self, id: u64) -> bool {
        usize::from((id as u16).wrapping_sub(self.oldest)) < self.under_way()
    }

    /// Lands the requests up to and with `id`, and returns how many those are.
    #[inline]
    pub fn land(&mut self, id: u64) -> usize {
        let before = std::mem::replace(&mut self.oldest, (id as u16).wrapping_add(1));
        self.oldest.wrapping_sub(before).into()
    }

    /// The oldest flight, if it has landed.
    #[inline(always)]
    pub fn oldest_landed(&mut self) -> Option<&mut Flight> {
        let has_landed = !self.is_under_way(self.flights.front()?.count.into());
        self.flights.front_mut().filter(|_| has_landed)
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
        queue.tag = (id.0 >> 32 << 40 | (id.index() as u64) << 16) & !MARKS;
        queue.receives.iter_mut().for_each(|receives| receives.reset(queue.tag));
    }
    id
}

/// The queue that request `id` was posted to.
#[inline]
pub fn find(queues: &mut Slab<Queue>, id: u64) -> Option<&mut Queue> {
    queues.at_mut(index(id)).filter(|queue| queue.tag == id & !MARKS & !0xffff)
}

/// Where that queue was stored.
#[inline(always)]
pub fn index(id: u64) -> usize {
    (id >> 16 & 0xff_ffff) as usize
}
