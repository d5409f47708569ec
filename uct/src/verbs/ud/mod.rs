//! `ud`: every connection over one unreliable datagram queue pair.
//!
//! It also carries the handshakes, credits and keepalives of `rc` and `dc`.

mod alone;
mod lifecycle;
mod outbox;
mod reliability;
#[cfg(test)]
mod reliability_tests;
mod routes;
mod timers;
mod traffic;
mod wire;

use super::Options;
use super::buffers::{Buffer, Chunk, Pool, Receives, while_idle};
use super::contact::Contact;
use super::device::{Address, Destination, Device, ROUTING_HEADER, Role, Route};
use super::handles::StationHandle;
use super::inbox::Inbox;
use super::jobs::Jobs;
use super::record::Burst;
use crate::coalescing::Coalescing;
use crate::neighbours::Neighbours;
use crate::{Capabilities, Conn, Cost, Ending, Message, Sent, Services, Sink, Target, Transport};
use foldhash::HashMap;
use outbox::Outbox;
use reliability::{Ack, Micros, NEVER, Receiver, Sender};
use std::sync::Arc;
use std::time::Instant;
use ucs::fork::Generation;
use ucs::slab::{Id, Slab};
use ucs::{Error, Result, Span};
use wire::{Card, Header};
use zerocopy::FromZeros;

const MAX_MESSAGE: usize = 16 * 1024 + 256;
const MAX_DIVISIBLE: usize = 32 * 1024;
const SENDS: usize = 128;
/// Once there is a peer, and at most. A device adds a completion, and rounds up to a power of two.
const RECEIVES: usize = 512;
const MAX_RECEIVES: usize = 4095 - SENDS;
/// Messages of this kind and above wake the receiver's async thread.
pub const URGENT: u8 = 128;
/// How often a peer that does not answer is told that its connection has ended.
pub const MAX_BYES: u8 = 10;

/// What an instance is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The `ud` transport.
    Data,
    /// A few short messages for another transport, each sent at once.
    Control,
}

impl Purpose {
    fn max_packet(self, mtu: u16) -> u16 {
        if self == Self::Data { mtu } else { 256 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Knocking,
    Greeted,
    Open,
    Draining,
    /// Closed by its owner, who has not yet been told that it is over.
    Aborted,
    /// Over for its owner, and telling the peer.
    Leaving,
}

struct Packet {
    buffer: Buffer,
    len: u16,
    urgent: bool,
}

/// What a caller needs until it is welcomed.
struct Dial {
    address: Address,
    key: u64,
    pairing: u64,
}

struct Peer {
    sender: Sender<Packet>,
    receiver: Receiver<Box<[u8]>>,
    /// The start of a message that takes several packets.
    partial: Vec<u8>,
    dial: Option<Box<Dial>>,
    route: Option<Arc<Route>>,
    worker: u64,
    /// The connection, as the peer knows it.
    remote: u64,
    heard: Micros,
    /// When to repeat the control packet that awaits an answer.
    chase: Micros,
    /// Once it is leaving, the last request that may read its buffers.
    last_request: u64,
    queue: u32,
    /// Its process, if that is watched.
    process: u32,
    /// Sends that were answered [`Sent::Posted`].
    posted: u32,
    mtu: u16,
    /// Timeouts in a row through which the peer was heard from, and yet took no packet.
    unheeded: u16,
    tries: u8,
    state: State,
    is_dirty: bool,
    is_timed: bool,
    /// One of its messages needs more buffers than there will ever be.
    is_starved: bool,
}

impl Peer {
    fn new(state: State, worker: u64, contact: &Contact, mtu: u16, now: Micros) -> Self {
        Self {
            sender: Sender::default(),
            receiver: Receiver::default(),
            partial: Vec::new(),
            dial: None,
            route: None,
            worker,
            remote: 0,
            heard: now,
            chase: NEVER,
            last_request: 0,
            queue: contact.queue,
            process: 0,
            posted: 0,
            mtu: mtu.min(contact.mtu),
            unheeded: 0,
            tries: 0,
            state,
            is_dirty: false,
            is_timed: false,
            is_starved: false,
        }
    }

    fn destination(&self) -> Option<Destination> {
        Some(Destination { route: self.route.as_ref()?.handle, queue: self.queue, key: 0 })
    }

    fn is_established(&self) -> bool {
        matches!(self.state, State::Open | State::Draining)
    }
}

enum Finished {
    Route(Address, Result<Route>),
    Receives(Result<Chunk>),
    Revival(Result<()>),
}

pub struct Datagrams {
    /// First, so that the queue pair is gone before its routes and buffers are.
    outbox: Outbox,
    inbox: Inbox,
    receives: Receives,
    peers: Slab<Peer>,
    buffers: Pool,
    /// Accepted connections, by the caller's worker and its id for them.
    callers: HashMap<(u64, u64), Id>,
    routes: routes::Routes,
    /// Control packets that cannot be answered until there is a route.
    parked: Vec<(Header, Card, Contact)>,
    /// Peers that the next `tend` must look at.
    dirty: Vec<Id>,
    /// What the last lone packet acknowledged, until that has been taken note of.
    unbooked: Option<(Id, Ack)>,
    timers: timers::Timers,
    burst: Burst,
    coalescing: Coalescing,
    /// The last poll found nothing, and no loss is injected.
    is_quiet: bool,
    neighbours: Neighbours,
    jobs: Jobs<Finished>,
    is_reviving: bool,
    broken: Option<Error>,
    /// Mixed into ids on the wire, so that a queue pair's next user ignores its last one's peers.
    salt: u64,
    random: u64,
    contact: Contact,
    card: Card,
    purpose: Purpose,
    options: Options,
    generation: Generation,
    device: Arc<dyn Device>,
    services: Arc<Services>,
}

impl Datagrams {
    pub fn open(
        device: &Arc<dyn Device>,
        services: &Arc<Services>,
        options: Options,
        purpose: Purpose,
    ) -> Result<Self> {
        let port = device.port();
        let packet = usize::from(purpose.max_packet(port.mtu));
        let limit = port.max_work.min(port.max_completions / 2);
        let most_receives = match purpose {
            Purpose::Data => options.receive_queue(reliability::WINDOW, [RECEIVES, MAX_RECEIVES]),
            Purpose::Control => RECEIVES,
        };
        let (sends, receives) = (limit.min(SENDS), limit.min(most_receives));
        let station = StationHandle::new(&**device, sends + receives, 0)?;
        let queue = station.queue_pair(Role::Datagram, sends, receives)?;
        let neighbours = Neighbours::new(services)?;
        let (address, process) = (port.address, neighbours.own);
        let contact = Contact { address, queue: queue.number(), mtu: port.mtu, process };
        let mut card = Card::new_zeroed();
        card.version = crate::WIRE_VERSION;
        (card.worker, card.host) = (services.identity.worker.into(), services.identity.host.into());
        card.contact.iter_mut().zip(contact.encode()).for_each(|(place, byte)| *place = byte);
        let mut this = Self {
            outbox: Outbox::new(queue, device, services, packet, sends)?,
            receives: Receives::idle(&**device, ROUTING_HEADER + packet, receives)?,
            peers: Slab::default(),
            buffers: Pool::new(device, services, packet, [while_idle(packet, 192), 192])?,
            callers: HashMap::default(),
            routes: routes::Routes::default(),
            parked: Vec::new(),
            dirty: Vec::new(),
            unbooked: None,
            timers: timers::Timers::new(),
            burst: Burst::default(),
            coalescing: options.coalescing,
            is_quiet: false,
            neighbours,
            jobs: Jobs::new(services),
            is_reviving: false,
            broken: None,
            salt: ucs::random()? << 32,
            random: ucs::random()? | 1,
            contact,
            card,
            purpose,
            options,
            generation: Generation::current(),
            device: device.clone(),
            services: services.clone(),
            inbox: Inbox::new(station, sends + receives, services)?,
        };
        this.refill(1);
        this.outbox.failure.take().map_or(Ok(this), Err)
    }

    /// The route to a connection's peer.
    pub fn route(&self, conn: Conn) -> Option<&Arc<Route>> {
        self.peers.get(self.peers.id_at(conn.0 as usize)?)?.route.as_ref()
    }

    /// A number that both ends of a connection have, and whose high bits no other is likely to share.
    pub fn nonce(&self, conn: Conn) -> Option<u64> {
        let id = self.peers.id_at(conn.0 as usize)?;
        // The two ids tend to change in step, which a plain sum would often cancel.
        let mix =
            |id: u64| (0..2).fold(id, |it, _| (it ^ it >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        Some(mix(self.peers.get(id)?.remote).wrapping_add(mix(id.0 ^ self.salt)))
    }

    fn max_packet(&self) -> u16 {
        self.purpose.max_packet(self.contact.mtu)
    }

    fn mark_dirty(&mut self, id: Id) {
        if let Some(peer) = self.peers.get_mut(id)
            && !std::mem::replace(&mut peer.is_dirty, true)
        {
            self.dirty.push(id);
        }
    }

    #[inline(never)]
    fn do_chores(&mut self, sink: &mut dyn Sink) -> usize {
        self.catch_up();
        let now = self.timers.now();
        let work = self.expire(now, sink) + self.tend(now, sink);
        self.ask_for_service(now);
        work
    }

    /// Like [`Transport::service`], and says whether the owner may have something new to do.
    pub fn serve(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        self.timers.note_service();
        self.inbox.listen_again();
        // What a process sent before it exited is in the queue by now.
        let (exited, finished) = (self.neighbours.exited(), self.jobs.take_finished());
        let mut work = exited.len() + usize::from(self.buffers.restock() | self.outbox.restock());
        self.buffers.trim(now, &self.services);
        for _ in 0..self.inbox.polls_to_drain {
            match self.poll(sink) {
                0 => break,
                count => work += count,
            }
        }
        exited.into_iter().for_each(|process| self.bury(process, sink));
        finished.into_iter().for_each(|finished| self.take_result(finished, sink));
        if !self.peers.is_empty() {
            self.order_buffers();
        }
        self.take_alerts(sink);
        self.catch_up();
        let now = self.timers.now();
        self.sweep(now);
        work += self.expire(now, sink) + self.tend(now, sink);
        self.ask_for_service(now);
        if work > 0 {
            self.inbox.wake_owner();
        }
        work > 0
    }
}

fn conn(id: Id) -> Conn {
    Conn(id.index() as u32)
}

impl Transport for Datagrams {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_message: MAX_MESSAGE,
            max_divisible: MAX_DIVISIBLE,
            send: Cost { fixed: 1300.0, per_byte: 0.2 },
            get: None,
            always_poll: false,
        }
    }

    fn contact(&self, room: usize) -> Option<Vec<u8>> {
        // Naming the process only hastens the failure of a dial, so it goes only in short ones.
        let fits = |bytes: &Vec<u8>, most: usize| bytes.len() <= room.min(most);
        let whole = Some(self.contact.encode()).filter(|bytes| fits(bytes, 16));
        whole.or_else(|| {
            Some(Contact { process: None, ..self.contact }.encode())
                .filter(|bytes| fits(bytes, room))
        })
    }

    fn connect(&mut self, target: Target<'_>) -> Result<Conn> {
        self.dial(target).map(conn)
    }

    #[inline]
    fn send(&mut self, conn: Conn, message: &Message<'_>) -> Sent {
        if self.post_alone(conn, message) {
            return Sent::Done;
        } else if self.join_packet(conn, message) {
            return Sent::Posted;
        }
        self.peers.id_at(conn.0 as usize).map_or(Sent::Retry, |id| self.enqueue(id, *message))
    }

    fn send_now(&mut self, conn: Conn, kind: u8, word: u64, payload: Span<'_>) -> bool {
        self.post_alone(conn, &Message::new(kind, word, &[], payload))
    }

    fn append(&mut self, conn: Conn, kind: u8, word: u64, payload: Span<'_>) -> bool {
        self.join_packet(conn, &Message::new(kind, word, &[], payload))
    }

    fn flush(&mut self, conn: Conn) {
        self.coalescing.end_burst();
        if let Some(id) = self.peers.id_at(conn.0 as usize).filter(|_| !self.dirty.is_empty()) {
            let now = self.timers.now();
            self.transmit(id, now);
            self.outbox.ring();
            self.ask_for_service(now);
        }
    }

    fn close(&mut self, conn: Conn, ending: Ending) {
        if let Some(id) = self.peers.id_at(conn.0 as usize) {
            self.begin_closing(id, ending);
        }
    }

    #[inline]
    fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        self.inbox.note_progress();
        self.burst.end();
        self.coalescing.end_burst();
        let work = if self.is_quiet { self.poll_one(sink) } else { self.poll(sink) };
        match !self.dirty.is_empty() || self.timers.has_come_due() {
            true => work + self.do_chores(sink),
            false => work,
        }
    }

    fn service(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.serve(now, sink);
    }

    fn arm(&mut self) {
        self.inbox.arm();
        if self.timers.note_absence() {
            self.ask_for_service(self.timers.now());
        }
    }
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        if self.generation.is_current() {
            self.take_leave();
            self.inbox.leave(&self.services);
            if self.options.stats {
                self.outbox.tally.print(if self.purpose == Purpose::Data {
                    "ud"
                } else {
                    "control"
                });
            }
        }
    }
}
