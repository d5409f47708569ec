//! The short paths: a lone request that nothing is in the way of passes the backlog by.
//!
//! Each posts first, and keeps the books while the device works.

use super::posting::RESERVED_BUFFERS;
use super::queue::{Flight, LONE_PUT, Queue};
use super::{Access, Connected, HEADER, Peer, State};
use crate::verbs::buffers::Pool;
use crate::verbs::device::{Destination, Far, MAX_INLINE, Segment, Verb, Work};
use crate::verbs::record;
use crate::{Conn, MIN_MESSAGE, Message};
use std::mem::MaybeUninit;
use ucs::{Result, Span, SpanMut, seldom};

/// A put shares no packet, so waiting for company saves it little. And a program that polls its own
/// memory for the answer may put again with no progress between.
const PUTS_ALONE: u32 = 16;

impl Connected {
    /// Has `post` post one request, if the way is clear and fewer than `most` have gone since the
    /// last progress. It may decline, having done nothing.
    #[inline(always)]
    fn post_alone(
        &mut self,
        conn: Conn,
        most: u32,
        post: impl FnOnce(&mut Peer, &mut Queue, &mut Pool) -> Option<Result<()>>,
    ) -> bool {
        let Some(peer) = self.peers.at_mut(conn.0 as usize) else { return false };
        let Some(queue) = peer.queue.and_then(|queue| self.queues.get_mut(queue)) else {
            return false;
        };
        let is_clear = self.burst.sends() < most
            && peer.state == State::Open
            && peer.backlog.is_empty()
            && queue.under_way() < self.depth
            && 2 * self.budget > self.full_budget
            && self.dynamic.is_none();
        let Some(posted) = is_clear.then(|| post(peer, queue, &mut self.buffers)).flatten() else {
            seldom();
            return false;
        };
        self.burst.count();
        self.budget -= 1;
        self.tally.lone += 1;
        if let Err(why) = posted {
            queue.holder.into_iter().zip([why]).for_each(|(id, why)| self.end(id, Some(why)));
        }
        true
    }

    /// Posts a message, from the stack if it fits in its request.
    #[inline(always)]
    pub(super) fn send_alone(&mut self, conn: Conn, message: &Message<'_>) -> bool {
        let (window, depth) = (self.window, self.depth);
        let len = HEADER + record::OVERHEAD + message.body_len();
        self.post_alone(
            conn,
            1,
            #[inline(always)]
            |peer, queue, buffers| {
                if !peer.credits.can_spend() {
                    return None;
                } else if len > MAX_INLINE || len > queue.max_inline {
                    return send_buffered(peer, queue, buffers, *message, (window, depth));
                }
                let mut packet = [const { MaybeUninit::<u8>::uninit() }; MAX_INLINE];
                let packet = SpanMut::from(&mut packet[..]);
                peer.pack(message, packet, window);
                let (signalled, id) = (queue.signals(1, false, depth), queue.count());
                Some(queue.pair.send_inline(id, packet.as_span().take(len), signalled))
            },
        )
    }

    /// Posts a put that fits in its request, and so is through with `source`.
    #[inline(always)]
    pub(super) fn put_inline(&mut self, conn: Conn, source: Span<'_>, far: Far) -> bool {
        self.post_alone(
            conn,
            PUTS_ALONE,
            #[inline(always)]
            |_, queue, _| {
                let fits = source.len() <= queue.max_inline;
                let id = fits.then(|| queue.count() | LONE_PUT)?;
                Some(queue.pair.write_inline(id, source, far))
            },
        )
    }

    /// Posts an access that is short enough to pass through a buffer.
    #[inline(always)]
    pub(super) fn access_buffered(&mut self, conn: Conn, access: Access) -> bool {
        self.post_alone(
            conn,
            1,
            #[inline(always)]
            |_, queue, buffers| {
                let buffer = buffers.take()?;
                let (verb, local) = access.through(&buffer);
                // SAFETY: the flight keeps the buffer until it lands or the queue pair is halted.
                let posted = unsafe { queue.post_next(work(verb, local)) };
                queue.launch(Flight::of(access, Some(buffer)));
                Some(posted)
            },
        )
    }
}

#[inline(never)]
fn send_buffered(
    peer: &mut Peer,
    queue: &mut Queue,
    buffers: &mut Pool,
    message: Message<'_>,
    (window, depth): (u32, usize),
) -> Option<Result<()>> {
    let fits = message.body_len() <= MIN_MESSAGE && buffers.reserve(RESERVED_BUFFERS + 1, true);
    let buffer = fits.then(|| buffers.take())??;
    let local = buffer.segment(peer.pack(&message, buffer.bytes(), window));
    // Only a completion gives back buffers that run low.
    let signalled = queue.signals(1, buffers.runs_low(RESERVED_BUFFERS), depth);
    // SAFETY: the flight keeps the buffer until it lands or the queue pair is halted.
    let posted = unsafe { queue.post_next(Work { signalled, ..work(Verb::Send, local) }) };
    queue.launch(Flight::of_packet(buffer, false));
    Some(posted)
}

/// A request that has a completion.
#[inline(always)]
fn work(verb: Verb, local: Segment) -> Work {
    let to = Destination::default();
    Work { id: 0, verb, local, to, inline: false, signalled: true, solicited: false }
}

impl Peer {
    /// Writes a packet of one message, which must fit, and returns its length.
    #[inline(always)]
    fn pack(&mut self, message: &Message<'_>, packet: SpanMut<'_>, window: u32) -> usize {
        self.credits.spend();
        self.address(packet, window);
        HEADER + record::write_whole(message, packet.skip(HEADER))
    }
}

impl Queue {
    /// Posts a request under the next id. The caller then launches its flight.
    ///
    /// # Safety
    /// As for [`QueuePair::post`](crate::verbs::device::QueuePair::post).
    #[inline(always)]
    unsafe fn post_next(&mut self, work: Work) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.pair.post(&[Work { id: self.next_id(), ..work }]) }
    }
}
