//! Flushes and fences, of one endpoint or of all that have anything outstanding.
//!
//! A fence asks for no confirmation, so what it has visited stays outstanding until a flush. Endpoints
//! over a network are then set aside until their next operation, or each fence would visit them all.

use super::Engine;
use super::endpoints::{Endpoint, State};
use super::hub::{Group, Hub, Purpose, Waiter};
use super::link::{Link, Op};
use crate::raw::{Context, Request};
use ucs::{Result, slab::Id};

/// A fence waits for an endpoint that has queued more, or a loop of fenced accesses would run ever further ahead.
const MOST_FENCED: usize = 4096;

impl Engine {
    pub fn flush(&mut self, id: Id, waiter: Waiter) -> Result<()> {
        match self.state.link(id) {
            // It fails behind the others, once the transport has let go of their buffers.
            Some((link, hub)) if link.closing.failure.is_some() && !link.closing.is_over => {
                link.enqueue(hub, Op::Flush(waiter));
                Ok(())
            }
            _ => self.submit(id, Op::Flush(waiter)),
        }
    }

    /// Notes a flush of the endpoint, and says whether it has nothing to wait for.
    #[inline]
    pub fn is_flushed(&mut self, id: Id) -> bool {
        self.state.endpoints.get_mut(id).is_some_and(|endpoint| {
            endpoint.link.as_mut().is_none_or(|link| {
                link.ordering.note_wait(true);
                link.lane.is_some() && link.is_settled()
            })
        })
    }

    /// Notes a flush or a fence of the worker. Drops the endpoints that have nothing outstanding
    /// from the list, and says if any are left.
    pub fn has_unsettled(&mut self, is_flush: bool) -> bool {
        if is_flush && !self.state.hub.set_aside.is_empty() {
            self.state.recall_set_aside();
        }
        let endpoints = &mut self.state.endpoints;
        self.state.hub.unsettled.retain(|&id| {
            endpoints.get_mut(id).and_then(|endpoint| endpoint.link.as_mut()).is_some_and(|link| {
                link.ordering.note_wait(is_flush);
                link.is_unsettled = match link.closing.is_over {
                    true => link.ordering.unreported.is_some(),
                    false => !link.is_settled(),
                };
                link.is_unsettled
            })
        });
        !self.state.hub.unsettled.is_empty() || self.state.hub.unreported.is_some()
    }

    pub fn flush_all(&mut self, request: Request) {
        // Another thread may have fenced since the caller's look.
        self.state.recall_set_aside();
        self.flush_for(Purpose::Flush, self.state.hub.unsettled.clone(), request);
    }

    pub fn flush_for(&mut self, purpose: Purpose, endpoints: Vec<Id>, request: Request) {
        let group = self.state.hub.groups.insert(Group { purpose, ..Group::new(request, 1) });
        for id in endpoints {
            let is_queued = self.flush_by_waiting(id, Waiter::Group(group));
            let Some((link, hub)) = self.state.link(id) else { continue };
            hub.groups.get_mut(group).into_iter().for_each(|group| group.left += 1);
            if link.closing.is_over {
                hub.leave_group(
                    group,
                    link.ordering.unreported.take_if(|_| purpose == Purpose::Flush),
                );
            } else if !is_queued {
                link.enqueue(hub, Op::Flush(Waiter::Group(group)));
            }
        }
        self.state.hub.leave_group(group, None);
    }

    pub fn fence(&mut self) {
        self.has_unsettled(false);
        // Each is on the list already, so nothing here adds to it.
        let mut unsettled = std::mem::take(&mut self.state.hub.unsettled);
        unsettled.retain(|&id| {
            let is_own = self.state.endpoints.get(id).is_some_and(|it| self.state.is_own(it));
            let Some((link, hub)) = self.state.link(id) else { return false };
            link.fence(hub);
            let is_remote =
                link.lane.is_some_and(|it| self.carriers[it.transport].kind.is_network());
            link.is_unsettled = is_own || !is_remote;
            if !link.is_unsettled && !std::mem::replace(&mut link.is_set_aside, true) {
                hub.set_aside.push(id);
            }
            link.is_unsettled
        });
        self.state.hub.unsettled = unsettled;
    }

    /// The endpoints that a fence must wait for, to hold its caller back.
    pub fn swamped(&self) -> Vec<Id> {
        let is_swamped = |endpoint: &Endpoint| {
            endpoint.link.as_ref().is_some_and(|link| link.backlog.len() > MOST_FENCED)
                && (self.settings.async_progress || !self.state.is_own(endpoint))
        };
        self.state.unsettled_where(is_swamped)
    }

    /// The unsettled endpoints to memory that this process can store to: its own context's, and if
    /// it `has_pointers`, any on this host. Only the async thread could serve another worker of ours.
    pub fn passable_by_stores(&self, has_pointers: bool) -> Vec<Id> {
        let is_passable = |endpoint: &Endpoint| {
            let (peer, lane) =
                (endpoint.peer.worker, endpoint.link.as_ref().and_then(|it| it.lane));
            match self.state.is_own(endpoint) {
                true => peer == self.state.worker || self.settings.async_progress,
                false => {
                    has_pointers
                        && lane.is_none_or(|it| !self.carriers[it.transport].kind.is_network())
                }
            }
        };
        self.state.unsettled_where(is_passable)
    }
}

impl State {
    /// Whether it leads to a worker of this context.
    fn is_own(&self, endpoint: &Endpoint) -> bool {
        Context::number_of(endpoint.peer.worker) == Context::number_of(self.worker)
    }

    fn unsettled_where(&self, holds: impl Fn(&Endpoint) -> bool) -> Vec<Id> {
        let unsettled = self.hub.unsettled.iter().copied();
        unsettled.filter(|&id| self.endpoints.get(id).is_some_and(&holds)).collect()
    }

    #[inline(never)]
    fn recall_set_aside(&mut self) {
        while let Some(id) = self.hub.set_aside.pop() {
            if let Some((link, hub)) = self.link(id) {
                link.is_set_aside = false;
                link.unsettle(hub);
            }
        }
    }
}

impl Link {
    fn fence(&mut self, hub: &mut Hub) {
        let is_needed = match self.backlog.back() {
            Some(last) => !matches!(last, Op::Fence),
            None => self.ordering.pass_fence().is_err(),
        };
        if is_needed && self.closing.failure.is_none() {
            self.enqueue(hub, Op::Fence);
        }
    }

    fn is_settled(&self) -> bool {
        self.backlog.is_empty() && self.has_nothing_outstanding()
    }

    #[inline(always)]
    pub(super) fn has_nothing_outstanding(&self) -> bool {
        self.ordering.is_settled() && !self.has_posted()
    }
}
