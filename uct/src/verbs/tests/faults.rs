//! What fails harms only the connections concerned, and leaves nothing behind.

use super::*;
use crate::Ending;
use crate::verbs::ud::MAX_BYES;
use ucs::{ErrorKind, Span};

#[test]
fn a_peer_that_is_cut_off_fails_alone() {
    for service in SERVICES {
        let lab = Lab::new(service, &[("KEEPALIVE_TIMEOUT", "300ms"), ("DC_INITIATORS", "1")]);
        let mut rig = lab.rig(&[Model::RICH; 3]);
        let ((doomed, _), (healthy, _)) = (connect_to(&mut rig, 1), connect_to(&mut rig, 2));
        lab.fabric.unplug(2);
        let (body, mut sent) = ([7; 5000], 0);
        rig.until("the loss", |rig| {
            let is_over = !rig.near().sink.closed.is_empty();
            if !is_over {
                rig.near().try_send(doomed, &numbered(0, &body));
            }
            sent += usize::from(sent < 500 && rig.near().try_send(healthy, &numbered(sent, &body)));
            is_over && sent == 500
        });
        rig.until("the other peer's messages", |rig| has_in_order(rig.far(), 500));
        let [(conn, Err(why))] = &rig.near().sink.closed[..] else { panic!("{service:?}") };
        assert_eq!((*conn, why.kind()), (doomed, ErrorKind::Disconnected), "{service:?}");
    }
}

/// Each put behind another kind of access would begin a run, and each run takes a whole buffer.
#[test]
fn puts_to_a_peer_that_never_answers_take_few_buffers() {
    let lab = Lab::new(Service::Rc, &[("KEEPALIVE_TIMEOUT", "inf")]);
    let mut rig = lab.rig(&[Model::RICH; 2]);
    let ((mute, _), nowhere) = (rig.connect(0), Remote { address: 0, base: 0, key: &[0; 4] });
    lab.fabric.stall(2);
    let (transport, mut runs) = (&mut rig.near().transport, 0);
    for token in 0..1000 {
        // SAFETY: the source is static.
        unsafe { transport.put(mute, b"x"[..].into(), nowhere, token) }.unwrap();
        runs +=
            usize::from(transport.put_now(mute, b"x"[..].into(), nowhere, false) == Put::Posted);
    }
    // Those that found room in the send queue have given their buffers back.
    assert!(runs <= 128 / 2 + 16, "{runs}");
}

#[test]
fn peers_that_never_answer_leave_room_for_one_that_does() {
    let lab = Lab::new(Service::Rc, &[("KEEPALIVE_TIMEOUT", "inf")]);
    let mut rig = lab.rig(&[Model::RICH; 3]);
    let mute: Vec<_> = (0..40).map(|_| connect_to(&mut rig, 1).0).collect();
    let (healthy, _) = connect_to(&mut rig, 2);
    // A lone access behind a silent message ends with nothing under way.
    let (nowhere, nothing) = (Remote { address: 0, base: 0, key: &[0; 4] }, Span::EMPTY);
    rig.send(healthy, &numbered(0, b"x"));
    rig.step();
    // SAFETY: there are no bytes.
    unsafe { rig.near().transport.put(healthy, nothing, nowhere, 0) }.unwrap();
    rig.until("the put", |rig| rig.near().sink.completed.pop() == Some((0, Ok(0))));

    lab.fabric.stall(2);
    for conn in mute.repeat(200) {
        // SAFETY: the source is static.
        unsafe { rig.near().transport.put(conn, b"x"[..].into(), nowhere, 0) }.unwrap();
    }
    rig.step();
    (1..300).for_each(|word| rig.send(healthy, &numbered(word, &[0; 5000])));
    rig.until("the other peer's messages", |rig| has_in_order(rig.far(), 300));
    assert!(rig.near().sink.completed.is_empty() && rig.near().sink.closed.is_empty());
}

/// The root of a gather hears the farewells of senders whose packets it has not yet polled.
#[test]
fn a_receiver_that_is_behind_gets_all_that_was_sent_before_a_close() {
    let lab = Lab::new(Service::Rc, &[]);
    let mut rig = lab.rig(&[Model::POOR; 2]);
    let conns = Vec::from_iter((0..10).map(|pairing| rig.connect(pairing).0));
    rig.until("buffers", |rig| rig.nodes.iter_mut().all(|node| !node.service_if_due()));
    for conn in conns {
        for word in 0..6 {
            assert!(rig.near().try_send(conn, &numbered(word, &[0; 5000])));
        }
        rig.near().transport.close(conn, Ending::Drain);
    }
    rig.until_by("the drains", |rig| {
        rig.near().step();
        rig.near().sink.closed.len() == 10
    });
    rig.near().step();
    // Arming has the next progress look for farewells.
    rig.far().transport.arm();
    rig.far().progress();
    rig.until("the ends", |rig| rig.far().sink.closed.len() == 10);
    assert_eq!(rig.far().sink.messages.len(), 60);
}

#[test]
fn a_silent_peer_is_found_by_keepalive_and_an_idle_one_is_not_blamed() {
    for service in SERVICES {
        let lab = Lab::new(service, &[("KEEPALIVE_TIMEOUT", "100ms")]);
        let mut rig = lab.rig(&[Model::RICH; 3]);
        let ((_, _), (silent, _)) = (connect_to(&mut rig, 2), connect_to(&mut rig, 1));
        lab.fabric.unplug(2);
        rig.until("the loss", |rig| !rig.near().sink.closed.is_empty());
        let [(conn, Err(why))] = &rig.near().sink.closed[..] else { panic!("{service:?}") };
        assert!(*conn == silent && why.to_string().contains("KEEPALIVE_TIMEOUT"), "{why}");
    }
}

#[test]
fn a_device_that_is_removed_fails_its_connections_and_wakes_nobody_again() {
    for service in SERVICES {
        let lab = Lab::new(service, &[]);
        let mut rig = lab.rig(&[Model::RICH; 2]);
        let (near, _) = rig.connect(0);
        lab.fabric.remove(1);
        rig.until("the loss", |rig| !rig.near().sink.closed.is_empty());
        assert!(matches!(rig.near().sink.closed[..], [(conn, Err(_))] if conn == near));
        rig.until("peace", |rig| rig.near().services.control.ready::<1>().next().is_none());
    }
}

#[test]
fn a_failed_datagram_queue_is_reset_and_loses_no_message() {
    for service in SERVICES {
        let lab = Lab::new(service, &[]);
        let mut rig = lab.rig(&[Model::RICH; 2]);
        let (near, _) = rig.connect(0);
        for word in 0..600 {
            if word % 100 == 50 {
                lab.fabric.fail_datagram_queues(1 + (word / 100 % 2) as u16);
            }
            rig.send(near, &numbered(word, &[3; 6000]));
        }
        rig.until("every message", |rig| has_in_order(rig.far(), 600));
    }
}

#[test]
fn a_datagram_queue_that_stops_without_a_word_is_reset() {
    let mut lab = Lab::new(Service::Ud, &[("KEEPALIVE_TIMEOUT", "3s")]);
    let mut rig = lab.rig(&[Model::POOR]);
    lab.settings.set("KEEPALIVE_TIMEOUT", "inf").unwrap();
    rig.nodes.append(&mut lab.rig(&[Model::POOR]).nodes);
    let (near, _) = rig.connect(0);
    lab.fabric.jam_datagram_queues(1);
    (0..10).for_each(|word| rig.send(near, &numbered(word, &[3; 6000])));
    rig.until("every message", |rig| has_in_order(rig.far(), 10));
}

/// A stream to a link that is slower than its sender fills the queue again as soon as it has room.
fn stream_over_a_slow_link(lab: &Lab, rig: &mut Rig, conns: &[Conn]) {
    lab.fabric.unjam(1);
    lab.fabric.jam_datagram_queues(1);
    for _ in 0..4 {
        rig.nodes[1].step();
        rig.near().step();
        for &conn in conns {
            while rig.near().try_send(conn, &numbered(0, &[0; 4000])) {}
        }
    }
    rig.nodes[1].sink.messages.clear();
}

#[test]
fn a_worker_whose_link_is_saturated_answers_probes_and_calls() {
    let lab = Lab::new(Service::Ud, &[("KEEPALIVE_TIMEOUT", "1s")]);
    let mut rig = lab.rig(&[Model::RICH; 3]);
    let busy = [(); 16].map(|()| connect_to(&mut rig, 1).0);
    connect_to(&mut rig, 2);
    let (identity, contact) = (rig.near().services.identity, rig.near().transport.contact(64));
    (0..10).for_each(|_| stream_over_a_slow_link(&lab, &mut rig, &busy));
    let target = crate::Target { identity, contact: &contact.unwrap(), pairing: 1, call: None };
    let (call, start) = (rig.far().transport.connect(target).unwrap(), std::time::Instant::now());
    while start.elapsed().as_secs() < 2 {
        stream_over_a_slow_link(&lab, &mut rig, &busy);
        rig.far().step();
        rig.near().step();
    }
    assert_eq!(rig.far().sink.closed, []);
    assert_eq!(rig.far().sink.connected, [call]);
}

#[test]
fn a_send_that_was_flushed_is_reported_though_the_peer_closes_first() {
    for service in SERVICES {
        let mut rig = Lab::new(service, &[]).rig(&[Model::RICH; 2]);
        let (near, far) = rig.connect(0);
        (0..2).for_each(|word| assert!(rig.near().try_send(near, &numbered(word, b"x"))));
        rig.near().transport.flush(near);
        while !has_in_order(rig.far(), 2) {
            assert!(rig.far().progress() > 0);
        }
        rig.far().transport.close(far, crate::Ending::Abort);
        rig.far().step();
        rig.until("the close", |rig| !rig.near().sink.closed.is_empty());
        assert_eq!((rig.near().sink.sent, rig.near().posted), (1, 1), "{service:?}");
    }
}

#[test]
fn a_buffer_is_not_reused_while_a_paused_queue_has_yet_to_read_it() {
    let lab = Lab::new(Service::Ud, &[("KEEPALIVE_TIMEOUT", "inf")]);
    let mut rig = lab.rig(&[Model::RICH; 2]);
    let ((ended, _), (healthy, far)) = (rig.connect(0), rig.connect(1));
    lab.fabric.jam_datagram_queues(1);
    rig.send(ended, &numbered(9, &[1; 1000]));
    rig.near().transport.close(ended, Ending::Abort);
    rig.until("goodbyes beyond the last", |_| lab.fabric.unsent(1) > 1 + usize::from(MAX_BYES));
    rig.send(healthy, &numbered(0, &[2; 3000]));
    lab.fabric.unjam(1);
    rig.until("both messages", |rig| rig.far().sink.messages.len() == 2);
    let [first, second] = &rig.far().sink.messages[..] else { unreachable!() };
    assert!(first.body == [1; 1000] && second.body == [2; 3000] && second.conn == far);
}

#[test]
fn a_path_that_loses_only_long_datagrams_fails_its_connection() {
    let lab = Lab::new(Service::Ud, &[("KEEPALIVE_TIMEOUT", "2s")]);
    let mut rig = lab.rig(&[Model::RICH; 2]);
    lab.fabric.narrow(1024);
    let (near, _) = rig.connect(0);
    rig.send(near, &numbered(0, &[0; 8000]));
    rig.until("the failure", |rig| !rig.near().sink.closed.is_empty());
    let why = rig.near().sink.closed[0].1.clone().unwrap_err();
    assert!(why.to_string().contains("MTU"), "{why}");
}

#[test]
fn unlike_devices_agree_on_the_smaller_limits() {
    for service in [Service::Rc, Service::Ud] {
        let mut rig = Lab::new(service, &[]).rig(&[Model::RICH, Model::POOR]);
        let (near, far) = rig.connect(0);
        for word in 0..100 {
            rig.send(near, &numbered(word, &[1; 8000]));
            rig.until("room", |rig| rig.far().try_send(far, &numbered(word, &[2; 8000])));
        }
        rig.until("both ways", |rig| rig.nodes.iter().all(|node| has_in_order(node, 100)));
    }
}

#[test]
fn dc_refuses_a_peer_with_another_mtu() {
    let mut rig =
        Lab::new(Service::Dc, &[]).rig(&[Model::RICH, Model { mtu: 1024, ..Model::RICH }]);
    rig.dial(0, |_, _| ()).unwrap();
    rig.until("the refusal", |rig| !rig.near().sink.closed.is_empty());
    let why = rig.near().sink.closed[0].1.clone().unwrap_err();
    assert!(why.kind() == ErrorKind::Unreachable && why.to_string().contains("MTU"), "{why}");
}

#[test]
fn connections_that_end_at_any_moment_leave_nothing_behind() {
    for (service, model) in
        SERVICES.map(|it| (it, Model::RICH)).into_iter().chain([(Service::Rc, Model::POOR)])
    {
        let lab = Lab::new(service, &[("DC_INITIATORS", "2")]);
        let mut rig = lab.rig(&[model; 2]);
        let (pairs, mut random) = (lab.fabric.census().queue_pairs, fastrand::Rng::with_seed(1));
        for round in 0..300 {
            let near = rig.dial(round, |_, _| ()).unwrap();
            (0..random.u32(..12)).for_each(|_| rig.step());
            if rig.near().sink.connected.pop().is_some() {
                for word in 0..random.usize(..100) {
                    rig.near().try_send(near, &numbered(word, &[0; 3000]));
                }
            }
            let ending = if random.bool() { Ending::Drain } else { Ending::Abort };
            rig.near().transport.close(near, ending);
            rig.until("the end", |rig| rig.near().sink.closed.pop().is_some());
        }
        rig.until("the far ends", |rig| {
            let sink = &rig.far().sink;
            sink.closed.len() == sink.accepted.len() && lab.fabric.census().queue_pairs == pairs
        });
        let (near, _) = rig.connect(0);
        rig.far().sink.messages.clear();
        (0..500).for_each(|word| rig.send(near, &numbered(word, &[0; 8000])));
        rig.until("a last connection's messages", |rig| has_in_order(rig.far(), 500));
        lab.assert_nothing_outlives(rig, &format!("the release of all by {service:?}"));
    }
}

#[test]
fn a_shared_receive_that_goes_with_its_queue_pair_is_replaced() {
    let lab = Lab::new(Service::Rc, &[]);
    let mut rig = lab.rig(&[Model::RICH; 2]);
    lab.fabric.lose_receives();
    for round in 0..40 {
        let (near, _) = rig.connect(round);
        rig.near().transport.close(near, Ending::Abort);
        rig.until("the end", |rig| rig.nodes.iter().all(|it| it.sink.closed.len() as u64 > round));
    }
    let (near, _) = rig.connect(0);
    (0..100).for_each(|word| rig.send(near, &numbered(word, &[0; 5000])));
    rig.until("a last connection's messages", |rig| has_in_order(rig.far(), 100));
}

/// Handshakes and farewells too must survive a wire that loses, repeats and reorders.
#[test]
fn connections_come_and_go_on_a_disorderly_wire() {
    for (seed, service) in (0..12).zip(SERVICES.into_iter().cycle()) {
        let loss = ["0", "1", "10", "30"][seed as usize % 4];
        let lab = Lab::new(service, &[("UD_LOSS_PERCENT", loss), ("DC_INITIATORS", "2")]);
        lab.fabric.disorder(seed);
        let mut rig = lab.rig(&[Model::RICH; 2]);
        for pairing in 0..2 {
            let near = rig.dial(pairing, |_, _| ()).unwrap();
            rig.until("a connection", |rig| rig.near().sink.connected.pop().is_some());
            (0..80).for_each(|word| rig.send(near, &numbered(word, &[0; 5000])));
            rig.near().transport.close(near, Ending::Drain);
            rig.until("the drain", |rig| {
                has_in_order(rig.far(), 80) && !rig.near().sink.closed.is_empty()
            });
            assert_eq!(rig.near().sink.closed.pop(), Some((near, Ok(()))), "seed {seed}");
            rig.far().sink.messages.clear();
        }
        rig.until("the far ends", |rig| {
            rig.far().sink.closed.len() == rig.far().sink.accepted.len()
        });
    }
}
