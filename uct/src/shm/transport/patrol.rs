//! Which rings are polled. A *busy* one is, in every progress; a *quiet* one's writer rings a doorbell.

use super::{Shm, open_channel};
use crate::shm::channel::Channel;
use crate::{Conn, Sink};
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// One quiet ring is looked at in every so many polls, in case its doorbell was missed.
const PATROL_PERIOD: u32 = 1024;
/// The looks that all the busy rings share before the silent ones are no longer polled.
const SILENCE: u32 = 32 << 10;
/// To poll more would take longer than a doorbell does.
pub const MOST_BUSY: usize = 256;
/// Once there have been more, most messages need a doorbell anyway, and long polls only add to that.
const MOST_BUSY_IN_A_CROWD: usize = 32;

pub fn make_busy(busy: &mut Vec<Conn>, conn: Conn, channel: &mut Channel) {
    if channel.reader.is_quiet() {
        channel.reader.set_quiet(false);
        busy.push(conn);
    }
}

impl Shm {
    #[inline(always)]
    pub(super) fn must_patrol(&self, poll: u32) -> bool {
        poll.is_multiple_of(PATROL_PERIOD)
            || self.doorbell.words()[0].load(Relaxed) != 0
            || !self.ending.is_empty()
    }

    /// What progress does besides polling the busy rings.
    #[inline(never)]
    pub(super) fn patrol(&mut self, sink: &mut dyn Sink) -> usize {
        let doorbell = &self.doorbell.words()[0];
        if doorbell.load(Relaxed) != 0 {
            let bits = doorbell.swap(0, Acquire);
            self.find_news(bits);
        }
        if self.busy.len() < self.connections.len() {
            self.next_patrolled = (self.next_patrolled + 1) % self.connections.slots();
            self.look_at(Conn(self.next_patrolled as u32));
        }
        if self.polls.is_multiple_of(PATROL_PERIOD) {
            if self.lately_quiet.is_empty() {
                self.most_busy = MOST_BUSY;
            }
            while let Some(conn) = self.lately_quiet.pop() {
                self.look_at(conn);
            }
            if self.busy.len() > 1 {
                self.quiet_beyond((SILENCE / self.busy.len() as u32).max(PATROL_PERIOD / 2));
            }
        }
        if self.busy.len() > self.most_busy {
            self.keep_the_latest();
        }
        if self.ending.is_empty() { 0 } else { self.report_ended(sink) }
    }

    /// Starts to poll the quiet rings that have records, among those that the doorbell's `bits` select.
    #[cold]
    pub(super) fn find_news(&mut self, mut bits: u64) {
        while bits != 0 {
            let indices = (bits.trailing_zeros()..self.connections.slots() as u32).step_by(64);
            indices.for_each(|index| self.look_at(Conn(index)));
            bits &= bits - 1;
        }
    }

    fn look_at(&mut self, conn: Conn) {
        if let Some(channel) = open_channel(&mut self.connections, conn).filter(|it| it.has_work())
        {
            make_busy(&mut self.busy, conn, channel);
        }
    }

    /// Leaves about half as many busy as may be.
    #[cold]
    fn keep_the_latest(&mut self) {
        self.most_busy = MOST_BUSY_IN_A_CROWD;
        let silence = |&conn: &Conn| {
            open_channel(&mut self.connections, conn)
                .map_or(0, |it| self.polls.wrapping_sub(it.heard_at))
        };
        let mut silences = Vec::from_iter(self.busy.iter().map(silence));
        self.quiet_beyond(*silences.select_nth_unstable(self.most_busy / 2).1);
    }

    /// Stops polling those that have been silent for more than so many polls.
    fn quiet_beyond(&mut self, patience: u32) {
        self.busy.retain(|&conn| {
            open_channel(&mut self.connections, conn).is_some_and(|channel| {
                let is_busy =
                    self.polls.wrapping_sub(channel.heard_at) <= patience || channel.has_work();
                if !is_busy {
                    channel.reader.set_quiet(true);
                    self.lately_quiet.push(conn);
                }
                is_busy
            })
        });
    }
}
