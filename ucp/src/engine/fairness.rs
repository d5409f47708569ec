//! Who has a connection's next room.
//!
//! Replies go before the backlog, and that before the pushes. But any of them may never run out,
//! so one that has been passed over for long enough has the room kept for it.

use super::hub::Hub;
use super::lane::{Lane, Stalled, Step};
use super::link::Link;
use ucs::rotation;

/// For how many turns a push that finds no room may be passed over.
const MAX_OVERTAKEN: u8 = 4;

impl Hub {
    /// Follows the turns. Those that are back may wait for what they all share.
    #[inline(always)]
    pub(super) fn line_up_stalled(&mut self) {
        if self.scheduled.len() > 1 || !self.lined_up.is_empty() {
            let line = &mut self.lined_up;
            line.extend(self.scheduled.drain(..));
            let turns = rotation::turns_among(line.len());
            line.rotate_left(usize::from(turns == line.len()));
            self.scheduled.extend(line.drain(..turns));
        }
    }

    /// Comes before a poll that must miss nothing, as before a sleep.
    pub(super) fn schedule_all_stalled(&mut self) {
        self.scheduled.extend(self.lined_up.drain(..));
    }
}

#[derive(Default)]
pub struct Fairness {
    /// The turns in a row in which a push has found no room, though other traffic did.
    overtaken: u8,
    /// The link's count of messages at the last of them.
    sent: u64,
    round: Option<Round>,
}

/// Begins when replies find no room. The operations of that moment need follow only the replies of
/// that moment, which keeps a send's completion ahead of what answers it.
struct Round {
    replies: usize,
    later_operations: usize,
}

impl Fairness {
    #[inline(always)]
    pub fn note_operation(&mut self) {
        self.round.iter_mut().for_each(|round| round.later_operations += 1);
    }

    fn is_push_overdue(&self) -> bool {
        self.overtaken >= MAX_OVERTAKEN
    }
}

impl Link {
    /// Serves whatever is overdue, and then the replies. Nothing else may go if this stalls.
    pub(super) fn send_foremost(&mut self, hub: &mut Hub, lane: &mut Lane<'_>) -> Step {
        if self.fairness.is_push_overdue() {
            let _ = self.try_pushes(hub, lane);
            if self.fairness.is_push_overdue() {
                return Err(Stalled::Blindly);
            }
        }
        let step = self.finish_round(hub, lane).and_then(|()| self.send_replies(lane));
        if step.is_err() {
            let round = Round { replies: self.replies.len(), later_operations: 0 };
            self.fairness.round.get_or_insert(round);
            let _ = self.try_pushes(hub, lane);
        }
        step
    }

    fn finish_round(&mut self, hub: &mut Hub, lane: &mut Lane<'_>) -> Step {
        while let Some(Round { replies: 1.., .. }) = self.fairness.round {
            self.send_reply(lane)?;
            self.fairness.round.iter_mut().for_each(|round| round.replies -= 1);
        }
        let Some(Round { later_operations, .. }) = self.fairness.round else { return Ok(()) };
        let sent = self.sent;
        lane.has_refused = false;
        if self.run_backlog(hub, lane, later_operations).is_err()
            && lane.has_refused
            && self.sent == sent
        {
            return Err(Stalled::Blindly);
        }
        self.fairness.round = None;
        Ok(())
    }

    /// Runs the pushes, and keeps count of how they fare.
    pub(super) fn try_pushes(&mut self, hub: &mut Hub, lane: &mut Lane<'_>) -> Step {
        let (sent, overtaken) = (self.sent, std::mem::take(&mut self.fairness.overtaken));
        lane.has_refused = false;
        self.run_pushes(hub, lane).inspect_err(|_| {
            // A connection that stands still passes nobody over, and accesses that need none must go on.
            let has_moved = std::mem::replace(&mut self.fairness.sent, self.sent) != self.sent;
            if lane.has_refused && self.sent == sent {
                self.fairness.overtaken =
                    overtaken.saturating_add((has_moved || lane.is_over()).into());
            }
        })
    }
}
