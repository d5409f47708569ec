//! A burst of puts that fit inline. They wait in one buffer, and share doorbells and a completion.
//!
//! Each is over for its caller once it is posted, so none needs a token or a flight.

use super::posting::RESERVED_BUFFERS;
use super::{Connected, Item, open};
use crate::verbs::buffers::Buffer;
use crate::verbs::device::{BATCH, Far, Segment};
use crate::{Conn, Put};
use ucs::Span;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What stands before a put's bytes.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    address: u64,
    key: u32,
    len: u32,
}

const HEAD: usize = size_of::<Head>();
/// No run begins behind this many items. Each takes a buffer, and no credit limits them.
const LONGEST_BACKLOG: usize = 16;

pub struct PutRun {
    pub buffer: Buffer,
    /// The part of it that is yet to be posted.
    start: usize,
    end: usize,
}

impl PutRun {
    #[inline(always)]
    fn push(&mut self, source: Span<'_>, Far { address, key }: Far) -> bool {
        let room = self.buffer.bytes().skip(self.end);
        let fits = room.len() >= HEAD && room.len() - HEAD >= source.len();
        if fits {
            Span::from(Head { address, key, len: source.len() as u32 }.as_bytes()).copy_to(room);
            self.end += HEAD + source.copy_to(room.skip(HEAD));
        }
        fits
    }

    /// The oldest put. Its bytes stay where they are for as long as the buffer is held.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<(Far, Segment)> {
        let record = self.buffer.bytes().as_span().take(self.end).skip(self.start);
        let Head { address, key, len } = zerocopy::transmute!(record.array::<HEAD>()?);
        self.start += HEAD + len as usize;
        let bytes = Segment { address: record.as_ptr() as u64 + HEAD as u64, len, key: 0 };
        Some((Far { address, key }, bytes))
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }
}

impl Connected {
    /// Queues a put that cannot go alone. A `dc` peer has no queue to say what fits inline.
    #[inline(never)]
    pub(super) fn put_in_run(&mut self, conn: Conn, source: Span<'_>, far: Far) -> Put {
        let Some((id, peer)) = open(&mut self.peers, conn) else { return Put::Declined };
        let queue = peer.queue.and_then(|queue| self.queues.get(queue));
        if self.dynamic.is_some() || !queue.is_some_and(|it| it.takes_inline(source.len())) {
            return Put::Declined;
        }
        let mut put = Put::Joined;
        let run =
            if let Some(Item::Puts(run)) = peer.backlog.back_mut() { Some(run) } else { None };
        if !run.is_some_and(|run| run.push(source, far)) {
            let take = || self.buffers.take_beyond(RESERVED_BUFFERS, peer.backlog.is_empty());
            let Some(buffer) = (peer.backlog.len() < LONGEST_BACKLOG).then(take).flatten() else {
                return Put::Declined;
            };
            let mut run = PutRun { buffer, start: 0, end: 0 };
            run.push(source, far);
            peer.push(Item::Puts(run), &mut self.spare_backlogs);
            put = Put::Posted;
        }
        self.tally.messages += 1;
        let burst = peer.burst(self.round);
        // The device need not stand idle until the burst is over.
        match burst.defers(source.len()) && !burst.sends().is_multiple_of(BATCH as u32) {
            true => peer.mark_dirty(id, &mut self.dirty),
            false => self.pump(id),
        }
        put
    }
}
