//! Receives that must not be matched behind their owner's back.
//!
//! A client may take it that a receive can be cancelled for as long as progress has not reported it.
//! So a poll that delivers nothing sets aside a message that such a *fickle* receive would take, and
//! all that follows on its connection. They arrive once more at the next progress.

use super::Engine;
use super::arrivals::Arrivals;
use super::endpoints::State;
use super::hub::Route;
use super::wire::kind;
use ucs::{Result, Span, SpanMut};
use uct::{Caller, Conn, Lendable, Sink};

/// Beyond this many bytes they arrive all the same, since no credit limits a peer's puts.
const MOST_WITHHELD: usize = 16 << 20;

struct Message {
    route: Route,
    kind: u8,
    word: u64,
    body: Vec<u8>,
}

#[derive(Default)]
pub struct Withheld {
    /// Knows a fickle receive by its mask.
    pub is_fickle: Option<fn(u64) -> bool>,
    messages: Vec<Message>,
    bytes: usize,
}

impl Withheld {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }
}

impl Engine {
    /// Has `poll` drive one transport, for a caller that will deliver no events.
    pub(super) fn undelivered<T>(
        &mut self,
        transport: usize,
        poll: impl FnOnce(&mut dyn uct::Transport, &mut dyn Sink) -> T,
    ) -> (T, bool) {
        let State { withheld, hub, .. } = &self.state;
        let is_wary = withheld.is_fickle.is_some() && !hub.posted.is_empty();
        let is_wary = is_wary || !withheld.is_empty();
        let mut wary = Wary(Arrivals::new(&mut self.state, transport, false));
        wary.0.is_brief = true;
        let sink: &mut dyn Sink = if is_wary { &mut wary } else { &mut wary.0 };
        (poll(&mut self.transports[transport], sink), wary.0.has_heard)
    }
}

impl State {
    /// Must come before any poll that is not [undelivered](Engine::undelivered).
    #[inline(always)]
    pub fn let_withheld_arrive(&mut self) {
        if !self.withheld.is_empty() {
            self.replay(|_| true);
        }
    }

    /// Lets those of some connections arrive.
    #[cold]
    pub(super) fn replay(&mut self, is_due: impl Fn(Route) -> bool) {
        let due = Vec::from_iter(self.withheld.messages.extract_if(.., |it| is_due(it.route)));
        for Message { route, kind, word, body } in due {
            self.withheld.bytes -= size_of::<Message>() + body.len();
            let mut sink = Arrivals::new(self, route.transport, false);
            sink.receiver(route.conn).into_iter().for_each(|(link, _)| link.has_withheld = false);
            sink.message(route.conn, kind, word, body[..].into());
        }
    }
}

struct Wary<'a>(Arrivals<'a>);

impl Wary<'_> {
    /// Returns false, having done nothing, if the message is to arrive now.
    fn withhold(&mut self, conn: Conn, kind: u8, word: u64, bytes: Span<'_>) -> bool {
        let (route, is_fickle) = (self.0.route(conn), self.0.state.withheld.is_fickle);
        let Some((link, hub)) = self.0.receiver(conn) else { return false };
        let is_tagged =
            matches!(kind, kind::TAG | kind::TAG_SYNC | kind::TAG_START | kind::TAG_OFFER);
        let mut is_wanted =
            || hub.posted.mask_for(word).zip(is_fickle).is_some_and(|(it, is)| is(it));
        link.has_withheld = link.has_withheld || (is_tagged && is_wanted());
        if !link.has_withheld {
            return false;
        }
        let withheld = &mut self.0.state.withheld;
        withheld.bytes += size_of::<Message>() + bytes.len();
        withheld.messages.push(Message { route, kind, word, body: bytes.to_vec() });
        if withheld.bytes > MOST_WITHHELD {
            self.0.state.replay(|_| true);
        }
        true
    }

    fn has_withheld(&mut self, conn: Conn) -> bool {
        self.0.receiver(conn).is_some_and(|(link, _)| link.has_withheld)
    }
}

impl Sink for Wary<'_> {
    fn message(&mut self, conn: Conn, kind: u8, word: u64, body: Span<'_>) {
        if !self.withhold(conn, kind, word, body) {
            self.0.message(conn, kind, word, body);
        }
    }

    fn lendable(&mut self, conn: Conn, kind: u8, word: u64, body: Lendable<'_>) {
        if !self.withhold(conn, kind, word, body.bytes()) {
            self.0.lendable(conn, kind, word, body);
        }
    }

    fn landing(&mut self, conn: Conn, kind: u8, word: u64) -> Option<SpanMut<'_>> {
        if self.has_withheld(conn) { None } else { self.0.landing(conn, kind, word) }
    }

    /// What had arrived stays receivable, and the connection's number may be reused.
    fn closed(&mut self, conn: Conn, result: Result<()>) {
        let route = self.0.route(conn);
        self.0.state.replay(|other| other == route);
        self.0.closed(conn, result);
    }

    fn accepted(&mut self, conn: Conn, caller: Caller) {
        self.0.accepted(conn, caller);
    }

    fn connected(&mut self, conn: Conn) {
        self.0.connected(conn);
    }

    fn landed(&mut self, conn: Conn, word: u64, len: usize) {
        self.0.landed(conn, word, len);
    }

    fn sent(&mut self, conn: Conn, count: usize) {
        self.0.sent(conn, count);
    }

    fn completed(&mut self, conn: Conn, token: u64, result: Result<u64>) {
        self.0.completed(conn, token, result);
    }

    fn advanced(&mut self, conn: Conn) {
        self.0.advanced(conn);
    }

    fn puts_arrived(&mut self, conn: Conn) {
        self.0.puts_arrived(conn);
    }
}
