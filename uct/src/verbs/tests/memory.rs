//! Registered memory: when it is refused, and accesses that go in pieces.

use super::*;
use crate::{Identity, Services};
use std::task::Poll;
use std::time::{Duration, Instant};
use ucs::{ErrorKind, Span};

#[test]
fn messages_flow_with_only_the_buffers_of_an_idle_transport() {
    for service in SERVICES {
        let lab = Lab::new(service, &[]);
        let mut rig = lab.rig(&[Model::RICH; 2]);
        lab.fabric.cap_memory(0);
        let (near, _) = rig.connect(0);
        for word in 0..200 {
            rig.send(near, &numbered(word, &[0; 5000]));
            (0..word % 3).for_each(|_| rig.step());
        }
        rig.until("every message", |rig| has_in_order(rig.far(), 200));
    }
}

#[test]
fn buffers_that_were_refused_are_ordered_again() {
    for service in [Service::Rc, Service::Ud] {
        let [spared, refused] = [false, true].map(|is_refused| {
            let lab = Lab::new(service, &[("KEEPALIVE_TIMEOUT", "2s")]);
            let mut rig = lab.rig(&[Model::RICH; 2]);
            lab.fabric.cap_memory(if is_refused { 0 } else { 1 << 30 });
            rig.connect(0);
            (0..10).for_each(|_| rig.step());
            lab.fabric.cap_memory(1 << 30);
            (lab, rig)
        });
        let (enough, (lab, mut rig)) = (spared.0.fabric.census().registered_bytes, refused);
        assert!(lab.fabric.census().registered_bytes < enough / 2);
        rig.until("the buffers", |_| lab.fabric.census().registered_bytes == enough);
    }
}

#[test]
fn buffers_of_a_burst_are_given_back_unless_they_are_in_use() {
    const PEERS: usize = 600;
    for service in SERVICES {
        let lab = Lab::new(service, &[("KEEPALIVE_TIMEOUT", "inf")]);
        let mut rig = lab.rig(&[Model::RICH; 2]);
        let conns = Vec::from_iter((0..PEERS as u64).map(|pairing| rig.connect(pairing).0));
        let (registered, mut later) = (|| lab.fabric.census().registered_bytes, Instant::now());
        let mut let_an_hour_pass = |rig: &mut Rig| {
            later += Duration::from_secs(3600);
            let Node { transport, sink, .. } = rig.near();
            transport.service(later, sink);
        };
        for burst in 0..2 {
            let before = registered();
            for (nth, &conn) in conns.iter().enumerate() {
                rig.until_by("room to send", |rig| {
                    rig.near().service_if_due();
                    rig.near().try_send(conn, &numbered(nth, &[nth as u8; 3000]))
                });
            }
            assert!(registered() > before, "burst {burst} over {service:?}");
            let_an_hour_pass(&mut rig);
            rig.until("every message", |rig| rig.far().sink.messages.len() == PEERS);
            let messages = std::mem::take(&mut rig.far().sink.messages);
            assert!(messages.iter().all(|got| got.body == [got.word as u8; 3000]));
            rig.until("the trim", |rig| {
                let_an_hour_pass(rig);
                registered() <= before
            });
        }
    }
}

/// With the few buffers of an idle transport, which the messages in between need too.
#[test]
fn memory_that_cannot_be_registered_is_copied_in_pieces() {
    const LEN: usize = 300_001;
    let written = Vec::from_iter((0..LEN).map(|at| (at % 251) as u8));
    for service in [Service::Rc, Service::Dc] {
        let lab = Lab::new(service, &[]);
        let (ports, mut region) =
            ([(); 2].map(|()| lab.port(Model::RICH).domain), vec![0; LEN + 2]);
        let mut rig = Rig { nodes: ports.iter().map(|port| Node::new(&**port)).collect() };
        let (base, mut read) = (region.as_ptr() as u64, [vec![0; LEN], vec![0; LEN]]);
        // SAFETY: the buffers outlive the registration and the accesses.
        unsafe {
            let registration =
                ports[1].register(SpanMut::from(&mut region[..]).detach(), Access::ReadWrite);
            let registration = registration.unwrap().unwrap();
            let at = Remote { address: base + 1, base, key: registration.key() };
            lab.fabric.cap_memory(0);
            let (near, _) = rig.connect(0);
            rig.near().transport.put(near, Span::from(&written[..]).detach(), at, 0).unwrap();
            for (word, target) in read.iter_mut().enumerate() {
                rig.send(near, &numbered(word, &[0; 5000]));
                let target = SpanMut::from(&mut target[..]).detach();
                rig.near().transport.get(near, target, at, 1 + word as u64).unwrap();
            }
            rig.until("the accesses", |rig| {
                rig.near().sink.completed.len() >= 3 && has_in_order(rig.far(), 2)
            });
        }
        assert_eq!(rig.near().sink.completed, [0, 1, 2].map(|token| (token, Ok(0))), "{service:?}");
        assert_eq!(rig.near().sink.advances, 3 * (LEN / 8192));
        assert!(
            region == [&[0], &written[..], &[0]].concat() && read.iter().all(|it| *it == written)
        );
    }
}

/// A close gives up on a connection of which it hears nothing for long.
#[test]
fn each_piece_of_a_long_access_is_told_of() {
    static SOURCE: [u8; 100_001] = [1; _];
    let (port, mut region) = (Lab::new(Service::Rc, &[]).port(Model::POOR), vec![0; SOURCE.len()]);
    let (mut rig, base) = (Rig::new(&port), region.as_ptr() as u64);
    let (near, _) = rig.connect(0);
    // SAFETY: the region outlives its registration, and the source is static.
    unsafe {
        let registration =
            port.domain.register(SpanMut::from(&mut region[..]).detach(), Access::ReadWrite);
        let registration = registration.unwrap().unwrap();
        let at = Remote { address: base, base, key: registration.key() };
        rig.near().transport.put(near, SOURCE[..].into(), at, 0).unwrap();
        rig.until("the put", |rig| !rig.near().sink.completed.is_empty());
    }
    assert_eq!(rig.near().sink.advances, SOURCE.len() / Model::POOR.max_transfer as usize);
}

#[test]
fn copied_pieces_for_peers_that_never_answer_leave_buffers_for_one_that_does() {
    static SOURCE: [u8; 2 << 20] = [0; _];
    let lab = Lab::new(Service::Rc, &[("KEEPALIVE_TIMEOUT", "inf")]);
    let mut rig = lab.rig(&[Model::RICH; 3]);
    let mute = [(); 2].map(|()| connect_to(&mut rig, 1).0);
    let (healthy, _) = connect_to(&mut rig, 2);
    lab.fabric.cap_memory(0);
    lab.fabric.stall(2);
    for conn in mute {
        let nowhere = Remote { address: 0, base: 0, key: &[0; 4] };
        // SAFETY: the source is static.
        unsafe { rig.near().transport.put(conn, SOURCE[..].into(), nowhere, 0) }.unwrap();
    }
    rig.step();
    (0..100).for_each(|word| rig.send(healthy, &numbered(word, &[0; 5000])));
    rig.until("the other peer's messages", |rig| has_in_order(rig.far(), 100));
}

/// Over `dc` the last piece is followed by the read that checks the sender's pledge.
#[test]
fn an_offer_is_read_into_memory_that_cannot_be_registered() {
    let source = Vec::from_iter((0..100_000).map(|at| (at % 251) as u8));
    for service in [Service::Rc, Service::Dc] {
        let (lab, mut target) = (Lab::new(service, &[]), vec![0; source.len()]);
        let mut rig = lab.rig(&[Model::RICH; 2]);
        let ((near, far), address) = (rig.connect(0), source.as_ptr() as u64);
        // SAFETY: both buffers outlive the rig.
        unsafe {
            let sender = &mut rig.near().transport;
            let exposure = sender.expose(near, Span::from(&source[..]).detach()).unwrap();
            let key = sender.exposure_key(near, exposure).map_ok(Vec::from);
            let Poll::Ready(Ok(key)) = key else { panic!("{key:?}") };
            let from = Remote { address, base: address, key: &key };
            lab.fabric.cap_memory(0);
            rig.far().transport.get(far, SpanMut::from(&mut target[..]).detach(), from, 7).unwrap();
        }
        rig.until("the get", |rig| !rig.far().sink.completed.is_empty());
        assert!(rig.far().sink.completed == [(7, Ok(0))] && target == source, "{service:?}");
    }
}

#[test]
fn a_message_that_can_never_have_its_buffers_fails_its_connection() {
    let lab = Lab::new(Service::Ud, &[]);
    let mut rig = lab.rig(&[Model::RICH, Model::POOR]);
    lab.fabric.cap_memory(0);
    let (near, _) = rig.connect(0);
    rig.until("the failure", |rig| {
        assert!(!rig.near().try_send(near, &numbered(0, &[0; 16_000])));
        !rig.near().sink.closed.is_empty()
    });
    assert_eq!(rig.near().sink.closed[0].1.clone().unwrap_err().kind(), ErrorKind::LimitExceeded);
}

/// Offers `payload` and takes it back, which leaves it in the cache.
fn leave_cached(rig: &mut Rig, conn: Conn, payload: &'static [u8]) {
    // A simulated region names addresses, not pages, so no test misses the reports.
    ucs::rcache::set_external_reports(Some(|| true));
    // SAFETY: the source is static.
    let exposure = unsafe { rig.near().transport.expose(conn, payload.into()) }.unwrap();
    rig.until("the key", |rig| {
        rig.near().transport.exposure_key(conn, exposure).map(Result::unwrap).is_ready()
    });
    rig.near().transport.conceal(conn, exposure);
}

#[test]
fn cached_registrations_make_room_for_another_transport() {
    static PAYLOAD: [u8; 1 << 20] = [0; _];
    let lab = Lab::new(Service::Rc, &[]);
    let mut rig = lab.rig(&[Model::RICH; 2]);
    let (near, _) = rig.connect(0);
    lab.fabric.cap_memory(PAYLOAD.len() + rustix::param::page_size());
    leave_cached(&mut rig, near, &PAYLOAD);
    let services = Services::new(Identity::generate().unwrap(), None).unwrap();
    assert_eq!(lab.port(Model::RICH).domain.open(&services).err(), None);
}

#[test]
fn freed_memory_is_unpinned_though_no_transfer_follows() {
    let lab = Lab::new(Service::Rc, &[("KEEPALIVE_TIMEOUT", "inf")]);
    let mut rig = lab.rig(&[Model::RICH; 2]);
    let ((near, _), payload) = (rig.connect(0), &*vec![0; 64 << 20].leak());
    leave_cached(&mut rig, near, payload);
    rig.step();
    ucs::rcache::report_unmap(payload.as_ptr().addr(), 1);
    rig.until("the unpinning", |_| lab.fabric.census().registered_bytes < payload.len());
}
