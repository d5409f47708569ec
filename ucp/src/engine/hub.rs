//! What a worker's endpoints share: queues of receives and of events, the budget, and chores.

use super::active::ActiveMessage;
use super::budget::Budget;
use super::clock::Clock;
use super::errands::Errand;
use super::feeding::Feeder;
use super::matching::Unexpected;
use super::probes::Claimed;
use super::receives::Receives;
use super::spares::Spares;
use super::unexpected::Arrived;
use crate::memory::RegionCache;
use crate::raw::Request;
use std::collections::VecDeque;
use std::sync::Arc;
use ucs::slab::{Id, Slab};
use ucs::{Error, Result, error, seldom};
use uct::{Conn, Ending, registry::Kind};

/// How an operation ended.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// Why it failed, if it did.
    pub error: Option<Error>,
    /// The sender's tag, or the old value of a fetching atomic.
    pub word: u64,
    /// How many bytes were received. After truncation it is the length of the message, and the buffer is full.
    pub len: usize,
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self { error: Some(error), ..Self::default() }
    }
}

impl From<Result<()>> for Outcome {
    fn from(result: Result<()>) -> Self {
        Self { error: result.err(), ..Self::default() }
    }
}

/// The refusal of an operation that may only end at once.
#[cold]
pub fn would_wait() -> Error {
    error!(InUse, "the operation cannot complete at once")
}

/// Who hears of an operation's end.
#[derive(Clone, Copy, PartialEq)]
pub enum Waiter {
    Nobody,
    Request(Request),
    /// One of several operations that complete a request together.
    Group(Id),
}

/// What a [`Group`] does about failures that nobody has heard of.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Nothing: it is the parts of one send.
    Send,
    /// It reports them.
    Flush,
    /// It leaves them for a flush.
    Fence,
}

pub struct Group {
    pub request: Request,
    pub left: usize,
    pub error: Option<Error>,
    pub purpose: Purpose,
    /// One of the operations, while it waits for the other.
    pub feeder: Option<Box<Feeder>>,
}

impl Group {
    pub fn new(request: Request, left: usize) -> Self {
        Self { request, left, error: None, purpose: Purpose::Send, feeder: None }
    }
}

/// What waits to be delivered to the application, in order.
pub enum Event {
    Completed(Request, Outcome),
    /// The commonest completion, which is quicker to deliver: a success, with its word and length.
    Received(Request, u64, usize),
    /// The first of a [`Chain`](crate::raw::Chain) of those, or `None` once its delivery has begun.
    Chain(Option<Request>),
    /// A receive that is to be unpacked has this many bytes of whole elements, and waits for more.
    Advanced(Request, usize),
    /// A send needs its next piece, or no more.
    Feed(Box<Feeder>),
    Active(ActiveMessage),
    /// The place of [`Passing`](super::Passing) messages that an outer call of progress may still hold.
    Passing,
    EndpointFailed(Id),
    ConnectionRequest(Id),
}

impl Event {
    /// The end of a receive whose bytes are in its buffer.
    #[inline(always)]
    pub fn received(request: Request, word: u64, len: usize) -> Self {
        if request.has_nothing_to_settle() {
            return Self::Received(request, word, len);
        }
        seldom();
        Self::Completed(request, Outcome { error: None, word, len })
    }

    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Completed(_, outcome) if outcome.error.is_some())
    }

    /// Whether it may belong to an operation that was started on `endpoint`.
    pub fn may_concern(&self, endpoint: Id) -> bool {
        matches!(self, Self::Feed(_)) || self.is_of(endpoint)
    }

    /// Whether it is news for a request that was started on `endpoint`.
    pub fn is_of(&self, endpoint: Id) -> bool {
        self.request().is_some_and(|request| request.place() == endpoint.0)
    }

    pub fn is_stream_read_of(&self, endpoint: Id) -> bool {
        self.is_of(endpoint) && self.request().is_some_and(Request::is_stream_read)
    }

    /// The request that it may complete.
    pub fn request(&self) -> Option<Request> {
        match self {
            Self::Completed(request, _)
            | Self::Received(request, ..)
            | Self::Advanced(request, _) => Some(*request),
            _ => None,
        }
    }
}

/// A connection of one of the worker's transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub transport: usize,
    pub conn: Conn,
}

/// The endpoint that owns each connection of one transport.
pub struct Routes {
    pub kind: &'static Kind,
    owners: Vec<Id>,
    /// How many connections have not been reported closed.
    live: usize,
}

impl Routes {
    pub const NOBODY: Id = Id(0);

    #[inline(always)]
    pub fn owner(&self, conn: Conn) -> Id {
        self.owners.get(conn.0 as usize).copied().unwrap_or(Self::NOBODY)
    }

    pub fn live(&self) -> usize {
        self.live
    }

    pub fn assign(&mut self, conn: Conn, owner: Id) {
        let index = conn.0 as usize;
        self.owners.resize(self.owners.len().max(index + 1), Self::NOBODY);
        self.owners[index] = owner;
    }
}

pub struct Hub {
    pub events: VecDeque<Event>,
    pub posted: Receives,
    pub unexpected: Unexpected<Arrived>,
    pub budget: Budget,
    pub routes: Vec<Routes>,
    /// A bit for each transport that has connections.
    pub live_transports: u32,
    /// Endpoints with something to send or to decide. A sink cannot call its transport, so this
    /// is done after polling.
    pub scheduled: Vec<Id>,
    /// Stalled ones that are [due](Self::line_up_stalled) only in a later poll.
    pub lined_up: VecDeque<Id>,
    pub errand: Option<Errand>,
    pub to_close: Vec<(Route, Ending)>,
    /// Endpoints that a worker's fence or flush must visit.
    pub unsettled: Vec<Id>,
    /// Those that only a flush must, unless they are among the others again.
    pub set_aside: Vec<Id>,
    /// Those whose [reliance](super::reliance) on their targets is to be reviewed.
    pub reliant: Vec<Id>,
    /// The first failure of an access whose endpoint has been dropped, for that flush.
    pub unreported: Option<Error>,
    /// Endpoints with stream bytes to read.
    pub readable: VecDeque<Id>,
    /// Endpoints with a deadline.
    pub timed: Vec<Id>,
    /// Something has begun to need the timer.
    pub wants_timer: bool,
    pub groups: Slab<Group>,
    pub regions: RegionCache,
    pub spare_messages: Vec<ActiveMessage>,
    /// A handler has needed a message that it can keep, for which passing is a wasted copy.
    /// A shared worker's always may, since another thread could overtake a passing one.
    pub keeps_messages: bool,
    /// The last lone message was too long for a watch, which would only delay another like it.
    pub expects_long: bool,
    pub spare_bodies: Spares,
    pub spare_claim: Option<Box<Claimed>>,
    /// How many unexpected or claimed messages still lie in their rings.
    pub loans: usize,
    pub clock: Arc<Clock>,
}

impl Hub {
    pub fn new(
        transports: impl Iterator<Item = &'static Kind>,
        budget: usize,
        regions: RegionCache,
        clock: Arc<Clock>,
    ) -> Self {
        Self {
            events: VecDeque::new(),
            posted: Receives::default(),
            unexpected: Unexpected::default(),
            budget: Budget::new(budget),
            routes: transports.map(|kind| Routes { kind, owners: Vec::new(), live: 0 }).collect(),
            live_transports: 0,
            scheduled: Vec::new(),
            lined_up: VecDeque::new(),
            errand: None,
            to_close: Vec::new(),
            unsettled: Vec::new(),
            set_aside: Vec::new(),
            reliant: Vec::new(),
            unreported: None,
            readable: VecDeque::new(),
            timed: Vec::new(),
            wants_timer: false,
            groups: Slab::default(),
            regions,
            spare_messages: Vec::new(),
            keeps_messages: false,
            expects_long: false,
            spare_bodies: Spares::default(),
            spare_claim: None,
            loans: 0,
            clock,
        }
    }

    #[inline(always)]
    pub fn complete(&mut self, waiter: Waiter, outcome: Outcome) {
        match waiter {
            Waiter::Request(request) => self.events.push_back(Event::Completed(request, outcome)),
            Waiter::Group(id) => self.leave_group(id, outcome.error),
            Waiter::Nobody => {}
        }
    }

    /// The same for a success with nothing to settle, once its bytes are in place. See [`Engine::poll_for`](super::Engine::poll_for).
    #[inline(always)]
    pub fn succeed(&mut self, waiter: Waiter, (word, len): (u64, usize), in_place: bool) {
        let Waiter::Request(request) = waiter else {
            return self.complete(waiter, Outcome::default());
        };
        if !(in_place && self.succeed_in_place(request, word, len)) {
            self.events.push_back(Event::Received(request, word, len));
        }
    }

    /// Returns false, having done nothing, if it has a callback or would overtake an event.
    #[inline(always)]
    pub fn succeed_in_place(&mut self, request: Request, word: u64, len: usize) -> bool {
        self.events.is_empty()
            && (request.complete_in_place(word, len) || request.complete_external(word, len))
    }

    /// Whether anybody would learn of a failure, were it to come now.
    pub fn is_heard(&self, waiter: Waiter) -> bool {
        match waiter {
            Waiter::Request(request) => request.is_heard(),
            Waiter::Group(id) => self
                .groups
                .get(id)
                .is_some_and(|group| group.purpose != Purpose::Fence && group.request.is_heard()),
            Waiter::Nobody => false,
        }
    }

    #[inline(never)]
    pub fn leave_group(&mut self, id: Id, error: Option<Error>) {
        let event = self.depart(id, error);
        self.events.extend(event);
    }

    /// The same, but the caller delivers what comes of it.
    pub fn depart(&mut self, id: Id, error: Option<Error>) -> Option<Event> {
        let group = self.groups.get_mut(id)?;
        group.error = group.error.take().or(error);
        group.left -= 1;
        if group.left > 0 {
            return group.feeder.take().map(Event::Feed);
        }
        let Group { request, mut error, purpose, .. } = self.groups.remove(id)?;
        if purpose == Purpose::Flush {
            self.unreported = error.or(self.unreported.take());
            error = self.unreported.take_if(|_| request.is_heard());
        }
        Some(Event::Completed(request, Outcome { error, ..Outcome::default() }))
    }

    /// Whether an active message may pass the queue of events.
    #[inline(always)]
    pub fn lets_pass(&self) -> bool {
        self.events.is_empty() && !self.keeps_messages
    }

    pub fn note_opened(&mut self, transport: usize) {
        self.routes[transport].live += 1;
        self.live_transports |= 1 << transport;
    }

    pub fn note_closed(&mut self, transport: usize) {
        self.routes[transport].live -= 1;
        if self.routes[transport].live == 0 {
            self.live_transports &= !(1 << transport);
        }
    }

    /// Closes a connection that its endpoint wants to hear no more of.
    pub fn discard(&mut self, route: Route) {
        self.routes[route.transport].assign(route.conn, Routes::NOBODY);
        self.to_close.push((route, Ending::Abort));
    }

    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        !self.scheduled.is_empty()
            || self.errand.is_some()
            || !self.to_close.is_empty()
            || self.budget.can_release()
    }
}
