//! Exactly-once, in-order delivery over a wire that loses, repeats and reorders.
//!
//! This is state alone: it is handed the time and the packets. Every transmission, first or
//! repeated, has a fresh *stamp*, and acknowledgements echo the latest to arrive. So round trips
//! are measured even across resends, and a packet is known to be lost as soon as later
//! transmissions have overtaken it.

use std::collections::VecDeque;

/// Microseconds since any fixed moment.
pub type Micros = u64;
pub const NEVER: Micros = Micros::MAX;

/// The most packets beyond the first unacknowledged one; the width of [`Held`].
pub const WINDOW: usize = 128;
/// Close to the wrap, so that every connection exercises it.
const FIRST_SEQUENCE: u32 = u32::MAX - 40;
const MIN_WINDOW: u8 = 4;
const FIRST_WINDOW: u8 = 16;
/// How many later transmissions must overtake a packet before it counts as lost.
const OVERTAKEN: u16 = 3;
const ACK_EVERY: u8 = 32;
/// How long an acknowledgement waits for a packet to ride on.
const ACK_DELAY: Micros = 1000;
const MIN_TIMEOUT: Micros = 3 * ACK_DELAY;
const FIRST_TIMEOUT: Micros = 10_000;
const MAX_TIMEOUT: Micros = 250_000;

/// What a data packet says about itself.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Label {
    pub sequence: u32,
    pub stamp: u16,
    pub ack_now: bool,
}

/// What a receiver has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ack {
    /// Everything before this.
    pub next: u32,
    /// The stamp that arrived last.
    pub echo: u16,
}

/// What else it has: bit `n` stands for packet `next + n`. An ack that rides on data leaves this out.
pub type Held = u128;

pub struct Transmission<'a, P> {
    pub label: Label,
    pub packet: &'a P,
    pub repeated: bool,
    /// It follows a silence, so the receiver may need waking.
    pub after_timeout: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Unsent,
    Flying,
    Lost,
    Held,
}

struct Slot<P> {
    packet: P,
    fate: Fate,
    stamp: u16,
    sent_at: u32,
}

pub struct Sender<P> {
    /// Everything from the first unacknowledged packet on.
    slots: VecDeque<Slot<P>>,
    deadline: Micros,
    first: u32,
    round_trip: u32,
    round_trip_spread: u32,
    stamp: u16,
    /// How many slots have been sent at least once.
    sent: u8,
    flying: u8,
    lost: u8,
    window: u8,
    slow_start_until: u8,
    acked_since_growth: u8,
    /// Losses among this many leading slots belong to the congestion already reacted to.
    recovering: u8,
    timeouts: u8,
    probe_due: bool,
}

impl<P> Default for Sender<P> {
    fn default() -> Self {
        Self {
            slots: VecDeque::new(),
            deadline: NEVER,
            first: FIRST_SEQUENCE,
            round_trip: 0,
            round_trip_spread: 0,
            stamp: 0,
            sent: 0,
            flying: 0,
            lost: 0,
            window: FIRST_WINDOW,
            slow_start_until: WINDOW as u8,
            acked_since_growth: 0,
            recovering: 0,
            timeouts: 0,
            probe_due: false,
        }
    }
}

impl<P> Sender<P> {
    pub fn push(&mut self, packet: P) {
        self.slots.push_back(Slot { packet, fate: Fate::Unsent, stamp: 0, sent_at: 0 });
    }

    /// How many packets are not yet acknowledged.
    pub fn queued(&self) -> usize {
        self.slots.len()
    }

    /// Whether any packet is yet to be sent, or to be sent again.
    #[inline]
    pub fn has_more_to_send(&self) -> bool {
        self.slots.len() > self.sent.into() || self.lost > 0
    }

    /// The last packet, while it can still be added to.
    pub fn unsent_tail(&mut self) -> Option<&mut P> {
        self.slots.back_mut().filter(|slot| slot.fate == Fate::Unsent).map(|slot| &mut slot.packet)
    }

    /// When to call [`expire`](Self::expire).
    pub fn deadline(&self) -> Micros {
        self.deadline
    }

    /// How many timeouts have passed since the peer last acknowledged anything.
    pub fn timeouts(&self) -> u8 {
        self.timeouts
    }

    /// How long to wait for an answer, after `tries` that had none.
    pub fn timeout(&self, tries: u8) -> Micros {
        let base = match self.round_trip {
            0 => FIRST_TIMEOUT,
            mean => MIN_TIMEOUT + Micros::from(mean) + 4 * Micros::from(self.round_trip_spread),
        };
        (base << (tries / 2).min(8)).min(MAX_TIMEOUT)
    }

    /// The next packet to put on the wire, lost ones first.
    pub fn transmit(&mut self, now: Micros) -> Option<Transmission<'_, P>> {
        let after_timeout = std::mem::take(&mut self.probe_due);
        if self.flying >= self.window && !after_timeout {
            return None;
        }
        let repeated = self.lost > 0;
        let index = match repeated {
            true => self.slots.iter().position(|slot| slot.fate == Fate::Lost)?,
            false => {
                Some(usize::from(self.sent)).filter(|&at| at < self.slots.len().min(WINDOW))?
            }
        };
        self.lost -= u8::from(repeated);
        self.sent += u8::from(!repeated);
        // The answer to a probe shows whatever is still missing to be lost.
        let mut label = self.label(index, if after_timeout { OVERTAKEN } else { 1 });
        label.ack_now |= repeated;
        self.take_off(label.stamp, now);
        let slot = &mut self.slots[index];
        (slot.fate, slot.stamp, slot.sent_at) = (Fate::Flying, label.stamp, now as u32);
        Some(Transmission { label, packet: &slot.packet, repeated, after_timeout })
    }

    /// The label of a new packet, if that could go on the wire at once.
    #[inline]
    pub fn next_label(&self) -> Option<Label> {
        let index = self.slots.len();
        let has_room = self.flying < self.window && index < WINDOW;
        (has_room && index == self.sent.into() && self.lost == 0 && !self.probe_due)
            .then(|| self.label(index, 1))
    }

    /// Keeps a packet that has gone on the wire with the [`next_label`](Self::next_label).
    #[inline]
    pub fn push_sent(&mut self, packet: P, now: Micros) {
        let stamp = self.stamp.wrapping_add(1);
        self.sent += 1;
        self.take_off(stamp, now);
        self.slots.push_back(Slot { packet, fate: Fate::Flying, stamp, sent_at: now as u32 });
    }

    #[inline]
    fn label(&self, index: usize, stamps_on: u16) -> Label {
        let flying = self.flying + 1;
        Label {
            sequence: self.first.wrapping_add(index as u32),
            stamp: self.stamp.wrapping_add(stamps_on),
            ack_now: flying == self.window / 2 || flying >= self.window || index + 1 == WINDOW,
        }
    }

    #[inline]
    fn take_off(&mut self, stamp: u16, now: Micros) {
        (self.stamp, self.flying) = (stamp, self.flying + 1);
        if self.deadline == NEVER {
            self.deadline = now + self.timeout(self.timeouts);
        }
    }

    /// Hands the packets that `ack` covers to `release`. A stale or forged one does nothing.
    #[inline(always)]
    pub fn acknowledge(
        &mut self,
        now: Micros,
        ack: Ack,
        held: Option<Held>,
        mut release: impl FnMut(P),
    ) {
        let count = ack.next.wrapping_sub(self.first) as usize;
        if count > usize::from(self.sent) {
            return;
        }
        let mut news = 0;
        for _ in 0..count {
            news += usize::from(self.settle(now, 0, ack.echo));
            self.slots.pop_front().into_iter().for_each(|slot| release(slot.packet));
        }
        self.first = ack.next;
        self.sent -= count as u8;
        self.recovering = self.recovering.saturating_sub(count as u8);
        if let Some(held) = held {
            let held = (1..usize::from(self.sent)).filter(|index| held >> index & 1 != 0);
            news += held.filter(|&index| self.settle(now, index, ack.echo)).count();
            self.find_losses(ack.echo);
        }
        if news + count > 0 {
            self.widen(news as u8);
            self.timeouts = 0;
            self.deadline = if self.sent == 0 { NEVER } else { now + self.timeout(0) };
        }
    }

    /// Notes that the peer has a packet, and says whether that is news.
    #[inline]
    fn settle(&mut self, now: Micros, index: usize, echo: u16) -> bool {
        let slot = &mut self.slots[index];
        match std::mem::replace(&mut slot.fate, Fate::Held) {
            Fate::Flying => self.flying -= 1,
            Fate::Lost => self.lost -= 1,
            Fate::Held | Fate::Unsent => return false,
        }
        if slot.stamp == echo {
            let sample = (now as u32).wrapping_sub(slot.sent_at).clamp(1, MAX_TIMEOUT as u32);
            (self.round_trip, self.round_trip_spread) = match self.round_trip {
                0 => (sample, sample / 2),
                mean => {
                    let spread = (3 * self.round_trip_spread + mean.abs_diff(sample)) / 4;
                    ((7 * mean + sample) / 8, spread)
                }
            };
        }
        true
    }

    fn find_losses(&mut self, echo: u16) {
        // When the latest transmission has arrived, nothing more will come to overtake the rest.
        let margin = if echo == self.stamp { 1 } else { OVERTAKEN as i16 };
        for index in 0..self.sent {
            let slot = &mut self.slots[usize::from(index)];
            if slot.fate == Fate::Flying && echo.wrapping_sub(slot.stamp) as i16 >= margin {
                slot.fate = Fate::Lost;
                self.flying -= 1;
                self.lost += 1;
                if index >= self.recovering {
                    self.narrow();
                }
            }
        }
    }

    fn widen(&mut self, acked: u8) {
        if self.window < self.slow_start_until {
            self.window = self.window.saturating_add(acked).min(self.slow_start_until);
        } else if self.recovering == 0 && usize::from(self.window) < WINDOW {
            self.acked_since_growth = self.acked_since_growth.saturating_add(acked);
            if self.acked_since_growth >= self.window {
                self.acked_since_growth = 0;
                self.window += 1;
            }
        }
    }

    fn narrow(&mut self) {
        self.window = (self.window / 2).max(MIN_WINDOW);
        self.slow_start_until = self.window;
        self.recovering = self.sent;
    }

    /// If the deadline has passed, has the oldest packet sent again.
    pub fn expire(&mut self, now: Micros) {
        let Some(oldest) = self.slots.front_mut().filter(|_| now >= self.deadline) else { return };
        match std::mem::replace(&mut oldest.fate, Fate::Lost) {
            Fate::Flying => (self.flying, self.lost) = (self.flying - 1, self.lost + 1),
            Fate::Held => self.lost += 1,
            Fate::Lost | Fate::Unsent => {}
        }
        self.probe_due = true;
        self.timeouts = self.timeouts.saturating_add(1);
        self.deadline = now + self.timeout(self.timeouts);
        // One timeout more often means a busy receiver than a busy fabric.
        if self.timeouts == 2 {
            self.narrow();
            self.window = MIN_WINDOW;
        }
    }

    /// Gives back the queue's memory, if it is empty.
    pub fn rest(&mut self) {
        self.slots.shrink_to_fit();
    }

    pub fn into_packets(self) -> impl Iterator<Item = P> {
        self.slots.into_iter().map(|slot| slot.packet)
    }
}

/// Packets that came early, by their sequence modulo [`WINDOW`].
struct Early<P> {
    held: Held,
    packets: [Option<P>; WINDOW],
}

pub struct Receiver<P> {
    early: Option<Box<Early<P>>>,
    deadline: Micros,
    next: u32,
    echo: u16,
    unacked: u8,
    /// The sender needs a whole acknowledgement, not one that rides on data.
    urgent: bool,
}

impl<P> Default for Receiver<P> {
    fn default() -> Self {
        Self {
            early: None,
            deadline: NEVER,
            next: FIRST_SEQUENCE,
            echo: 0,
            unacked: 0,
            urgent: false,
        }
    }
}

impl<P> Receiver<P> {
    /// Says whether to deliver this packet, and then those from [`pop`](Self::pop).
    /// One that is early is kept as a `copy`.
    pub fn arrive(&mut self, now: Micros, label: Label, copy: impl FnOnce() -> P) -> bool {
        let ahead = label.sequence.wrapping_sub(self.next) as usize;
        self.echo = label.stamp;
        self.unacked = self.unacked.saturating_add(1);
        self.urgent |= label.ack_now || ahead != 0 || self.early.is_some();
        let prompt = self.urgent || self.unacked >= ACK_EVERY;
        self.deadline = self.deadline.min(if prompt { now } else { now + ACK_DELAY });
        if ahead == 0 {
            self.advance();
        } else if ahead < WINDOW {
            let empty = || Box::new(Early { held: 0, packets: [const { None }; WINDOW] });
            let early = self.early.get_or_insert_with(empty);
            early.held |= 1 << ahead;
            early.packets[label.sequence as usize % WINDOW].get_or_insert_with(copy);
        }
        ahead == 0
    }

    /// Takes the next packet in order, if its acknowledgement can wait. The caller delivers it, and
    /// must [`start_delay`](Self::start_delay).
    #[inline(always)]
    pub fn arrive_in_turn(&mut self, label: Label) -> bool {
        let can_wait = !label.ack_now && !self.urgent && self.unacked < ACK_EVERY - 1;
        let is_in_turn = can_wait && label.sequence == self.next && self.early.is_none();
        if is_in_turn {
            (self.next, self.echo) = (self.next.wrapping_add(1), label.stamp);
            self.unacked += 1;
        }
        is_in_turn
    }

    /// Sets the deadline of an acknowledgement, unless it has gone since.
    #[inline]
    pub fn start_delay(&mut self, now: Micros) {
        if self.unacked > 0 {
            self.deadline = self.deadline.min(now + ACK_DELAY);
        }
    }

    /// The next packet in order, if it came early.
    pub fn pop(&mut self) -> Option<P> {
        let packet = self.early.as_mut()?.packets[self.next as usize % WINDOW].take()?;
        self.advance();
        Some(packet)
    }

    fn advance(&mut self) {
        self.next = self.next.wrapping_add(1);
        self.early.take_if(|early| {
            early.held >>= 1;
            early.held == 0
        });
    }

    /// When to send [`ack`](Self::ack).
    pub fn deadline(&self) -> Micros {
        self.deadline
    }

    pub fn ack(&mut self) -> (Ack, Held) {
        self.urgent = false;
        (self.ack_on_data(), self.early.as_ref().map_or(0, |early| early.held))
    }

    /// The acknowledgement for a data packet to carry.
    pub fn ack_on_data(&mut self) -> Ack {
        if !self.urgent {
            (self.deadline, self.unacked) = (NEVER, 0);
        }
        Ack { next: self.next, echo: self.echo }
    }
}
