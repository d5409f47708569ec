//! The reads of a rendezvous, in *stripes* over a peer's [paths](super::paths).
//!
//! They are unordered with all else, so the program's own gets never come here. If a stripe fails,
//! whatever is unfinished is read again, whole, on the connection's own queue pair.

use super::posting::{damaged_key, far};
use super::queue::{self, Cargo, Flight};
use super::{Access, Connected, Item, Operation, Peer, conn, not_open, open};
use crate::pin::Pinner;
use crate::verbs::device::{Rights, Status, Work};
use crate::verbs::memory::Pin;
use crate::{Conn, Remote, Sink};
use std::collections::VecDeque;
use std::task::Poll;
use ucs::slab::Id;
use ucs::{Result, SpanMut};

/// A shorter stripe saves less than its request and its completion cost.
const SHORTEST: usize = 16 << 10;

struct Read {
    access: Access,
    bytes_posted: usize,
    /// Those of its stripes that have been posted, and have not succeeded.
    unlanded: usize,
}

/// One peer's reads, which end in order.
#[derive(Default)]
pub struct Stripes {
    reads: VecDeque<Read>,
    /// The number of the first, by which its flights know it.
    first: u64,
    /// How many have been posted whole.
    posted: usize,
}

impl Stripes {
    pub fn is_empty(&self) -> bool {
        self.reads.is_empty()
    }

    pub fn into_pins(self) -> impl Iterator<Item = Pin> {
        self.reads.into_iter().filter_map(|read| read.access.pin)
    }

    /// The first read that has not been posted whole.
    fn next(&self) -> Option<&Access> {
        self.reads.get(self.posted).map(|read| &read.access)
    }

    /// Takes that read out. None of it may have been posted.
    fn remove_next(&mut self) -> Option<Access> {
        self.reads.remove(self.posted).map(|read| read.access)
    }

    /// Cuts a stripe of at most `longest` bytes off that read, and returns the read's number too.
    fn cut(&mut self, paths: usize, longest: usize) -> Option<(u64, Access)> {
        let (number, read) = (self.first + self.posted as u64, self.reads.get_mut(self.posted)?);
        let whole = read.access.local.len();
        let even = whole.div_ceil((whole / SHORTEST).clamp(1, paths)).next_multiple_of(256);
        let mut stripe = Access { pin: None, ..read.access };
        stripe.advance(read.bytes_posted);
        stripe.local = stripe.local.take(even.min(longest));
        read.bytes_posted += stripe.local.len();
        read.unlanded += 1;
        self.posted += usize::from(read.bytes_posted == whole);
        Some((number, stripe))
    }

    fn land(&mut self, number: u64) {
        if let Some(read) = self.reads.get_mut(number.wrapping_sub(self.first) as usize) {
            read.unlanded -= 1;
        }
    }

    fn pop_finished(&mut self) -> Option<Access> {
        let read = self.reads.pop_front_if(|read| self.posted > 0 && read.unlanded == 0)?;
        (self.first, self.posted) = (self.first + 1, self.posted - 1);
        Some(read.access)
    }

    fn give_up(&mut self) -> impl DoubleEndedIterator<Item = Access> {
        self.posted = 0;
        self.reads.drain(..).map(|read| read.access)
    }
}

impl Connected {
    /// Reads an exposure of a peer that would have so many paths.
    #[inline(never)]
    pub(super) fn get_striped(
        &mut self,
        conn: Conn,
        local: SpanMut<'static>,
        remote: Remote<'_>,
        token: u64,
        offered: u8,
    ) -> Result<()> {
        let (id, peer) = open(&mut self.peers, conn).ok_or_else(not_open)?;
        let is_long = local.len() >= SHORTEST;
        let Some(paths) = peer.paths.as_mut().filter(|paths| is_long && paths.are_open()) else {
            if is_long && self.options.paths > 1 {
                self.miss_paths(id, local.len(), offered.into());
            }
            return self.access(conn, Operation::Get, local, remote, token);
        };
        let far = far(remote).ok_or_else(damaged_key)?;
        let pin = Some(self.memory.pin(local.as_span(), Rights::Local, &self.services));
        let access = Access { operation: Operation::Get, local, far, token, pin };
        paths.stripes.reads.push_back(Read { access, bytes_posted: 0, unlanded: 0 });
        self.tally.messages += 1;
        self.pump(id);
        Ok(())
    }

    /// Posts what there is room for. What the paths will not do goes to the front of the backlog,
    /// since a caller may be about to look for its own request at the back.
    #[inline(never)]
    pub(super) fn pump_stripes(&mut self, id: Id) {
        while self.post_stripe(id).is_some() {}
        let Some(Peer { paths: Some(paths), backlog, .. }) = self.peers.get_mut(id) else { return };
        if !paths.are_open() && paths.are_idle(&self.queues) {
            paths.stripes.give_up().rev().for_each(|read| backlog.push_front(Item::Access(read)));
        }
        if paths.stripes.is_empty() && std::mem::take(&mut paths.owes_farewell) {
            backlog.push_back(Item::Farewell);
        }
    }

    /// Posts one to the path that has the fewest. `None` if there is no more to do for now.
    fn post_stripe(&mut self, id: Id) -> Option<()> {
        let (depth, peer) = (self.path_depth(), self.peers.get_mut(id)?);
        let longest = peer.longest_request();
        let paths = peer.paths.as_mut().filter(|paths| paths.are_open())?;
        let pin = paths.stripes.next()?.pin.as_ref();
        let (_, path) =
            paths.loads(&self.queues).filter(|it| it.0 < depth).min_by_key(|it| it.0)?;
        let has_budget = self.budget > if paths.are_idle(&self.queues) { 0 } else { self.reserve };
        let key = match pin.map(Pin::region) {
            Some(Poll::Ready(Ok(region))) if has_budget => region.local_key,
            Some(Poll::Ready(Ok(_)) | Poll::Pending) => {
                peer.stall(id, &mut self.stalled);
                return None;
            }
            Some(Poll::Ready(Err(_))) | None => {
                peer.backlog.push_front(Item::Access(paths.stripes.remove_next()?));
                return Some(());
            }
        };
        let queue = self.queues.get_mut(path)?;
        let (number, stripe) = paths.stripes.cut(paths.queues.len(), longest)?;
        let (verb, len) = stripe.verb();
        let request = queue.launch(Flight::new(Cargo::Stripe(number), None));
        self.budget -= 1;
        self.tally.stripes += 1;
        self.tally.requests += 1;
        self.tally.doorbells += 1;
        // SAFETY: the read keeps its pin, and its caller the memory, until each of its stripes has
        // ended or the paths are destroyed.
        let posted =
            unsafe { queue.pair.post(&[Work::new(request, verb, stripe.segment(len, key))]) };
        let Err(why) = posted else { return Some(()) };
        // Its earlier stripes go on, and must not outlive a transport that is dropped meanwhile.
        queue.pair.halt();
        self.lose_path(id, path, &why);
        None
    }

    #[inline(never)]
    pub(super) fn complete_stripe(
        &mut self,
        holder: Id,
        request: u64,
        status: Status,
        sink: &mut dyn Sink,
    ) {
        let Some(Peer { paths: Some(paths), .. }) = self.peers.get_mut(holder) else { return };
        let Some(path) = queue::find(&mut self.queues, request) else { return };
        if status != Status::Done {
            let path = self.queues.id_at(queue::index(request));
            return path.into_iter().for_each(|path| self.lose_path(holder, path, &status.error()));
        }
        self.budget += path.land(request);
        while let Some(flight) = path.oldest_landed() {
            if let Cargo::Stripe(number) = flight.cargo {
                paths.stripes.land(number);
                sink.advanced(conn(holder));
            }
            path.flights.pop_front();
        }
        while let Some(Access { token, pin, .. }) = paths.stripes.pop_finished() {
            sink.completed(conn(holder), token, Ok(0));
            pin.into_iter().for_each(|pin| pin.release(&self.services));
        }
        self.mark_dirty(holder);
        self.unstall();
    }
}
