//! Getting two endpoints one connection to share: their lane.
//!
//! Either may dial, and both may at once. The one with the lower worker id takes the first
//! connection that comes up and says so on it; the other waits for that word and drops the rest.
//! Nothing else is sent before then, so the order of operations survives.

use super::endpoints::{CLIENT_SERVER, State, TWIN};
use super::hub::{Hub, Route, Routes};
use super::link::{Link, Op};
use super::stream;
use super::wire::kind;
use std::net::SocketAddr;
use ucs::{Error, Result, fork::Fd, slab::Id};
use uct::{Caller, Ending};

#[derive(Default)]
pub struct Wireup {
    chooses: bool,
    /// Whether it has ever had a lane, and on which transport.
    pub transport: Option<usize>,
    /// Our own dial, until it is adopted or closed.
    pub attempt: Option<Route>,
    /// The connection of that dial has come up.
    pub is_answered: bool,
    /// Dials that ran out of time. They stay open, since the peer may have chosen one and sent on it.
    overdue: Vec<Route>,
    /// The peer's own endpoint has called this one, or has answered a dial that was then lost
    /// or overdue.
    has_met: bool,
    /// The peer has said that its own endpoint has failed.
    is_widowed: bool,
    /// It has nothing to lose: it stands in for an endpoint that had gone, or was closed unused.
    pub is_blank: bool,
    /// The peer's connections that are not the lane.
    pub accepted: Vec<Route>,
    /// The transports that are still to be tried, last first. `None` before the first dial.
    pub untried: Option<Vec<usize>>,
    /// Those to try after them, since the peer's host has not answered there before.
    pub long_shots: Vec<usize>,
    /// It has come to those.
    pub is_on_long_shots: bool,
    /// Why each better transport is not in use.
    pub passed_over: Vec<(&'static str, Error)>,
    /// The local and the remote address of an endpoint that was made through a listener.
    pub socket_addresses: Option<(SocketAddr, SocketAddr)>,
    /// The call to that listener. Until there is a lane, only its end tells that a client has gone.
    pub introduction: Option<Fd>,
    /// It is kept even then, for a client that chose where to call from. The kernel would give its
    /// port to another, and Mercury knows its peers by their ports.
    pub keeps_introduction: bool,
}

impl Wireup {
    pub fn new(chooses: bool) -> Self {
        Self { chooses, ..Self::default() }
    }

    /// Gives up waiting for the dial, so that the next transport is tried.
    pub fn pass_over(&mut self, hub: &mut Hub, name: &'static str, why: Error) {
        self.passed_over.push((name, why));
        self.has_met |= self.is_answered;
        match self.attempt.take() {
            Some(route) if self.chooses => hub.discard(route),
            route => self.overdue.extend(route),
        }
    }

    /// Drops our own dials, but for the `lane`.
    pub fn stop_dialling(&mut self, hub: &mut Hub, lane: Option<Route>) {
        let dials = self.attempt.take().into_iter().chain(std::mem::take(&mut self.overdue));
        dials.filter(|&dial| Some(dial) != lane).for_each(|dial| hub.discard(dial));
    }

    pub fn reasons(&self) -> String {
        let reasons: Vec<_> =
            self.passed_over.iter().map(|(name, why)| format!("{name}: {why}")).collect();
        reasons.join("; ")
    }
}

impl Link {
    pub fn is_connecting(&self) -> bool {
        self.wireup.transport.is_none() && self.closing.failure.is_none()
    }

    fn adopt(&mut self, hub: &mut Hub, route: Route) {
        (self.lane, self.wireup.transport) = (Some(route), Some(route.transport));
        self.inbound.get_or_insert(route);
        self.wireup.introduction.take_if(|_| !self.wireup.keeps_introduction);
        self.wireup.accepted.retain(|&other| other != route);
        self.wireup.stop_dialling(hub, Some(route));
        self.schedule(hub);
    }

    /// A peer that has sent anything has the lane, and sees it end.
    pub fn may_have_failed_unnoticed(&self) -> bool {
        self.closing.failure.is_some() && self.received == 0 && !self.wireup.is_blank
    }

    /// The lane leads to a stand-in for the peer's endpoint, which had gone.
    pub fn on_unpaired(&mut self, hub: &mut Hub, has_failed: bool) {
        self.wireup.is_widowed = has_failed;
        self.stream.end(hub, stream::unpaired());
        self.notice_abort(hub);
    }

    /// An endpoint that was met may have sent something before it failed, and its own connection
    /// may never say so.
    fn notice_abort(&mut self, hub: &mut Hub) {
        if self.wireup.has_met && self.wireup.is_widowed {
            self.shut(hub, Ending::Abort, stream::unpaired());
        }
    }
}

impl State {
    fn is_reflexive(&self, peer: Caller) -> bool {
        peer.worker == self.worker && peer.pairing & (CLIENT_SERVER | TWIN) == 0
    }

    pub fn on_accepted(&mut self, route: Route, caller: Caller) {
        let is_reflexive = self.is_reflexive(caller);
        let must_exist = is_reflexive || caller.pairing & CLIENT_SERVER != 0;
        if self.is_ending || (must_exist && self.paired(caller).is_none()) {
            return self.hub.discard(route);
        }
        let is_unpaired = self.paired(caller).is_none() && self.pairings.was_created(caller);
        let notice =
            if self.pairings.may_have_failed(caller) { kind::ABORTED } else { kind::UNPAIRED };
        let id = self.find_or_insert(caller);
        let Ok((link, hub)) = self.activate(id) else { return self.hub.discard(route) };
        if is_unpaired {
            link.wireup.is_blank = true;
            link.stream.discard(hub);
            link.enqueue(hub, Op::Notice(notice));
        }
        hub.routes[route.transport].assign(route.conn, id);
        if link.closing.failure.is_some() {
            // It was kept only for its unread stream.
            self.unpair(id);
            self.on_accepted(route, caller);
        } else if is_reflexive {
            // The far end of our own dial: what we send comes out here.
            let earlier = link.inbound.replace(route).filter(|&it| Some(it) != link.lane);
            earlier.into_iter().for_each(|earlier| hub.discard(earlier));
        } else {
            link.wireup.accepted.push(route);
            link.wireup.has_met = true;
            link.notice_abort(hub);
            self.choose(id, route, true);
        }
    }

    pub fn on_connected(&mut self, route: Route) {
        let id = self.hub.routes[route.transport].owner(route.conn);
        let announce =
            self.endpoints.get(id).is_some_and(|endpoint| !self.is_reflexive(endpoint.peer));
        if let Some((link, _)) = self.link(id) {
            link.wireup.is_answered |= link.wireup.attempt == Some(route);
            link.wireup.has_met |= link.wireup.overdue.contains(&route);
        }
        self.choose(id, route, announce);
    }

    fn choose(&mut self, id: Id, route: Route, announce: bool) {
        if let Some((link, hub)) =
            self.link(id).filter(|(link, _)| link.wireup.chooses && link.is_connecting())
        {
            if announce {
                link.backlog.push_front(Op::Notice(kind::LANE));
            }
            link.adopt(hub, route);
        }
    }

    /// The peer has chosen `route`.
    pub fn on_lane(&mut self, id: Id, route: Route) {
        let Some((link, hub)) = self.link(id) else { return self.hub.discard(route) };
        if link.wireup.chooses {
            // It was not the peer's to say. The link may be waiting for `route` to close.
        } else if link.is_connecting() {
            link.adopt(hub, route);
            link.wireup.accepted.drain(..).for_each(|other| hub.discard(other));
        } else if link.wireup.accepted.contains(&route) {
            // The peer is through with our lane, though we have yet to hear, and has begun anew.
            link.wireup.accepted.retain(|&other| other != route);
            self.rehome(id, route);
            match self.hub.routes[route.transport].owner(route.conn) {
                Routes::NOBODY => {}
                successor => self.on_lane(successor, route),
            }
        }
    }

    /// Gives a connection that came too late for endpoint `id` to its successor.
    pub fn rehome(&mut self, id: Id, route: Route) {
        self.unpair(id);
        if let Some(endpoint) = self.endpoints.get(id) {
            self.on_accepted(route, endpoint.peer);
        }
    }

    pub fn on_closed(&mut self, route: Route, name: &'static str, result: Result<()>) {
        let routes = &mut self.hub.routes[route.transport];
        let id = routes.owner(route.conn);
        routes.assign(route.conn, Routes::NOBODY);
        self.hub.note_closed(route.transport);
        self.hub.to_close.retain(|&(other, _)| other != route);
        let Some((link, hub)) = self.link(id) else { return };
        link.schedule(hub);
        link.wireup.accepted.retain(|&other| other != route);
        link.wireup.overdue.retain(|&other| other != route);
        if link.wireup.attempt.take_if(|&mut ours| ours == route).is_some() {
            link.wireup.has_met |= link.wireup.is_answered;
            link.wireup.passed_over.extend(result.err().map(|why| (name, why)));
        } else if link.is_connecting() {
            link.inbound.take_if(|&mut inbound| inbound == route);
        } else if [link.lane, link.inbound].contains(&Some(route))
            || link.closing.open.contains(&route)
        {
            self.on_lane_closed(id, route, result.err());
        }
    }
}
