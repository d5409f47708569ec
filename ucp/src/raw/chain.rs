//! Receives that have their bytes and wait for their callbacks, as one event.
//!
//! Taking an event costs a visit to the worker's lock, and a chain spares its members that. It stays
//! at the head of the events while it is delivered, so that nothing overtakes it, and a callback
//! that calls progress goes on with it.

use super::Request;
use crate::engine::Event;
use std::cell::Cell;
use std::collections::VecDeque;

/// A chain that is being made. Its members belong to a worker that has had one thread.
#[derive(Default)]
pub struct Chain {
    first: Option<Request>,
    last: Option<Request>,
}

impl Chain {
    /// Adds a receive that has never left the recent ones, with its message's tag and length.
    #[inline(always)]
    pub fn push(&mut self, request: Request, tag: u64, len: usize) {
        request.note_received(tag, len);
        match self.last.replace(request) {
            Some(last) => last.link_to(request),
            None => self.first = Some(request),
        }
    }

    #[inline(always)]
    pub fn into_event(self) -> Option<Event> {
        self.first.map(|first| Event::Chain(Some(first)))
    }
}

/// What is left of the chain that is being delivered.
#[derive(Default)]
pub struct Cursor(Cell<Option<Request>>);

// SAFETY: only the thread whose turn it is to deliver uses it. See `Worker::deliverer`.
unsafe impl Sync for Cursor {}

impl Cursor {
    /// Whether a chain is at the head of the events. If so, it is the cursor's now.
    #[inline(always)]
    pub fn take_up(&self, events: &mut VecDeque<Event>) -> bool {
        let Some(Event::Chain(unbegun)) = events.front_mut() else { return false };
        unbegun.take().into_iter().for_each(|first| self.0.set(Some(first)));
        true
    }

    #[inline(always)]
    pub fn next(&self) -> Option<Request> {
        self.0.get().inspect(|request| self.0.set(request.linked()))
    }

    /// Removes the event of a chain that has been delivered. Follows a `next` that gave nothing.
    #[inline(always)]
    pub fn finish(&self, events: &mut VecDeque<Event>) {
        events.pop_front_if(|event| matches!(event, Event::Chain(None)));
    }

    /// The next event, with a chain given as its members.
    pub fn next_event(&self, events: &mut VecDeque<Event>) -> Option<Event> {
        while self.take_up(events) {
            if let Some(request) = self.next() {
                let (tag, len) = request.received();
                return Some(Event::received(request, tag, len));
            }
            self.finish(events);
        }
        events.pop_front()
    }
}
