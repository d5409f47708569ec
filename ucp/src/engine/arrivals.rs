//! The sink: what a transport reports, routed to its endpoint.

use super::endpoints::State;
use super::hub::{Event, Hub, Route};
use super::link::{Inflow, Link};
use super::passing::Passing;
use super::stream;
use super::wire::{self, kind};
use ucs::{Error, Result, Span, SpanMut, seldom, slab::Id};
use uct::{Arrival, Caller, Conn, Lendable, Run, Sighting, Sink};

pub struct Arrivals<'a> {
    pub(super) state: &'a mut State,
    transport: usize,
    /// Whether the transport has reported anything.
    pub has_heard: bool,
    /// See [`Engine::poll_for`](super::Engine::poll_for).
    in_place: bool,
    /// Its caller polls again by itself, and counts on each poll being short.
    pub is_brief: bool,
    pub passing: Option<&'a mut Passing>,
}

impl<'a> Arrivals<'a> {
    #[inline(always)]
    pub fn new(state: &'a mut State, transport: usize, in_place: bool) -> Self {
        Self { state, transport, has_heard: false, in_place, is_brief: false, passing: None }
    }

    #[inline(always)]
    pub(super) fn route(&mut self, conn: Conn) -> Route {
        self.has_heard = true;
        Route { transport: self.transport, conn }
    }

    #[inline(always)]
    fn owner(&self, conn: Conn) -> Id {
        self.state.hub.routes[self.transport].owner(conn)
    }

    /// The link whose messages come on `conn`, unless it no longer takes any.
    #[inline(always)]
    pub(super) fn receiver(&mut self, conn: Conn) -> Option<(&mut Link, &mut Hub)> {
        let route = self.route(conn);
        self.state.receiver(self.owner(conn), route)
    }

    /// The link that a report on `conn` is about.
    #[inline(always)]
    fn subject(&mut self, conn: Conn) -> Option<(&mut Link, &mut Hub)> {
        self.has_heard = true;
        let (link, hub) = self.state.link(self.owner(conn))?;
        link.reports += 1;
        Some((link, hub))
    }

    /// Takes the active messages with which a run begins, if they may pass the queue.
    #[inline(never)]
    fn let_pass(&mut self, conn: Conn, run: &mut Run<'_>) -> usize {
        let Some(passing) = self.passing.take() else { return 0 };
        let receiver = self.receiver(conn).filter(|(_, hub)| hub.lets_pass());
        let count = receiver.map_or(0, |(link, hub)| link.pass_active(hub, run, passing));
        self.in_place &= count == 0;
        self.passing = Some(passing);
        count
    }

    #[inline(never)]
    fn any_run(&mut self, conn: Conn, mut run: Run<'_>) -> usize {
        run.take(|Arrival { kind, word, body }| {
            self.message(conn, kind, word, body);
            true
        })
    }

    #[cold]
    #[inline(never)]
    fn fail(&mut self, conn: Conn, error: Error) {
        self.state.abort(self.owner(conn), error);
    }
}

impl State {
    /// The link of `owner`, if its messages come by `route`.
    #[inline(always)]
    pub(super) fn receiver(&mut self, owner: Id, route: Route) -> Option<(&mut Link, &mut Hub)> {
        self.link(owner).filter(|(link, _)| link.inbound == Some(route))
    }

    /// Takes a message that has no receiver.
    #[cold]
    #[inline(never)]
    pub(super) fn on_stray(&mut self, route: Route, kind: u8) {
        if kind == kind::LANE {
            self.on_lane(self.hub.routes[route.transport].owner(route.conn), route);
        }
    }
}

impl Sink for Arrivals<'_> {
    fn accepted(&mut self, conn: Conn, caller: Caller) {
        self.state.hub.note_opened(self.transport);
        let route = self.route(conn);
        self.state.on_accepted(route, caller);
    }

    fn connected(&mut self, conn: Conn) {
        let route = self.route(conn);
        self.state.on_connected(route);
    }

    #[inline(always)]
    fn message(&mut self, conn: Conn, kind: u8, word: u64, body: Span<'_>) {
        let (route, owner) = (self.route(conn), self.owner(conn));
        let Some((link, hub)) = self.state.receiver(owner, route) else {
            return self.state.on_stray(route, kind);
        };
        link.received += 1;
        hub.expects_long = body.len() > Sighting::LONGEST;
        match kind {
            kind::TAG if hub.deliver_to_oldest(word, body, self.in_place) => {
                return link.consumed(hub, body.len());
            }
            kind::ACTIVE if hub.lets_pass() => {
                if let Some(passing) = &mut self.passing
                    && passing.push(owner, word, body)
                {
                    self.in_place = false;
                    return link.consumed(hub, body.len());
                }
            }
            _ => {}
        }
        seldom();
        if let Err(error) = link.dispatch(hub, Arrival { kind, word, body }, self.in_place) {
            self.fail(conn, error);
        }
    }

    fn lendable(&mut self, conn: Conn, kind: u8, word: u64, body: Lendable<'_>) {
        let (in_place, mut passing) = (self.in_place, self.passing.take());
        let is_taken = self.receiver(conn).is_some_and(|(link, hub)| {
            let is_taken = match (kind, &mut passing) {
                (kind::TAG, _) => link.on_lendable_tag(hub, word, body, in_place),
                (kind::ACTIVE, Some(passing)) => link.on_lendable_active(hub, word, body, passing),
                _ => false,
            };
            link.received += u64::from(is_taken);
            hub.expects_long = true;
            is_taken
        });
        self.in_place &= !(is_taken && kind == kind::ACTIVE);
        self.passing = passing;
        if !is_taken {
            self.message(conn, kind, word, body.bytes());
        }
    }

    #[inline(never)]
    fn run(&mut self, conn: Conn, mut run: Run<'_>) -> usize {
        if run.kind() == kind::ACTIVE
            && let count @ 1.. = self.let_pass(conn, &mut run)
        {
            return count;
        }
        let in_place = self.in_place;
        if let Some((link, hub)) = self.receiver(conn)
            && let count @ 1.. = link.take_run(hub, &mut run, in_place)
        {
            return count;
        }
        self.any_run(conn, run)
    }

    fn is_bulk(&mut self, conn: Conn, kind: u8) -> bool {
        let is_brief = self.is_brief;
        self.receiver(conn).filter(|_| !is_brief).is_some_and(|(link, hub)| match kind {
            // What has come is to be unpacked while the rest arrives.
            _ if matches!(hub.events.back(), Some(Event::Advanced(..))) => false,
            kind::DATA => !matches!(link.inflow, Inflow::Unexpected { .. } | Inflow::Active(_)),
            _ => kind == kind::PUT,
        })
    }

    fn landing(&mut self, conn: Conn, kind: u8, word: u64) -> Option<SpanMut<'_>> {
        let (link, hub) = self.receiver(conn).filter(|_| kind == kind::DATA)?;
        link.landing(hub, word)
    }

    fn landed(&mut self, conn: Conn, word: u64, len: usize) {
        let Some((link, hub)) = self.receiver(conn) else { return };
        link.reports += 1;
        if let Err(error) = link.on_data(hub, word, len, Span::EMPTY) {
            self.fail(conn, error);
        }
    }

    fn sent(&mut self, conn: Conn, count: usize) {
        let in_place = self.in_place;
        if let Some((link, hub)) = self.subject(conn) {
            link.on_sent(hub, count, in_place);
        }
    }

    fn completed(&mut self, conn: Conn, token: u64, result: Result<u64>) {
        let in_place = self.in_place;
        if let Some((link, hub)) = self.subject(conn) {
            link.on_completed(hub, Id(token), result, in_place);
        }
    }

    fn advanced(&mut self, conn: Conn) {
        self.subject(conn);
    }

    fn puts_arrived(&mut self, conn: Conn) {
        let in_place = self.in_place;
        if let Some((link, hub)) = self.subject(conn) {
            link.on_puts_arrived(hub, in_place);
        }
    }

    fn closed(&mut self, conn: Conn, result: Result<()>) {
        let route = self.route(conn);
        self.state.on_closed(route, self.state.hub.routes[self.transport].kind.name(), result);
    }
}

impl Link {
    #[inline(never)]
    pub(super) fn dispatch(
        &mut self,
        hub: &mut Hub,
        arrival: Arrival<'_>,
        in_place: bool,
    ) -> Result<()> {
        let Arrival { kind, word, body } = arrival;
        match kind {
            kind::TAG => return self.on_tag(hub, word, body),
            kind::TAG_SYNC => return self.on_tag_sync(hub, word, body, in_place),
            kind::TAG_START => return self.on_tag_start(hub, word, body),
            kind::TAG_OFFER => return self.on_tag_offer(hub, word, body),
            kind::ACTIVE => return self.on_active(hub, word, body),
            kind::ACTIVE_START => return self.on_active_start(hub, word, body),
            kind::ACTIVE_OFFER => return self.on_active_offer(hub, word, body),
            kind::STREAM => return self.on_stream(hub, body),
            kind::PUT => return self.on_put(hub, word, body),
            kind::GET => return self.on_get(hub, word, body),
            kind::ATOMIC => return self.on_atomic(hub, word, body),
            kind::DATA if self.end_short_get(hub, Id(word), body, in_place) => return Ok(()),
            kind::DATA => return self.on_data(hub, word, body.len(), body),
            kind::PIECE => return self.on_piece(hub, word, body),
            kind::PULL => return self.on_pull(hub, word, body),
            kind::REPLY => {
                let old = body.array().map_or(0, u64::from_le_bytes);
                return self.on_reply(hub, word, Ok(old), in_place);
            }
            kind::REFUSAL => {
                return self.on_reply(hub, word, Err(wire::decode_refusal(body)?), in_place);
            }
            kind::CANCEL => self.on_cancel(hub, word),
            kind::FLUSH => self.reply(hub, kind::REPLY, word, &[]),
            kind::CREDIT => self.credit = self.credit.saturating_add_unsigned(word),
            kind::DONE => {
                self.closing.heard_done = true;
                self.stream.end(hub, stream::ended());
            }
            kind::UNPAIRED => self.on_unpaired(hub, false),
            kind::ABORTED => self.on_unpaired(hub, true),
            kind::STREAM_END => self.stream.end(hub, stream::ended()),
            kind::GOODBYE => {
                self.closing.heard_goodbye = true;
                self.stream.end(hub, if word == 0 { stream::ended() } else { stream::cut_short() });
            }
            _ => return Err(wire::malformed()),
        }
        self.reconsider(hub);
        Ok(())
    }
}
