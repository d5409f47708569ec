//! Further cases, for transports whose device reads and writes memory.

use super::rig::{Fixture, Node, Rig};
use crate::{Access, AtomicOp, Conn, Message, Put, Registration, Remote};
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
