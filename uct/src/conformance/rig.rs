//! Two ends of a transport, driven by hand on one thread.

use crate::{
    Caller, Conn, Domain, Identity, Message, Sent, Services, Sink, Target, Transport, registry,
};
use crate::{LineSent, registry::Inlined};
use rustix::event::PollFlags;
use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::{Result, Settings, Span, SpanMut, poller::wait_for};

const PATIENCE: Duration = Duration::from_secs(60);

/// The transport under test.
pub struct Fixture {
    pub domain: Arc<dyn Domain>,
    pub one_worker: bool,
}

impl Fixture {
    pub fn new(domain: Arc<dyn Domain>) -> Self {
        Self { domain, one_worker: false }
    }

    pub fn named(transport: &str) -> Self {
        Self::with(transport, &[])
    }

    /// A transport from the registry.
    pub fn with(transport: &str, overrides: &[(&str, &str)]) -> Self {
        let settings = Self::settings(overrides);
        let kind = registry::KINDS.iter().find(|kind| kind.name() == transport).unwrap();
        Self::new((kind.open)(settings.values()).unwrap())
    }

    /// Keepalive finds a death quickly, and whether a send waits does not depend on the clock.
    pub fn settings(overrides: &[(&str, &str)]) -> Settings {
        let mut settings = Settings::default();
        for (name, value) in
            [("KEEPALIVE_TIMEOUT", "5s"), ("COALESCE", "y")].iter().chain(overrides)
        {
            settings.set(name, value).unwrap();
        }
        settings
    }

    /// For a transport that connects a worker only to itself.
    pub fn within_one_worker(self) -> Self {
        Self { one_worker: true, ..self }
    }
}

#[derive(Debug, PartialEq)]
pub struct Arrival {
    pub conn: Conn,
    pub kind: u8,
    pub word: u64,
    pub body: Vec<u8>,
    /// What [`Recorder::sent`] was by then.
    pub sent_before: usize,
}

/// A sink that keeps what it is told.
#[derive(Default)]
pub struct Recorder {
    pub accepted: Vec<(Conn, Caller)>,
    pub connected: Vec<Conn>,
    pub messages: Vec<Arrival>,
    pub sent: usize,
    pub completed: Vec<(u64, Result<u64>)>,
    pub advances: usize,
    pub put_reports: usize,
    pub closed: Vec<(Conn, Result<()>)>,
    /// How many had been accepted at the last close.
    pub accepted_before_close: usize,
    landing: (u8, Vec<u8>),
}

impl Sink for Recorder {
    fn accepted(&mut self, conn: Conn, caller: Caller) {
        self.accepted.push((conn, caller));
    }

    fn connected(&mut self, conn: Conn) {
        self.connected.push(conn);
    }

    fn message(&mut self, conn: Conn, kind: u8, word: u64, body: Span<'_>) {
        self.messages.push(Arrival {
            conn,
            kind,
            word,
            body: body.to_vec(),
            sent_before: self.sent,
        });
    }

    fn landing(&mut self, _: Conn, kind: u8, _: u64) -> Option<SpanMut<'_>> {
        self.landing = (kind, vec![0; 10_000]);
        (!self.messages.len().is_multiple_of(3)).then(|| (&mut self.landing.1[..]).into())
    }

    fn landed(&mut self, conn: Conn, word: u64, len: usize) {
        let (kind, body) = (self.landing.0, self.landing.1[..len].to_vec());
        self.messages.push(Arrival { conn, kind, word, body, sent_before: self.sent });
    }

    fn sent(&mut self, _: Conn, count: usize) {
        self.sent += count;
    }

    fn completed(&mut self, _: Conn, token: u64, result: Result<u64>) {
        self.completed.push((token, result));
    }

    fn advanced(&mut self, _: Conn) {
        self.advances += 1;
    }

    fn puts_arrived(&mut self, _: Conn) {
        self.put_reports += 1;
    }

    fn closed(&mut self, conn: Conn, result: Result<()>) {
        self.accepted_before_close = self.accepted.len();
        self.closed.push((conn, result));
    }
}

pub struct Node {
    pub transport: Box<dyn Transport>,
    pub services: Arc<Services>,
    pub sink: Recorder,
    /// How many sends were answered with `Posted`.
    pub posted: usize,
}

impl Node {
    pub fn new(domain: &dyn Domain) -> Self {
        let services = Services::new(Identity::generate().unwrap(), None).unwrap();
        let transport = domain.open(&services).unwrap();
        Self { transport, services, sink: Recorder::default(), posted: 0 }
    }

    pub fn progress(&mut self) -> usize {
        self.transport.progress(&mut self.sink)
    }

    /// Does what the async thread would: calls `service`, but only if it has been asked to.
    pub fn service_if_due(&mut self) -> bool {
        let now = Instant::now();
        let due = self.services.service_due().is_some_and(|due| due <= now)
            || wait_for(&self.services.control, PollFlags::IN, Some(Duration::ZERO));
        if due {
            self.services.clear_timer();
            self.transport.service(now, &mut self.sink);
        }
        due
    }

    pub fn step(&mut self) {
        self.service_if_due();
        self.progress();
    }

    /// Says whether the message was taken.
    pub fn try_send(&mut self, conn: Conn, message: &Message<'_>) -> bool {
        // Some messages try a cheap way first, which must keep their place in the order.
        let Message { kind, word, header, payload, .. } = *message;
        if let Some(inlined) = (&mut *self.transport as &mut dyn Any).downcast_mut::<Inlined>()
            && word % 4 == 3
            && header.is_empty()
            && inlined.send_line(conn, kind, word, payload) != LineSent::No
        {
            inlined.rouse(conn);
            return true;
        }
        if word % 2 == 1 && header.is_empty() && self.transport.send_now(conn, kind, word, payload)
        {
            return true;
        }
        if word % 3 > 0 && header.is_empty() && self.transport.append(conn, kind, word, payload) {
            self.posted += 1;
            return true;
        }
        let sent = self.transport.send(conn, message);
        self.posted += usize::from(sent == Sent::Posted);
        sent != Sent::Retry
    }
}

/// A caller and a listener, which are the same node if the fixture says so.
pub struct Rig {
    pub nodes: Vec<Node>,
}

impl Rig {
    pub fn new(fixture: &Fixture) -> Self {
        let node = |_| Node::new(&*fixture.domain);
        Self { nodes: (0..if fixture.one_worker { 1 } else { 2 }).map(node).collect() }
    }

    pub fn near(&mut self) -> &mut Node {
        &mut self.nodes[0]
    }

    pub fn far(&mut self) -> &mut Node {
        self.nodes.last_mut().unwrap()
    }

    /// Dials the far node, after letting `tamper` change its identity and contact.
    pub fn dial(
        &mut self,
        pairing: u64,
        tamper: impl FnOnce(&mut Identity, &mut Vec<u8>),
    ) -> Result<Conn> {
        let mut identity = self.far().services.identity;
        let mut contact = self.far().transport.contact(64).unwrap();
        tamper(&mut identity, &mut contact);
        self.near().transport.connect(Target { identity, contact: &contact, pairing, call: None })
    }

    /// The near and the far end of a new connection.
    pub fn connect(&mut self, pairing: u64) -> (Conn, Conn) {
        let near = self.dial(pairing, |_, _| ()).unwrap();
        self.until("a connection", |rig| rig.near().sink.connected.contains(&near));
        self.near().sink.connected.clear();
        let (far, caller) = self.far().sink.accepted.pop().expect("accepted comes first");
        assert_eq!(caller, Caller { worker: self.near().services.identity.worker, pairing });
        (near, far)
    }

    pub fn step(&mut self) {
        self.nodes.iter_mut().for_each(Node::step);
    }

    pub fn until(&mut self, what: &str, mut reached: impl FnMut(&mut Self) -> bool) {
        self.until_by(what, |rig| {
            reached(rig) || {
                rig.step();
                false
            }
        });
    }

    /// Like `until`, but `step` does all the driving.
    pub fn until_by(&mut self, what: &str, mut step: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !step(self) {
            assert!(Instant::now() < deadline, "gave up waiting for {what}");
        }
    }

    /// Sends from the near node, retrying as needed.
    pub fn send(&mut self, conn: Conn, message: &Message<'_>) {
        self.until("room to send", |rig| rig.near().try_send(conn, message));
    }
}
