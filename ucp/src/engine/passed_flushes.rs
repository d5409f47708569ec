//! Flushes that later operations have passed.
//!
//! Open MPI follows each `MPI_Rput` with a flush. If those held the lane, each would cost a round
//! trip. So one that has only to wait notes what for, and stays at the front of the backlog while
//! the rest goes on. They end in their order.

use super::hub::{Hub, Outcome, Waiter};
use super::link::{Awaited, Link, Op};
use std::collections::VecDeque;
use ucs::{Error, slab::Id};

/// Beyond so many, a flush holds the lane.
pub const MOST_PASSED: usize = 64;
/// So does one that would have to search more slots for the accesses that it covers.
const MOST_SEARCHED: usize = 1024;

/// What a passed flush waits for.
pub struct Marks {
    writes: u64,
    posted: u64,
    put_reports: u64,
    /// The gets and the device's accesses, which may end in any order.
    accesses: Vec<Id>,
    /// The first failure of an access that is this flush's to report.
    pub failure: Option<Error>,
    /// Whether an access has started behind it, and before the next.
    pub is_overtaken: bool,
}

/// An access that has started, and failed.
#[derive(Clone, Copy)]
pub enum Culprit {
    /// By its number among the writes by message.
    Write(u64),
    Awaited(Id),
}

pub fn marks_of(op: &mut Op) -> Option<&mut Marks> {
    if let Op::PassedFlush(_, marks) = op { Some(marks) } else { None }
}

pub fn count_passed(backlog: &VecDeque<Op>) -> usize {
    backlog.iter().take_while(|op| matches!(op, Op::PassedFlush(..))).count()
}

/// Notes that the operation behind so many `passed` flushes is about to have its turn.
pub fn note_overtaking(backlog: &mut VecDeque<Op>, passed: usize) {
    if passed > 0
        && let Op::Access(_) = backlog[passed]
        && let Some(last) = marks_of(&mut backlog[passed - 1])
    {
        last.is_overtaken = true;
    }
}

impl Link {
    /// The operation whose turn it is.
    pub fn foremost(&self) -> Option<&Op> {
        self.backlog.get(count_passed(&self.backlog))
    }

    /// Lets later operations pass a flush that has [asked](Self::settle) all it needs to.
    pub(super) fn let_pass(&mut self, waiter: Waiter) -> Option<Op> {
        let is_access = |it: &Awaited| match it {
            Awaited::Transfer(transfer) => transfer.is_get(),
            _ => matches!(it, Awaited::Device { .. } | Awaited::DeviceKeeping { .. }),
        };
        let accesses = match self.ordering.holds_buffers() {
            true if self.awaited.slots() > MOST_SEARCHED => return None,
            true => self.awaited.ids_where(is_access),
            false => Vec::new(),
        };
        let marks = Marks {
            writes: self.ordering.writes,
            posted: self.flushed_up_to.take().unwrap_or(self.posted.0),
            put_reports: self.ordering.put_reports_due(),
            accesses,
            failure: self.ordering.unreported.take(),
            is_overtaken: false,
        };
        Some(Op::PassedFlush(waiter, Box::new(marks)))
    }

    /// Ends those that have nothing left to wait for, and returns how many. That must not wait for
    /// the lane's turn, since the lane may have no room, or have ended with the same poll.
    #[inline(always)]
    pub(super) fn end_passed(&mut self, hub: &mut Hub) -> usize {
        if matches!(self.backlog.front(), Some(Op::PassedFlush(..))) {
            self.end_reached(hub)
        } else {
            0
        }
    }

    #[inline(never)]
    fn end_reached(&mut self, hub: &mut Hub) -> usize {
        let mut backlog = std::mem::take(&mut self.backlog);
        let before = backlog.len();
        while let Some(Op::PassedFlush(waiter, mut marks)) =
            backlog.pop_front_if(|op| marks_of(op).is_some_and(|marks| self.has_reached(marks)))
        {
            if let Some(unheard) = marks.failure.take_if(|_| !hub.is_heard(waiter)) {
                let next = backlog.front_mut().and_then(marks_of);
                *next.map_or(&mut self.ordering.unreported, |it| &mut it.failure) = Some(unheard);
            }
            hub.complete(waiter, Outcome { error: marks.failure, ..Outcome::default() });
        }
        self.backlog = backlog;
        before - self.backlog.len()
    }

    fn has_reached(&self, marks: &mut Marks) -> bool {
        while marks.accesses.pop_if(|id| self.awaited.get(*id).is_none()).is_some() {}
        marks.accesses.is_empty()
            && self.ordering.confirmed >= marks.writes
            && self.posted.1 >= marks.posted
            && self.ordering.put_reports >= marks.put_reports
    }

    /// Fails the first flush that follows `access`, whether or not that has been started yet.
    #[cold]
    pub(super) fn fail_flush_after(&mut self, access: Culprit, why: &Error) {
        let covers = |marks: &&mut Marks| match access {
            Culprit::Write(number) => number <= marks.writes,
            Culprit::Awaited(id) => marks.accesses.contains(&id),
        };
        match self.backlog.iter_mut().map_while(marks_of).find(covers) {
            Some(marks) => _ = marks.failure.get_or_insert_with(|| why.clone()),
            None => self.ordering.fail_next_flush(why),
        }
    }

    /// Ends such an access. If nobody hears of it, a flush does.
    #[cold]
    pub(super) fn fail_started(
        &mut self,
        hub: &mut Hub,
        access: Culprit,
        waiter: Waiter,
        why: Error,
    ) {
        if !hub.is_heard(waiter) {
            self.fail_flush_after(access, &why);
        }
        hub.complete(waiter, why.into());
    }
}
