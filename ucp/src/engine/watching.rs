//! The poll of a worker that waits. It looks for one message, which most often is short
//! and asks for an answer, so every instruction after its arrival is latency.

use super::Engine;
use super::endpoints::State;
use super::hub::Route;
use super::passing::LonePasser;
use super::wire::kind;
use ucs::seldom;
use uct::{Arrival, Sighting};

impl Engine {
    /// Stands in for [`poll_for`](Self::poll_for) in place, after a poll that found nothing. It
    /// may fill `passer`, which must then be delivered before any event.
    #[inline(always)]
    pub fn watch(&mut self, passer: Option<&mut LonePasser>) -> Sighting {
        let (polled, bit) = (self.polled(), self.transports.inlined_bit);
        let hub = &self.state.hub;
        if hub.expects_long || hub.has_chores() || !hub.events.is_empty() {
            seldom();
            return Sighting::Much;
        }
        if let Some(inlined) = self.transports.inlined.as_mut().filter(|_| polled & bit != 0) {
            let transport = bit.trailing_zeros() as usize;
            let mut has_chores = false;
            let sighting = inlined.watch(
                #[inline(always)]
                |conn, arrival| {
                    has_chores = self.state.take_lone(Route { transport, conn }, arrival, passer)
                },
            );
            if has_chores {
                seldom();
                self.do_any_chores();
            }
            if sighting != Sighting::Nothing || polled == bit {
                return sighting;
            }
        }
        let count = self.poll_boxed_inline(polled & !bit, true) + self.do_any_chores();
        if count + self.state.hub.events.len() > 0 { Sighting::Done } else { Sighting::Nothing }
    }
}

impl State {
    /// No event may be waiting. Returns whether it may have left chores.
    #[inline(always)]
    fn take_lone(
        &mut self,
        route: Route,
        Arrival { kind, word, body }: Arrival<'_>,
        passer: Option<&mut LonePasser>,
    ) -> bool {
        let owner = self.hub.routes[route.transport].owner(route.conn);
        let Some((link, hub)) = self.receiver(owner, route) else {
            self.on_stray(route, kind);
            return true;
        };
        if kind == kind::TAG && hub.deliver_to_oldest(word, body, true) {
            link.consumed(hub, body.len());
        } else if kind == kind::TAG
            && hub.posted.is_empty()
            && hub.keep_inline(link.account, word, body)
        {
            link.buffered(hub, body.len());
        } else if let Some(passer) = passer
            && kind == kind::ACTIVE
            && !hub.keeps_messages
            && passer.fill(owner, word, body)
        {
            link.consumed(hub, body.len());
        } else {
            seldom();
            link.received += 1;
            if let Err(error) = link.dispatch(hub, Arrival { kind, word, body }, true) {
                self.abort(owner, error);
            }
            return true;
        }
        link.received += 1;
        !hub.scheduled.is_empty()
    }
}
