//! Bursts of short puts and gets. They wait in [runs](Run), and share doorbells and a completion.
//!
//! A put is over for its caller once it is posted, so it needs no token and no flight. Gets that are
//! posted together share one flight.

use super::posting::RESERVED_BUFFERS;
use super::run::Run;
use super::{Connected, Item, open};
use crate::verbs::device::{BATCH, Far};
use crate::verbs::record::Burst;
use crate::{Conn, Put};
use ucs::{Span, SpanMut};

/// No run begins behind this many items. Each takes a buffer, and no credit limits them.
const LONGEST_BACKLOG: usize = 16;

impl Connected {
    /// Takes a put that cannot go alone and inline. A `dc` peer has no queue to say what fits inline.
    #[inline(never)]
    pub(super) fn put_otherwise(
        &mut self,
        conn: Conn,
        source: Span<'_>,
        far: Far,
        wants_report: bool,
    ) -> Put {
        let queue = open(&mut self.peers, conn).and_then(|(_, peer)| self.queues.get(peer.queue?));
        if self.dynamic.is_some() || !queue.is_some_and(|it| it.takes_inline(source.len())) {
            return self.put_copy(conn, source, far, wants_report);
        }
        match self.join_run::<false>(conn, source.len(), |run| run.push_put(source, far)) {
            Some(true) => Put::Posted,
            Some(false) => Put::Joined,
            None => Put::Declined,
        }
    }

    /// Queues a get that cannot go alone, if it is short.
    ///
    /// # Safety
    /// As for [`Transport::get`](crate::Transport::get).
    #[inline(always)]
    pub(super) unsafe fn get_in_run(
        &mut self,
        conn: Conn,
        target: SpanMut<'static>,
        far: Far,
        token: u64,
    ) -> bool {
        // SAFETY: the caller's promise. No flight lands after its peer's `closed`.
        let push = |run: &mut Run| unsafe { run.push_get(target, far, token) };
        target.len() <= Burst::LONGEST && self.join_run::<true>(conn, target.len(), push).is_some()
    }

    /// Has `push` add an access of `len` bytes to a run, and says whether that is a new one.
    #[inline(always)]
    fn join_run<const OF_GETS: bool>(
        &mut self,
        conn: Conn,
        len: usize,
        push: impl FnOnce(&mut Run),
    ) -> Option<bool> {
        let (id, peer) = open(&mut self.peers, conn)?;
        let last = match (peer.backlog.back_mut(), OF_GETS) {
            (Some(Item::Gets(run)), true) | (Some(Item::Puts(run)), false) => Some(run),
            _ => None,
        };
        let last = last.filter(|run| run.has_room_for(len));
        let is_new = last.is_none();
        if let Some(run) = last {
            push(run);
        } else {
            let take = || self.buffers.take_beyond(RESERVED_BUFFERS, peer.backlog.is_empty());
            let mut run = Run::new((peer.backlog.len() < LONGEST_BACKLOG).then(take)??);
            push(&mut run);
            let item = if OF_GETS { Item::Gets(run) } else { Item::Puts(run) };
            peer.push(item, &mut self.spare_backlogs);
        }
        self.tally.messages += 1;
        let burst = peer.burst(self.round);
        // The device need not stand idle until the burst is over.
        match burst.defers(len, &mut self.coalescing) && !burst.sends().is_multiple_of(BATCH as u32)
        {
            true => peer.mark_dirty(id, &mut self.dirty),
            false => self.pump_amid_burst(id),
        }
        Some(is_new)
    }
}
