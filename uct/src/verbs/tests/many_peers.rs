//! Peers that share a queue pair, a receive queue or a pool of initiators.

use super::*;
use crate::Sent;

const PEERS: usize = 12;
const COUNT: usize = 200;

#[test]
fn one_to_many_is_ordered_and_initiators_are_shared_fairly() {
    for service in [Service::Rc, Service::Ud, Service::Dc] {
        let mut rig = Lab::new(service, &[("DC_INITIATORS", "2")]).rig(&[Model::RICH; PEERS + 1]);
        let mut senders: Vec<_> =
            (1..=PEERS).map(|peer| (connect_to(&mut rig, peer).0, 0)).collect();
        let mut first_done_saw_all_served = None;
        rig.until("every peer's messages", |rig| {
            for (conn, sent) in &mut senders {
                while *sent < COUNT && rig.near().try_send(*conn, &numbered(*sent, &[0; 4000])) {
                    *sent += 1;
                }
            }
            let counts = || rig.nodes[1..].iter().map(|node| node.sink.messages.len());
            if counts().any(|count| count == COUNT) {
                first_done_saw_all_served.get_or_insert(counts().all(|count| count > 0));
            }
            counts().all(|count| count == COUNT)
        });
        assert!(rig.nodes[1..].iter().all(|node| has_in_order(node, COUNT)), "{service:?}");
        assert!(service != Service::Dc || first_done_saw_all_served == Some(true));
    }
}

#[test]
fn a_message_waits_for_company_only_behind_another_to_the_same_peer() {
    for service in [Service::Rc, Service::Dc] {
        let mut rig = Lab::new(service, &[]).rig(&[Model::RICH; PEERS + 1]);
        let conns: Vec<_> = (1..=PEERS).map(|peer| connect_to(&mut rig, peer).0).collect();
        for (word, expected) in [Sent::Done, Sent::Posted].repeat(2).into_iter().enumerate() {
            for &conn in &conns {
                let sent = rig.near().transport.send(conn, &numbered(word, b"x"));
                assert_eq!(sent, expected, "message {word} over {service:?}");
            }
            if expected == Sent::Posted {
                rig.until("both messages", |rig| {
                    rig.nodes[1..].iter().all(|node| has_in_order(node, word + 1))
                });
            }
        }
    }
}

#[test]
fn many_to_one_survives_a_full_receive_queue() {
    for service in [Service::Rc, Service::Ud, Service::Dc] {
        let mut rig = Lab::new(service, &[]).rig(&[Model::RICH; PEERS + 1]);
        let ends: Vec<_> = (1..=PEERS).map(|peer| connect_to(&mut rig, peer)).collect();
        let mut sent = [0; PEERS];
        rig.until("every peer's messages", |rig| {
            for ((node, (_, conn)), sent) in rig.nodes[1..].iter_mut().zip(&ends).zip(&mut sent) {
                while *sent < COUNT && node.try_send(*conn, &numbered(*sent, &[0; 8000])) {
                    *sent += 1;
                }
            }
            rig.near().sink.messages.len() == PEERS * COUNT
        });
        for (conn, _) in ends {
            let arrivals = rig.near().sink.messages.iter().filter(|got| got.conn == conn);
            assert!(arrivals.map(|got| got.word).eq(0..COUNT as u64), "{service:?}");
        }
    }
}

/// Silent sends hold room in the completion queue until a later one to the same peer is signalled.
#[test]
fn peers_that_have_gone_idle_leave_the_short_path_open() {
    let lab = Lab::new(Service::Rc, &[]);
    let mut rig = lab.rig(&[Model::RICH; 2]);
    let conns = Vec::from_iter((0..100).map(|pairing| rig.connect(pairing).0));
    for (nth, conn) in conns.repeat(40).into_iter().enumerate() {
        assert!(rig.near().transport.send_now(conn, 1, nth as u64, ucs::Span::EMPTY), "send {nth}");
        rig.until("the message", |rig| rig.far().sink.messages.len() > nth);
        // The next progress then looks for grants.
        rig.near().transport.arm();
        rig.step();
    }
    assert!(has_in_order(rig.far(), 4000));
}

#[test]
fn a_worker_that_many_send_to_at_once_gets_more_receives() {
    const SENDERS: usize = 80;
    for service in [Service::Rc, Service::Ud, Service::Dc] {
        let lab = Lab::new(service, &[("NUM_EPS", &SENDERS.to_string())]);
        let mut rig = lab.rig(&[Model::RICH; SENDERS + 1]);
        let ends: Vec<_> = (1..=SENDERS).map(|peer| connect_to(&mut rig, peer).1).collect();
        // How many packets find a receive while the root is away.
        let gather = |rig: &mut Rig| {
            let (unread, mut sent) = (lab.fabric.unread(1), 0);
            for (node, &conn) in rig.nodes[1..].iter_mut().zip(&ends) {
                sent +=
                    (0..16).take_while(|_| node.try_send(conn, &numbered(0, &[0; 4000]))).count();
                node.step();
            }
            let received = lab.fabric.unread(1) - unread;
            rig.until("the messages", |rig| rig.near().sink.messages.len() == sent);
            rig.near().sink.messages.clear();
            received
        };
        let first = gather(&mut rig);
        assert!((0..20).any(|_| gather(&mut rig) > first + 64), "{service:?} stays at {first}");
    }
}

#[test]
fn few_receives_are_posted_for_a_dialogue_and_enough_for_a_stream() {
    for service in [Service::Rc, Service::Dc] {
        let lab = Lab::new(service, &[]);
        let mut rig = lab.rig(&[Model::RICH; 2]);
        let ((near, far), mut sent) = (rig.connect(0), 0);
        while sent < COUNT {
            rig.send(near, &numbered(sent, b"ping"));
            rig.until("the ping", |rig| has_in_order(rig.far(), sent + 1));
            assert!(rig.far().try_send(far, &numbered(sent, b"pong")));
            sent += 1;
            rig.until("the pong", |rig| has_in_order(rig.near(), sent));
        }
        assert!(lab.fabric.census().shared_receives < 2 * 32, "{service:?}");

        rig.until("a long burst", |rig| {
            let posted = lab.fabric.census().shared_receives;
            let is_taken = |&word: &usize| rig.near().try_send(near, &numbered(word, &[0; 8000]));
            let burst = (sent..).take_while(is_taken).count();
            assert_eq!(lab.fabric.census().shared_receives + burst, posted, "{service:?}");
            sent += burst;
            rig.until("its messages", |rig| has_in_order(rig.far(), sent));
            burst >= 32
        });
    }
}
