//! The protocols: everything that a worker does under its lock.
//!
//! The engine runs no user code, starts no thread and is handed the time, except to ask for a first
//! tick. What it has to tell the application waits in a queue of events, which `raw` delivers with
//! the lock released.

mod active;
mod arrivals;
mod budget;
mod buffer;
mod cadence;
mod clock;
mod closing;
mod credit;
mod deadlines;
mod dialling;
mod endpoints;
mod errands;
mod fairness;
mod feeding;
mod flushes;
mod growth;
mod hub;
mod lane;
mod link;
mod listeners;
mod matching;
mod notice;
mod operations;
mod ordering;
mod pairings;
mod parts;
mod passed_flushes;
mod passing;
mod pieces;
mod probes;
mod receives;
mod reliance;
mod rendezvous;
mod report;
mod rma;
mod rma_target;
mod runs;
mod select;
mod send;
mod short;
mod short_access;
mod short_device;
mod silences;
mod spares;
mod stream;
mod tag;
mod transports;
mod unexpected;
mod watching;
mod wire;
mod wireup;
mod withholding;

pub use active::ActiveMessage;
pub use buffer::Buffer;
pub use clock::Clock;
pub use deadlines::warn_of_close_timeout;
pub use endpoints::Opening;
pub use feeding::{Feeder, MAX_BUFFERED};
pub use hub::{Event, Outcome, Purpose, Waiter, would_wait};
pub use link::Op;
pub use listeners::ConnectionRequest;
pub use parts::Parts;
pub use passing::{LonePasser, Passer, Passing};
pub use pieces::{Packer, Supply};
pub use probes::Claimed;
pub use report::{EndpointInfo, Traffic, TransportInfo};
pub use rma::{Access, Action, access_directly};
pub use select::Protocol;
pub use send::{Class, Delivery, Outgoing};
pub use short::{Label, Short};
pub use stream::Fill;
pub use wire::{Envelope, MAX_ACTIVE_HEADER, kind};

use crate::Address;
use crate::memory::RegionCache;
use arrivals::Arrivals;
use endpoints::State;
use hub::Hub;
use lane::{Carrier, Lane};
use listeners::Listeners;
use select::Thresholds;
use silences::Silences;
use std::sync::Arc;
use std::time::{Duration, Instant};
use transports::Transports;
use ucs::{error, seldom, settings::Values, slab::Id};
use uct::{Ending, Services, Transport, registry::Kind};

/// How often deadlines are looked at, while there are any.
const TICK: Duration = Duration::from_millis(50);

pub struct Engine {
    carriers: Vec<Carrier>,
    /// In the same order.
    transports: Transports,
    /// A bit for each transport that needs progress even with no connection.
    always_polled: u32,
    pub state: State,
    pub listeners: Listeners,
    services: Arc<Services>,
    settings: Values,
    scratch: Vec<u8>,
    /// The scheduled endpoints of the turn in progress.
    turn: Vec<Id>,
    next_tick: Option<Instant>,
    silences: Silences,
}

impl Engine {
    pub fn new(
        opened: Vec<(&'static Kind, Box<dyn Transport>)>,
        services: Arc<Services>,
        settings: &Values,
        regions: RegionCache,
        clock: Arc<Clock>,
        logs_failures: bool,
    ) -> Self {
        let mut transports = Transports::default();
        let carry = |(kind, transport): (&'static Kind, Box<dyn Transport>)| {
            let capabilities = transport.capabilities();
            let thresholds = Thresholds::new(&capabilities, kind.is_network(), settings);
            transports.push(transport);
            Carrier { kind, capabilities, thresholds, retired_counts: (0, 0) }
        };
        let kinds = opened.iter().map(|(kind, _)| *kind);
        let hub = Hub::new(kinds, settings.unexpected_budget.0, regions, clock);
        let carriers: Vec<_> = opened.into_iter().map(carry).collect();
        let always_polled = (0..).zip(&carriers).filter(|(_, it)| it.capabilities.always_poll);
        Self {
            always_polled: always_polled.map(|(transport, _)| 1 << transport).sum(),
            carriers,
            transports,
            state: State::new(services.identity.worker, hub, logs_failures),
            listeners: Listeners::default(),
            services,
            settings: settings.clone(),
            scratch: Vec::new(),
            turn: Vec::new(),
            next_tick: None,
            silences: Silences::default(),
        }
    }

    pub fn address(&self) -> Address {
        let contacts = (0..).zip(&self.carriers).map(|(transport, carrier)| {
            (carrier.kind.id, move |room| self.transports[transport].contact(room))
        });
        Address::new(self.services.identity, contacts)
    }

    /// Polls the transports and sends what that has made possible. Returns zero if idle.
    #[inline(never)]
    pub fn poll(&mut self) -> usize {
        self.state.let_withheld_arrive();
        self.poll_for(false, None)
    }

    /// The same for a caller that will deliver no events. If it finds work, so must the next
    /// progress [let the withheld arrive](State::let_withheld_arrive).
    pub fn poll_undelivered(&mut self) -> usize {
        self.poll_undelivered_of(self.polled())
    }

    fn poll_undelivered_of(&mut self, bits: u32) -> usize {
        let transports = (0..self.carriers.len()).filter(|transport| bits >> transport & 1 == 1);
        let poll = |transport| self.undelivered(transport, |it, sink| it.progress(sink)).0;
        transports.map(poll).sum::<usize>() + self.do_any_chores()
    }

    /// With `in_place`, the caller is the worker's one thread and no task waits to be woken.
    /// It may bring room for active messages, which it must then deliver before any event.
    #[inline(always)]
    pub fn poll_for(&mut self, in_place: bool, passing: Option<&mut Passing>) -> usize {
        let (polled, bit) = (self.polled(), self.transports.inlined_bit);
        let mut count = 0;
        if polled & !bit != 0 {
            seldom();
            count += self.poll_boxed(polled & !bit, in_place);
        }
        if let Some(inlined) = self.transports.inlined.as_mut().filter(|_| polled & bit != 0) {
            let transport = bit.trailing_zeros() as usize;
            let mut sink = Arrivals::new(&mut self.state, transport, in_place);
            sink.passing = passing;
            count += inlined.progress(&mut sink);
        }
        count + self.do_any_chores()
    }

    #[inline(always)]
    fn do_any_chores(&mut self) -> usize {
        if self.state.hub.has_chores() {
            seldom();
            return self.do_chores(true);
        }
        0
    }

    /// A bit for each transport that progress polls.
    #[inline(always)]
    fn polled(&self) -> u32 {
        self.state.hub.live_transports | self.always_polled
    }

    pub fn polls_the_kernel(&self) -> bool {
        let is_polled = |&transport: &usize| self.polled() >> transport & 1 == 1;
        (0..self.carriers.len()).filter(is_polled).any(|it| self.transports[it].polls_the_kernel())
    }

    /// Polls the transports that have a bit in `left`.
    #[inline(never)]
    fn poll_boxed(&mut self, left: u32, in_place: bool) -> usize {
        self.poll_boxed_inline(left, in_place)
    }

    #[inline(always)]
    fn poll_boxed_inline(&mut self, left: u32, in_place: bool) -> usize {
        if left == 0 || left & (left - 1) != 0 {
            return self.poll_several(left, in_place);
        }
        let transport = left.trailing_zeros() as usize;
        let mut sink = Arrivals::new(&mut self.state, transport, in_place);
        self.transports[transport].progress(&mut sink)
    }

    #[inline(never)]
    fn poll_several(&mut self, mut left: u32, in_place: bool) -> usize {
        let mut count = 0;
        while left != 0 {
            count += self.poll_boxed(1 << left.trailing_zeros(), in_place);
            left &= left - 1;
        }
        count
    }

    /// Does what needs a transport and could not be done from a sink or a posting call.
    /// Unless `ends_burst`, more sends may follow for the transports to coalesce.
    #[inline(never)]
    pub fn do_chores(&mut self, ends_burst: bool) -> usize {
        let Some(errand) = self.state.hub.errand.take() else { return self.take_turns(ends_burst) };
        self.run_errand(errand);
        if self.state.hub.has_chores() { 1 + self.take_turns(ends_burst) } else { 1 }
    }

    #[inline(never)]
    fn take_turns(&mut self, ends_burst: bool) -> usize {
        self.state.release_held();
        let mut turn = std::mem::take(&mut self.turn);
        std::mem::swap(&mut turn, &mut self.state.hub.scheduled);
        let mut count: usize = turn.drain(..).map(|id| self.advance(id, ends_burst)).sum();
        self.turn = turn;
        self.state.hub.line_up_stalled();
        while let Some((route, ending)) = self.state.hub.to_close.pop() {
            self.transports[route.transport].close(route.conn, ending);
            count += 1;
        }
        if std::mem::take(&mut self.state.hub.wants_timer) && self.next_tick.is_none() {
            self.services.service_by(Instant::now() + TICK);
        }
        count
    }

    /// Gives one endpoint its turn, and returns how much it did.
    fn advance(&mut self, id: Id, ends_burst: bool) -> usize {
        let Some((link, _)) = self.state.link(id) else { return 0 };
        link.is_scheduled = false;
        if link.is_connecting() {
            self.dial(id).unwrap_or_else(|error| self.state.abort(id, error));
        }
        self.open_lane(id);
        let mut count = 0;
        while let Some((link, hub)) = self.state.link(id)
            && let Some(route) = link.lane
        {
            let mut lane =
                Lane::new(route, &self.carriers, &mut self.transports, &mut self.scratch);
            let (had_replies, is_stalled) = (!link.replies.is_empty(), link.pump(hub, &mut lane));
            if lane.done.0 > 0 && (ends_burst || had_replies) {
                lane.transport.flush(route.conn);
            }
            count += lane.done.0;
            if is_stalled {
                link.schedule(hub);
            }
            if !link.closing.has_begun() || !self.state.wind_down(id) {
                return count;
            }
        }
        if self.state.link(id).is_some_and(|(link, _)| link.closing.failure.is_some()) {
            self.listeners.hang_up(id);
            self.bury(id);
        }
        count + 1
    }

    /// Serves connections, deaths and timers. Returns zero if nothing came of it.
    pub fn service(&mut self, now: Instant) -> usize {
        self.services.clear_timer();
        let mut count = 0;
        for transport in 0..self.carriers.len() {
            let ((), has_heard) = self.undelivered(transport, |it, sink| it.service(now, sink));
            count += usize::from(has_heard);
        }
        self.serve_listeners(now);
        if self.next_tick.is_none_or(|tick| tick <= now) {
            count += self.check_deadlines(now);
            self.state.review_held(now);
            self.next_tick = Some(now + TICK);
        }
        self.state.hub.schedule_all_stalled();
        count += self.do_chores(true);
        let hub = &self.state.hub;
        self.next_tick =
            self.next_tick.filter(|_| !hub.timed.is_empty() || !hub.budget.held.is_empty());
        self.next_tick.into_iter().for_each(|tick| self.services.service_by(tick));
        count
    }

    /// Prepares to sleep, and returns what the last look found to do.
    pub fn arm(&mut self) -> usize {
        (0..self.carriers.len()).for_each(|transport| self.transports[transport].arm());
        self.state.hub.schedule_all_stalled();
        // One with no connection needs its look too: arming may have taken a first caller's event.
        self.poll_undelivered_of(u32::MAX)
    }

    pub fn has_connections(&self) -> bool {
        self.state.hub.live_transports != 0
    }

    /// Notes the peers' gets that are being answered. Later ones might never end.
    pub fn begin_to_leave(&mut self) {
        for id in self.state.endpoints.ids_where(|_| true) {
            if let Some((link, _)) = self.state.link(id) {
                link.closing.pushes_owed = link.pushes.len() + link.unfed.len() + link.receipts();
            }
        }
    }

    /// Whether an endpoint has yet to send an operation, or the answer to one of those gets.
    pub fn has_unsent_operations(&self) -> bool {
        self.live_links().any(|link| {
            link.has_queued()
                || link.closing.pushes_owed.min(link.pushes.len()) > 0
                || link.receipts() > 0
        })
    }

    pub fn has_unsent_replies(&self) -> bool {
        self.live_links().any(|link| !link.replies.is_empty())
    }

    fn live_links(&self) -> impl Iterator<Item = &link::Link> {
        let links =
            self.state.endpoints.iter().filter_map(|(_, endpoint)| endpoint.link.as_deref());
        links.filter(|link| link.closing.failure.is_none())
    }

    /// Takes no more messages, drops what has not been sent, and tells the peers.
    pub fn say_goodbye(&mut self) {
        self.state.is_ending = true;
        self.listeners = Listeners::default();
        for id in self.state.endpoints.ids_where(|_| true) {
            if let Some((link, hub)) = self.state.link(id) {
                link.fall_silent(hub);
            }
        }
    }

    /// Closes every connection.
    pub fn shut_all(&mut self, ending: Ending) {
        for id in self.state.endpoints.ids_where(|_| true) {
            if let Some((link, hub)) = self.state.link(id) {
                link.shut(hub, ending, error!(Cancelled, "the worker has ended"));
            }
        }
    }
}
