//! The memory that an operation sends from or receives into.

use super::feeding::MAX_BUFFERED;
use super::parts::{Intake, Parts};
use super::pieces::Pieces;
use std::ptr::NonNull;
use ucs::{Result, Span, SpanMut, error};

/// One run of bytes, several, or a vector.
pub struct Buffer(Shape);

enum Shape {
    Whole(SpanMut<'static>),
    Other(Box<Other>),
}

enum Other {
    /// Runs that are not empty, each with the offset at which it ends.
    Runs(Vec<(usize, SpanMut<'static>)>),
    Owned(Vec<u8>),
    /// A message of this length that is still being packed. It has no runs.
    InPieces(Pieces, usize),
    Growing {
        vector: NonNull<Vec<u8>>,
        limit: usize,
        /// Where a long rendezvous goes instead.
        parts: Option<Parts>,
    },
    /// A receive of up to this length that is handed over as it arrives. It has no runs.
    InParts(Intake, usize),
}

// SAFETY: whoever makes a buffer lends its memory to any thread until the operation ends.
unsafe impl Send for Buffer {}

impl From<SpanMut<'static>> for Buffer {
    #[inline(always)]
    fn from(bytes: SpanMut<'static>) -> Self {
        Self(Shape::Whole(bytes))
    }
}

impl Buffer {
    /// No bytes.
    pub const EMPTY: Self = Self(Shape::Whole(SpanMut::EMPTY));

    /// # Safety
    /// The bytes must stay valid until the operation ends, and be writable if it receives.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        // SAFETY: the caller's promise.
        Self(Shape::Whole(unsafe { SpanMut::new(start.cast_mut(), len) }))
    }

    /// An iov. The list itself is copied.
    ///
    /// # Safety
    /// As for [`Buffer::new`], for each run.
    pub unsafe fn scattered(runs: impl IntoIterator<Item = (*const u8, usize)>) -> Self {
        let mut end = 0usize;
        let place = |(start, len): (*const u8, usize)| {
            end = end.saturating_add(len);
            // SAFETY: the caller's promise.
            (end, unsafe { SpanMut::new(start.cast_mut(), len) })
        };
        let runs: Vec<_> = runs.into_iter().filter(|&(_, len)| len > 0).map(place).collect();
        match runs[..] {
            [] => Self::EMPTY,
            [(_, only)] => Self(Shape::Whole(only)),
            _ => Self(Shape::Other(Box::new(Other::Runs(runs)))),
        }
    }

    /// Bytes to send, such as a packed datatype, that are freed when the operation ends.
    pub fn owned(bytes: Vec<u8>) -> Self {
        Self(Shape::Other(Box::new(Other::Owned(bytes))))
    }

    pub(super) fn in_pieces(pieces: Pieces, len: usize) -> Self {
        Self(Shape::Other(Box::new(Other::InPieces(pieces, len))))
    }

    #[inline]
    pub(super) fn pieces(&self) -> Option<&Pieces> {
        let Shape::Other(other) = &self.0 else { return None };
        let Other::InPieces(pieces, _) = &**other else { return None };
        Some(pieces)
    }

    /// Receives up to `limit` bytes into the spare capacity of an empty vector, which is reserved
    /// once the message's length is known. The caller sets its length from the outcome. If there are
    /// `parts`, a rendezvous of over [`MAX_BUFFERED`] bytes goes to those, and leaves the vector alone.
    ///
    /// # Safety
    /// Nothing else may move or touch the vector until the operation ends.
    pub unsafe fn growing(vector: NonNull<Vec<u8>>, limit: usize, parts: Option<Parts>) -> Self {
        Self(Shape::Other(Box::new(Other::Growing { vector, limit, parts })))
    }

    /// Prepares for a rendezvous of `len` bytes.
    #[inline]
    pub(super) fn expect_offer(&mut self, len: usize, is_on_network: impl FnOnce() -> bool) {
        if let Shape::Other(other) = &mut self.0
            && let Other::Growing { limit, parts, .. } = &mut **other
            && let Some(parts) = parts.take_if(|_| len > MAX_BUFFERED)
        {
            **other = Other::InParts(Intake::new(parts, is_on_network()), *limit);
        }
    }

    #[inline]
    pub(super) fn intake(&mut self) -> Option<&mut Intake> {
        let Shape::Other(other) = &mut self.0 else { return None };
        let Other::InParts(intake, _) = &mut **other else { return None };
        Some(intake)
    }

    /// How many bytes it holds or can take.
    #[inline(always)]
    pub fn len(&self) -> usize {
        match &self.0 {
            Shape::Whole(bytes) => bytes.len(),
            Shape::Other(other) => match &**other {
                Other::Runs(runs) => runs.last().map_or(0, |&(end, _)| end),
                Other::Owned(bytes) => bytes.len(),
                Other::InPieces(_, len) | Other::InParts(_, len) => *len,
                Other::Growing { limit, .. } => *limit,
            },
        }
    }

    /// Whether that is none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes, if they are one run of the caller's.
    #[inline(always)]
    pub fn borrowed(&self) -> Option<SpanMut<'static>> {
        match self.0 {
            Shape::Whole(bytes) => Some(bytes),
            Shape::Other(_) => None,
        }
    }

    /// The bytes, if they are one run. They stay in place when the buffer moves.
    #[inline(always)]
    pub(crate) fn contiguous(&self) -> Option<SpanMut<'static>> {
        self.borrowed().or_else(|| Some(self.run(0)).filter(|run| run.len() == self.len()))
    }

    /// Makes room to receive `len` bytes, and returns how many of them fit.
    pub(crate) fn prepare(&mut self, len: usize) -> Result<usize> {
        let len = len.min(self.len());
        if let Shape::Other(other) = &mut self.0
            && let Other::Growing { vector, .. } = &mut **other
        {
            // SAFETY: the vector is lent to us, its heap block stays put once reserved,
            // and a receive only writes.
            self.0 = Shape::Whole(unsafe {
                reserve(vector.as_mut(), len)?;
                SpanMut::blank(vector.as_mut().spare_capacity_mut()).take(len).detach()
            });
        }
        Ok(len)
    }

    /// The contiguous bytes from `offset` on.
    pub(crate) fn run(&self, offset: usize) -> SpanMut<'static> {
        match &self.0 {
            Shape::Whole(bytes) => bytes.skip(offset),
            Shape::Other(other) => match &**other {
                Other::Runs(runs) => match runs_beyond(runs, offset).first() {
                    Some(&(end, run)) => run.skip(run.len() - (end - offset)),
                    None => SpanMut::EMPTY,
                },
                Other::Owned(bytes) => {
                    // SAFETY: an owned buffer is only sent from, and outlives its operation's spans.
                    unsafe { SpanMut::new(bytes.as_ptr().cast_mut(), bytes.len()) }.skip(offset)
                }
                Other::InPieces(..) | Other::InParts(..) | Other::Growing { .. } => SpanMut::EMPTY,
            },
        }
    }

    /// The runs from `offset` on, found by one search.
    #[inline(always)]
    fn runs(&self, offset: usize) -> impl Iterator<Item = SpanMut<'static>> {
        let (first, rest) = match self.listed_runs().map(|runs| runs_beyond(runs, offset)) {
            Some([(end, run), rest @ ..]) => (run.skip(run.len() - (end - offset)), rest),
            _ => (self.run(offset), &[][..]),
        };
        std::iter::once(first).chain(rest.iter().map(|&(_, run)| run))
    }

    #[inline(always)]
    fn listed_runs(&self) -> Option<&[(usize, SpanMut<'static>)]> {
        let Shape::Other(other) = &self.0 else { return None };
        let Other::Runs(runs) = &**other else { return None };
        Some(runs)
    }

    /// Copies in as much of `bytes` as fits from `offset` on.
    pub(crate) fn write(&self, offset: usize, mut bytes: Span<'_>) {
        for run in self.runs(offset) {
            bytes = bytes.skip(bytes.copy_to(run));
            if bytes.is_empty() {
                break;
            }
        }
    }

    /// Copies out from the start, as far as `target` goes.
    pub(crate) fn read(&self, target: SpanMut<'_>) {
        self.runs(0).fold(target, |rest, run| rest.skip(run.as_span().store_to(rest)));
    }

    /// Appends up to `len` bytes from `offset` on to `vector`.
    pub(crate) fn gather(&self, offset: usize, mut len: usize, vector: &mut Vec<u8>) {
        for run in self.runs(offset) {
            let run = run.as_span().take(len);
            run.append_to(vector);
            len -= run.len();
            if len == 0 {
                break;
            }
        }
    }
}

/// Those that end beyond `offset`. Each stands with its end.
fn runs_beyond<T>(runs: &[(usize, T)], offset: usize) -> &[(usize, T)] {
    &runs[runs.partition_point(|&(end, _)| end <= offset)..]
}

/// Reserves room whose size a peer has chosen.
pub(crate) fn reserve(vector: &mut Vec<u8>, len: usize) -> Result<()> {
    vector
        .try_reserve_exact(len)
        .map_err(|_| error!(OutOfMemory, "cannot allocate {len} bytes for a message"))
}

/// Room for `what`, which a peer can pile up outside the budget.
pub(super) fn claim(what: &str, len: usize) -> Result<Vec<u8>> {
    let mut room = Vec::new();
    ucs::headroom::claim(what, len, 0)?;
    reserve(&mut room, len).map(|()| room)
}
