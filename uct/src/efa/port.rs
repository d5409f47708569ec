//! What the transport asks of a reliable-datagram endpoint: no more than EFA's device gives.

use super::libfabric::Region;
use std::os::fd::BorrowedFd;
use ucs::{Error, Result, Span, SpanMut, slab::Id};

/// What an endpoint can do.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The longest packet.
    pub packet: usize,
    /// The longest packet that [`Port::inject`] takes.
    pub inject: usize,
    /// How many receives may be posted.
    pub receives: usize,
    /// The longest read or write.
    pub transfer: usize,
    /// Whether it reads a peer's memory.
    pub reads: bool,
    /// Whether it writes a peer's memory.
    pub writes: bool,
    /// Whether local buffers must be registered. That pins pages, and is slow.
    pub pins: bool,
    /// Whether an address may be [removed](Port::remove).
    pub forgets: bool,
}

/// An entry of the address vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address(pub u64);

/// Names an operation in its [`Completion`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tag {
    Receive(Id),
    Send(Id),
    Transfer(Id),
}

/// A place in a peer's memory, as the provider addresses it.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub offset: u64,
    pub key: u64,
}

/// What to do with a local buffer.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    Receive,
    Send(Address),
    Read(Address, Place),
    /// Completes when the bytes are in the peer's memory.
    Write(Address, Place),
}

/// An operation to post.
#[derive(Clone, Copy)]
pub struct Operation<'a> {
    pub action: Action,
    /// Written only by a receive or a read.
    pub buffer: SpanMut<'static>,
    /// Covers `buffer`, where [`Limits::pins`] demands it.
    pub region: Option<&'a Region>,
    pub tag: Tag,
    /// It is the only packet to its peer, or the only piece on its connection. So it may have room
    /// that is kept back.
    pub is_alone: bool,
}

/// Whether the provider took an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Offer {
    Taken,
    /// `-FI_EAGAIN`: poll, then offer it again.
    Busy,
}

/// The end of an operation. Completions come in any order.
#[derive(Debug)]
pub struct Completion {
    pub tag: Tag,
    /// For a receive, the length of the packet.
    pub result: Result<usize>,
}

/// A reliable, unordered endpoint.
pub trait Port: Send {
    fn limits(&self) -> Limits;

    /// What a peer passes to [`insert`](Self::insert).
    fn name(&self) -> &[u8];

    /// Adds a name, which is not trusted, to the address vector.
    fn insert(&mut self, name: &[u8]) -> Result<Address>;

    /// Removes an address that has no operation in flight.
    fn remove(&mut self, address: Address);

    /// Sends a short packet from any memory. It has no completion.
    fn inject(&mut self, to: Address, packet: Span<'_>) -> Result<Offer>;

    /// # Safety
    /// The buffer and its region must last until the completion, or until the port is dropped.
    unsafe fn post(&mut self, operation: Operation<'_>) -> Result<Offer>;

    /// Lets the provider work, and appends a bounded number of completions.
    fn poll(&mut self, completions: &mut Vec<Completion>);

    /// The next failure that belongs to no operation. They pile up until they are taken.
    fn take_trouble(&mut self) -> Option<Error>;

    /// The wait object, if there is one.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Says whether the next completion will make the descriptor ready.
    fn arm(&mut self) -> bool;
}
