//! The short paths: a lone request that nothing is in the way of passes the backlog by.
//!
//! Each posts first, and keeps the books while the device works.

use super::queue::{Flight, Queue};
use super::{Access, Connected, HEADER, Operation, Peer, State};
use crate::verbs::buffers::Pool;
use crate::verbs::device::{Destination, Far, MAX_INLINE, Segment, Verb, Work};
use crate::verbs::record;
use crate::{Conn, Message};
use std::mem::MaybeUninit;
use ucs::{Result, Span, SpanMut, seldom};

impl Connected {
    /// Has `post` post one request, if the way is clear. It may decline, having done nothing.
    #[inline(always)]
    fn post_alone(
        &mut self,
        conn: Conn,
        post: impl FnOnce(&mut Peer, &mut Queue, &mut Pool) -> Option<Result<()>>,
    ) -> bool {
        let Some(peer) = self.peers.at_mut(conn.0 as usize) else { return false };
        let Some(queue) = peer.queue.and_then(|queue| self.queues.get_mut(queue)) else {
            return false;
        };
        let is_clear = !self.burst.has_begun()
            && peer.state == State::Open
            && peer.backlog.is_empty()
            && queue.under_way() < self.depth
            && 2 * self.budget > self.full_budget
            && self.dynamic.is_none();
        let Some(posted) = is_clear.then(|| post(peer, queue, &mut self.buffers)).flatten() else {
            seldom();
            return false;
        };
        self.burst.begin();
        self.budget -= 1;
        self.tally.lone += 1;
        if let Err(why) = posted {
            queue.holder.into_iter().zip([why]).for_each(|(id, why)| self.end(id, Some(why)));
        }
        true
    }

    /// Posts a message that fits in its request.
    #[inline(always)]
    pub(super) fn send_inline(&mut self, conn: Conn, message: &Message<'_>) -> bool {
        let (window, depth) = (self.window, self.depth);
        let len = HEADER + record::OVERHEAD + message.body_len();
        self.post_alone(
            conn,
            #[inline(always)]
            |peer, queue, _| {
                if len > MAX_INLINE || len > queue.max_inline || !peer.credits.can_spend() {
                    return None;
                }
                let mut packet = [const { MaybeUninit::<u8>::uninit() }; MAX_INLINE];
                let packet = SpanMut::from(&mut packet[..]);
                peer.address(packet, window);
                record::write_whole(message, packet.skip(HEADER));
                peer.credits.spend();
                let (signalled, id) = (queue.signals(1, false, depth), queue.count());
                Some(queue.pair.send_inline(id, packet.as_span().take(len), signalled))
            },
        )
    }

    /// Posts a put that fits in its request, and so is through with `source`.
    #[inline(always)]
    pub(super) fn put_inline(
        &mut self,
        conn: Conn,
        source: Span<'_>,
        far: Far,
        token: u64,
    ) -> bool {
        self.post_alone(
            conn,
            #[inline(always)]
            |_, queue, _| {
                if source.len() > queue.max_inline {
                    return None;
                }
                let local =
                    Segment { address: source.as_ptr() as u64, len: source.len() as u32, key: 0 };
                // SAFETY: an inline request is through with its bytes when the call returns.
                let posted = unsafe { queue.post_awaited(Verb::Write(far), local, true) };
                let (operation, local) = (Operation::Put, SpanMut::EMPTY);
                queue.launch(Flight::of(Access { operation, local, far, token, pin: None }, None));
                Some(posted)
            },
        )
    }

    /// Posts an access that is short enough to pass through a buffer.
    #[inline(always)]
    pub(super) fn access_buffered(&mut self, conn: Conn, access: Access) -> bool {
        self.post_alone(
            conn,
            #[inline(always)]
            |_, queue, buffers| {
                let buffer = buffers.take()?;
                let (verb, local) = access.through(&buffer);
                // SAFETY: the flight keeps the buffer until it lands or the queue pair is halted.
                let posted = unsafe { queue.post_awaited(verb, local, false) };
                queue.launch(Flight::of(access, Some(buffer)));
                Some(posted)
            },
        )
    }
}

impl Queue {
    /// Posts the next request, with a completion. The caller then launches its flight.
    ///
    /// # Safety
    /// As for [`QueuePair::post`](crate::verbs::device::QueuePair::post).
    #[inline(always)]
    unsafe fn post_awaited(&mut self, verb: Verb, local: Segment, inline: bool) -> Result<()> {
        let (id, to, signalled) =
            (self.next_id(), Destination::default(), self.signals(1, true, 0));
        // SAFETY: the caller's promise.
        unsafe {
            self.pair.post(&[Work { id, verb, local, to, inline, signalled, solicited: false }])
        }
    }
}
