//! Which transport an endpoint dials next, and what is learnt when one connects.

use super::Engine;
use super::endpoints::{CLIENT_SERVER, TWIN};
use super::hub::Route;
use super::lane::Carrier;
use super::link::Link;
use super::wireup::Wireup;
use crate::Address;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use ucs::{Error, ErrorKind, Result, error, log, slab::Id};
use uct::{Identity, Target, registry::Kind};

impl Wireup {
    /// The best transport that is left. For a host that `is_silent`, the fabrics follow the last resort.
    fn next(&mut self, carriers: &[Carrier], is_silent: bool) -> Option<usize> {
        let untried = self.untried.as_mut()?;
        let defers =
            is_silent && untried.first().is_some_and(|&it| carriers[it].kind.is_last_resort);
        while let Some(transport) = untried.pop() {
            let carrier = &carriers[transport];
            if !(defers && is_fabric(carrier.kind)) {
                return Some(transport);
            }
            let why = error!(Unreachable, "earlier dials got no answer");
            self.passed_over.push((carrier.kind.name(), why));
            self.long_shots.insert(0, transport);
        }
        let transport = self.long_shots.pop()?;
        self.is_on_long_shots = true;
        self.passed_over.retain(|(name, _)| *name != carriers[transport].kind.name());
        Some(transport)
    }
}

impl Engine {
    /// The transports that might reach `peer`, worst first.
    pub(super) fn candidates(&self, peer: &Address) -> Vec<usize> {
        let (me, them) = (self.services.identity, peer.identity());
        let reaches = |&index: &usize| {
            let kind = self.carriers[index].kind;
            kind.reach.covers(me, them) && peer.contacts().any(|(id, _)| id == kind.id)
        };
        let mut candidates: Vec<_> = (0..self.carriers.len()).filter(reaches).collect();
        candidates.sort_by_key(|&index| {
            self.carriers[index].kind.rank(self.state.hub.routes[index].live(), &self.settings)
        });
        candidates.reverse();
        candidates
    }

    /// Dials the next transport, unless a connection is on its way already.
    pub fn dial(&mut self, id: Id) -> Result<()> {
        let Some(endpoint) = self.state.endpoints.get(id) else { return Ok(()) };
        let Some(link) = endpoint.link.as_ref() else { return Ok(()) };
        if link.wireup.attempt.is_some() || !link.wireup.accepted.is_empty() {
            return Ok(());
        }
        let Some(address) = endpoint.address() else {
            // A client or a server waits for the other, and a passive endpoint has lost its caller.
            let waits = endpoint.peer.pairing & CLIENT_SERVER != 0;
            return if waits { Ok(()) } else { Err(error!(Disconnected, "the caller hung up")) };
        };
        let (pairing, identity) = (endpoint.peer.pairing, address.identity());
        let pairing = pairing ^ u64::from(pairing & (CLIENT_SERVER | TWIN) == TWIN);
        let candidates = self.candidates(&address);
        let Some((link, hub)) = self.state.link(id) else { return Ok(()) };
        link.wireup.untried.get_or_insert(candidates);
        let is_silent = self.silences.expects_none(identity.host, hub.clock.millis());
        while let Some(transport) = link.wireup.next(&self.carriers, is_silent) {
            let carrier = &self.carriers[transport];
            let contact = address
                .contacts()
                .find(|&(kind, _)| kind == carrier.kind.id)
                .map_or(&[][..], |it| it.1);
            let target = Target { identity, contact, pairing, call: link.wireup.socket_addresses };
            match self.transports[transport].connect(target) {
                Ok(conn) => {
                    hub.routes[transport].assign(conn, id);
                    hub.note_opened(transport);
                    link.wireup.attempt = Some(Route { transport, conn });
                    link.wireup.is_answered = false;
                    link.closing.timer.restart();
                    return Ok(());
                }
                Err(why) => link.wireup.passed_over.push((carrier.kind.name(), why)),
            }
        }
        let (kind, reasons) = (telling_kind(&link.wireup.passed_over), link.wireup.reasons());
        let reasons =
            if reasons.is_empty() { self.no_common_transport(&address, identity) } else { reasons };
        Err(Error::new(
            kind,
            format_args!("cannot reach worker {:016x} ({reasons})", identity.worker),
        ))
    }

    fn no_common_transport(&self, address: &Address, peer: Identity) -> String {
        let known = uct::registry::KINDS.iter();
        let theirs: Vec<_> = known
            .filter(|kind| address.contacts().any(|(id, _)| id == kind.id))
            .map(|kind| kind.name())
            .collect();
        let ours: Vec<_> = self.carriers.iter().map(|carrier| carrier.kind.name()).collect();
        let place = if peer.host == self.services.identity.host { "this" } else { "another" };
        format!(
            "it is on {place} host and offers {}, and this worker has {}; give both a UCX_TLS that connects them, or ask `ferrule info` why one is missing",
            theirs.join(", "),
            ours.join(", "),
        )
    }

    /// Finishes what adopting a lane began, now that the transport is at hand.
    pub fn open_lane(&mut self, id: Id) {
        let Some(endpoint) = self.state.endpoints.get_mut(id) else { return };
        let Some(link) = endpoint.link.as_deref_mut() else { return };
        let Some(route) = link.lane.filter(|_| !link.closing.is_open) else { return };
        let carrier = &self.carriers[route.transport];
        link.closing.is_open = true;
        if self.transports.inlined_bit == 1 << route.transport {
            link.inlined = route.conn;
        }
        link.peer_context = crate::raw::Context::number_of(endpoint.peer.worker);
        link.lane_kind = carrier.kind.id;
        link.short_limit =
            carrier.thresholds.rendezvous.min(carrier.capabilities.max_message - uct::MAX_HEADER);
        self.learn_from_wireup(id, route.transport);
    }

    /// Notes whether the fabrics were silent before transport `used` connected, and tells of a fallback.
    fn learn_from_wireup(&mut self, id: Id, used: usize) {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        let Some(endpoint) = self.state.endpoints.get(id) else { return };
        let Some(Link { wireup, .. }) = endpoint.link.as_deref() else { return };
        let host = endpoint.address().map(|address| address.identity().host).filter(|&it| it != 0);
        let kind = self.carriers[used].kind;
        let fabrics = self.carriers.iter().map(|it| it.kind).filter(|kind| is_fabric(kind));
        let failure = |fabric: &Kind| wireup.passed_over.iter().find(|it| it.0 == fabric.name());
        let failures: Vec<_> = fabrics.filter_map(failure).map(|(_, why)| why.kind()).collect();
        let has_fallen_back = kind.is_last_resort && !failures.is_empty();
        match host {
            Some(host) if is_fabric(kind) => self.silences.note_answer(host),
            Some(host) if has_fallen_back && failures.contains(&ErrorKind::TimedOut) => {
                self.silences.note_silence(host, self.state.hub.clock.millis());
            }
            _ => {}
        }
        let (name, reasons) = (kind.name(), wireup.reasons());
        if reasons.is_empty() {
            log!(Debug, "connected over {name}");
        } else if has_fallen_back && !HAS_WARNED.swap(true, Relaxed) {
            log!(
                Warn,
                "using {name}, which is slower, for one peer or more ({reasons}); have \
                 UCX_NET_DEVICES name ports that reach each other"
            );
        } else {
            log!(Info, "using {name} for a peer ({reasons})");
        }
    }
}

/// A network that is better than the last resort.
fn is_fabric(kind: &Kind) -> bool {
    kind.is_network() && !kind.is_last_resort
}

/// Running out of something is worth telling apart from not getting through.
fn telling_kind(failures: &[(&str, Error)]) -> ErrorKind {
    let mut kinds = failures.iter().map(|(_, error)| error.kind());
    let is_telling = |kind: &_| {
        matches!(kind, ErrorKind::LimitExceeded | ErrorKind::OutOfMemory | ErrorKind::TimedOut)
    };
    kinds.find(is_telling).unwrap_or(ErrorKind::Unreachable)
}
