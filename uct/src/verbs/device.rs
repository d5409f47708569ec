//! What the transports need of an RDMA device: the verbs, reduced to those in use.

use super::handles::{PairHandle, StationHandle};
use std::any::Any;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use ucs::{Error, Result, Span, error};

/// The bytes that a device writes ahead of each datagram.
pub const ROUTING_HEADER: usize = 40;

/// Where a port is on its fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// Zero on Ethernet.
    pub lid: u16,
    /// Absent where the LID is enough.
    pub gid: Option<[u8; 16]>,
}

/// A port and its limits.
#[derive(Clone, Debug)]
pub struct Port {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub address: Address,
    pub mtu: u16,
    /// The longest read or write.
    pub max_transfer: u32,
    /// How many reads and atomics a queue pair may have under way.
    pub max_reads: u8,
    /// The most work requests in a queue.
    pub max_work: usize,
    pub max_completions: usize,
    /// Zero if the device has no shared receive queues.
    pub max_shared_receives: usize,
    pub atomics: bool,
    /// Whether it is known to take a write of no bytes, as some devices do not.
    pub empty_writes: bool,
    /// How many queue pairs it takes to read at the port's full speed.
    pub paths: u8,
    /// Where buffers belong.
    pub numa_node: Option<u32>,
}

impl Port {
    /// For `ferrule info`.
    pub fn details(&self) -> Vec<String> {
        let Self { mtu, max_transfer, max_reads, max_work, max_shared_receives, .. } = self;
        let mut lines = vec![
            match (self.address.lid, self.address.gid.map(std::net::Ipv6Addr::from)) {
                (0, Some(gid)) => format!("RoCE, GID {gid}, MTU {mtu}"),
                (lid, _) => format!("InfiniBand, LID {lid}, MTU {mtu}"),
            },
            format!("reads and writes of {max_transfer} B, {max_reads} reads at once"),
            format!("{max_work} work requests a queue, {max_shared_receives} shared receives"),
            format!("the device has {}atomics", if self.atomics { "" } else { "no " }),
        ];
        lines.extend(self.numa_node.map(|node| format!("buffers on NUMA node {node}")));
        lines
    }
}

/// What may be done to registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// This device and peers may read it.
    Source,
    /// This device may read and write it.
    Local,
    /// Peers may read and write it too.
    Shared,
}

/// Registered memory. Dropping it is slow.
pub struct Region {
    pub local_key: u32,
    pub remote_key: u32,
    pub _owner: Box<dyn Any + Send + Sync>,
}

/// An address handle.
pub struct Route {
    pub address: Address,
    pub handle: usize,
    pub _owner: Box<dyn Any + Send + Sync>,
}

/// Registered bytes of this process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Segment {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// Registered bytes of a peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Far {
    pub address: u64,
    pub key: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    Send,
    Write(Far),
    Read(Far),
    /// It begins only when the reads before it have ended.
    FencedRead(Far),
    Add(Far, u64),
    CompareSwap {
        at: Far,
        expected: u64,
        new: u64,
    },
}

/// Where work goes, for a queue pair that is not connected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Destination {
    /// A [`Route::handle`].
    pub route: usize,
    pub queue: u32,
    /// A DC target's access key.
    pub key: u64,
}

/// A request for the send queue.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub id: u64,
    pub verb: Verb,
    pub local: Segment,
    pub to: Destination,
    /// The bytes are copied as it is posted, and need no key.
    pub inline: bool,
    /// It has a completion even if it succeeds, which also stands for all before it.
    pub signalled: bool,
    /// It wakes a receiver that listens for [`Notify::Solicited`].
    pub solicited: bool,
}

impl Work {
    /// A request that has a completion, for a connected queue pair.
    #[inline(always)]
    pub fn new(id: u64, verb: Verb, local: Segment) -> Self {
        let to = Destination::default();
        Self { id, verb, local, to, inline: false, signalled: true, solicited: false }
    }
}

/// A request for a receive queue.
#[derive(Clone, Copy, Debug)]
pub struct Receive {
    pub id: u64,
    pub into: Segment,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Status {
    #[default]
    Done,
    /// The queue pair had failed already.
    Flushed,
    Unanswered,
    Denied,
    /// Another status, by the device's number.
    #[cfg(feature = "verbs")]
    Other(u32),
}

impl Status {
    pub fn error(self) -> Error {
        match self {
            Self::Unanswered => error!(Disconnected, "the peer's RDMA device does not answer"),
            Self::Denied => {
                error!(InvalidKey, "the peer's RDMA device refused an access; was it unmapped?")
            }
            #[cfg(feature = "verbs")]
            Self::Other(status) => error!(Io, "an RDMA request failed with ibv_wc_status {status}"),
            Self::Done | Self::Flushed => error!(Disconnected, "the queue pair has failed"),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Completion {
    pub id: u64,
    pub status: Status,
    /// How much was received.
    pub len: u32,
}

/// What a device tells besides completions. Queue pairs go by their numbers.
#[derive(Clone, Debug)]
pub enum Alert {
    PairFailed(u32, Error),
    StationFailed(Error),
    /// A halted queue pair has put its last shared receive in the completion queue.
    PairFlushed(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notify {
    /// Of solicited receives and of errors.
    Solicited,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Datagram,
    Connected,
    /// Sends to any DC target, and receives nothing.
    Initiator,
    /// Receives from any DC initiator that knows `key`, and sends nothing.
    Target {
        key: u64,
    },
}

/// The other end of a connected queue pair, and what both ends can do.
#[derive(Clone, Copy, Debug)]
pub struct Partner {
    pub address: Address,
    pub queue: u32,
    pub mtu: u16,
    pub max_reads: u8,
    /// The first packet number in both directions.
    pub sequence: u32,
    /// Zero leaves it to the device.
    pub flow_label: u32,
}

/// One port of a device. Every method but `port` is slow.
pub trait Device: Send + Sync {
    fn port(&self) -> &Port;

    /// The region pins the pages that are at `bytes` now.
    fn register(&self, bytes: Range<usize>, rights: Rights) -> Result<Region>;

    fn route(&self, to: Address) -> Result<Route>;

    /// With no `shared_receives`, each queue pair has a receive queue of its own.
    fn station(&self, completions: usize, shared_receives: usize) -> Result<StationHandle>;
}

/// A completion queue with its channel, and perhaps a shared receive queue.
pub trait Station: Send + Sync {
    /// Slow. Only a [`Role::Connected`] one needs [`QueuePair::connect`] before use. With no
    /// `receives` of its own, it takes shared ones.
    fn queue_pair(self: Arc<Self>, role: Role, sends: usize, receives: usize)
    -> Result<PairHandle>;

    /// # Safety
    /// The device may write each segment until its completion, or until its region is dropped.
    unsafe fn post_receives(&self, receives: &[Receive]) -> Result<()>;

    /// Fills the start of `completions`, and returns how many there were.
    fn poll(&self, completions: &mut [Completion; BATCH]) -> usize;

    /// The next completion, without a look for a second.
    fn poll_one(&self) -> Option<Completion>;

    /// Asks for one event on [`events`](Self::events), at the next such completion.
    fn notify(&self, of: Notify);

    fn events(&self) -> BorrowedFd<'_>;

    /// Consumes the events, and says whether there were any.
    fn take_events(&self) -> bool;

    /// Readable when [`take_alerts`](Self::take_alerts) should be called.
    fn alerts(&self) -> BorrowedFd<'_>;

    /// May include the alerts of other stations' queue pairs.
    fn take_alerts(&self) -> Vec<Alert>;
}

/// The most requests in a post, and completions in a poll.
pub const BATCH: usize = 32;
/// The most queue pairs that share a peer's long reads.
pub const MAX_PATHS: usize = 8;
/// No queue pair is asked to send more than this inline.
pub const MAX_INLINE: usize = 192;

/// Dropping one is slow.
pub trait QueuePair: Send + Sync {
    fn number(&self) -> u32;

    fn max_inline(&self) -> usize;

    /// Slow.
    fn connect(&self, partner: Partner) -> Result<()>;

    /// Posts up to [`BATCH`] requests with one doorbell.
    ///
    /// # Safety
    /// The device may use each segment and route until the request completes, or the queue pair
    /// is halted.
    unsafe fn post(&self, work: &[Work]) -> Result<()>;

    /// Posts one send to a connected queue pair's partner.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    unsafe fn send(&self, id: u64, from: Segment, signalled: bool) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.post(&[Work { signalled, ..Work::new(id, Verb::Send, from) }]) }
    }

    /// Posts one signalled read from there.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    unsafe fn read(&self, id: u64, into: Segment, from: Far) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.post(&[Work::new(id, Verb::Read(from), into)]) }
    }

    /// Posts one inline send there.
    fn send_inline(&self, id: u64, bytes: Span<'_>, signalled: bool) -> Result<()>;

    /// Posts one inline write there.
    fn write_inline(&self, id: u64, bytes: Span<'_>, to: Far, signalled: bool) -> Result<()>;

    /// Posts one send on a datagram queue pair.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    unsafe fn send_datagram(&self, work: &Work) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.post(std::slice::from_ref(work)) }
    }

    /// # Safety
    /// As for [`Station::post_receives`].
    unsafe fn post_receives(&self, receives: &[Receive]) -> Result<()>;

    /// Stops it and flushes its requests. Slow.
    fn halt(&self);

    /// Makes a halted datagram queue pair or initiator as good as new, under the same number. Slow.
    fn revive(&self) -> Result<()>;
}

/// Makes a call that seeks a route. That ends before the kernel asks the neighbour again, so one
/// lost packet makes it time out.
pub(super) fn with_lookups<T>(mut seek: impl FnMut() -> Result<T>) -> Result<T> {
    const LOOKUPS: usize = 3;
    (1..LOOKUPS).fold(seek(), |found, _| match found {
        Err(why) if why.kind() == ucs::ErrorKind::TimedOut => seek(),
        found => found,
    })
}
