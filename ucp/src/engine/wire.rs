//! The messages between two endpoints. `docs/wire-format.md` describes the conversation.

use ucs::{Error, ErrorKind, Result, Span, error};
use uct::{AtomicOp, MAX_EXPOSURE_KEY};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Each message's kind, with what its word holds.
pub mod kind {
    /// The tag.
    pub const TAG: u8 = 0;
    /// The tag. The body starts with the sender's id, for a [`REPLY`] on matching.
    pub const TAG_SYNC: u8 = 1;
    /// The tag. The body is the length, and the payload follows as [`DATA`].
    pub const TAG_START: u8 = 2;
    /// The tag. The body is an [`Offer`](super::Offer).
    pub const TAG_OFFER: u8 = 3;
    /// An [`Envelope`](super::Envelope). It and the next two mirror the tags', with the user's header.
    pub const ACTIVE: u8 = 4;
    pub const ACTIVE_START: u8 = 5;
    pub const ACTIVE_OFFER: u8 = 6;
    /// Nothing.
    pub const STREAM: u8 = 7;
    /// The region. The body is an [`Extent`](super::Extent), and for a put the first bytes.
    pub const PUT: u8 = 8;
    pub const GET: u8 = 9;
    /// The region. The body is an [`Atomic`](super::Atomic).
    pub const ATOMIC: u8 = 10;
    /// An id to reply to.
    pub const FLUSH: u8 = 11;
    /// The receiver's id, or zero for the rest of the last message.
    pub const DATA: u8 = 12;
    /// The id of an offer. The body is a [`Pull`](super::Pull).
    pub const PULL: u8 = 13;
    /// The id that it answers. The body is empty, or an atomic's old value.
    pub const REPLY: u8 = 14;
    /// The id that it answers, or zero for a write that had none. The body is an error.
    pub const REFUSAL: u8 = 15;
    /// The id of an offer or a synchronous send to withdraw.
    pub const CANCEL: u8 = 16;
    /// The credit returned.
    pub const CREDIT: u8 = 17;
    /// Nothing. This connection is the endpoints' lane.
    pub const LANE: u8 = 18;
    /// Nothing. The sender will start no more operations, and all of its own have ended.
    pub const DONE: u8 = 19;
    /// Whether stream bytes were dropped. The sender's worker is ending in good order.
    pub const GOODBYE: u8 = 20;
    /// Nothing. The sender's endpoint of this pair is gone, so no stream will come.
    pub const UNPAIRED: u8 = 21;
    /// Nothing. The stream has ended, though [`DONE`] must wait for the peer to take a message.
    pub const STREAM_END: u8 = 22;
    /// Nothing. Like [`UNPAIRED`], but that endpoint may have failed.
    pub const ABORTED: u8 = 23;
    /// Like [`DATA`], but not divisible. It ends between two elements of the sender's datatype.
    pub const PIECE: u8 = 24;
}

/// The longest header of an active message.
pub const MAX_ACTIVE_HEADER: usize = 8192;

/// The word of an active message.
#[derive(Clone, Copy)]
pub struct Envelope {
    /// Which handler it is for.
    pub id: u16,
    /// The sender's, which mean nothing to the protocols.
    pub flags: u16,
    /// How many bytes of the body are the header.
    pub header_len: usize,
}

impl Envelope {
    #[inline(always)]
    pub(crate) fn word(self) -> u64 {
        u64::from(self.id) | u64::from(self.flags) << 16 | (self.header_len as u64) << 32
    }

    #[inline(always)]
    pub(crate) fn from_word(word: u64) -> Self {
        Self { id: word as u16, flags: (word >> 16) as u16, header_len: (word >> 32) as usize }
    }
}

/// A message whose payload stays with its sender until it is wanted.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offer {
    pub id: U64,
    pub len: U64,
    /// Zero if the payload cannot be read with `get`.
    pub address: U64,
    pub key_len: u8,
    pub key: [u8; MAX_EXPOSURE_KEY],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Pull {
    pub id: U64,
    pub len: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Extent {
    /// Zero for a put that wants no reply.
    pub id: U64,
    pub address: U64,
    pub len: U64,
}

impl Extent {
    #[inline(always)]
    pub fn new(id: u64, address: u64, len: usize) -> Self {
        Self { id: id.into(), address: address.into(), len: (len as u64).into() }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Atomic {
    /// Zero if the old value is not wanted.
    pub id: U64,
    pub address: U64,
    operand: U64,
    expected: U64,
    code: u8,
    pub width: u8,
}

impl Atomic {
    pub fn new(id: u64, address: u64, op: AtomicOp, width: usize) -> Self {
        let (code, operand, expected) = match op {
            AtomicOp::Add(operand) => (0, operand, 0),
            AtomicOp::And(operand) => (1, operand, 0),
            AtomicOp::Or(operand) => (2, operand, 0),
            AtomicOp::Xor(operand) => (3, operand, 0),
            AtomicOp::Swap(operand) => (4, operand, 0),
            AtomicOp::CompareSwap { expected, new } => (5, new, expected),
        };
        let [id, address, operand, expected] = [id, address, operand, expected].map(U64::new);
        Self { id, address, operand, expected, code, width: width as u8 }
    }

    pub fn op(&self) -> Result<AtomicOp> {
        let operand = self.operand.get();
        Ok(match self.code {
            0 => AtomicOp::Add(operand),
            1 => AtomicOp::And(operand),
            2 => AtomicOp::Or(operand),
            3 => AtomicOp::Xor(operand),
            4 => AtomicOp::Swap(operand),
            5 => AtomicOp::CompareSwap { expected: self.expected.get(), new: operand },
            _ => return Err(malformed()),
        })
    }
}

/// Copies a header out of `body`, once, and returns it with the rest.
#[inline(always)]
pub fn split<T: FromBytes + IntoBytes>(body: Span<'_>) -> Result<(T, Span<'_>)> {
    let mut header = T::new_zeroed();
    if body.copy_to(header.as_mut_bytes().into()) < size_of::<T>() {
        return Err(malformed());
    }
    Ok((header, body.skip(size_of::<T>())))
}

#[cold]
pub fn malformed() -> Error {
    error!(Protocol, "the peer sent a malformed message")
}

/// The errors that a peer can refuse an operation with, by their code.
const REFUSALS: [ErrorKind; 7] = [
    ErrorKind::InvalidInput,
    ErrorKind::Cancelled,
    ErrorKind::InvalidKey,
    ErrorKind::OutOfRange,
    ErrorKind::AccessDenied,
    ErrorKind::Unsupported,
    ErrorKind::Rejected,
];

pub fn encode_refusal(error: &Error) -> Vec<u8> {
    let code = REFUSALS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
    [&[code as u8], error.to_string().as_bytes()].concat()
}

pub fn decode_refusal(body: Span<'_>) -> Result<Error> {
    let (code, text) = split::<u8>(body)?;
    let kind = *REFUSALS.get(usize::from(code)).ok_or_else(malformed)?;
    let text = String::from_utf8_lossy(&text.take(512).to_vec()).replace(char::is_control, " ");
    Ok(Error::new(kind, text))
}
