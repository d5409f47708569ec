//! A short active message on its way past every queue and pool, on the stack of a call of progress.

use super::wire::Envelope;
use std::mem::MaybeUninit;
use ucs::{Span, slab::Id};

/// A stack frame of a page or more would have to be probed on every call.
const ROOM: usize = 2048;

/// An active message that lasts only as long as its handler runs.
#[repr(C, align(16))]
pub struct Passing {
    /// The header, and then the data.
    body: [MaybeUninit<u8>; ROOM],
    len: usize,
    word: u64,
    /// `None` while there is no message.
    endpoint: Option<Id>,
}

impl Passing {
    #[inline(always)]
    pub(crate) fn vacant() -> Self {
        // Without the `const` block, the compiler zeroes the body along with the rest.
        Self { body: [const { MaybeUninit::uninit() }; ROOM], len: 0, word: 0, endpoint: None }
    }

    /// Takes a message, if it is short and well formed.
    #[inline(always)]
    pub(super) fn fill(&mut self, endpoint: Id, word: u64, body: Span<'_>) -> bool {
        if body.len() > ROOM || Envelope::from_word(word).header_len > body.len() {
            return false;
        }
        (self.word, self.endpoint) = (word, Some(endpoint));
        self.len = body.copy_to((&mut self.body[..]).into());
        true
    }

    /// The endpoint that leads back to the sender, if there is a message.
    #[inline(always)]
    pub fn endpoint(&self) -> Option<Id> {
        self.endpoint
    }

    /// Which handler it is for, the sender's flags, and the length of the header.
    #[inline(always)]
    pub fn envelope(&self) -> Envelope {
        Envelope::from_word(self.word)
    }

    /// The header, and then the data.
    #[inline(always)]
    pub fn body(&mut self) -> ucs::SpanMut<'_> {
        ucs::SpanMut::from(&mut self.body[..]).take(self.len)
    }
}
