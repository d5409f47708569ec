//! When the program is told of an endpoint's failure.
//!
//! Its error handler tears down what the endpoint's receives use. On UCX it has had the peer's last
//! messages by then, which here may come in the same progress as the failure, or wait behind it. So
//! the notice goes back in the queue for as long as the program is taking those.

use super::Engine;
use super::hub::{Event, Hub};
use super::link::Link;
use ucs::slab::Id;

/// For how many calls of progress in a row the program may take none of what is left.
const PATIENCE: u8 = 8;

#[derive(Default)]
pub struct Notice {
    /// The least that has been [left](Link::unread).
    unread: [usize; 2],
    patience: u8,
    /// It has waited for a stream's receive that took nothing. A reader may post those for ever.
    has_let_failed_read_pass: bool,
}

impl Link {
    /// Comes when the endpoint has failed.
    pub(super) fn note_unread(&mut self, hub: &Hub) {
        self.closing.notice =
            Notice { unread: self.unread(hub), patience: PATIENCE, ..Notice::default() };
    }

    /// Of its messages and of its stream. Another endpoint may share the account, and add to the first.
    fn unread(&self, hub: &Hub) -> [usize; 2] {
        [hub.budget.share_of(self.account), self.stream.bytes.len()]
    }

    fn holds_notice_back(&mut self, hub: &Hub) -> bool {
        let (unread, has_untold_read) = (self.unread(hub), self.has_untold_read(hub));
        let notice = &mut self.closing.notice;
        let least = [0, 1].map(|kind| unread[kind].min(notice.unread[kind]));
        if least != notice.unread {
            (notice.unread, notice.patience) = (least, PATIENCE);
        } else if least != [0, 0] && notice.patience > 0 {
            notice.patience -= 1;
        } else {
            return has_untold_read
                && !std::mem::replace(&mut notice.has_let_failed_read_pass, true);
        }
        true
    }
}

impl Engine {
    /// Puts the notice of the endpoint's failure back in the queue, unless it is due.
    pub fn postpone_failure(&mut self, endpoint: Id) -> bool {
        let Some((link, hub)) = self.state.link(endpoint) else { return false };
        let must_wait = link.holds_notice_back(hub);
        hub.events.extend(must_wait.then_some(Event::EndpointFailed(endpoint)));
        must_wait
    }
}
