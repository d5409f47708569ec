//! The tasks and threads that wait on a worker.
//!
//! Wakers are the application's code, so they are cloned, woken and dropped outside the lock.

use super::Request;
use crate::engine::Event;
use foldhash::{HashMap, HashSet};
use std::collections::VecDeque;
use std::task::Waker;

/// What a waiter wants to be woken for.
#[derive(Clone, Copy, Debug)]
pub enum Interest {
    /// The completion of one request.
    Request(Request),
    /// Any work at all, as when it probes.
    Anything,
}

/// They are woken when this is dropped, so that no panic in the application's code strands any.
#[derive(Default)]
pub struct Wakers(Vec<Waker>);

impl Wakers {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, waker: Option<Waker>) {
        self.0.extend(waker);
    }
}

impl Drop for Wakers {
    fn drop(&mut self) {
        struct Waking(Waker);
        impl Drop for Waking {
            fn drop(&mut self) {
                self.0.wake_by_ref();
            }
        }
        // A vector drops the rest of its elements even if one panics.
        drop(Vec::from_iter(std::mem::take(&mut self.0).into_iter().map(Waking)));
    }
}

#[derive(Default)]
pub struct Sleepers {
    by_request: HashMap<Request, Waker>,
    curious: Vec<Waker>,
    /// What tells those apart.
    curious_tasks: HashSet<(usize, usize)>,
    /// The events in the long searches since a short one.
    searched: usize,
}

/// A longer queue of events is piling up, as those of dropped requests do.
const FEW_EVENTS: usize = 64;
/// Waking a task costs about as much as searching so many events.
const EVENTS_PER_WAKE: usize = 64;

/// The same for two wakers exactly if one [will wake](Waker::will_wake) the other.
fn task_of(waker: &Waker) -> (usize, usize) {
    (waker.data().addr(), std::ptr::from_ref(waker.vtable()).addr())
}

impl Sleepers {
    pub fn is_empty(&self) -> bool {
        self.by_request.is_empty() && self.curious.is_empty()
    }

    /// Returns the waker that is not needed, if one is.
    pub fn insert(&mut self, interest: Interest, waker: Waker) -> Option<Waker> {
        match interest {
            Interest::Request(request) => self.by_request.insert(request, waker),
            Interest::Anything if !self.curious_tasks.insert(task_of(&waker)) => Some(waker),
            Interest::Anything => {
                self.curious.push(waker);
                None
            }
        }
    }

    pub fn remove(&mut self, request: Request) -> Option<Waker> {
        self.by_request.remove(&request)
    }

    pub fn take_curious(&mut self, wakers: &mut Wakers) {
        if !self.curious.is_empty() {
            self.curious_tasks.clear();
            wakers.0.append(&mut self.curious);
        }
    }

    pub fn take_all(&mut self) -> Wakers {
        let mut wakers = Wakers(self.by_request.drain().map(|(_, it)| it).collect());
        self.take_curious(&mut wakers);
        wakers
    }

    /// Takes all who will find something once `events` are delivered. Rather than search the same
    /// ones over and over, it takes everybody, and one of them delivers those.
    pub fn take_concerned(&mut self, events: &VecDeque<Event>) -> Wakers {
        self.searched = if events.len() > FEW_EVENTS { self.searched + events.len() } else { 0 };
        if self.searched > events.len() + EVENTS_PER_WAKE * self.by_request.len() {
            self.searched = 0;
            return self.take_all();
        }
        let mut wakers = Wakers::default();
        self.take_curious(&mut wakers);
        if !self.by_request.is_empty() {
            wakers.0.extend(events.iter().filter_map(|event| self.remove(event.request()?)));
        }
        wakers
    }
}
