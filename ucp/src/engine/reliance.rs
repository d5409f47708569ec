//! Whether an endpoint relies on its target's progress for puts and gets.
//!
//! To a target that polls, messages are several times quicker than the origin's own system calls.
//! To one that computes between its polls they are hundreds of times slower. So the time spent on
//! waiting is set against what [attaching](Attachment) would have cost, and a debt buys a
//! *spell* of that. Spells grow while the waits go on, so that trying messages again costs little.

use super::Engine;
use super::hub::{Hub, Route};
use super::link::{Link, Op};
use super::ordering::Path;
use super::rma::Action;
use std::time::{Duration, Instant};
use uct::{Attachment, Conn, Transport};

/// So long a wait is forgiven a target that has been prompt. All of these times are in nanoseconds.
const MOST_SAVINGS: u64 = 1_000_000;
const LONGEST_SPELL: u64 = 250_000_000;
/// A spell lasts up to 128 times the debt that has bought it.
const MOST_DOUBLINGS: u8 = 7;
/// The usual size of a ring.
const WORTH_WAITING: usize = 256 << 10;
/// What a sleep counts for, since no review comes between its end and the answer.
const SLEEP: Duration = Duration::from_micros(50);

/// Roughly what an attached access takes. An error of a few times moves only the point of balance.
#[inline(always)]
fn price(len: usize) -> u64 {
    1000 + len as u64 / 16
}

#[derive(Default)]
pub struct Reliance {
    /// What is left of the spell.
    spell: u64,
    /// The price of the accesses by message since the last review.
    unreviewed: u64,
    is_listed: bool,
    savings: u64,
    doublings: u8,
    /// When a review last found it waiting, and its count of messages then.
    last_seen: Option<(Instant, u64)>,
}

impl Reliance {
    #[inline(always)]
    fn attaches(&self, action: Action, len: usize) -> bool {
        // The kernel may store half a word byte by byte, under the eyes of one who waits for it.
        self.spell > 0
            && matches!((action, len), (Action::Get, _) | (Action::Put { .. }, 1 | 3 | 5..))
    }

    fn save(&mut self, price: u64) {
        self.savings = self.savings.saturating_add(price).min(MOST_SAVINGS);
        if self.savings == MOST_SAVINGS {
            self.doublings = 0;
        }
    }

    /// How long the wait has lasted since the last review, if no message has moved since.
    fn wait_until(&mut self, now: Instant, traffic: u64) -> Duration {
        let earlier = self.last_seen.replace((now, traffic)).filter(|earlier| earlier.1 == traffic);
        earlier.map_or(Duration::ZERO, |(then, _)| now.saturating_duration_since(then))
    }

    fn charge(&mut self, wait: Duration) {
        let wait = wait.as_nanos().min(LONGEST_SPELL.into()) as u64;
        let debt = wait.saturating_sub(self.savings);
        self.savings -= wait - debt;
        self.spell = (self.spell + (debt << self.doublings)).min(LONGEST_SPELL);
    }

    fn spend(&mut self, price: u64) {
        self.spell = self.spell.saturating_sub(price);
        if self.spell == 0 {
            self.doublings = (self.doublings + 1).min(MOST_DOUBLINGS);
        }
    }
}

impl Link {
    /// Follows the start of a put or a get by message.
    #[inline(always)]
    pub(super) fn rely_on_target(&mut self, hub: &mut Hub, len: usize) {
        if !std::mem::replace(&mut self.reliance.is_listed, true) {
            hub.reliant.push(self.id);
        }
        self.reliance.unreviewed = self.reliance.unreviewed.wrapping_add(price(len));
    }

    /// Whether an access is to be [attached](Self::attach), and nothing must come before it.
    #[inline(always)]
    pub(super) fn may_attach(&self, action: Action, place: (u64, usize)) -> bool {
        self.reliance.attaches(action, place.1)
            && self.ordering.allows(action, Path::Attachment, place)
    }

    /// The same, or else it is so long that by message it would have to wait as well, for room.
    pub(super) fn should_attach(&self, action: Action, place @ (_, len): (u64, usize)) -> bool {
        self.reliance.attaches(action, len)
            && (len >= WORTH_WAITING || self.ordering.allows(action, Path::Attachment, place))
    }

    /// Has `copy` put or get `len` bytes here and now. If it cannot, the spell is over.
    #[inline(never)]
    pub(super) fn attach(
        &mut self,
        (transport, conn): (&mut dyn Transport, Conn),
        len: usize,
        copy: impl FnOnce(&mut dyn Attachment) -> bool,
    ) -> bool {
        let is_done = transport.attachment(conn).is_some_and(copy);
        self.reliance.spend(if is_done { price(len) } else { LONGEST_SPELL });
        is_done
    }

    fn waits_for_target(&self) -> bool {
        self.ordering.awaits_answer() || matches!(self.foremost(), Some(Op::Access(_)))
    }
}

impl Engine {
    /// Whether a peer has attached a put since the last call. Its next one will end a sleep.
    pub fn has_been_put_to(&mut self) -> bool {
        (0..self.carriers.len()).fold(false, |any, it| any | self.transports[it].has_been_put_to())
    }

    /// Called now and then by a program that polls in vain, and before it sleeps.
    /// Returns whether any endpoint waits for its target.
    #[cold]
    pub fn review_reliance(&mut self, clock: impl FnOnce() -> Instant, will_sleep: bool) -> bool {
        let mut reliant = std::mem::take(&mut self.state.hub.reliant);
        let (now, mut is_any_waiting) = (std::cell::LazyCell::new(clock), false);
        reliant.retain(|&id| {
            let Some((link, _)) = self.state.link(id) else { return false };
            let can_attach =
                |it: Route| self.transports[it.transport].attachment(it.conn).is_some();
            let is_waiting = link.waits_for_target();
            let stays =
                (is_waiting || !link.ordering.is_settled()) && link.lane.is_some_and(can_attach);
            let unreviewed = std::mem::take(&mut link.reliance.unreviewed);
            link.reliance.save(unreviewed);
            link.reliance.is_listed = stays;
            if stays && is_waiting {
                let wait = link.reliance.wait_until(*now, link.sent + link.received);
                link.reliance.charge(if will_sleep { wait + SLEEP } else { wait });
                is_any_waiting = true;
            }
            stays
        });
        self.state.hub.reliant = reliant;
        is_any_waiting
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The part of 100,000 short accesses that are attached, and the mean time of all in microseconds,
    /// if the `n`th by message waits for `wait(n)` of those.
    fn outcome(wait: impl Fn(u64) -> u64) -> (f64, f64) {
        let (mut reliance, mut messages, mut micros) = (Reliance::default(), 0, 0);
        for _ in 0..100_000 {
            if reliance.attaches(Action::Get, 8) {
                reliance.spend(price(8));
                micros += 1;
            } else {
                reliance.save(price(8));
                reliance.charge(Duration::from_micros(wait(messages)));
                (micros, messages) = (micros + wait(messages), messages + 1);
            }
        }
        (1.0 - messages as f64 / 1e5, micros as f64 / 1e5)
    }

    #[test]
    fn a_target_that_seldom_polls_costs_little_more_than_attaching() {
        for gap in [5, 50, 500] {
            assert!(outcome(|_| gap).1 < 1.1, "{gap} us");
        }
        assert!(outcome(|n| if n % 60 == 59 { 500 } else { 0 }).1 < 1.1);
    }

    #[test]
    fn a_prompt_target_is_relied_on_and_a_stall_costs_no_more_than_itself() {
        assert_eq!(outcome(|_| 0).0, 0.0);
        assert_eq!(outcome(|n| if n % 5000 == 4999 { 900 } else { 0 }).0, 0.0);
        assert!((0.01..0.04).contains(&outcome(|n| if n == 5000 { 4000 } else { 0 }).0));
        assert!(outcome(|n| if n < 4 { 500 } else { 0 }).0 < 0.1);
    }

    #[test]
    fn only_time_in_which_no_message_moves_is_a_wait() {
        let (mut reliance, start) = (Reliance::default(), Instant::now());
        let looks = [(0, 7), (3, 7), (9, 8), (10, 8)];
        let waits = looks.map(|(at, traffic)| {
            reliance.wait_until(start + Duration::from_secs(at), traffic).as_secs()
        });
        assert_eq!(waits, [0, 3, 0, 1]);
    }
}
