//! The ends of all connections, and the packets between them.

use super::{Weather, device::Job};
use crate::{Access, Caller, Ending, Identity};
use std::collections::VecDeque;
use ucs::slab::{Id, Slab};
use ucs::{Error, Result, Span, SpanMut, error};

/// How many polls it takes to notice a loss.
const RESEND_TIMEOUT: u64 = 150;

/// One worker's place on one fabric.
pub struct Port {
    pub identity: Identity,
    pub fabric: u8,
    pub listens: bool,
    /// Whether its sends ignore the window.
    pub has_way: bool,
}

pub enum Packet {
    Knock(Caller),
    Welcome,
    Message { kind: u8, word: u64, body: Vec<u8>, divisible: bool },
    HangUp(Error),
}

impl Packet {
    /// What it takes of the window.
    pub fn weight(&self) -> usize {
        if let Self::Message { body, .. } = self { body.len() + 16 } else { 0 }
    }
}

pub struct End {
    pub port: Id,
    /// The workers at this end and at the other.
    workers: (u64, u64),
    /// `None` once either has hung up.
    pub other: Option<Id>,
    /// The other end, while this one drains.
    drains_to: Option<Id>,
    /// Whether the sink knows of it.
    pub is_known: bool,
    /// Each packet with the time of its arrival. It is read only after those before it.
    pub inbox: VecDeque<(u64, Packet)>,
    /// The weight of the other end's outbox and of this inbox.
    pub unread: usize,
    /// Sends that were posted.
    pub outbox: VecDeque<Packet>,
    /// How many of them a drain has sent.
    pub drained: usize,
    pub jobs: Vec<Job>,
    /// Each with the time at which its key is ready.
    pub exposed: Slab<(Span<'static>, u64)>,
    /// When to report the end, and how. The device goes on working until then.
    pub closed: Option<(u64, Result<()>)>,
}

impl End {
    pub fn is_still(&self) -> bool {
        self.inbox.is_empty()
            && self.outbox.is_empty()
            && self.jobs.is_empty()
            && self.closed.is_none()
    }
}

pub struct World {
    pub random: fastrand::Rng,
    pub weather: Weather,
    /// The fabric on which dials vanish.
    pub barred: Option<u8>,
    pub now: u64,
    /// The latest time that anything has been set for.
    pub last_due: u64,
    pub ports: Slab<Port>,
    pub ends: Slab<End>,
    pub regions: Slab<(SpanMut<'static>, Access)>,
}

impl World {
    pub fn new(seed: u64, weather: Weather) -> Self {
        let (random, (ports, ends, regions)) = (fastrand::Rng::with_seed(seed), Default::default());
        Self { random, weather, barred: None, now: 0, last_due: 0, ports, ends, regions }
    }

    pub fn happens(&mut self, chance: f32) -> bool {
        self.random.f32() < chance
    }

    /// When something that sets out now gets there.
    pub fn draw_due(&mut self) -> u64 {
        let mut due = self.now + self.random.u64(..=self.weather.delay);
        while self.happens(self.weather.loss) {
            due += RESEND_TIMEOUT;
        }
        self.last_due = self.last_due.max(due);
        due
    }

    pub fn add_end(&mut self, port: Id, workers: (u64, u64), other: Option<Id>) -> Id {
        let (inbox, outbox, jobs, exposed) = Default::default();
        self.ends.insert(End {
            port,
            workers,
            other,
            drains_to: None,
            is_known: other.is_none(),
            inbox,
            unread: 0,
            outbox,
            drained: 0,
            jobs,
            exposed,
            closed: None,
        })
    }

    pub fn transmit(&mut self, to: Option<Id>, packet: Packet) {
        let due = self.draw_due();
        if let Some(end) = to.and_then(|to| self.ends.get_mut(to)) {
            end.inbox.push_back((due, packet));
        }
    }

    /// Stops all traffic at one end, and lets the other know.
    pub fn hang_up(&mut self, id: Id, ending: Ending, result: Result<()>) {
        let (now, due) = (self.now, self.now + self.random.u64(..=self.weather.delay));
        let Some(end) = self.ends.get_mut(id) else { return };
        end.closed.get_or_insert((due, result));
        end.inbox.clear();
        let other = end.other.take().or(end.drains_to.take_if(|_| ending == Ending::Abort));
        let outbox = std::mem::take(&mut end.outbox);
        if ending == Ending::Drain {
            end.drains_to = end.drains_to.or(other);
            end.drained += other.map_or(0, |_| outbox.len());
        }
        let Some(far) = other.and_then(|other| self.ends.get_mut(other)) else { return };
        far.other = None;
        match ending {
            Ending::Drain => outbox.into_iter().for_each(|packet| self.transmit(other, packet)),
            // Nobody is left to send again what has not arrived.
            Ending::Abort => {
                let arrived = |(due, packet): &&(u64, Packet)| {
                    *due <= now || matches!(packet, Packet::Knock(_))
                };
                far.inbox.truncate(far.inbox.iter().take_while(arrived).count());
            }
        }
        self.transmit(other, Packet::HangUp(error!(Disconnected, "the peer has closed or exited")));
    }

    /// Fails the ends that `is_hit` picks by their own and their peer's worker.
    pub fn sever(&mut self, is_hit: impl Fn(u64, u64) -> bool) {
        for id in self.ends.ids_where(|end| is_hit(end.workers.0, end.workers.1)) {
            self.hang_up(id, Ending::Abort, Err(error!(Disconnected, "the link is cut")));
        }
    }
}
