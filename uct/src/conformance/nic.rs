//! Further cases, for transports whose device reads and writes memory.

use super::rig::{Fixture, Node, Rig};
use crate::{Access, AtomicOp, Conn, Message, Put, Registration, Remote};
use std::ops::Range;
use ucs::{ErrorKind, Span, SpanMut};

pub fn atomics_take_effect_in_order_and_return_the_old_value(fixture: &Fixture) {
    let (mut rig, mut word) = (Rig::new(fixture), 0u64);
    let (near, _) = rig.connect(0);
    let address = &raw mut word as u64;
    // SAFETY: `word` outlives the registration.
    let registration =
        unsafe { fixture.domain.register(SpanMut::new(address as _, 8), Access::ReadWrite) };
    let registration = registration.unwrap().unwrap();
    let at = Remote { address, base: address, key: registration.key() };
    let swaps = [(5, 0), (300, 9)].map(|(expected, new)| AtomicOp::CompareSwap { expected, new });
    for (token, op) in (0..).zip([AtomicOp::Add(1); 300].into_iter().chain(swaps)) {
        rig.near().transport.atomic(near, op, at, token).unwrap();
    }
    rig.until("the atomics", |rig| rig.near().sink.completed.len() == 302);
    let expected = (0..302).map(|token| (token, Ok(token.min(300))));
    assert!(rig.near().sink.completed.iter().cloned().eq(expected));
    let refusal = rig.near().transport.atomic(near, AtomicOp::Xor(1), at, 0).unwrap_err();
    drop(registration);
    assert_eq!((word, refusal.kind()), (9, ErrorKind::Unsupported));
}

/// Puts through [`put_now`](crate::Transport::put_now), and counts what it is promised.
struct CheapPuts {
    rig: Rig,
    near: Conn,
    /// Dropped before the memory.
    registration: Box<dyn Registration>,
    memory: Vec<u8>,
    reports: usize,
}

impl CheapPuts {
    fn new(fixture: &Fixture, len: usize) -> Self {
        let (mut rig, mut memory) = (Rig::new(fixture), vec![0; len]);
        let (near, _) = rig.connect(0);
        // SAFETY: `memory` outlives the registration.
        let registration = unsafe {
            fixture.domain.register(SpanMut::new(memory.as_mut_ptr(), len), Access::ReadWrite)
        };
        Self { rig, near, registration: registration.unwrap().unwrap(), memory, reports: 0 }
    }

    /// Makes progress only if the transport declines.
    fn put(&mut self, offset: usize, bytes: &[u8], wants_report: bool) -> Put {
        let (base, mut put) = (self.memory.as_ptr() as u64, Put::Declined);
        let to = Remote { address: base + offset as u64, base, key: self.registration.key() };
        self.rig.until("a put to be taken", |rig| {
            put = rig.near().transport.put_now(self.near, bytes.into(), to, wants_report);
            put != Put::Declined
        });
        assert!(!wants_report || put != Put::Silent);
        self.reports += usize::from(matches!(put, Put::Reported | Put::Posted));
        self.rig.near().posted += usize::from(matches!(put, Put::Posted | Put::Joined));
        put
    }

    fn await_promises(&mut self) {
        self.rig.until("the reports", |rig| {
            rig.near().sink.put_reports >= self.reports && rig.near().progress() == 0
        });
        let Node { sink, posted, .. } = self.rig.near();
        assert_eq!((sink.put_reports, sink.sent, sink.completed.len()), (self.reports, *posted, 0));
    }
}

/// Only for a transport that takes [`put_now`](crate::Transport::put_now) on an idle connection.
/// The first half is more than a send queue holds, and wants no report.
pub fn cheap_puts_are_copied_and_reported_as_promised(fixture: &Fixture) {
    const COUNT: usize = 400;
    let mut puts = CheapPuts::new(fixture, COUNT);
    for nth in 0..COUNT - 2 {
        puts.put(nth, &[nth as u8], nth > COUNT / 2 && nth.is_multiple_of(9));
        if nth.is_multiple_of(10) {
            puts.rig.step();
        }
    }
    puts.await_promises();
    let last = [COUNT - 2, COUNT - 1].map(|nth| puts.put(nth, &[nth as u8], false));
    assert_eq!(last, [Put::Silent; 2], "a second needs no progress");
    puts.rig.near().transport.report_puts(puts.near);
    puts.reports += 1;
    puts.await_promises();
    assert!(puts.reports < COUNT / 4);
    assert!(puts.memory.iter().copied().eq((0..COUNT).map(|nth| nth as u8)));
}

/// Each put overwrites the last one's end. They are far more than a send queue or a buffer holds.
pub fn a_burst_of_puts_keeps_its_order_and_shares_reports(fixture: &Fixture) {
    const COUNT: usize = 5000;
    let (mut puts, mut expected) = (CheapPuts::new(fixture, 32 * COUNT), vec![0; 32 * COUNT]);
    let (mut offset, mut messages, mut joined) = (0, 0, 0);
    for nth in 0..COUNT {
        let bytes = vec![nth as u8; 1 + nth % 60];
        joined += usize::from(puts.put(offset, &bytes, nth == COUNT - 1) == Put::Joined);
        expected[offset..][..bytes.len()].copy_from_slice(&bytes);
        offset += bytes.len() - 1;
        if nth % 700 == 40 {
            puts.rig.send(puts.near, &Message::new(1, messages, &[], Span::EMPTY));
            messages += 1;
        }
    }
    puts.await_promises();
    assert!(puts.memory == expected);
    assert!(joined > COUNT / 2 && puts.reports < COUNT / 16, "{joined}, {}", puts.reports);
    puts.rig.until("the messages", |rig| rig.far().sink.messages.len() as u64 == messages);
    assert!(puts.rig.far().sink.messages.iter().map(|got| got.word).eq(0..messages));
}

/// Those that do not fit inline go from copies, which must outlast the source and keep their order.
pub fn cheap_puts_of_any_length_keep_their_order(fixture: &Fixture) {
    const LONGEST: usize = 8192;
    let (mut puts, mut expected) = (CheapPuts::new(fixture, 2 * LONGEST), vec![0; 2 * LONGEST]);
    for nth in 0..400 {
        let (offset, bytes) = (20 * nth, vec![nth as u8; [LONGEST, 8, 300, 30, 2048][nth % 5]]);
        puts.put(offset, &bytes, nth == 399);
        expected[offset..][..bytes.len()].copy_from_slice(&bytes);
    }
    puts.await_promises();
    assert!(puts.memory == expected);
}

/// Starts a get for each of `places` in `source`, and waits for them or for the connection's end.
fn get_in_a_burst(
    fixture: &Fixture,
    source: &mut [u8],
    places: &[Range<usize>],
) -> (Rig, Vec<Vec<u8>>) {
    let mut targets = Vec::from_iter(places.iter().map(|place| vec![0; place.len()]));
    let (mut rig, base) = (Rig::new(fixture), source.as_ptr() as u64);
    let (near, _) = rig.connect(0);
    // SAFETY: `source` outlives the registration.
    let registration =
        unsafe { fixture.domain.register(SpanMut::from(source).detach(), Access::Read) };
    let registration = registration.unwrap().unwrap();
    for (token, (place, target)) in (0..).zip(places.iter().zip(&mut targets)) {
        let from = Remote { address: base + place.start as u64, base, key: registration.key() };
        // SAFETY: the targets outlive the gets.
        unsafe {
            rig.near().transport.get(near, SpanMut::from(&mut target[..]).detach(), from, token)
        }
        .unwrap();
        // Progress meets runs that are partly posted, and later gets join those.
        if token % 700 == 300 {
            rig.step();
        }
    }
    rig.until("the gets", |rig| {
        let sink = &rig.near().sink;
        let has_all =
            sink.completed.iter().filter(|(_, result)| result.is_ok()).count() == places.len();
        has_all || !sink.closed.is_empty()
    });
    (rig, targets)
}

/// They are far more than a send queue holds, or the buffers that a peer's runs may take.
pub fn a_burst_of_gets_lands_each_in_its_place(fixture: &Fixture) {
    let mut source = Vec::from_iter((0..20_000).map(|nth| (nth % 251) as u8));
    let len = |nth: usize| if nth % 97 == 50 { [2048, 2049, 9000][nth % 3] } else { 1 + nth % 70 };
    let places = Vec::from_iter((0..3000).map(|nth| nth..nth + len(nth)));
    let (mut rig, targets) = get_in_a_burst(fixture, &mut source, &places);
    assert!(rig.near().sink.completed.iter().cloned().eq((0..3000).map(|token| (token, Ok(0)))));
    assert!(places.into_iter().zip(targets).all(|(place, target)| source[place] == target));
}

pub fn a_refused_get_in_a_burst_spoils_none_before_it(fixture: &Fixture) {
    let places = Vec::from_iter((0..40).map(|nth| if nth == 20 { 60..68 } else { 0..8 }));
    let (mut rig, targets) = get_in_a_burst(fixture, &mut [7; 64], &places);
    let ends = rig.near().sink.completed.iter();
    let ends = ends.map(|(token, result)| (*token, result.as_ref().err().map(ucs::Error::kind)));
    let expected = (0..=20).map(|token| (token, (token == 20).then_some(ErrorKind::InvalidKey)));
    assert_eq!(Vec::from_iter(ends), Vec::from_iter(expected));
    assert_eq!(targets.concat(), [[7; 160], [0; 160]].concat());
}

pub fn a_put_past_the_region_fails_only_its_connection(fixture: &Fixture) {
    let (mut rig, mut memory) = (Rig::new(fixture), [0u8; 65]);
    let ((careless, _), (careful, _)) = (rig.connect(0), rig.connect(1));
    let address = memory.as_mut_ptr() as u64;
    // SAFETY: `memory` outlives the registration, and the source is static.
    let registration = unsafe {
        let region = SpanMut::new(address as _, 64);
        let registration = fixture.domain.register(region, Access::ReadWrite).unwrap().unwrap();
        let to = Remote { address, base: address, key: registration.key() };
        rig.near().transport.put(careless, Span::from(&[1; 65][..]), to, 7).unwrap();
        registration
    };
    for word in 0..100 {
        rig.send(careful, &Message::new(1, word, &[], Span::from(&[0; 8000][..])));
    }
    rig.until("the failure", |rig| !rig.near().sink.closed.is_empty());
    rig.until("the other connection's messages", |rig| rig.far().sink.messages.len() == 100);
    let sink = &rig.near().sink;
    assert!(matches!(&sink.completed[..], [(7, Err(why))] if why.kind() == ErrorKind::InvalidKey));
    assert!(matches!(sink.closed[..], [(conn, Err(_))] if conn == careless));
    drop(registration);
    assert_eq!(memory, [0; 65]);
}
