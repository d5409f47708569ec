//! Deadlines: resends, delayed acks, unanswered control packets and silent peers.
//!
//! Progress meets them to the microsecond. The async thread is only a backstop, and is asked
//! for so seldom that a busy worker hardly notices it.

use super::reliability::{Micros, NEVER};
use super::{Datagrams, MAX_BYES, Peer, RECEIVES, State};
use crate::{Sink, neighbours};
use rustix::time::{ClockId, clock_gettime};
use std::time::{Duration, Instant};
use ucs::slab::Id;
use ucs::{error, stopwatch};

/// The async thread is not asked to come sooner than this.
const BACKSTOP: Micros = 4000;
/// Nor, in the end, sooner than this for what an owner that keeps polling will do itself.
const BACKSTOP_WHILE_DRIVEN: Micros = 256_000;
/// An owner that polls once in this long, on average, meets its own deadlines.
const DRIVEN_POLL: Micros = 1000;
/// Deadlines that are closer together than this are met in one pass.
const GRAIN: Micros = 200;
/// How many peers one call checks for silence.
const SWEEP_STEP: usize = 256;
/// A process that was stopped must ask before it takes its peers for dead.
const MIN_PROBES: u8 = 4;
/// No mere loss takes the same packet this often, and spares the answers to probes.
const MIN_UNHEEDED: u16 = 16;

pub(super) struct Timers {
    epoch: Instant,
    epoch_reading: Micros,
    /// The peers that have a deadline, or lately had one.
    timed: Vec<Id>,
    /// No deadline is earlier.
    due: Micros,
    /// When `service` has been asked for.
    wish: Micros,
    sweep_due: Micros,
    sweep_from: usize,
    /// The slots that have ever held a peer.
    slots: usize,
    /// Since the last service.
    polls: u32,
    backstop: Micros,
}

/// The clock of [`Instant`], without the layers around it: every packet reads it.
#[inline]
fn read_clock() -> Micros {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as Micros * 1_000_000 + time.tv_nsec as Micros / 1000
}

impl Timers {
    pub fn new() -> Self {
        Self {
            // In this order, the async thread never comes before a deadline.
            epoch_reading: read_clock(),
            epoch: Instant::now() + Duration::from_micros(1),
            timed: Vec::new(),
            due: NEVER,
            wish: NEVER,
            sweep_due: NEVER,
            sweep_from: 0,
            slots: 0,
            polls: 0,
            backstop: BACKSTOP,
        }
    }

    #[inline]
    pub fn now(&self) -> Micros {
        read_clock() - self.epoch_reading
    }

    /// Counts a poll, and says whether a deadline has passed. Only one in sixteen reads the clock.
    #[inline(always)]
    pub fn has_come_due(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.polls.is_multiple_of(16) && self.is_overdue()
    }

    #[inline(never)]
    fn is_overdue(&self) -> bool {
        self.due != NEVER && self.now() >= self.due
    }

    /// To be called whenever one of a peer's deadlines may have come closer.
    #[inline]
    pub fn watch(&mut self, id: Id, peer: &mut Peer) {
        self.due = self.due.min(peer.deadline());
        if !std::mem::replace(&mut peer.is_timed, true) {
            self.timed.push(id);
        }
    }

    /// Each service takes the core and the lock from the owner, so they thin out while it polls.
    pub fn note_service(&mut self) {
        let is_driven =
            Micros::from(std::mem::take(&mut self.polls)) >= self.backstop / DRIVEN_POLL;
        self.backstop =
            if is_driven { (2 * self.backstop).min(BACKSTOP_WHILE_DRIVEN) } else { BACKSTOP };
        self.wish = NEVER;
    }

    /// The owner sleeps or is away. Says whether a deadline may now need an earlier service.
    pub fn note_absence(&mut self) -> bool {
        self.polls = 0;
        std::mem::replace(&mut self.backstop, BACKSTOP) > BACKSTOP
    }
}

impl Peer {
    #[inline]
    fn deadline(&self) -> Micros {
        match self.is_established() {
            true => self.chase.min(self.sender.deadline()).min(self.receiver.deadline()),
            false => self.chase,
        }
    }

    /// Returns about how long the peer has been answering while one packet never reaches it.
    fn note_timeout(&mut self) -> Micros {
        let timeouts = self.sender.timeouts();
        self.unheeded = match timeouts {
            0 => 0,
            _ => self.unheeded.saturating_add((self.chase == NEVER).into()),
        };
        let is_chance = self.unheeded < MIN_UNHEEDED;
        if is_chance { 0 } else { Micros::from(self.unheeded) * self.sender.timeout(timeouts) }
    }

    /// Precedes a probe. If this process has been suspended, the peer may be too, and may resume later.
    fn excuse_own_absence(&mut self, now: Micros, keepalive: Micros) {
        let absence =
            (now - self.chase).saturating_sub(stopwatch::LONGEST_STEP.as_micros() as Micros);
        let before_asking = if self.tries == 0 { now.saturating_sub(keepalive / 2) } else { 0 };
        self.heard = (self.heard + absence).clamp(before_asking, now);
    }

    #[inline]
    pub(super) fn note_life(&mut self, now: Micros) {
        (self.heard, self.chase, self.tries) = (now, NEVER, 0);
    }
}

impl Datagrams {
    #[inline]
    pub(super) fn ask_for_service(&mut self, now: Micros) {
        let timers = &mut self.timers;
        let is_ailing = self.outbox.failure.is_some() && !self.is_reviving && self.broken.is_none();
        let for_either = if self.dirty.is_empty() { timers.due } else { now };
        let for_service = if is_ailing { now } else { timers.sweep_due };
        let due = for_either.max(now + timers.backstop).min(for_service.max(now + BACKSTOP));
        if due < timers.wish {
            timers.wish = due;
            self.services.service_by(timers.epoch + Duration::from_micros(due));
        }
    }

    /// Orders what it lacks of those that a transport with peers has.
    pub(super) fn order_buffers(&mut self) {
        self.grow_receives(RECEIVES);
        self.buffers.expect_traffic();
        self.outbox.expect_traffic();
    }

    /// Brings a new peer under the keepalive. The first has the rest of the buffers made.
    pub(super) fn enrol(&mut self, id: Id, now: Micros) {
        self.order_buffers();
        self.timers.slots = self.timers.slots.max(id.index() + 1);
        self.timers.sweep_due = self.timers.sweep_due.min(now + self.keepalive() / 8);
    }

    fn keepalive(&self) -> Micros {
        self.options.keepalive.as_micros().min((NEVER / 4).into()) as Micros
    }

    /// Starts to probe the peers that have been silent for a quarter of the keepalive timeout.
    pub(super) fn sweep(&mut self, now: Micros) {
        if now < self.timers.sweep_due {
            return;
        }
        let (keepalive, timers) = (self.keepalive(), &mut self.timers);
        let end = timers.slots.min(timers.sweep_from + SWEEP_STEP);
        for index in timers.sweep_from..end {
            if let Some(id) = self.peers.id_at(index)
                && let Some(peer) = self.peers.get_mut(id)
                && peer.chase == NEVER
                && now.saturating_sub(peer.heard) >= keepalive / 4
            {
                peer.chase = now;
                timers.watch(id, peer);
            }
        }
        if end == timers.slots {
            self.outbox.take_pulse();
        }
        (timers.sweep_from, timers.sweep_due) = match end < timers.slots {
            true => (end, now),
            false if self.peers.is_empty() => (0, NEVER),
            false => (0, now + keepalive / 8),
        };
    }

    /// Acts on the deadlines that have passed, and returns how many connections that ended.
    pub(super) fn expire(&mut self, now: Micros, sink: &mut dyn Sink) -> usize {
        if now < self.timers.due {
            return 0;
        }
        self.timers.due = NEVER;
        let mut ended = 0;
        let mut timed = std::mem::take(&mut self.timers.timed);
        timed.retain(|&id| {
            ended += usize::from(self.expire_peer(id, now, sink));
            let Some(peer) = self.peers.get_mut(id) else { return false };
            self.timers.due = self.timers.due.min(peer.deadline().max(now + GRAIN));
            peer.is_timed = peer.deadline() != NEVER;
            if !peer.is_timed && peer.sender.queued() == 0 {
                peer.sender.rest();
                peer.partial.shrink_to_fit();
            }
            peer.is_timed
        });
        timed.append(&mut self.timers.timed);
        self.timers.timed = timed;
        ended
    }

    fn expire_peer(&mut self, id: Id, now: Micros, sink: &mut dyn Sink) -> bool {
        let keepalive = self.keepalive();
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.deadline() <= now) else {
            return false;
        };
        if peer.is_established() {
            if peer.sender.deadline() <= now
                && self.outbox.has_room()
                && peer.note_timeout() >= keepalive
            {
                let why = error!(
                    Disconnected,
                    "the peer answers, but a packet for it never arrives; is the MTU of a switch \
                     on the way less than the ports' {} bytes?",
                    peer.mtu
                );
                self.leave(id, Err(why), now, sink);
                return true;
            }
            peer.sender.expire(now);
            // Only a probe can be answered by a peer that has forgotten the connection.
            if peer.sender.timeouts() >= 2 && peer.chase == NEVER {
                peer.chase = now;
            }
        }
        let (state, tries, is_due) = (peer.state, peer.tries, peer.chase <= now);
        if is_due {
            peer.excuse_own_absence(now, keepalive);
        }
        if now.saturating_sub(peer.heard) >= keepalive / 2 && neighbours::is_stopped(peer.process) {
            peer.heard = now;
        }
        let is_dead = tries >= MIN_PROBES && now.saturating_sub(peer.heard) >= keepalive;
        let may_be_read = peer.sender.queued() > 0
            && !self.outbox.has_completed(peer.last_request)
            && self.broken.is_none();
        self.mark_dirty(id);
        match state {
            _ if !is_due => {}
            State::Leaving if tries >= MAX_BYES && !may_be_read => self.remove(id),
            State::Leaving => {
                self.outbox.signal_next();
                self.chase(id, now);
            }
            _ if is_dead => {
                let timeout = self.options.keepalive;
                let why = match state {
                    State::Knocking | State::Greeted => {
                        error!(
                            Unreachable,
                            "no answer over {} in {timeout:?}",
                            self.device.port().name
                        )
                    }
                    _ => error!(
                        Disconnected,
                        "the peer has been silent for {timeout:?} (FERRULE_KEEPALIVE_TIMEOUT)"
                    ),
                };
                self.leave(id, Err(why), now, sink);
                return true;
            }
            _ => self.chase(id, now),
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn serve_after(timers: &mut Timers, polls: u32) -> Micros {
        timers.polls += polls;
        timers.note_service();
        timers.backstop
    }

    #[test]
    fn services_thin_out_only_while_the_owner_keeps_polling() {
        let mut timers = Timers::new();
        let settle = |timers: &mut Timers| (0..10).map(|_| serve_after(timers, 1000)).last();
        assert_eq!(settle(&mut timers), Some(BACKSTOP_WHILE_DRIVEN));
        assert_eq!(serve_after(&mut timers, 20), BACKSTOP);
        assert!(!timers.note_absence());
        settle(&mut timers);
        assert!(timers.note_absence());
        assert_eq!(timers.backstop, BACKSTOP);
    }
}
