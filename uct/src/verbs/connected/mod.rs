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
mod paths;
mod pledging;
mod posting;
mod queue;
mod run;
mod stripes;
mod teardown;
mod transport;

use super::Options;
use super::buffers::{Buffer, Chunk, Pool, Receives, while_idle};
use super::device::{Destination, Device, Far, Role, Route};
use super::handles::{PairHandle, StationHandle};
use super::inbox::{Inbox, Tally};
use super::jobs::Jobs;
use super::memory::{Memory, Pin};
use super::record::{self, Burst};
use super::ud::{Datagrams, Purpose};
use crate::coalescing::Coalescing;
use crate::{Caller, Conn, MIN_MESSAGE, Services, Sink};
use berth::Berth;
use credits::Credits;
use initiators::Initiators;
use paths::Paths;
use pledging::{Pledged, Pledging};
use queue::Queue;
use run::Run;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;
use ucs::fork::Generation;
use ucs::slab::{Id, Slab};
use ucs::{Error, Result, SpanMut, error};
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
    paths: Option<Box<Paths>>,
    control: Option<Conn>,
    /// The connection, as the peer knows it.
    remote: u64,
    to: Destination,
    /// Keeps the handle in `to` valid.
    route: Option<Arc<Route>>,
    max_transfer: u32,
    mtu: u16,
    max_reads: u8,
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
    PathsMade(Id, Result<Vec<PairHandle>>),
    PathsJoined(Id, Result<()>),
    /// With the room in the completion queue that it had taken.
    PathDestroyed(Id, usize),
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
    coalescing: Coalescing,
    /// Counts the calls of progress, each of which ends every burst.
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
        let station = StationHandle::new(&**device, entries, shared)?;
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
            coalescing: options.coalescing,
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
            inbox: Inbox::new(station, entries, services)?,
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
