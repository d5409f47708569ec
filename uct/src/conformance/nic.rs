//! Further cases, for transports whose device reads and writes memory.

use super::rig::{Fixture, Rig};
use crate::{Access, AtomicOp, Message, Put, Remote};
use std::cell::Cell;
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

/// Only for a transport that takes [`put_now`](crate::Transport::put_now) on an idle connection.
/// The first half is more than a send queue holds, and wants no report.
pub fn cheap_puts_are_copied_and_reported_as_promised(fixture: &Fixture) {
    const COUNT: usize = 400;
    let (mut rig, mut memory) = (Rig::new(fixture), [0u8; COUNT]);
    let ((near, _), base) = (rig.connect(0), memory.as_mut_ptr() as u64);
    // SAFETY: `memory` outlives the registration.
    let registration =
        unsafe { fixture.domain.register(SpanMut::new(base as _, COUNT), Access::ReadWrite) };
    let registration = registration.unwrap().unwrap();
    let promised = Cell::new(0);
    let put = |rig: &mut Rig, nth: usize| {
        let to = Remote { address: base + nth as u64, base, key: registration.key() };
        let wants_report = nth > COUNT / 2 && nth.is_multiple_of(9);
        let put = rig.near().transport.put_now(near, (&[nth as u8][..]).into(), to, wants_report);
        assert!(!wants_report || put != Put::Silent);
        promised.set(promised.get() + usize::from(put == Put::Reported));
        put
    };
    for nth in 0..COUNT - 2 {
        rig.until("a put to be taken", |rig| put(rig, nth) != Put::Declined);
    }
    rig.until("the first reports", |rig| rig.near().sink.put_reports >= promised.get());
    rig.near().progress();
    let last = [COUNT - 2, COUNT - 1].map(|nth| put(&mut rig, nth));
    assert_eq!(last, [Put::Silent; 2], "a second needs no progress");
    let promised = promised.get();
    rig.near().transport.report_puts(near);
    rig.until("the reports", |rig| rig.near().sink.put_reports > promised);
    drop(registration);
    let sink = &rig.near().sink;
    assert_eq!((sink.put_reports, sink.completed.len()), (promised + 1, 0));
    assert!(promised < COUNT / 4 && memory.into_iter().eq((0..COUNT).map(|nth| nth as u8)));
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
