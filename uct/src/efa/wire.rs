//! The packets. Numbers are little-endian.
//!
//! ```text
//! caller                          listener
//!   CALL      its name         ->
//!                              <-  GREETING  version, worker
//!   KEY       key, who calls   ->
//!                              <-  WELCOME
//!   messages                  <->  messages
//!   FINISH                     ->
//!                              <-  RESET
//! ```

use crate::neighbours::Process;
use crate::pledge::Pledge;
use ucs::Span;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Starts every packet. With 8 bytes of payload it fits the 32 that EFA sends inline.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    /// The receiver's [`Token`] for the connection. Zero in a call.
    pub to: U64,
    /// A message's word. In the transport's own packets, the sender's token.
    pub word: U64,
    /// This packet's place in the order, or for an unordered kind that of the next to be sent.
    pub sequence: U16,
    /// The sequence number that the sender expects next.
    pub ack: U16,
    pub kind: u8,
    /// Non-zero if the next packet continues the message.
    pub more: u8,
}

pub const HEADER: usize = size_of::<Header>();

/// The transport's own kinds. Those below them are messages.
pub mod kind {
    pub const CALL: u8 = 128;
    pub const GREETING: u8 = 129;
    pub const KEY: u8 = 130;
    pub const WELCOME: u8 = 131;
    /// Nothing follows. Answered by a reset.
    pub const FINISH: u8 = 132;
    /// Carries only its header's numbers.
    pub const ACK: u8 = 133;
    /// An ack that asks for one in return.
    pub const PROBE: u8 = 134;
    /// The sender has forgotten the connection.
    pub const RESET: u8 = 135;

    /// Whether it takes a place in the order.
    pub fn is_ordered(kind: u8) -> bool {
        kind < CALL || matches!(kind, WELCOME | FINISH)
    }
}

/// The body of a greeting.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Greeting {
    pub version: u8,
    pub worker: U64,
}

/// The body of a key.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Key {
    pub key: U64,
    pub worker: U64,
    pub pairing: U64,
    pub host: U64,
    pub process: [u8; Process::LEN],
}

/// Copies a `T` from the start of `bytes`, if they are long enough.
#[inline]
pub fn read<T: FromBytes + IntoBytes>(bytes: Span<'_>) -> Option<T> {
    let mut value = T::new_zeroed();
    (bytes.copy_to(value.as_mut_bytes().into()) == size_of::<T>()).then_some(value)
}

/// Names one end of a connection: an index, and 40 random bits.
///
/// A new process may get a dead one's queue-pair number, and with it the packets that were meant
/// for the dead one. They match no token, and are dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub u64);

impl Token {
    pub const NONE: Self = Self(0);
    pub const MAX_INDEX: usize = (1 << 24) - 1;

    pub fn new(index: usize, random: u64) -> Self {
        Self(random.max(1 << 24) & !(Self::MAX_INDEX as u64) | index as u64)
    }

    pub fn index(self) -> usize {
        self.0 as usize & Self::MAX_INDEX
    }
}

/// A name without its trailing zeros, which are a quarter of EFA's and half of an IPv4 one.
pub fn trim(name: &[u8]) -> &[u8] {
    &name[..name.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}

/// What follows the region's key in an exposure's: a count's place, and its pledge.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Pledged {
    pub offset: U64,
    pub key: U64,
    pub pledge: Pledge,
}
