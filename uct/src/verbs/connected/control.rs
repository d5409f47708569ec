//! What goes over the `ud` connection beside each of ours: wireup, grants and wake-ups.
//!
//! The listener offers its terms, the caller answers with its own, and the listener says that it
//! is ready. So neither side sends before the other's queue pair can receive.

use super::credits::Credits;
use super::queue::{self, Queue};
use super::{Connected, FIRST_WINDOW, Finished, PACKET, Peer, SHARED_RECEIVES, State, conn};
use crate::verbs::buffers::Receives;
use crate::verbs::device::{Destination, MAX_PATHS, Partner, Role};
use crate::verbs::ud::{Datagrams, URGENT};
use crate::{Caller, Conn, Ending, Message, Sent, Sink, Transport};
use std::collections::VecDeque;
use std::time::Instant;
use ucs::slab::Id;
use ucs::{Result, Span, bail, error};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A connection's receives, with one for its farewell, where there is no shared queue.
pub const PRIVATE_RECEIVES: usize = FIRST_WINDOW as usize + 1;

/// What is urgent wakes the async thread, so progress seldom spends a poll on the link.
const POLLS_SKIPPED: u32 = 64;

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Note {
    Grant,
    Terms = URGENT,
    Ready,
    /// Has the peer's async thread empty its receive queue.
    Wake,
    /// The numbers of the sender's [paths](super::paths).
    Paths,
    PathsReady,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Terms {
    /// The connection, as the sender knows it.
    id: U64,
    /// A DC target's.
    key: U64,
    queue: U32,
    max_transfer: U32,
    window: U32,
    mtu: U16,
    max_reads: u8,
    takes_empty_writes: u8,
}

enum Event {
    Accepted(Caller),
    Terms(Terms),
    Ready,
    Grant(u32),
    Paths(Vec<u32>),
    PathsReady,
    Closed(Result<()>),
}

#[derive(Default)]
struct Events(Vec<(Conn, Event)>);

impl Sink for Events {
    fn accepted(&mut self, conn: Conn, caller: Caller) {
        self.0.push((conn, Event::Accepted(caller)));
    }

    fn message(&mut self, conn: Conn, kind: u8, word: u64, body: Span<'_>) {
        let event = match body.array::<{ size_of::<Terms>() }>() {
            Some(terms) if kind == Note::Terms as u8 => Event::Terms(zerocopy::transmute!(terms)),
            _ if kind == Note::Ready as u8 => Event::Ready,
            _ if kind == Note::Grant as u8 => Event::Grant(word as u32),
            _ if kind == Note::Paths as u8 => {
                let bytes = body.take(MAX_PATHS * size_of::<u32>()).to_vec();
                Event::Paths(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
            }
            _ if kind == Note::PathsReady as u8 => Event::PathsReady,
            _ => return,
        };
        self.0.push((conn, event));
    }

    fn closed(&mut self, conn: Conn, result: Result<()>) {
        self.0.push((conn, Event::Closed(result)));
    }

    fn connected(&mut self, _: Conn) {}
    fn sent(&mut self, _: Conn, _: usize) {}
    fn completed(&mut self, _: Conn, _: u64, _: Result<u64>) {}
}

pub struct Control {
    pub link: Datagrams,
    /// The peer of each of the link's connections.
    peers: Vec<Id>,
    events: Events,
    /// These two wait until the events have been handled, when each `Conn` means what it did.
    notes: VecDeque<(Id, Note)>,
    hang_ups: Vec<Conn>,
    polls_to_skip: u32,
}

impl Control {
    pub fn new(link: Datagrams) -> Self {
        Self {
            link,
            peers: Vec::new(),
            events: Events::default(),
            notes: VecDeque::new(),
            hang_ups: Vec::new(),
            polls_to_skip: 0,
        }
    }

    /// Counts a call of progress, and says whether that one has anything to do here.
    #[inline]
    pub fn is_due(&mut self) -> bool {
        self.polls_to_skip = self.polls_to_skip.saturating_sub(1);
        self.polls_to_skip == 0 || self.has_business()
    }

    pub fn progress(&mut self) -> usize {
        if self.polls_to_skip > 0 {
            return 0;
        }
        let work = self.link.progress(&mut self.events);
        self.polls_to_skip = if work > 0 || self.has_business() { 0 } else { POLLS_SKIPPED };
        work
    }

    /// Has the next progress poll the link, since somebody waits for what it may bring.
    #[inline]
    pub fn hurry(&mut self) {
        self.polls_to_skip = 0;
    }

    pub fn serve(&mut self, now: Instant) -> bool {
        self.link.serve(now, &mut self.events)
    }

    #[inline]
    pub fn has_business(&self) -> bool {
        self.events.0.len() + self.notes.len() + self.hang_ups.len() > 0
    }

    pub fn has_heard_a_close(&self) -> bool {
        self.events.0.iter().any(|(_, event)| matches!(event, Event::Closed(_)))
    }

    pub fn tell(&mut self, peer: Id, note: Note) {
        self.notes.push_back((peer, note));
    }

    pub fn hang_up(&mut self, conn: Conn) {
        self.hang_ups.push(conn);
    }
}

impl Connected {
    /// Orders what it lacks of those that a transport with peers has.
    pub(super) fn order_buffers(&mut self) {
        self.grow_shared(SHARED_RECEIVES);
        self.buffers.expect_traffic();
    }

    pub(super) fn admit(&mut self, control: Conn, caller: Option<Caller>) -> Id {
        self.order_buffers();
        let id = self.peers.insert(Peer {
            backlog: VecDeque::new(),
            credits: Credits::new(FIRST_WINDOW),
            caller: caller.map(Box::new),
            failure: None,
            queue: None,
            paths: None,
            control: Some(control),
            remote: 0,
            to: Destination::default(),
            route: None,
            max_transfer: 0,
            mtu: 0,
            max_reads: 0,
            sent: 0,
            burst: Default::default(),
            round: self.round,
            state: State::Wiring,
            has_empty_writes: false,
            was_opened: false,
            is_closed: false,
            is_dirty: false,
            is_in_line: false,
            is_stalled: false,
        });
        let (peers, index) = (&mut self.control.peers, control.0 as usize);
        peers.resize(peers.len().max(index + 1), Id(0));
        peers[index] = id;
        self.promise(self.promised + FIRST_WINDOW as usize + 1);
        id
    }

    /// Returns how many events there were.
    pub(super) fn attend_to_control(&mut self, sink: &mut dyn Sink) -> usize {
        let events = std::mem::take(&mut self.control.events.0);
        let count = events.len();
        events.into_iter().for_each(|(control, event)| self.handle(control, event, sink));
        for control in self.control.hang_ups.drain(..) {
            self.control.link.close(control, Ending::Abort);
        }
        for _ in 0..self.control.notes.len() {
            let unsent =
                self.control.notes.pop_front().filter(|&(id, note)| !self.send_note(id, note));
            self.control.notes.extend(unsent);
        }
        count
    }

    /// False if it must be tried again.
    fn send_note(&mut self, id: Id, note: Note) -> bool {
        let Some(peer) = self.peers.get_mut(id) else { return true };
        let Some(control) = peer.control else { return true };
        let own = peer.queue.and_then(|queue| self.queues.get(queue)).map(|queue| &queue.pair);
        let (pair, key) = self.dynamic.as_ref().map_or((own, 0), |it| (Some(&it.target), it.key));
        let port = self.device.port();
        let terms = Terms {
            id: id.0.into(),
            key: key.into(),
            queue: pair.map_or(0, |pair| pair.number()).into(),
            max_transfer: port.max_transfer.into(),
            window: peer.credits.window().into(),
            mtu: port.mtu.into(),
            max_reads: port.max_reads,
            takes_empty_writes: port.empty_writes.into(),
        };
        let numbers: Vec<U32>;
        let body = match (note, &peer.paths) {
            (Note::Terms, _) => terms.as_bytes(),
            (Note::Paths, Some(paths)) => {
                numbers = paths.pairs(&self.queues).map(|pair| pair.number().into()).collect();
                numbers.as_bytes()
            }
            _ => &[],
        };
        let word = if note == Note::Grant { peer.credits.grant() } else { 0 };
        let message = Message::new(note as u8, word.into(), body, Span::EMPTY);
        self.control.link.send(control, &message) != Sent::Retry || note == Note::Wake
    }

    fn handle(&mut self, control: Conn, event: Event, sink: &mut dyn Sink) {
        let id = self.control.peers.get(control.0 as usize).copied().unwrap_or(Id(0));
        match (event, self.peers.get_mut(id).filter(|peer| peer.control == Some(control))) {
            (Event::Accepted(caller), _) => {
                let id = self.admit(control, Some(caller));
                match (&self.broken, &self.dynamic) {
                    (Some(why), _) => self.end(id, Some(why.clone())),
                    (None, Some(_)) => self.control.tell(id, Note::Terms),
                    (None, None) => {
                        let make = self.queue_maker();
                        self.jobs.run(move || Finished::Made(id, make()));
                    }
                }
            }
            (Event::Terms(terms), Some(peer))
                if peer.state == State::Wiring && peer.remote == 0 =>
            {
                if let Err(why) = self.agree(id, control, terms, sink) {
                    self.end(id, Some(why));
                }
            }
            (Event::Ready, Some(_)) => self.note_ready(id, sink),
            (Event::Grant(limit), Some(peer)) => peer.credits.accept_grant(limit),
            (Event::Paths(partners), Some(_)) => self.hear_of_paths(id, partners),
            (Event::PathsReady, Some(_)) => self.note_paths_ready(id),
            (Event::Closed(result), peer) => {
                self.control.hang_ups.retain(|&other| other != control);
                let Some(peer) = peer else { return };
                peer.control = None;
                let why = match result {
                    Err(why) if !peer.was_opened && why.kind() == ucs::ErrorKind::Disconnected => {
                        Some(error!(Unreachable, "wireup failed: {why}"))
                    }
                    result => result.err(),
                };
                self.end(id, why);
            }
            _ => {}
        }
    }

    /// The slow call that makes a peer's queue pair.
    fn queue_maker(&self) -> impl FnOnce() -> Result<Queue> + Send + use<> {
        let (station, device, depth) =
            (self.inbox.station.clone(), self.device.clone(), self.depth);
        let count = if self.shared_receives.is_some() { 0 } else { PRIVATE_RECEIVES };
        move || {
            let receives =
                (count > 0).then(|| Receives::new(&*device, PACKET, count)).transpose()?;
            let pair = station.queue_pair(Role::Connected, depth, count)?;
            Ok(Queue::new(pair, receives.map(Box::new)))
        }
    }

    /// Takes the listener's offer, or the caller's answer.
    fn agree(&mut self, id: Id, control: Conn, terms: Terms, sink: &mut dyn Sink) -> Result<()> {
        let (port, route) = (self.device.port(), self.control.link.route(control));
        let (Some(peer), Some(route)) = (self.peers.get_mut(id), route) else { return Ok(()) };
        let (mtu, queue) = (terms.mtu.get(), terms.queue.get());
        if mtu < 256
            || !mtu.is_power_of_two()
            || terms.id == 0
            || (terms.max_transfer.get() as usize) < PACKET
        {
            bail!(Protocol, "the peer's RDMA limits make no sense");
        } else if self.dynamic.is_some() && mtu != port.mtu {
            bail!(Unreachable, "dc needs one MTU at both ends, not {} and {mtu}", port.mtu);
        }
        peer.remote = terms.id.get();
        peer.to = Destination { route: route.handle, queue, key: terms.key.get() };
        peer.route = Some(route.clone());
        peer.max_transfer = port.max_transfer.min(terms.max_transfer.get());
        peer.has_empty_writes = port.empty_writes && terms.takes_empty_writes != 0;
        (peer.mtu, peer.max_reads) = (port.mtu.min(mtu), port.max_reads.min(terms.max_reads));
        peer.credits.accept_grant(terms.window.get());
        let (is_listener, own) = (peer.caller.is_some(), peer.queue);
        let Some(partner) = self.partner(id) else { return Ok(()) };
        match (is_listener, own.and_then(|queue| self.queues.get(queue))) {
            (true, _) if self.dynamic.is_some() => self.note_joined(id, sink),
            (false, _) if self.dynamic.is_some() => self.answer(id),
            (true, Some(queue)) => {
                let pair = queue.pair.clone();
                self.jobs.run(move || Finished::Joined(id, pair.connect(partner)));
            }
            (true, None) => bail!(Protocol, "the peer answered before it had an offer"),
            (false, _) => {
                let make = self.queue_maker();
                let join = move |queue: Queue| queue.pair.connect(partner).map(|()| queue);
                self.jobs.run(move || Finished::MadeAndJoined(id, make().and_then(join)));
            }
        }
        Ok(())
    }

    /// The other end of a peer's own queue pair, once terms are agreed.
    pub(super) fn partner(&self, id: Id) -> Option<Partner> {
        let &Peer { control, to, mtu, max_reads, .. } = self.peers.get(id)?;
        let address = self.control.link.route(control?)?.address;
        // A peer of the queue pairs' last users may still be resending, and must not be in sequence.
        let sequence = (self.control.link.nonce(control?)? >> 40) as u32;
        Some(Partner { address, queue: to.queue, mtu, max_reads, sequence, flow_label: 0 })
    }

    /// Gives a peer its own queue pair and goes on with `next`, if it still wants one.
    pub(super) fn install(
        &mut self,
        id: Id,
        made: Result<Queue>,
        next: impl FnOnce(&mut Self),
    ) -> Result<()> {
        let mut queue = made?;
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.state == State::Wiring) else {
            self.jobs.discard(queue);
            return Ok(());
        };
        if queue.receives.is_some() {
            // Half the budget stays for sends, of which only then one is sure to be signalled.
            let others = self.queues.iter().filter(|(_, queue)| !queue.is_path).count();
            if self.budget < PRIVATE_RECEIVES || (others + 1) * PRIVATE_RECEIVES > self.low_budget {
                self.jobs.discard(queue);
                bail!(
                    LimitExceeded,
                    "too many rc peers for a device with no shared receive queue; use ud"
                );
            }
            self.budget -= PRIVATE_RECEIVES;
        }
        queue.holder = Some(id);
        let queue = *peer.queue.insert(queue::adopt(&mut self.queues, queue));
        self.queues.get_mut(queue).map_or(Ok(()), Queue::refill).map(|()| next(self))
    }

    /// The caller can receive.
    pub(super) fn answer(&mut self, id: Id) {
        if let Some(peer) = self.peers.get_mut(id) {
            peer.state = State::Answered;
            self.control.tell(id, Note::Terms);
        }
    }

    /// The listener can receive.
    pub(super) fn note_joined(&mut self, id: Id, sink: &mut dyn Sink) {
        if let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.state == State::Wiring)
            && let Some(caller) = peer.caller.take()
        {
            (peer.state, peer.was_opened) = (State::Open, true);
            self.control.tell(id, Note::Ready);
            sink.accepted(conn(id), *caller);
        }
    }

    /// The listener has said that it is ready, or shown it by sending.
    pub(super) fn note_ready(&mut self, id: Id, sink: &mut dyn Sink) {
        if let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.state == State::Answered) {
            (peer.state, peer.was_opened) = (State::Open, true);
            sink.connected(conn(id));
        }
    }
}
