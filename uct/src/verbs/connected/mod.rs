//! `rc` and `dc`: the device supplies the reliability, and reads and writes memory.
//!
//! What a peer is to be sent waits in its backlog, and goes from there to a send queue: its own
//! in `rc`, and a borrowed one in `dc`. Beside each connection runs one of `ud`, for the
//! handshake, credits and keepalives.

mod alone;
mod berth;
mod bursts;
mod chain;
mod completions;
mod control;
mod credits;
mod initiators;
mod pledging;
mod posting;
mod queue;
mod run;
mod teardown;

use super::Options;
use super::buffers::{Buffer, Chunk, Pool, Receives, while_idle};
use super::device::{Destination, Device, Far, Rights, Role};
use super::handles::{PairHandle, StationHandle};
use super::inbox::{Inbox, Tally};
use super::jobs::Jobs;
use super::memory::{Memory, Pin, unpin};
use super::record::{self, Burst};
use super::ud::{Datagrams, Purpose};
use crate::pin::Pinner;
use crate::{
    AtomicOp, Caller, Capabilities, Conn, Cost, Ending, Exposure, MIN_MESSAGE, Message, Put,
    Remote, Sent, Services, Sink, Target, Transport,
};
use berth::Berth;
use credits::Credits;
use initiators::Initiators;
use pledging::{Pledged, Pledging};
use queue::Queue;
use run::Run;
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;
use ucs::fork::Generation;
use ucs::slab::{Id, Slab};
use ucs::{Error, Result, Span, SpanMut, bail, error};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What a packet starts with.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    /// The connection, as the receiver knows it.
    to: U64,
    grant: U32,
}

const HEADER: usize = size_of::<Header>();
const PACKET: usize = HEADER + record::OVERHEAD + MIN_MESSAGE;
/// Once there is a peer, and at most.
const SHARED_RECEIVES: usize = 256;
const MAX_SHARED_RECEIVES: usize = 4095;
/// The packets that a peer may have under way: at first, and once it streams into a shared receive
/// queue.
const FIRST_WINDOW: u32 = 8;
const STREAM_WINDOW: u32 = 64;
const SIGNAL_EVERY: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// Exchanging queue-pair numbers.
    Wiring,
    /// A caller that can receive, and waits to hear that the listener can.
    Answered,
    Open,
    Draining,
    /// Waiting for the device to let go.
    Ending,
}

struct Peer {
    backlog: VecDeque<Item>,
    credits: Credits,
    /// Who called, until the sink has been told.
    caller: Option<Box<Caller>>,
    /// Why it is ending, unless its owner closed it.
    failure: Option<Error>,
    queue: Option<Id>,
    control: Option<Conn>,
    /// The connection, as the peer knows it.
    remote: u64,
    to: Destination,
    max_transfer: u32,
    /// Sends and puts that were told to wait for [`Sink::sent`], and have since been posted.
    sent: u32,
    /// It holds only for the `round` beside it.
    burst: Burst,
    round: u32,
    state: State,
    /// The devices at both ends take a write of no bytes.
    has_empty_writes: bool,
    /// The sink has been told that it can be used.
    was_opened: bool,
    /// Its owner has closed it.
    is_closed: bool,
    is_dirty: bool,
    is_in_line: bool,
    is_stalled: bool,
}

enum Item {
    /// Messages, of which `deferred` were answered [`Sent::Posted`].
    Packet {
        buffer: Buffer,
        len: usize,
        deferred: u32,
    },
    Puts(Run),
    Gets(Run),
    Access(Access),
    /// An empty packet. Once it completes, the peer has all that went before.
    Farewell,
    /// An empty write. Once it completes, so have the silent puts before it.
    Report,
}

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Get,
    /// A part of a get that is copied through buffers, but not its last.
    GetPiece,
    /// A get that a `Check` follows, and ends.
    PledgedGet(Pledged),
    Check(Pledged),
    Put,
    Add(u64),
    CompareSwap {
        expected: u64,
        new: u64,
    },
}

/// A get, put or atomic.
struct Access {
    operation: Operation,
    /// Never written for a put.
    local: SpanMut<'static>,
    far: Far,
    token: u64,
    /// One that is short, or cannot be registered, has none: it is copied through buffers.
    pin: Option<Pin>,
}

struct Exposed {
    peer: Id,
    pin: Pin,
    key: pledging::Key,
}

enum Finished {
    /// A listener's queue pair, to be offered.
    Made(Id, Result<Queue>),
    /// A caller's queue pair, connected to the offer.
    MadeAndJoined(Id, Result<Queue>),
    Joined(Id, Result<()>),
    Halted(Id),
    /// More shared receives.
    Receives(Result<Chunk>),
    /// A peer's queue pair is destroyed, or its initiator revived.
    Released(Id, teardown::Remains),
}

/// What `dc` has in place of a queue pair for each peer.
struct Dynamic {
    target: PairHandle,
    key: u64,
    initiators: Initiators<Id, Id>,
    pledging: Pledging,
}

pub struct Connected {
    /// These two are first, so that queue pairs are gone before their routes and buffers are.
    queues: Slab<Queue>,
    dynamic: Option<Dynamic>,
    inbox: Inbox,
    shared_receives: Option<Receives>,
    peers: Slab<Peer>,
    exposures: Slab<Exposed>,
    buffers: Pool,
    berth: Berth,
    control: control::Control,
    /// Peers that the next `tend` must look at.
    dirty: Vec<Id>,
    /// Peers that wait for a buffer, a registration, or room in the completion queue.
    stalled: Vec<Id>,
    draining: Vec<Id>,
    /// Peers whose queue pairs are halted, and until when to wait for their flush.
    halted: Vec<(Id, Instant)>,
    next_wake: Instant,
    /// Empty backlogs, so that an idle peer holds no memory and a busy one allocates none.
    spare_backlogs: Vec<VecDeque<Item>>,
    chain: chain::Chain,
    /// How many more requests the completion queue could take, were all to fail at once.
    budget: usize,
    /// At or under this, the budget runs low.
    low_budget: usize,
    /// The last of the budget, which is given out one request at a time. Peers that have stopped
    /// answering would otherwise hold all of it.
    reserve: usize,
    depth: usize,
    /// At least one request in this many has a completion.
    signal_every: usize,
    /// The packets that all peers together may have under way, with their farewells.
    promised: usize,
    /// How many peers have gone. Each may have taken a receive that the device did not give back.
    departed: usize,
    /// Counts the calls of progress and of flush, each of which ends every burst.
    round: u32,
    /// The last poll found nothing, or the end of all that was under way on a queue.
    is_quiet: bool,
    jobs: Jobs<Finished>,
    broken: Option<Error>,
    tally: Tally,
    options: Options,
    generation: Generation,
    memory: Arc<Memory>,
    device: Arc<dyn Device>,
    services: Arc<Services>,
}

impl Connected {
    /// Opens `dc` if there are to be `initiators`, and otherwise `rc`.
    pub fn open(
        device: &Arc<dyn Device>,
        memory: &Arc<Memory>,
        services: &Arc<Services>,
        options: Options,
        initiators: usize,
    ) -> Result<Self> {
        let port = device.port();
        let wanted =
            options.receive_queue(STREAM_WINDOW as usize, [SHARED_RECEIVES, MAX_SHARED_RECEIVES]);
        let shared = port.max_shared_receives.min(wanted).min(port.max_completions / 4);
        // A device adds an entry to the completion queue, and rounds it up to a power of two.
        let entries =
            port.max_completions.min(if (1..=1024).contains(&shared) { 4095 } else { 8191 });
        let (depth, budget) = (port.max_work.min(128), entries - shared);
        let station = StationHandle::new(&**device, shared + budget, shared)?;
        let mut shared_receives = None;
        if shared > 0 {
            let receives = shared_receives.insert(Receives::idle(&**device, PACKET, shared)?);
            // SAFETY: the buffers are read only once their receives have completed.
            receives.refill(1, |receives| unsafe { station.post_receives(receives) })?;
        }
        let (mut queues, mut dynamic) = (Slab::default(), None);
        if initiators > 0 {
            let key = ucs::random()?;
            let target = station.queue_pair(Role::Target { key }, 0, 0)?;
            let initiator = |_| {
                let pair = station.queue_pair(Role::Initiator, depth, 0)?;
                Ok(queue::adopt(&mut queues, Queue::new(pair, None)))
            };
            let initiators =
                Initiators::new((0..initiators).map(initiator).collect::<Result<_>>()?);
            dynamic =
                Some(Dynamic { target, key, initiators, pledging: Pledging::new(&**device)? });
        }
        let (buffers, berth) =
            Pool::with_spare(device, services, PACKET, [while_idle(PACKET, 128), 128])?;
        Ok(Self {
            queues,
            dynamic,
            shared_receives,
            peers: Slab::default(),
            exposures: Slab::default(),
            buffers,
            berth: Berth::new(berth),
            control: control::Control::new(Datagrams::open(
                device,
                services,
                options,
                Purpose::Control,
            )?),
            dirty: Vec::new(),
            stalled: Vec::new(),
            draining: Vec::new(),
            halted: Vec::new(),
            next_wake: Instant::now(),
            spare_backlogs: Vec::new(),
            chain: chain::Chain::default(),
            budget,
            low_budget: budget / 2,
            reserve: budget / 4,
            depth,
            signal_every: SIGNAL_EVERY.min(depth / 2),
            promised: 0,
            departed: 0,
            round: 0,
            is_quiet: false,
            jobs: Jobs::new(services),
            broken: None,
            tally: Tally::default(),
            options,
            generation: Generation::current(),
            memory: memory.clone(),
            device: device.clone(),
            services: services.clone(),
            inbox: Inbox::new(station, shared + budget, services)?,
        })
    }

    fn open_peer(&mut self, conn: Conn) -> Result<Id> {
        Ok(open(&mut self.peers, conn).ok_or_else(not_open)?.0)
    }

    #[inline(never)]
    fn do_chores(&mut self, sink: &mut dyn Sink) -> usize {
        let mut work = self.control.progress();
        if self.control.has_business() {
            // A close halts its queue pair, and ionic then discards what has not been polled.
            if self.control.has_heard_a_close() {
                work += self.drain(sink);
            }
            work += self.attend_to_control(sink);
        }
        if !self.dirty.is_empty() {
            work += self.tend(sink);
        }
        work
    }

    fn mark_dirty(&mut self, id: Id) {
        if let Some(peer) = self.peers.get_mut(id) {
            peer.mark_dirty(id, &mut self.dirty);
        }
    }
}

fn conn(id: Id) -> Conn {
    Conn(id.index() as u32)
}

/// The peer of a connection that is open.
#[inline(always)]
fn open(peers: &mut Slab<Peer>, conn: Conn) -> Option<(Id, &mut Peer)> {
    peers.entry_at(conn.0 as usize).filter(|(_, peer)| peer.state == State::Open)
}

#[cold]
fn not_open() -> Error {
    error!(Disconnected, "the connection is not open")
}

impl Transport for Connected {
    fn capabilities(&self) -> Capabilities {
        let get = match self.options.max_cached {
            0 => Cost { fixed: 40_000.0, per_byte: 0.13 },
            _ => Cost { fixed: 3000.0, per_byte: 0.08 },
        };
        Capabilities {
            max_message: MIN_MESSAGE,
            max_divisible: MIN_MESSAGE,
            send: Cost { fixed: 1100.0, per_byte: 0.18 },
            get: Some(get),
            always_poll: false,
        }
    }

    fn contact(&self, room: usize) -> Option<Vec<u8>> {
        self.control.link.contact(room)
    }

    fn connect(&mut self, target: Target<'_>) -> Result<Conn> {
        if let Some(why) = &self.broken {
            return Err(why.clone());
        }
        let control = self.control.link.connect(target)?;
        Ok(conn(self.admit(control, None)))
    }

    #[inline]
    fn send(&mut self, conn: Conn, message: &Message<'_>) -> Sent {
        if self.send_alone(conn, message) {
            return Sent::Done;
        }
        self.enqueue(conn, message)
    }

    fn send_now(&mut self, conn: Conn, kind: u8, word: u64, payload: Span<'_>) -> bool {
        self.send_alone(conn, &Message::new(kind, word, &[], payload))
    }

    fn append(&mut self, conn: Conn, kind: u8, word: u64, payload: Span<'_>) -> bool {
        self.join_packet(conn, &Message::new(kind, word, &[], payload))
    }

    fn flush(&mut self) {
        (0..self.dirty.len()).for_each(|index| self.pump(self.dirty[index]));
        self.round = self.round.wrapping_add(1);
    }

    fn close(&mut self, conn: Conn, ending: Ending) {
        if let Some(id) = self.peers.id_at(conn.0 as usize) {
            self.begin_closing(id, ending);
        }
    }

    #[inline]
    fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        self.inbox.note_progress();
        self.round = self.round.wrapping_add(1);
        let work = if self.is_quiet { self.poll_one(sink) } else { self.poll(sink) };
        match self.control.is_due() || !self.dirty.is_empty() {
            true => work + self.do_chores(sink),
            false => work,
        }
    }

    fn service(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.memory.tidy(now, &self.services);
        self.inbox.listen_again();
        self.take_alerts();
        let finished = self.jobs.take_finished();
        let mut work = finished.len() + usize::from(self.control.serve() | self.buffers.restock());
        // This also delivers all that came over the queue pairs that have been halted.
        work += self.drain(sink);
        finished.into_iter().for_each(|finished| self.take_result(finished, sink));
        work += self.release_flushed(sink);
        if !self.peers.is_empty() {
            self.order_buffers();
        }
        self.wake_drain_targets();
        self.unstall();
        work += self.attend_to_control(sink) + self.tend(sink);
        if work > 0 {
            self.inbox.wake_owner();
        }
    }

    fn arm(&mut self) {
        self.inbox.arm();
        self.control.link.arm();
        self.control.hurry();
    }

    unsafe fn expose(&mut self, conn: Conn, source: Span<'static>) -> Result<Exposure> {
        let peer = self.open_peer(conn)?;
        let pin = self.memory.pin(source, Rights::Source, &self.services);
        Ok(Exposure(self.exposures.insert(Exposed { peer, pin, key: [0; _] }).0))
    }

    fn exposure_key(&mut self, _conn: Conn, exposure: Exposure) -> Poll<Result<&[u8]>> {
        let Some(Exposed { peer, pin, key }) = self.exposures.get_mut(Id(exposure.0)) else {
            return Poll::Ready(Err(not_open()));
        };
        let pledging = self.dynamic.as_ref().map(|dynamic| &dynamic.pledging);
        pin.region().map_ok(|region| pledging::write_key(key, region, conn(*peer), pledging))
    }

    fn conceal(&mut self, _conn: Conn, exposure: Exposure) {
        if let Some(exposed) = self.exposures.remove(Id(exposure.0)) {
            unpin(exposed.pin, &self.services);
        }
    }

    unsafe fn get(
        &mut self,
        conn: Conn,
        target: SpanMut<'static>,
        from: Remote<'_>,
        token: u64,
    ) -> Result<()> {
        if from.key.len() > pledging::REGION_KEY {
            return self.get_pledged(conn, target, from, token);
        }
        let far = posting::far(from).ok_or_else(posting::damaged_key)?;
        let access = || Access { operation: Operation::Get, local: target, far, token, pin: None };
        // SAFETY: the caller's promise.
        if self.access_alone(conn, &access())
            || unsafe { self.get_in_run(conn, target, far, token) }
        {
            return Ok(());
        }
        self.enqueue_access(conn, access())
    }

    unsafe fn put(
        &mut self,
        conn: Conn,
        source: Span<'static>,
        to: Remote<'_>,
        token: u64,
    ) -> Result<()> {
        // SAFETY: a put only reads its span.
        let source = unsafe { SpanMut::new(source.as_ptr().cast_mut(), source.len()) };
        self.access(conn, Operation::Put, source, to, token)
    }

    fn put_now(&mut self, conn: Conn, source: Span<'_>, to: Remote<'_>, wants_report: bool) -> Put {
        let Some(far) = posting::far(to) else { return Put::Declined };
        match self.put_alone(conn, source, far, wants_report) {
            Put::Declined => self.put_otherwise(conn, source, far, wants_report),
            put => put,
        }
    }

    fn report_puts(&mut self, conn: Conn) {
        if let Ok(id) = self.open_peer(conn) {
            self.push(id, Item::Report);
            self.pump(id);
        }
    }

    fn atomic(&mut self, conn: Conn, op: AtomicOp, at: Remote<'_>, token: u64) -> Result<()> {
        let operation = match op {
            _ if !self.device.port().atomics => {
                bail!(Unsupported, "{} has no atomics", self.device.port().name)
            }
            _ if !at.address.is_multiple_of(8) => {
                bail!(InvalidInput, "the address of an atomic must be a multiple of 8")
            }
            AtomicOp::Add(addend) => Operation::Add(addend),
            AtomicOp::CompareSwap { expected, new } => Operation::CompareSwap { expected, new },
            _ => bail!(Unsupported, "an RDMA device can only add, and compare and swap"),
        };
        self.access(conn, operation, SpanMut::EMPTY, at, token)
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // A job may share a queue pair, and keep it beyond the user's buffers.
            let busy = self.queues.iter().filter(|(_, queue)| queue.under_way() > 0);
            busy.for_each(|(_, queue)| queue.pair.halt());
            self.inbox.leave(&self.services);
            if self.options.stats {
                self.tally.print(if self.dynamic.is_some() { "dc" } else { "rc" });
            }
        }
    }
}
