//! The transport on real libfabric: on its `tcp` provider and loopback, unless
//! `FERRULE_EFA_PROVIDER` and `UCX_NET_DEVICES` name others.

use super::*;
use crate::conformance::{Fixture, Recorder, Rig};
use crate::{Ending, Identity, Message, Remote, Target};
use port::{Action, Offer, Operation, Place, Tag};
use std::time::Instant;
use ucs::{ErrorKind, Settings, Span, slab::Id};

fn settings(strict: &str) -> Settings {
    let variable = |name, default: &str| std::env::var(name).unwrap_or(default.into());
    let mut settings = Settings::default();
    settings.set("EFA_PROVIDER", &variable("FERRULE_EFA_PROVIDER", "tcp")).unwrap();
    settings.set("NET_DEVICES", &variable("UCX_NET_DEVICES", "lo")).unwrap();
    settings.set("KEEPALIVE_TIMEOUT", "5s").unwrap().set("EFA_STRICT", strict).unwrap();
    settings
}

fn fixture(strict: &str) -> Fixture {
    Fixture::new(open(settings(strict).values()).unwrap())
}

mod plain {
    crate::conformance_tests!(super::fixture("n"));
}

mod strict {
    crate::conformance_tests!(super::fixture("y"));
}

mod strict_with_rdma {
    crate::conformance_tests!(super::fixture("rdma"));
}

fn refusal(overrides: &[(&str, &str)]) -> String {
    let mut settings = settings("n");
    for (name, value) in overrides {
        settings.set(name, value).unwrap();
    }
    let error = open(settings.values()).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::NoDevice);
    error.to_string()
}

#[test]
fn the_wait_object_can_be_left_out() {
    let mut settings = settings("n");
    let domain = EfaDomain::open(settings.set("EFA_WAIT_OBJECT", "n").unwrap().values()).unwrap();
    assert!(domain.link().unwrap().port.descriptor().is_none());
}

#[test]
fn what_is_missing_is_named() {
    assert!(refusal(&[("EFA_PROVIDER", "pigeon")]).contains("'pigeon' has no device here"));
    assert!(refusal(&[("NET_DEVICES", "eth99")]).contains("UCX_NET_DEVICES allows no usable"));
}

#[test]
fn a_device_that_does_not_reach_itself_in_time_is_skipped() {
    let reason = refusal(&[("CONNECT_TIMEOUT", "0s"), ("EFA_STRICT", "y")]);
    assert!(reason.contains("failed to send a message to itself: it did not arrive"), "{reason}");
}

#[test]
fn the_strict_layer_fails_what_efa_would() {
    let domain = EfaDomain::open(settings("n").values()).unwrap();
    let mut memory = vec![0; 10_000];
    // SAFETY: the memory outlives the region and the port.
    let (buffer, region) = unsafe {
        let buffer = SpanMut::from(&mut memory[..]).detach();
        (buffer, domain.device.register(buffer.as_span(), Usage::Local).unwrap())
    };
    let mut port = Strict::new(Endpoint::open(&domain.device, false, true).unwrap(), false);
    let name = port.name().to_vec();
    let itself = port.insert(&name).unwrap();
    let mut post = |action, len, region| {
        let buffer = buffer.take(len);
        // SAFETY: as above.
        unsafe { port.post(Operation { action, buffer, region, tag: TAG, is_alone: true }) }
    };
    const TAG: Tag = Tag::Send(Id(0));
    let forbidden = [
        (Action::Send(itself), 8193, Some(&region)),
        (Action::Send(itself), 8, None),
        (Action::Send(port::Address(itself.0 + 1)), 8, Some(&region)),
        (Action::Read(itself, Place { offset: 0, key: 0 }), 8, Some(&region)),
    ];
    for (action, len, region) in forbidden {
        assert!(post(action, len, region).unwrap_err().to_string().starts_with("EFA forbids"));
    }
    assert!((0..100).any(|_| post(Action::Receive, 8, Some(&region)) == Ok(Offer::Busy)));
}

/// Two ends whose insides can be seen, on a clock that the test may put forward.
struct Pair {
    ends: [(Efa, Recorder); 2],
    callee: Identity,
    skipped: Duration,
}

impl Pair {
    fn new() -> Self {
        Self::with_strictness("y")
    }

    fn with_strictness(strict: &str) -> Self {
        let domain = EfaDomain::open(settings(strict).values()).unwrap();
        let identities = [(); 2].map(|()| Identity::generate().unwrap());
        let end = |identity| {
            let services = Services::new(identity, None).unwrap();
            (domain.transport(&services).unwrap(), Recorder::default())
        };
        Self { ends: identities.map(end), callee: identities[1], skipped: Duration::ZERO }
    }

    fn connect(&mut self) -> crate::Conn {
        let contact = self.ends[1].0.contact(64).unwrap();
        let target = Target { identity: self.callee, contact: &contact, pairing: 0, call: None };
        let conn = self.ends[0].0.connect(target).unwrap();
        self.until(|pair| pair.ends[0].1.connected.pop().is_some());
        conn
    }

    fn hang_up(&mut self, conn: crate::Conn) {
        self.ends[0].0.close(conn, Ending::Drain);
        self.until(|pair| pair.ends.iter().all(|(_, sink)| !sink.closed.is_empty()));
    }

    fn until(&mut self, mut reached: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !reached(self) {
            assert!(Instant::now() < deadline, "gave up waiting");
            for (transport, sink) in &mut self.ends {
                transport.service(Instant::now() + self.skipped, sink);
            }
        }
    }
}

#[test]
fn an_unused_address_leaves_the_vector_and_can_come_back() {
    let mut pair = Pair::new();
    let conn = pair.connect();
    pair.hang_up(conn);
    pair.until(|pair| {
        pair.skipped += Duration::from_secs(1);
        pair.ends.iter().all(|(transport, _)| transport.link.peer_count() == 0)
    });
    pair.connect();
}

#[test]
fn an_address_stays_where_the_provider_cannot_forget_it() {
    let mut pair = Pair::new();
    pair.ends[0].0.link.limits.forgets = false;
    let conn = pair.connect();
    pair.hang_up(conn);
    pair.until(|pair| {
        pair.skipped += Duration::from_secs(1);
        pair.ends[1].0.link.peer_count() == 0 && pair.skipped > Duration::from_secs(30)
    });
    assert_eq!(pair.ends[0].0.link.peer_count(), 1);
    pair.connect();
}

/// This is what a process meets when it is given a dead one's queue-pair number.
#[test]
fn packets_for_a_predecessor_are_dropped() {
    let mut pair = Pair::new();
    let conn = pair.connect();
    let name = pair.ends[1].0.link.port.name().to_vec();
    let (caller, _) = &mut pair.ends[0];
    let peer = caller.link.acquire(&name).unwrap();
    for sequence in 0..4 {
        let mut stale: wire::Header = zerocopy::FromZeros::new_zeroed();
        (stale.to, stale.sequence) = (wire::Token::new(0, 7 << 24).0.into(), sequence.into());
        let stale = zerocopy::IntoBytes::as_bytes(&stale).into();
        caller.link.send(peer, wire::Token::NONE, [stale, Span::EMPTY, Span::EMPTY]);
    }
    let fresh = Message::new(1, 42, &[], Span::EMPTY);
    pair.until(|pair| pair.ends[0].0.send(conn, &fresh) == crate::Sent::Done);
    pair.hang_up(conn);
    assert_eq!(Vec::from_iter(pair.ends[1].1.messages.iter().map(|got| got.word)), [42]);
}

#[test]
fn a_read_that_the_peer_refuses_ends() {
    let (fixture, mut target) = (fixture("rdma"), [0; 8]);
    let mut rig = Rig::new(&fixture);
    let (near, _) = rig.connect(0);
    let nowhere = Remote { address: 4096, base: 0, key: &[1; 16] };
    // SAFETY: `target` outlives the rig.
    match unsafe {
        rig.near().transport.get(near, SpanMut::from(&mut target[..]).detach(), nowhere, 1)
    } {
        Ok(()) => rig.until("the refusal", |rig| {
            let sink = &rig.near().sink;
            sink.completed.iter().any(|(_, result)| result.is_err()) || !sink.closed.is_empty()
        }),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Unsupported),
    }
}

#[test]
fn a_read_is_posted_before_the_next_progress() {
    let mut pair = Pair::with_strictness("n");
    let (conn, nowhere) = (pair.connect(), Remote { address: 4096, base: 0, key: &[1; 16] });
    let (origin, _) = &mut pair.ends[0];
    // SAFETY: the target is never freed.
    let started = unsafe { origin.get(conn, vec![0; 8].leak().into(), nowhere, 1) };
    let reads = origin.link.limits.reads;
    assert_eq!((started.is_ok(), origin.pieces.len()), (reads, reads.into()));
}

#[test]
fn a_write_that_fails_ends_its_connection() {
    let mut rig = Rig::new(&fixture("rdma"));
    let (near, _) = rig.connect(0);
    let nowhere = Remote { address: 4096, base: 0, key: &[1; 16] };
    // SAFETY: the source is static.
    match unsafe { rig.near().transport.put(near, b"lost"[..].into(), nowhere, 1) } {
        Ok(()) => {
            rig.until("the refusal", |rig| {
                rig.near().sink.completed.len() + rig.near().sink.closed.len() > 0
            });
            assert!(!rig.near().try_send(near, &Message::new(1, 0, &[], Span::EMPTY)));
            rig.until("the end", |rig| !rig.near().sink.closed.is_empty());
        }
        Err(error) => assert_eq!(error.kind(), ErrorKind::Unsupported),
    }
}
