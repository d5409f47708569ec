//! The order of an endpoint's accesses, across the paths that they take.
//!
//! Besides what a fence asks for, an atomic follows every earlier write, and keeps its order with
//! every access to its word. One ring or one queue pair would grant that, and Open MPI relies on it.

use super::cadence::Cadence;
use super::hub::{Hub, Outcome, Waiter};
use super::lane::{Stalled, Step};
use super::rma::Action;
use std::ops::Range;
use ucs::Error;
use uct::{Conn, Put, Transport};

/// How many gets by message, or accesses by a device, may be under way. The rest wait in the backlog.
const WINDOW: usize = 1024;
/// A target copies what its unanswered gets would read before it lets a write change that. So a
/// write waits if it may hit gets that are longer together. Only [`WINDOW`] bounds the short ones.
const MAX_PRESERVED: usize = 1 << 20;

/// Who does an access.
#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    /// This thread, with its own loads and stores.
    Mapping,
    /// This thread, through the kernel, in place of messages.
    Attachment,
    Device,
    /// The target's worker.
    Message,
}

/// What is outstanding on an endpoint. Writes by message are numbered from one.
#[derive(Default)]
pub struct Ordering {
    pub writes: u64,
    pub confirmed: u64,
    /// The last write that a reply has been asked for.
    pub asked: u64,
    last_before_fence: u64,
    last_put: u64,
    last_atomic: u64,
    /// It covers the words of the atomics by message that are unconfirmed.
    atomic_words: Range<u64>,
    /// Gets by message.
    pub reads: usize,
    /// It covers all those since there was last none.
    read_range: Range<u64>,
    read_bytes: usize,
    pub device_accesses: usize,
    /// Those of them that are puts from a copy, where all that share a report count as one.
    copied_puts: usize,
    pub put_reports: u64,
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
    pub fn count_write(&mut self, action: Action, address: u64) {
        self.writes += 1;
        if let Action::Atomic { width, .. } = action {
            let (words, end) = (&mut self.atomic_words, address.saturating_add(width as u64));
            *words = match self.last_atomic > self.confirmed {
                true => words.start.min(address)..words.end.max(end),
                false => address..end,
            };
            self.last_atomic = self.writes;
        } else {
            self.last_put = self.writes;
        }
    }

    #[inline(always)]
    pub fn count_read(&mut self, (address, len): (u64, usize)) {
        let (read, end) = (&self.read_range, address.saturating_add(len as u64));
        (self.read_range, self.read_bytes) = match self.reads {
            0 => (address..end, len),
            _ => (read.start.min(address)..read.end.max(end), self.read_bytes.saturating_add(len)),
        };
        self.reads += 1;
    }

    #[inline(always)]
    pub fn count_device_put(&mut self, put: Put) {
        let follows_silent = std::mem::replace(&mut self.has_silent_puts, put == Put::Silent);
        let is_new = usize::from(!follows_silent && put != Put::Joined);
        self.device_accesses += is_new;
        self.copied_puts += is_new;
        self.cadence.note_put();
    }

    #[inline(always)]
    pub fn count_put_report(&mut self) {
        self.device_accesses -= 1;
        self.copied_puts -= 1;
        self.put_reports += 1;
    }

    /// What the count of those will be once the puts so far have arrived.
    pub fn put_reports_due(&self) -> u64 {
        self.put_reports + self.copied_puts as u64
    }

    /// Whether an access that has started still uses its caller's buffer.
    #[inline(always)]
    pub fn holds_buffers(&self) -> bool {
        self.reads + self.device_accesses > self.copied_puts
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
        if self.reads + self.device_accesses > 0 { Err(Stalled::ForNews) } else { Ok(()) }
    }

    /// The write that must be confirmed before an access that does not go by message.
    #[inline(always)]
    pub fn precondition(&self, action: Action, path: Path, place: (u64, usize)) -> u64 {
        // Nobody can tell when attaching begins, so it follows the puts before it as a message would.
        let last_put = if path == Path::Attachment { self.last_put } else { 0 };
        last_put.max(match action {
            Action::Atomic { .. } => self.writes,
            _ if overlaps(&self.atomic_words, place) => {
                self.last_atomic.max(self.last_before_fence)
            }
            _ => self.last_before_fence,
        })
    }

    /// Whether every access has ended that this one must follow, but for the writes by message.
    #[inline(always)]
    pub fn is_turn_of(&self, action: Action, path: Path) -> bool {
        match (action, path) {
            (Action::Put { .. }, Path::Attachment) => self.reads + self.device_atomics == 0,
            (Action::Put { .. } | Action::Get, _) => self.device_atomics == 0,
            (_, Path::Mapping | Path::Attachment) => self.reads + self.device_accesses == 0,
            // The transport lets nothing pass a put from a copy.
            (_, Path::Device) => {
                self.reads + self.device_accesses == self.copied_puts + self.device_atomics
            }
            (_, Path::Message) => self.device_accesses == self.copied_puts,
        }
    }

    /// Whether it would keep within bounds what the target and the transport hold for us.
    #[inline(always)]
    pub fn has_room_for(&self, action: Action, path: Path, place: (u64, usize)) -> bool {
        match (path, action) {
            (Path::Mapping | Path::Attachment, _) => true,
            (Path::Device, _) => self.device_accesses < WINDOW,
            (Path::Message, Action::Get) => self.reads < WINDOW,
            (Path::Message, _) => {
                self.reads == 0
                    || self.read_bytes <= MAX_PRESERVED
                    || !overlaps(&self.read_range, place)
            }
        }
    }

    /// Whether an access may start now.
    #[inline(always)]
    pub fn allows(&self, action: Action, path: Path, place: (u64, usize)) -> bool {
        let follows_writes = path == Path::Message
            || self.confirmed == self.writes
            || self.precondition(action, path, place) <= self.confirmed;
        follows_writes && self.is_turn_of(action, path) && self.has_room_for(action, path, place)
    }

    /// Whether accesses are yet to end, and no write by message needs asking about.
    #[inline(always)]
    pub fn will_settle_unasked(&self) -> bool {
        let is_confirmed = self.confirmed == self.writes;
        if is_confirmed { self.reads + self.device_accesses > 0 } else { self.asked == self.writes }
    }

    pub fn awaits_answer(&self) -> bool {
        self.reads > 0 || self.asked > self.confirmed
    }

    pub fn is_settled(&self) -> bool {
        self.confirmed == self.writes
            && self.reads + self.device_accesses == 0
            && self.unreported.is_none()
    }
}

#[inline(always)]
fn overlaps(range: &Range<u64>, (address, len): (u64, usize)) -> bool {
    address < range.end && range.start < address.saturating_add(len as u64)
}
