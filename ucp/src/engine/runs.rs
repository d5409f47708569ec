//! Runs of short messages, each sort in a loop of its own that the registers can hold.

use super::budget::charge;
use super::hub::{Event, Hub};
use super::link::Link;
use super::passing::Passing;
use super::receives::Recent;
use super::wire::kind;
use crate::raw::{Chain, Request};
use std::collections::VecDeque;
use ucs::Span;
use uct::{Arrival, Run};

impl Link {
    /// Takes the tagged or active messages with which a run begins, and returns how many.
    ///
    /// With `in_place`, a request that has no callback to run and nothing to wait behind is
    /// completed here, which spares it the queue of events.
    #[inline(always)]
    pub fn take_run(&mut self, hub: &mut Hub, run: &mut Run<'_>, in_place: bool) -> usize {
        if run.kind() == kind::ACTIVE {
            return self.take_active(hub, run);
        }
        if in_place
            && hub.events.is_empty()
            && let Some(receives) = hub.posted.in_turn()
            && let (count @ 1.., bytes) = complete_in_turn(receives, run)
        {
            return self.count_arrivals(hub, count, bytes);
        }
        self.take_tagged(hub, run, in_place)
    }

    #[inline(never)]
    fn take_tagged(&mut self, hub: &mut Hub, run: &mut Run<'_>, in_place: bool) -> usize {
        if hub.posted.is_empty() {
            return self.keep_lines(hub, run, |_| true);
        } else if let Some((wanted, mask)) = hub.posted.lone_bystander() {
            return self.keep_lines(hub, run, |tag| tag & mask != wanted);
        }
        match hub.posted.in_turn().map(|receives| chain_in_turn(receives, &mut hub.events, run)) {
            Some((count @ 1.., bytes)) => self.count_arrivals(hub, count, bytes),
            _ => self.take_small(hub, run, in_place),
        }
    }

    /// For as long as messages are `unwanted` by the posted receives.
    #[inline(never)]
    fn keep_lines(
        &mut self,
        hub: &mut Hub,
        run: &mut Run<'_>,
        unwanted: impl Fn(u64) -> bool,
    ) -> usize {
        let (account, mut bytes) = (self.account, 0);
        let count = run.take_lines(
            kind::TAG,
            #[inline(always)]
            |tag, body| {
                let is_kept = unwanted(tag) && hub.keep_inline(account, tag, body);
                if is_kept {
                    bytes += body.len();
                }
                is_kept
            },
        );
        match count {
            0 if hub.posted.is_empty() => self.keep_small(hub, run),
            _ => self.count_buffered(hub, run, count, bytes),
        }
    }

    /// The same, for messages of more than a line.
    #[inline(never)]
    fn keep_small(&mut self, hub: &mut Hub, run: &mut Run<'_>) -> usize {
        let (account, mut bytes) = (self.account, 0);
        let count = run.take(
            #[inline(always)]
            |Arrival { kind, word, body }| {
                let is_kept = kind == kind::TAG && hub.keep_in_spare(account, word, body);
                if is_kept {
                    bytes += body.len();
                }
                is_kept
            },
        );
        self.count_buffered(hub, run, count, bytes)
    }

    #[inline(always)]
    pub fn pass_active(
        &mut self,
        hub: &mut Hub,
        run: &mut Run<'_>,
        passing: &mut Passing,
    ) -> usize {
        let (id, mut bytes) = (self.id, 0);
        let count = run.take(
            #[inline(always)]
            |Arrival { kind, word, body }| {
                let passes = kind == kind::ACTIVE && passing.push(id, word, body);
                if passes {
                    bytes += body.len();
                }
                passes
            },
        );
        self.count_arrivals(hub, count, bytes)
    }

    #[inline(never)]
    fn take_active(&mut self, hub: &mut Hub, run: &mut Run<'_>) -> usize {
        let (sender, mut bytes) = ((self.id, self.account), 0);
        let count = run.take_lines(
            kind::ACTIVE,
            #[inline(always)]
            |word, body| {
                let Some(message) = hub.short_message(sender, word, body) else { return false };
                hub.events.push_back(Event::Active(message));
                bytes += body.len();
                true
            },
        );
        self.count_buffered(hub, run, count, bytes)
    }

    /// Takes messages of either sort, and of more than a line.
    #[inline(never)]
    fn take_small(&mut self, hub: &mut Hub, run: &mut Run<'_>, in_place: bool) -> usize {
        // One that fails is left, for `dispatch` to say why.
        let count = run.take(|Arrival { kind, word, body }| match kind {
            kind::TAG if hub.deliver_to_oldest(word, body, in_place) => {
                self.consumed(hub, body.len());
                true
            }
            kind::TAG => self.on_tag(hub, word, body).is_ok(),
            kind::ACTIVE => self.on_active(hub, word, body).is_ok(),
            _ => false,
        });
        self.received += count as u64;
        count
    }

    #[inline(always)]
    fn count_buffered(
        &mut self,
        hub: &mut Hub,
        run: &mut Run<'_>,
        count: usize,
        bytes: usize,
    ) -> usize {
        if count == 0 {
            return self.take_small(hub, run, false);
        }
        hub.budget.spend(self.account, count * charge(0) + bytes);
        self.has_buffered = true;
        self.count_arrivals(hub, count, bytes)
    }

    #[inline(always)]
    fn count_arrivals(&mut self, hub: &mut Hub, count: usize, bytes: usize) -> usize {
        self.received += count as u64;
        self.owe(hub, count * charge(0) + bytes);
        count
    }
}

/// Returns how many messages it took, and how many bytes.
#[inline(never)]
fn complete_in_turn(receives: &mut Recent, run: &mut Run<'_>) -> (usize, usize) {
    let mut bytes = 0;
    let count = run.take_lines(
        kind::TAG,
        #[inline(always)]
        |tag, body| {
            let complete = |request: Request| request.complete_in_place(tag, body.len());
            let Some((_, buffer)) = receives.take((tag, body.len()), complete) else {
                return false;
            };
            bytes += body.copy_to(buffer);
            true
        },
    );
    receives.rewind();
    (count, bytes)
}

/// The same, for requests that have callbacks.
#[inline(never)]
fn chain_in_turn(
    receives: &mut Recent,
    events: &mut VecDeque<Event>,
    run: &mut Run<'_>,
) -> (usize, usize) {
    let (mut bytes, mut chain) = (0, Chain::default());
    let count = run.doubled().take_lines(
        kind::TAG,
        #[inline(always)]
        |tag, body| {
            let taken = receives.take((tag, body.len()), Request::has_callback);
            let Some((request, buffer)) = taken else { return false };
            chain.push(request, tag, body.len());
            bytes += body.copy_to(buffer);
            true
        },
    );
    receives.rewind();
    events.extend(chain.into_event());
    (count, bytes)
}

impl Hub {
    /// Copies a message into the oldest receive, if that matches and is one run with room for it.
    #[inline(always)]
    pub fn deliver_to_oldest(&mut self, tag: u64, bytes: Span<'_>, in_place: bool) -> bool {
        let len = bytes.len();
        let Some(receives) = self.posted.in_turn() else { return false };
        let Some((request, buffer)) = receives.take((tag, len), |_| true) else { return false };
        bytes.copy_to(buffer);
        if !(in_place && self.succeed_in_place(request, tag, len)) {
            self.events.push_back(Event::received(request, tag, len));
        }
        true
    }
}
