//! Returning a sender's credit, or holding it while the [budget](super::budget) is exceeded.

use super::budget::{self, charge};
use super::endpoints::State;
use super::hub::Hub;
use super::link::Link;
use super::wire::kind;
use std::time::Instant;

impl Link {
    /// Notes a message of `len` bytes that went straight to its receive.
    #[inline(always)]
    pub fn consumed(&mut self, hub: &mut Hub, len: usize) {
        self.owe(hub, charge(len));
    }

    #[inline(always)]
    pub fn owe(&mut self, hub: &mut Hub, credit: usize) {
        self.owed = self.owed.saturating_add(credit as u64);
        if self.owed >= budget::LUMP {
            self.return_credit(hub);
        }
    }

    /// Notes a message of `len` bytes that has to wait for the application.
    #[inline]
    pub fn buffered(&mut self, hub: &mut Hub, len: usize) {
        hub.budget.spend_for(self.id.into(), charge(len));
        self.has_buffered = true;
        self.consumed(hub, len);
    }

    #[cold]
    fn return_credit(&mut self, hub: &mut Hub) {
        let is_burden = self.has_buffered && self.share(hub) >= budget::LUMP as usize;
        if self.has_buffered
            && let Err(error) = hub.budget.check_headroom()
        {
            self.shut(hub, uct::Ending::Abort, error);
        } else if !(is_burden && hub.budget.is_exceeded()) {
            let credit = std::mem::take(&mut self.owed);
            self.reply(hub, kind::CREDIT, credit, &[]);
            self.has_buffered = false;
            if self.held_at.take().is_some() {
                hub.budget.held.retain(|&held| held != self.id);
            }
        } else if self.held_at.is_none() {
            self.held_at = Some(self.taken(hub));
            hub.budget.held.push(self.id);
            // The timer is set among the chores.
            hub.wants_timer = true;
            self.schedule(hub);
        }
    }

    /// How much of the budget the peer's messages take.
    fn share(&self, hub: &Hub) -> usize {
        hub.budget.share_of(self.id.into()) + self.stream.bytes.len()
    }

    /// While it is held, this rises with what the application takes, and not with what arrives.
    fn taken(&self, hub: &Hub) -> i64 {
        self.owed.wrapping_sub(self.share(hub) as u64) as i64
    }
}

impl State {
    #[inline(always)]
    pub(super) fn release_held(&mut self) {
        if self.hub.budget.can_release() {
            for id in self.hub.budget.release() {
                if let Some((link, hub)) = self.link(id).filter(|(link, _)| link.held_at.is_some())
                {
                    link.return_credit(hub);
                }
            }
        }
    }

    /// Has the budget grow if the application is stuck. If it is only slow, the senders hear
    /// that, so that a close waits on, and those whose own messages have been taken get their credit.
    pub(super) fn review_held(&mut self, now: Instant) {
        let held = self.hub.budget.held.clone();
        for &id in &held {
            let Some((link, hub)) = self.link(id) else { continue };
            let taken = link.taken(hub);
            if let Some(before) = &mut link.held_at {
                hub.budget.has_served_held |= std::mem::replace(before, taken) < taken;
            }
        }
        if !self.hub.budget.review(now) {
            return;
        }
        for id in held {
            if let Some((link, hub)) = self.link(id).filter(|(link, _)| link.lane.is_some()) {
                link.return_credit(hub);
                if link.held_at.is_some() {
                    link.reply(hub, kind::CREDIT, 0, &[]);
                }
            }
        }
    }
}
