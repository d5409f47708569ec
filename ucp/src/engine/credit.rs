//! Returning a sender's credit, or holding it while the [budget](super::budget) is exceeded.

use super::budget::{self, BURDEN, charge};
use super::endpoints::State;
use super::growth::Service;
use super::hub::Hub;
use super::link::Link;
use super::wire::kind;
use std::time::Instant;

/// A sender's wait for its credit.
pub struct Hold {
    /// How far its messages had been taken at the last look.
    taken: i64,
    /// For how many periods none has been.
    neglect: u32,
}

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
        hub.budget.spend(self.account, charge(len));
        self.has_buffered = true;
        self.consumed(hub, len);
    }

    #[cold]
    fn return_credit(&mut self, hub: &mut Hub) {
        let must_wait = self.has_buffered && hub.budget.is_exceeded() && self.share(hub) >= BURDEN;
        if must_wait && self.hold.is_some() {
            // It can add no more than its credit.
        } else if self.has_buffered
            && let Err(error) = hub.budget.check_headroom()
        {
            self.shut(hub, uct::Ending::Abort, error);
        } else if must_wait {
            self.hold = Some(Hold { taken: self.taken(hub), neglect: 0 });
            hub.budget.held.push(self.id);
            // The timer is set among the chores.
            hub.wants_timer = true;
            self.schedule(hub);
        } else {
            let credit = std::mem::take(&mut self.owed);
            self.reply(hub, kind::CREDIT, credit, &[]);
            self.has_buffered = false;
            if self.hold.take().is_some() {
                hub.budget.held.retain(|&held| held != self.id);
            }
        }
    }

    /// How much of the budget the peer's messages take.
    fn share(&self, hub: &Hub) -> usize {
        hub.budget.share_of(self.account) + self.stream.bytes.len()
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
            if !self.hub.budget.is_exceeded() {
                self.hub.budget.growth.note_shrinking();
            }
            self.reconsider_held();
        }
    }

    #[cold]
    fn reconsider_held(&mut self) {
        let mut held = self.hub.budget.take_held();
        held.retain(|&id| {
            self.link(id).filter(|(link, _)| link.hold.is_some()).is_some_and(|(link, hub)| {
                link.return_credit(hub);
                link.hold.is_some() && link.closing.failure.is_none()
            })
        });
        if held.is_empty() {
            self.hub.budget.growth.pause();
        }
        self.hub.budget.held = held;
    }

    /// Has the budget grow if that is due. Those that stay held hear that their wait will end, so
    /// that a close waits on.
    pub(super) fn review_held(&mut self, now: Instant) {
        let budget = &mut self.hub.budget;
        if budget.held.is_empty() {
            return budget.growth.pause();
        } else if !budget.growth.is_due(now, budget.used) {
            return;
        } else if !budget.has_grown() {
            budget.growth.restart();
        }
        let (service, budget) = (self.see_service(), &mut self.hub.budget);
        let verdict = budget.growth.judge(now, budget.used, service);
        if verdict.grows {
            budget.grow();
        }
        self.reconsider_held();
        for id in self.hub.budget.held.clone().into_iter().filter(|_| verdict.is_alive) {
            if let Some((link, hub)) = self.link(id).filter(|(link, _)| link.lane.is_some()) {
                link.reply(hub, kind::CREDIT, 0, &[]);
            }
        }
    }

    fn see_service(&mut self) -> Service {
        let mut service = Service::default();
        for id in self.hub.budget.held.clone() {
            let Some((link, hub)) = self.link(id) else { continue };
            let taken = link.taken(hub);
            let Some(hold) = &mut link.hold else { continue };
            let is_served = std::mem::replace(&mut hold.taken, taken) < taken;
            hold.neglect = if is_served { 0 } else { hold.neglect.saturating_add(1) };
            service.is_any_served |= is_served;
            service.longest_neglect = service.longest_neglect.max(hold.neglect);
        }
        service
    }
}
