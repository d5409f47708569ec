//! The order of an endpoint's accesses, across the paths that they take.

use super::cadence::Cadence;
use super::hub::{Hub, Outcome, Waiter};
use super::lane::{Stalled, Step};
use super::rma::Action;
use ucs::Error;
use uct::{Conn, Put, Transport};

/// What is outstanding on an endpoint. Writes by message are numbered from one.
#[derive(Default)]
pub struct Ordering {
    pub writes: u64,
    pub confirmed: u64,
    /// The last write that a reply has been asked for.
    pub asked: u64,
    last_before_fence: u64,
    last_atomic: u64,
    /// Gets by message.
    pub reads: usize,
    /// Puts that share a report count as one.
    pub device_accesses: usize,
    has_silent_puts: bool,
    /// Of the device's puts, which a flush or a fence waits for.
    pub cadence: Cadence,
    /// Of writes by message, which only a flush does.
    pub message_cadence: Cadence,
    pub device_atomics: usize,
    /// What the next flush fails with.
    pub unreported: Option<Error>,
}

impl Ordering {
    pub fn confirm(&mut self, writes: u64) {
        self.confirmed = self.confirmed.max(writes);
    }

    #[cold]
    pub fn fail_next_flush(&mut self, why: &Error) {
        self.unreported.get_or_insert_with(|| why.clone());
    }

    /// Ends a flush or a close. A failure that would not be heard waits for the next.
    pub fn report_to(&mut self, hub: &mut Hub, waiter: Waiter) {
        let error = self.unreported.take_if(|_| hub.is_heard(waiter));
        hub.complete(waiter, Outcome { error, ..Outcome::default() });
    }

    #[inline(always)]
    pub fn count_write(&mut self, is_atomic: bool) {
        self.writes += 1;
        if is_atomic {
            self.last_atomic = self.writes;
        }
    }

    #[inline(always)]
    pub fn count_device_put(&mut self, put: Put) {
        let follows_silent = std::mem::replace(&mut self.has_silent_puts, put == Put::Silent);
        self.device_accesses += usize::from(!follows_silent && put != Put::Joined);
        self.cadence.note_put();
    }

    /// Has silent puts reported, since something is to wait for them.
    pub fn ask_about_puts(&mut self, transport: &mut dyn Transport, conn: Conn) {
        if std::mem::take(&mut self.has_silent_puts) {
            transport.report_puts(conn);
        }
    }

    #[inline(always)]
    pub fn note_wait(&mut self, is_flush: bool) {
        self.cadence.note_wait();
        if is_flush {
            self.message_cadence.note_wait();
        }
    }

    /// Later messages follow earlier ones anyway, so only other paths wait for the writes.
    pub fn pass_fence(&mut self) -> Step {
        self.last_before_fence = self.writes;
        if self.reads + self.device_accesses > 0 { Err(Stalled) } else { Ok(()) }
    }

    /// The write that must be confirmed before an access that does not go by message.
    #[inline(always)]
    pub fn precondition(&self, action: Action) -> u64 {
        match action {
            Action::Atomic { .. } => self.last_atomic.max(self.last_before_fence),
            _ => self.last_before_fence,
        }
    }

    /// Whether the CPU may do an access now, directly or by message.
    #[inline(always)]
    pub fn allows(&self, action: Action, is_direct: bool) -> bool {
        self.device_atomics == 0 && (!is_direct || self.precondition(action) <= self.confirmed)
    }

    /// Whether accesses are yet to end, and no write by message needs asking about.
    #[inline(always)]
    pub fn will_settle_unasked(&self) -> bool {
        let is_confirmed = self.confirmed == self.writes;
        if is_confirmed { self.reads + self.device_accesses > 0 } else { self.asked == self.writes }
    }

    pub fn is_settled(&self) -> bool {
        self.confirmed == self.writes
            && self.reads + self.device_accesses == 0
            && self.unreported.is_none()
    }
}
