//! The rules of the simulated fabric. A request runs as it is posted, unless it must wait for a
//! receive or the fabric [lags](super::lag).

use super::disorder::{Disorder, Stray};
use super::lag::{Chore, Lag};
use super::{Model, PathState};
use crate::verbs::device::{
    Alert, Completion, Far, MAX_PATHS, Notify, Partner, ROUTING_HEADER, Receive, Rights, Role,
    Segment, Status, Verb, Work,
};
use foldhash::HashMap;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use ucs::{Result, Span, SpanMut, bail, error, poller::Signal};

/// Regions, routes, stations and queue pairs are numbered from one sequence.
#[derive(Default)]
pub struct Engine {
    pub regions: HashMap<u32, (u16, Range<usize>, Rights)>,
    pub stations: HashMap<u32, Queues>,
    pub pairs: HashMap<u32, Pair>,
    /// The port that each leads to, until that has moved.
    pub routes: HashMap<u32, Option<u16>>,
    pub lost_lookups: usize,
    /// The first packet number of each queue pair that was ever connected.
    pub sequences: Vec<u32>,
    pub disorder: Option<Disorder>,
    pub lag: Option<Lag>,
    /// Longer datagrams are lost.
    pub path_mtu: Option<u32>,
    pub loses_receives: bool,
    pub max_registered: Option<usize>,
    pub max_pairs: Option<usize>,
    /// How many lists of requests are taken before one is refused.
    pub until_refusal: Option<usize>,
    /// By the last bits of their flow labels, each with the bytes that it has carried.
    pub paths: [(PathState, usize); MAX_PATHS],
    ports: Vec<Model>,
    unplugged: BTreeSet<u16>,
    /// The ports that leave connections' requests unanswered, while their retries last.
    pub stalled: BTreeSet<u16>,
    /// The queue pairs whose next request waits for a receive.
    blocked: BTreeSet<u32>,
    last_number: u32,
}

pub struct Queues {
    port: u16,
    /// Each with its queue pair, and for a send how many have then left that pair's queue.
    completions: VecDeque<(Completion, u32, Option<u64>)>,
    depth: usize,
    receives: VecDeque<Receive>,
    max_receives: usize,
    armed: Option<Notify>,
    /// Its descriptor for alerts is then always ready.
    is_removed: bool,
    alerts: Vec<Alert>,
    /// Halted queue pairs, each with a shared receive that it was filling, and whether the
    /// station has been asked for alerts since.
    flushing: Vec<(u32, Option<Receive>, bool)>,
    events_and_alerts: [Arc<Signal>; 2],
}

impl Queues {
    pub fn new(
        port: u16,
        depth: usize,
        max_receives: usize,
        events_and_alerts: [Arc<Signal>; 2],
    ) -> Self {
        let (completions, receives, alerts, flushing) = Default::default();
        Self {
            port,
            completions,
            depth,
            receives,
            max_receives,
            armed: None,
            is_removed: false,
            alerts,
            flushing,
            events_and_alerts,
        }
    }

    pub fn posted_receives(&self) -> usize {
        self.receives.len()
    }

    pub fn arm(&mut self, of: Notify) {
        self.armed = self.armed.max(Some(of));
    }
}

pub struct Pair {
    station: u32,
    role: Role,
    partner: Option<Partner>,
    /// With the bytes of inline ones.
    sends: VecDeque<(Work, Vec<u8>)>,
    /// Send completions that are yet to be made, each with how many requests it frees.
    unreported: VecDeque<(Completion, u64)>,
    receives: VecDeque<Receive>,
    max_sends: usize,
    max_receives: usize,
    posted: u64,
    /// A place in the send queue is free only once a later completion has been polled.
    freed: u64,
    /// Whom an initiator last addressed.
    target: u32,
    has_failed: bool,
    is_jammed: bool,
}

impl Pair {
    pub fn new(station: u32, role: Role, max_sends: usize, max_receives: usize) -> Self {
        let (sends, receives, partner, posted, freed, target, has_failed) = Default::default();
        Self {
            station,
            role,
            partner,
            sends,
            unreported: VecDeque::new(),
            receives,
            max_sends,
            max_receives,
            posted,
            freed,
            target,
            has_failed,
            is_jammed: false,
        }
    }
}

impl Engine {
    pub fn add_port(&mut self, model: Model) -> u16 {
        self.ports.push(model);
        self.ports.len() as u16
    }

    pub fn has_port(&self, lid: u16) -> bool {
        (1..=self.ports.len()).contains(&lid.into())
    }

    pub fn registered_bytes(&self) -> usize {
        self.regions.values().map(|(_, bytes, _)| bytes.len()).sum()
    }

    pub fn next_number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    pub fn station(&mut self, number: u32) -> &mut Queues {
        self.stations.get_mut(&number).expect("a station outlives its users")
    }

    fn pair(&mut self, number: u32) -> &mut Pair {
        self.pairs.get_mut(&number).expect("a queue pair outlives its users")
    }

    fn port_of(&self, pair: u32) -> u16 {
        self.stations[&self.pairs[&pair].station].port
    }

    pub fn model_of(&self, pair: u32) -> Model {
        self.ports[usize::from(self.port_of(pair)) - 1]
    }

    pub fn create(&mut self, pair: Pair) -> Result<u32> {
        if matches!(pair.role, Role::Target { .. }) && self.station(pair.station).max_receives == 0
        {
            bail!(Unsupported, "a DC target needs a shared receive queue");
        } else if self.max_pairs.is_some_and(|most| self.pairs.len() >= most) {
            bail!(LimitExceeded, "the fabric takes no more queue pairs");
        }
        let (number, depth) = (self.next_number(), pair.max_sends.max(pair.max_receives));
        self.pairs.insert(number, pair);
        assert!(depth <= self.model_of(number).max_work);
        Ok(number)
    }

    pub fn connect(&mut self, number: u32, partner: Partner) {
        assert!(
            self.pair(number).role == Role::Connected && partner.mtu <= self.model_of(number).mtu
        );
        assert!(self.pair(number).partner.replace(partner).is_none());
        self.sequences.push(partner.sequence);
    }

    pub fn destroy(&mut self, number: u32) {
        self.regions.remove(&number);
        self.routes.remove(&number);
        self.stations.remove(&number);
        if self.pairs.contains_key(&number) {
            self.reset(number);
            self.pairs.remove(&number);
            self.unblock();
        }
    }

    pub fn revive(&mut self, number: u32) {
        assert!(self.pair(number).has_failed, "hfi1 empties a receive queue only when it halts");
        self.reset(number);
    }

    /// Like mlx5, it discards the queue pair's completions, and with them any shared receives.
    fn reset(&mut self, number: u32) {
        let old = self.pair(number);
        *old = Pair::new(old.station, old.role, old.max_sends, old.max_receives);
        let station = old.station;
        self.station(station).completions.retain(|&(_, pair, _)| pair != number);
        self.station(station).flushing.retain(|&(pair, ..)| pair != number);
        self.blocked.remove(&number);
    }

    pub fn halt_on_request(&mut self, number: u32) {
        if !self.model_of(number).keeps_completions {
            let station = self.pair(number).station;
            let unpolled = self.station(station).completions.iter_mut();
            unpolled.filter(|it| it.1 == number).for_each(|it| it.0.status = Status::Flushed);
        }
        self.halt(number);
    }

    fn halt(&mut self, number: u32) {
        let Pair { role, station, max_receives, has_failed, .. } = *self.pair(number);
        if role == Role::Connected && max_receives == 0 && !has_failed {
            let station = self.station(station);
            station.flushing.push((number, station.receives.pop_front(), false));
            station.events_and_alerts[1].raise();
        }
        self.pair(number).has_failed = true;
        while let Some(receive) = self.pair(number).receives.pop_front() {
            self.complete(
                number,
                Completion { id: receive.id, status: Status::Flushed, len: 0 },
                None,
                true,
            );
        }
        self.run(number);
    }

    /// Flushes are late, as they may be on hardware: each takes two of these calls.
    pub fn take_alerts(&mut self, station: u32) -> Vec<Alert> {
        for (pair, held, is_due) in std::mem::take(&mut self.station(station).flushing) {
            if !is_due {
                self.station(station).flushing.push((pair, held, true));
                self.station(station).events_and_alerts[1].raise();
                continue;
            } else if let Some(Receive { id, .. }) = held.filter(|_| !self.loses_receives) {
                self.complete(pair, Completion { id, status: Status::Flushed, len: 0 }, None, true);
            }
            self.station(station).alerts.push(Alert::PairFlushed(pair));
        }
        let station = self.station(station);
        if station.is_removed {
            station.events_and_alerts[1].raise();
        }
        std::mem::take(&mut station.alerts)
    }

    /// Halts it, as the device does by itself.
    fn fail(&mut self, number: u32) {
        let station = self.pair(number).station;
        let station = self.station(station);
        station
            .alerts
            .push(Alert::PairFailed(number, error!(Disconnected, "the queue pair has failed")));
        station.events_and_alerts[1].raise();
        self.halt(number);
    }

    pub fn unplug(&mut self, port: u16) {
        self.unplugged.insert(port);
        self.unblock();
    }

    pub fn set_path(&mut self, index: usize, state: PathState) {
        self.paths[index].0 = state;
        self.unblock();
    }

    pub fn remove(&mut self, port: u16) {
        for station in self.stations.values_mut().filter(|station| station.port == port) {
            station.alerts.push(Alert::StationFailed(error!(Disconnected, "the device has gone")));
            station.is_removed = true;
            station.events_and_alerts[1].raise();
        }
        self.unplug(port);
    }

    fn datagram_queues(&self, port: u16) -> Vec<u32> {
        let is_one =
            |number| self.pairs[number].role == Role::Datagram && self.port_of(*number) == port;
        self.pairs.keys().filter(|&number| is_one(number)).copied().collect()
    }

    pub fn fail_datagram_queues(&mut self, port: u16) {
        self.datagram_queues(port).into_iter().for_each(|number| self.fail(number));
    }

    pub fn jam_datagram_queues(&mut self, port: u16) {
        self.datagram_queues(port)
            .into_iter()
            .for_each(|number| self.pair(number).is_jammed = true);
    }

    pub fn unsent(&self, port: u16) -> usize {
        self.datagram_queues(port).iter().map(|number| self.pairs[number].sends.len()).sum()
    }

    pub fn unread(&self, port: u16) -> usize {
        self.stations.values().filter(|it| it.port == port).map(|it| it.completions.len()).sum()
    }

    pub fn unjam(&mut self, port: u16) {
        for number in self.datagram_queues(port) {
            self.pair(number).is_jammed = false;
            self.run(number);
        }
    }

    /// Does some of what has been put off.
    pub fn tick(&mut self) {
        for (number, chore) in self.lag.as_mut().map(Lag::take_due).unwrap_or_default() {
            match chore {
                _ if !self.pairs.contains_key(&number) => {}
                Chore::Run => self.run(number),
                Chore::Report => self.report(number),
            }
        }
    }

    /// Makes the oldest send completion that is owed.
    fn report(&mut self, number: u32) {
        if let Some((completion, freed)) = self.pair(number).unreported.pop_front() {
            self.complete(number, completion, Some(freed), completion.status != Status::Done);
            self.lag.iter_mut().for_each(|lag| lag.put_off(number, Chore::Report));
        }
    }

    pub fn poll(&mut self, station: u32) -> Option<Completion> {
        self.tick();
        let (completion, pair, freed) = self.station(station).completions.pop_front()?;
        freed.inspect(|&freed| self.pair(pair).freed = freed);
        Some(completion)
    }

    fn complete(&mut self, pair: u32, completion: Completion, freed: Option<u64>, solicited: bool) {
        let station = self.pair(pair).station;
        let station = self.station(station);
        assert!(station.completions.len() < station.depth, "a completion queue has overrun");
        station.completions.push_back((completion, pair, freed));
        if station.armed.take_if(|of| solicited || *of == Notify::All).is_some() {
            station.events_and_alerts[0].raise();
        }
    }

    /// Has `post` post a list of requests. One that is refused has its first half posted.
    pub fn admit<T>(&mut self, list: &[T], post: impl FnOnce(&mut Self, &[T])) -> Result<()> {
        let is_refused = self.until_refusal == Some(0);
        self.until_refusal = self.until_refusal.and_then(|left| left.checked_sub(1));
        post(self, if is_refused { &list[..list.len() / 2] } else { list });
        if is_refused { Err(error!(Io, "the device refused a request")) } else { Ok(()) }
    }

    pub fn post_shared_receives(&mut self, station: u32, receives: &[Receive]) {
        let station = self.station(station);
        station.receives.extend(receives);
        assert!(
            station.receives.len() <= station.max_receives,
            "a shared receive queue has overrun"
        );
        self.unblock();
    }

    pub fn post_receives(&mut self, number: u32, receives: &[Receive]) {
        let pair = self.pair(number);
        pair.receives.extend(receives);
        assert!(pair.receives.len() <= pair.max_receives, "a receive queue has overrun");
        if pair.has_failed {
            self.halt(number);
        }
    }

    fn unblock(&mut self) {
        std::mem::take(&mut self.blocked).into_iter().for_each(|pair| self.run(pair));
    }

    pub fn post(&mut self, number: u32, work: Work) {
        let (model, is_send) = (self.model_of(number), matches!(work.verb, Verb::Send));
        let pair = self.pair(number);
        match pair.role {
            Role::Target { .. } => panic!("a DC target cannot send"),
            Role::Datagram => assert!(is_send && work.local.len <= model.mtu.into()),
            Role::Connected => assert!(pair.partner.is_some(), "the queue pair is not connected"),
            Role::Initiator => {
                let is_free = pair.freed == pair.posted || pair.target == work.to.queue;
                assert!(is_free, "an error on this initiator would harm two targets");
                pair.target = work.to.queue;
            }
        }
        pair.posted += 1;
        assert!(pair.posted - pair.freed <= pair.max_sends as u64, "a send queue has overrun");
        assert!(work.local.len <= model.max_transfer);
        let mut copy = Vec::new();
        assert!(work.local.len > 0 || model.empty_writes);
        if work.inline {
            assert!(
                work.local.len as usize <= model.max_inline
                    && (is_send || matches!(work.verb, Verb::Write(_)))
            );
            // SAFETY: whoever posts vouches for the segment.
            copy = unsafe { Span::new(work.local.address as *const u8, work.local.len as usize) }
                .to_vec();
        }
        pair.sends.push_back((work, copy));
        match &mut self.lag {
            Some(lag) => lag.put_off(number, Chore::Run),
            None => self.run(number),
        }
    }

    fn run(&mut self, number: u32) {
        while !self.pair(number).is_jammed
            && let Some((work, copy)) = self.pair(number).sends.pop_front()
        {
            let has_failed = self.pair(number).has_failed;
            let outcome =
                if has_failed { Some(Status::Flushed) } else { self.execute(number, &work, &copy) };
            let pair = self.pair(number);
            let Some(status) = outcome else {
                pair.sends.push_front((work, copy));
                self.blocked.insert(number);
                return;
            };
            let (freed, is_error) = (pair.posted - pair.sends.len() as u64, status != Status::Done);
            if work.signalled || is_error {
                pair.unreported.push_back((Completion { id: work.id, status, len: 0 }, freed));
                match &mut self.lag {
                    Some(lag) => lag.put_off(number, Chore::Report),
                    None => self.report(number),
                }
            }
            if is_error && !has_failed {
                self.halt(number);
            }
        }
    }

    /// The queue pair that `work` reaches, if any would take it.
    fn resolve(&self, number: u32, work: &Work) -> Option<u32> {
        let pair = &self.pairs[&number];
        let (port, queue) = match pair.partner {
            Some(partner) => (partner.address.lid, partner.queue),
            None => {
                let port = self.routes.get(&(work.to.route as u32));
                ((*port.expect("a route outlives its requests"))?, work.to.queue)
            }
        };
        let other = self.pairs.get(&queue).filter(|other| !other.has_failed)?;
        let accepts = match (pair.role, other.role, pair.partner.zip(other.partner)) {
            (Role::Datagram, Role::Datagram, _) => {
                work.local.len <= self.model_of(queue).mtu.into()
                    && self.path_mtu.is_none_or(|mtu| work.local.len <= mtu)
            }
            (Role::Initiator, Role::Target { key }, _) => {
                key == work.to.key && self.model_of(number).mtu == self.model_of(queue).mtu
            }
            (_, _, Some((ours, theirs))) => {
                let terms = |it: Partner| (it.sequence, it.mtu, it.max_reads, it.flow_label);
                theirs.queue == number && terms(theirs) == terms(ours)
            }
            _ => false,
        };
        let is_cut = [port, self.port_of(number)].iter().any(|port| self.unplugged.contains(port));
        (accepts && !is_cut && self.port_of(queue) == port).then_some(queue)
    }

    fn bytes(&self, pair: u32, segment: Segment, allowed: &[Rights]) -> Option<SpanMut<'static>> {
        let (port, range, rights) = self.regions.get(&segment.key)?;
        let (start, len) = (segment.address as usize, segment.len as usize);
        let is_inside = start >= range.start && start.checked_add(len)? <= range.end;
        // SAFETY: the bytes are in a region, which its owner keeps mapped while it is in use.
        let bytes = unsafe { SpanMut::new(start as *mut u8, len) };
        (is_inside && *port == self.port_of(pair) && allowed.contains(rights)).then_some(bytes)
    }

    /// `None` if it must wait.
    fn execute(&mut self, number: u32, work: &Work, copy: &[u8]) -> Option<Status> {
        use Rights::*;
        let is_datagram = self.pair(number).role == Role::Datagram;
        let Some(other) = self.resolve(number, work) else {
            return Some(if is_datagram { Status::Done } else { Status::Unanswered });
        };
        if !is_datagram && self.stalled.contains(&self.port_of(other)) {
            return None;
        } else if let Some(Partner { flow_label: label @ 1.., .. }) = self.pair(number).partner {
            match &mut self.paths[label as usize % MAX_PATHS] {
                (PathState::Sound, carried) => *carried += work.local.len as usize,
                (PathState::Held, _) => return None,
                (PathState::Cut, _) => return Some(Status::Unanswered),
                (PathState::Fatal, _) => {
                    self.pair(number).is_jammed = true;
                    self.fail(number);
                    return None;
                }
            }
        }
        let local = |allowed| {
            self.bytes(number, work.local, allowed).expect("a local key covers its segment")
        };
        let source =
            || if work.inline { copy.into() } else { local(&[Source, Local, Shared]).as_span() };
        let far = |Far { address, key }, allowed| {
            self.bytes(other, Segment { address, key, ..work.local }, allowed)
        };
        let atomic = |at: Far, change: &dyn Fn(u64) -> u64| {
            assert!(work.local.len == 8 && at.address.is_multiple_of(8));
            // SAFETY: the word is aligned, and in a region.
            let word = unsafe { AtomicU64::from_ptr(far(at, &[Shared])?.as_ptr().cast()) };
            let old = word.fetch_update(SeqCst, SeqCst, |old| Some(change(old))).ok()?;
            Some(Span::from(&old.to_ne_bytes()[..]).copy_to(local(&[Local, Shared])))
        };
        let done = match work.verb {
            Verb::Send if is_datagram => return self.scatter(other, source(), work.solicited),
            Verb::Send => return self.deliver(other, source(), work.solicited),
            Verb::Write(_) if work.local.len == 0 => Some(0),
            Verb::Write(to) => far(to, &[Shared]).map(|to| source().copy_to(to)),
            Verb::Read(from) | Verb::FencedRead(from) => far(from, &[Source, Shared])
                .map(|from| from.as_span().copy_to(local(&[Local, Shared]))),
            Verb::Add(at, addend) => atomic(at, &|old| old.wrapping_add(addend)),
            Verb::CompareSwap { at, expected, new } => {
                atomic(at, &|old| if old == expected { new } else { old })
            }
        };
        // A DC target survives the errors of its initiators.
        if done.is_none() && self.pair(other).role == Role::Connected {
            self.fail(other);
        }
        Some(done.map_or(Status::Denied, |_| Status::Done))
    }

    fn scatter(&mut self, to: u32, packet: Span<'_>, solicited: bool) -> Option<Status> {
        let Some(disorder) = &mut self.disorder else { return self.deliver(to, packet, solicited) };
        for Stray { to, bytes, solicited } in disorder.pass(to, packet.to_vec(), solicited) {
            if self.pairs.get(&to).is_some_and(|pair| !pair.has_failed) {
                self.deliver(to, bytes[..].into(), solicited);
            }
        }
        Some(Status::Done)
    }

    fn deliver(&mut self, to: u32, packet: Span<'_>, solicited: bool) -> Option<Status> {
        let Pair { role, station, max_receives, .. } = *self.pair(to);
        let queue = if max_receives > 0 {
            &mut self.pair(to).receives
        } else {
            &mut self.station(station).receives
        };
        let Some(Receive { id, into }) = queue.pop_front() else {
            assert!(role != Role::Connected || max_receives == 0, "a send had no credit");
            return (role == Role::Datagram).then_some(Status::Done);
        };
        let skipped = if role == Role::Datagram { ROUTING_HEADER } else { 0 };
        // A region may go just before its queue pair.
        let Some(room) = self.bytes(to, into, &[Rights::Local]) else { return Some(Status::Done) };
        assert_eq!(packet.copy_to(room.skip(skipped)), packet.len(), "a receive is too short");
        let len = (skipped + packet.len()) as u32;
        self.complete(to, Completion { id, status: Status::Done, len }, None, solicited);
        Some(Status::Done)
    }
}
