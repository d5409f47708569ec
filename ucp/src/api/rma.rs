//! Put, get and atomics.

use super::lending::Start;
use super::request::Conclude;
use crate::raw::{Action, Buffer, Id};
use crate::{
    Buf, BufMut, Endpoint, Failed, Received, RemoteKey, Request, Result, Sending, Threading,
};
use uct::AtomicOp;

/// `u32` or `u64`.
pub trait Word: sealed::Word + Copy {}

impl Word for u32 {}
impl Word for u64 {}

mod sealed {
    pub trait Word {
        fn truncate(word: u64) -> Self;
        fn widen(self) -> u64;
    }

    impl Word for u32 {
        fn truncate(word: u64) -> Self {
            word as u32
        }

        fn widen(self) -> u64 {
            self.into()
        }
    }

    impl Word for u64 {
        fn truncate(word: u64) -> Self {
            word
        }

        fn widen(self) -> u64 {
            self
        }
    }
}

/// A change to an aligned word of a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<W> {
    /// Wrapping addition.
    Add(W),
    /// Bitwise and.
    And(W),
    /// Bitwise or.
    Or(W),
    /// Bitwise exclusive or.
    Xor(W),
    /// Replacement.
    Swap(W),
    /// Replacement, if the word has the expected value.
    CompareSwap {
        /// What the word must be.
        expected: W,
        /// What it then becomes.
        new: W,
    },
}

impl<W: Word> Atomic<W> {
    #[inline(always)]
    fn action(self, fetch: bool) -> Action {
        let op = match self {
            Self::Add(operand) => AtomicOp::Add(operand.widen()),
            Self::And(operand) => AtomicOp::And(operand.widen()),
            Self::Or(operand) => AtomicOp::Or(operand.widen()),
            Self::Xor(operand) => AtomicOp::Xor(operand.widen()),
            Self::Swap(operand) => AtomicOp::Swap(operand.widen()),
            Self::CompareSwap { expected, new } => {
                AtomicOp::CompareSwap { expected: expected.widen(), new: new.widen() }
            }
        };
        Action::Atomic { op, width: size_of::<W>(), fetch }
    }
}

pub(super) const PUT: Action = Action::Put { confirmed: true };
const POSTED_PUT: Action = Action::Put { confirmed: false };

#[inline(always)]
pub(super) fn access(endpoint: Id, action: Action, key: &RemoteKey, offset: usize) -> impl Start {
    let address = key.address().wrapping_add(offset as u64);
    move |raw, buffer| raw.access_pooled(endpoint, action, (key, address), buffer)
}

/// Each of these accesses the region of `key` from `offset` on, whatever its owner is doing.
/// One that is out of range or writes a read-only region fails alone, and changes nothing. So does
/// one with a stale key, unless an RDMA device serves it: that fails the endpoint, or, if the device
/// has given the key out again, reaches the new region at that address.
///
/// An atomic follows every earlier write, and keeps its order with every access to its word. For
/// more order, see [`fence`](crate::Worker::fence).
impl<M: Threading> Endpoint<M> {
    /// Writes `bytes`, and returns once they are there.
    #[inline]
    pub fn put(&self, key: &RemoteKey, offset: usize, bytes: &[u8]) -> Result<()> {
        self.worker().write_from(bytes, access(self.id, PUT, key, offset))
    }

    /// Starts a [`put`](Self::put).
    #[inline]
    pub fn start_put<B: Buf>(&self, key: &RemoteKey, offset: usize, buffer: B) -> Sending<B, M> {
        self.worker().start_writing(buffer, access(self.id, PUT, key, offset))
    }

    /// A put that asks for no answer: it completes once the bytes are on their way, and the next
    /// [`flush`](Self::flush) says whether they arrived.
    #[inline]
    pub fn post_put<B: Buf>(&self, key: &RemoteKey, offset: usize, buffer: B) -> Sending<B, M> {
        self.worker().start_writing(buffer, access(self.id, POSTED_PUT, key, offset))
    }

    /// Fills `buffer`.
    #[inline]
    pub fn get(&self, key: &RemoteKey, offset: usize, buffer: &mut [u8]) -> Result<()> {
        self.worker().read_into(buffer, access(self.id, Action::Get, key, offset)).map(drop)
    }

    /// Starts a [`get`](Self::get).
    #[inline]
    pub fn start_get<B: BufMut>(
        &self,
        key: &RemoteKey,
        offset: usize,
        buffer: B,
    ) -> Request<B, B, M> {
        self.worker().start_filling(buffer, access(self.id, Action::Get, key, offset))
    }

    /// Changes a word, and returns its old value.
    #[inline]
    pub fn atomic<W: Word>(&self, key: &RemoteKey, offset: usize, atomic: Atomic<W>) -> Result<W> {
        let start = access(self.id, atomic.action(true), key, offset);
        Ok(W::truncate(self.worker().block_on(|raw| start(raw, Buffer::EMPTY))?.word))
    }

    /// Starts an [`atomic`](Self::atomic).
    #[inline]
    pub fn start_atomic<W: Word>(
        &self,
        key: &RemoteKey,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Request<W, (), M> {
        let start = access(self.id, atomic.action(true), key, offset);
        let old_value =
            |(), old: Received, error| Failed::check((), old, error).map(|()| W::truncate(old.tag));
        Request::start(self.worker(), (), Conclude::By(old_value), |raw, ()| {
            start(raw, Buffer::EMPTY)
        })
    }

    /// An atomic that asks for no answer, like [`post_put`](Self::post_put).
    #[inline]
    pub fn post_atomic<W: Word>(
        &self,
        key: &RemoteKey,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Request<(), (), M> {
        let start = access(self.id, atomic.action(false), key, offset);
        Request::without_result(self.worker(), |raw| start(raw, Buffer::EMPTY))
    }
}
