//! How connections begin and end, and what becomes of them when the device fails.

use super::reliability::Micros;
use super::wire::{Card, Header, Kind};
use super::{Datagrams, Dial, Finished, MAX_BYES, Peer, State, conn};
use crate::verbs::buffers::RECEIVE;
use crate::verbs::contact::Contact;
use crate::verbs::device::{Address, Alert, Destination, Route};
use crate::{Caller, Ending, Sink, Target, WIRE_VERSION};
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::slab::Id;
use ucs::{Error, ErrorKind, Result, bail, error, log};

/// Anyone may knock, so what a knock can make us keep is bounded.
const MAX_PARKED: usize = 1024;
const MAX_ROUTES: usize = 1 << 18;

impl Datagrams {
    pub(super) fn dial(&mut self, target: Target<'_>) -> Result<Id> {
        let Some(contact) = Contact::decode(target.contact) else {
            bail!(InvalidAddress, "the RDMA part of the address is damaged");
        };
        if let Some(why) = &self.broken {
            return Err(why.clone());
        } else if !self.shares_a_fabric_with(contact.address) {
            bail!(Unreachable, "the two ports do not both use InfiniBand, IPv4 or IPv6");
        }
        let now = self.timers.now();
        let mut peer =
            Peer::new(State::Knocking, target.identity.worker, &contact, self.max_packet(), now);
        peer.process = self.neighbours.watch(target.identity.host, contact.process)?;
        let (address, key, pairing) = (contact.address, target.identity.key, target.pairing);
        peer.dial = Some(Box::new(Dial { address, key, pairing }));
        peer.route = self.route_to(address);
        let id = self.peers.insert(peer);
        self.routes.await_first(address, id);
        self.enrol(id, now);
        self.chase(id, now);
        self.outbox.ring();
        self.ask_for_service(now);
        Ok(id)
    }

    fn shares_a_fabric_with(&self, other: Address) -> bool {
        let is_ipv4 = |gid| Ipv6Addr::from(gid).to_ipv4_mapped().is_some();
        let family = |address: Address| address.gid.filter(|_| address.lid == 0).map(is_ipv4);
        family(other) == family(self.contact.address)
    }

    /// Sends the control packet whose answer the connection awaits, and times the next.
    pub(super) fn chase(&mut self, id: Id, now: Micros) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        let mut card = Card { from: (id.0 ^ self.salt).into(), ..self.card };
        let kind = match (peer.state, &peer.dial) {
            (State::Knocking, _) => Kind::Knock,
            (State::Greeted, Some(dial)) => {
                (card.key, card.pairing) = (dial.key.into(), dial.pairing.into());
                Kind::Hello
            }
            (State::Aborted | State::Leaving, _) => Kind::Bye,
            _ => Kind::Probe,
        };
        peer.chase = now + peer.sender.timeout(peer.tries);
        // A full queue is no sign of a dead peer. A broken one must not keep it alive for ever.
        let has_room = self.outbox.has_room_for_control() || self.outbox.failure.is_some();
        if has_room {
            peer.tries = peer.tries.saturating_add(1);
        }
        let callee = peer.dial.as_ref().map(|dial| dial.address).filter(|_| kind == Kind::Knock);
        if let Some(route) = callee.and_then(|address| self.routes.get(address)) {
            peer.route = Some(route.clone());
        }
        if let Some(to) = peer.destination() {
            self.outbox.stage_card(to, peer.remote, kind, card);
        }
        self.timers.watch(id, peer);
        if let Some(address) = callee.filter(|_| has_room) {
            self.doubt_route(address, now);
        }
    }

    /// Handles a control packet.
    pub(super) fn hear(&mut self, header: Header, card: Card, now: Micros, sink: &mut dyn Sink) {
        let id = Id(header.to ^ self.salt);
        let peer = self.peers.get_mut(id);
        match (header.kind, peer) {
            (Kind::Greeting, Some(peer)) if peer.state == State::Knocking => {
                peer.dial.iter().for_each(|dial| self.routes.trust(dial.address));
                let why = if card.version != WIRE_VERSION {
                    let theirs = card.version;
                    error!(Unreachable, "the peer speaks wire version {theirs}, not {WIRE_VERSION}")
                } else if card.worker.get() != peer.worker {
                    error!(Unreachable, "another worker has the peer's queue pair")
                } else {
                    peer.state = State::Greeted;
                    peer.note_life(now);
                    return self.chase(id, now);
                };
                self.end(id, why, sink);
            }
            (Kind::Welcome, Some(peer)) if peer.state == State::Greeted => {
                (peer.state, peer.remote, peer.dial) = (State::Open, card.from.get(), None);
                peer.note_life(now);
                if peer.process == 0 {
                    let process =
                        Contact::decode(&card.contact).and_then(|contact| contact.process);
                    peer.process = self.neighbours.watch(card.host.get(), process).unwrap_or(0);
                }
                sink.connected(conn(id));
            }
            (Kind::Probe, Some(peer)) if peer.is_established() => {
                peer.note_life(now);
                if let Some(to) = peer.destination() {
                    self.outbox.stage_ack(to, peer.remote, peer.receiver.ack());
                }
            }
            // The listener has accepted, and its welcome was lost. The next hello brings another.
            (Kind::Probe, Some(peer)) if peer.state == State::Greeted => {}
            (Kind::Reset, Some(peer)) if peer.state == State::Greeted => {
                self.end(id, error!(Rejected, "the peer refused the key in its address"), sink);
            }
            (Kind::Reset | Kind::Bye, Some(_)) => {
                self.end(id, error!(Disconnected, "the peer has closed the connection"), sink);
                if header.kind == Kind::Bye {
                    self.answer(header, card, now, sink);
                }
            }
            (Kind::Knock | Kind::Hello | Kind::Probe | Kind::Bye, _) => {
                self.answer(header, card, now, sink)
            }
            // A dial that was given up has been accepted.
            (Kind::Welcome, peer) if peer.as_ref().is_none_or(|peer| !peer.is_established()) => {
                self.answer(header, card, now, sink);
            }
            _ => {}
        }
    }

    /// Answers a packet that belongs to no connection.
    fn answer(&mut self, header: Header, card: Card, now: Micros, sink: &mut dyn Sink) {
        let contact = Contact::decode(&card.contact);
        let Some(contact) = contact.filter(|it| self.shares_a_fabric_with(it.address)) else {
            return;
        };
        let is_crowded = self.parked.len() >= MAX_PARKED || self.routes.count() >= MAX_ROUTES;
        if is_crowded && self.routes.get(contact.address).is_none() {
            return;
        }
        let Some(route) = self.route_to(contact.address) else {
            return self.parked.push((header, card, contact));
        };
        let to = Destination { route: route.handle, queue: contact.queue, key: 0 };
        let mut reply = self.card;
        let is_invited =
            card.key.get() == self.services.identity.key && card.version == WIRE_VERSION;
        match header.kind {
            Kind::Knock => self.doubt_route(contact.address, now),
            Kind::Hello => self.routes.trust(contact.address),
            _ => {}
        }
        let kind = match header.kind {
            Kind::Knock => Kind::Greeting,
            Kind::Hello if is_invited => match self.accept(&card, &contact, route, now, sink) {
                Some(id) => {
                    reply.from = (id.0 ^ self.salt).into();
                    Kind::Welcome
                }
                None => Kind::Reset,
            },
            _ => Kind::Reset,
        };
        self.outbox.stage_card(to, card.from.get(), kind, reply);
    }

    fn accept(
        &mut self,
        card: &Card,
        contact: &Contact,
        route: Arc<Route>,
        now: Micros,
        sink: &mut dyn Sink,
    ) -> Option<Id> {
        let (worker, remote) = (card.worker.get(), card.from.get());
        if let Some(&id) = self.callers.get(&(worker, remote)) {
            return self.peers.get(id).is_some_and(Peer::is_established).then_some(id);
        }
        let process = self.neighbours.watch(card.host.get(), contact.process).ok()?;
        let peer = Peer::new(State::Open, worker, contact, self.max_packet(), now);
        let id = self.peers.insert(Peer { route: Some(route), remote, process, ..peer });
        self.callers.insert((worker, remote), id);
        self.enrol(id, now);
        sink.accepted(conn(id), Caller { worker, pairing: card.pairing.get() });
        Some(id)
    }

    pub(super) fn begin_closing(&mut self, id: Id, ending: Ending) {
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.state != State::Leaving) else {
            return;
        };
        let drains = ending == Ending::Drain && peer.is_established();
        peer.state = if drains { State::Draining } else { State::Aborted };
        if drains && peer.sender.queued() > 0 {
            // The probe wakes the peer, and has it acknowledge at once.
            peer.chase = peer.chase.min(self.timers.now());
            self.timers.watch(id, peer);
        }
        self.mark_dirty(id);
        self.services.service_soon();
    }

    fn report_closed(&mut self, id: Id, result: Result<()>, sink: &mut dyn Sink) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        self.neighbours.unwatch(std::mem::take(&mut peer.process));
        // A flush sends them without a report, and the peer may have had them before it closed.
        if peer.posted > 0 && (peer.state == State::Draining || !peer.sender.has_more_to_send()) {
            sink.sent(conn(id), peer.posted as usize);
        }
        peer.posted = 0;
        if peer.state != State::Leaving {
            peer.last_request = self.outbox.last_request();
        }
        match std::mem::replace(&mut peer.state, State::Leaving) {
            State::Leaving => {}
            State::Draining | State::Aborted => sink.closed(conn(id), Ok(())),
            _ => sink.closed(conn(id), result),
        }
    }

    /// Ends a connection, and tells the peer. Its buffers wait for the answer, since the device
    /// may still be reading them.
    pub(super) fn leave(&mut self, id: Id, result: Result<()>, now: Micros, sink: &mut dyn Sink) {
        self.report_closed(id, result, sink);
        match self.peers.get_mut(id) {
            Some(peer) if peer.remote != 0 => {
                peer.tries = 0;
                self.chase(id, now);
            }
            _ => self.remove(id),
        }
    }

    /// Ends a connection whose peer no longer listens.
    fn end(&mut self, id: Id, why: Error, sink: &mut dyn Sink) {
        self.report_closed(id, Err(why), sink);
        match self.peers.get_mut(id).filter(|peer| peer.sender.queued() > 0) {
            // The device may still be reading its buffers.
            Some(peer) => {
                (peer.tries, peer.chase) =
                    (MAX_BYES, self.timers.now() + peer.sender.timeout(MAX_BYES));
                self.timers.watch(id, peer);
            }
            None => self.remove(id),
        }
    }

    pub(super) fn remove(&mut self, id: Id) {
        let Some(peer) = self.peers.remove(id) else { return };
        if self.callers.get(&(peer.worker, peer.remote)) == Some(&id) {
            self.callers.remove(&(peer.worker, peer.remote));
        }
        peer.sender.into_packets().for_each(|packet| self.buffers.put(packet.buffer));
    }

    pub(super) fn bury(&mut self, process: u32, sink: &mut dyn Sink) {
        for id in self.peers.ids_where(|peer| peer.process == process) {
            self.end(id, error!(Disconnected, "the peer, process {process}, has exited"), sink);
        }
    }

    pub(super) fn take_result(&mut self, finished: Finished, sink: &mut dyn Sink) {
        match finished {
            Finished::Route(address, route) => self.take_route(address, route, sink),
            Finished::Receives(more) => {
                self.receives.complete(more);
                self.refill(1);
            }
            Finished::Revival(Ok(())) => {
                self.is_reviving = false;
                self.outbox.restart();
                self.receives.reset(0);
                self.refill(1);
            }
            Finished::Revival(Err(why)) => self.break_down(why, sink),
        }
    }

    fn take_route(&mut self, address: Address, found: Result<Route>, sink: &mut dyn Sink) {
        let (now, callers) = (self.timers.now(), self.routes.take_waiting(address));
        let route = self.keep_route(address, found, now);
        for id in callers {
            let is_waiting = |peer: &&mut Peer| peer.state == State::Knocking;
            let Some(peer) = self.peers.get_mut(id).filter(is_waiting) else { continue };
            match &route {
                Ok(_) => {
                    // It could not be asked before, so its silence begins now.
                    peer.note_life(now);
                    self.chase(id, now);
                }
                Err(why) if why.kind() == ErrorKind::TimedOut => self.end(id, why.clone(), sink),
                Err(why) => self.end(id, error!(Unreachable, "{why}"), sink),
            }
        }
        let waiting = self.parked.extract_if(.., |(_, _, contact)| contact.address == address);
        for (header, card, _) in waiting.filter(|_| route.is_ok()).collect::<Vec<_>>() {
            self.answer(header, card, now, sink);
        }
    }

    /// A failed queue pair is reset. To its peers that is only a run of lost packets.
    pub(super) fn take_alerts(&mut self, sink: &mut dyn Sink) {
        for alert in self.inbox.take_alerts(&self.services) {
            match alert {
                Alert::StationFailed(why) => self.break_down(why, sink),
                Alert::PairFailed(pair, why) if pair == self.contact.queue => {
                    self.outbox.failure = Some(why)
                }
                _ => {}
            }
        }
        if let Some(why) = &self.outbox.failure
            && self.broken.is_none()
            && !std::mem::replace(&mut self.is_reviving, true)
        {
            log!(Info, "resetting a datagram queue pair on {}: {why}", self.device.port().name);
            let queue = self.outbox.queue.clone();
            self.jobs.run(move || {
                // It may only have stood still, and a reset alone leaves hfi1's receives posted.
                queue.halt();
                Finished::Revival(queue.revive())
            });
        }
    }

    fn break_down(&mut self, why: Error, sink: &mut dyn Sink) {
        self.peers.ids_where(|_| true).into_iter().for_each(|id| self.end(id, why.clone(), sink));
        (self.outbox.failure, self.broken) = (Some(why.clone()), Some(why));
    }

    /// Tells the peers, once each, that this transport is going, so they need not time out.
    pub(super) fn take_leave(&mut self) {
        let deadline = Instant::now() + Duration::from_millis(200);
        let mut untold = self.peers.ids_where(|peer| peer.remote != 0);
        let mut is_waiting = false;
        while (is_waiting || !untold.is_empty())
            && self.outbox.failure.is_none()
            && Instant::now() < deadline
        {
            while self.outbox.has_room()
                && let Some(peer) = untold.pop().and_then(|id| self.peers.get(id))
            {
                if let Some(to) = peer.destination() {
                    self.outbox.stage_card(to, peer.remote, Kind::Reset, self.card);
                    self.outbox.ring_signalled();
                }
            }
            for index in 0..self.inbox.poll() {
                let completion = self.inbox.completion(index);
                if completion.id & RECEIVE == 0 {
                    self.outbox.complete(completion.id);
                }
            }
            is_waiting = !self.outbox.is_idle();
        }
    }
}
