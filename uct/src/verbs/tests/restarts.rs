//! Peers that come back, from a suspension, at an address that has been used before, or at a new one.

use super::*;
use crate::Ending;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

fn restart_peer(lab: &Lab, rig: &mut Rig, port: &Fixture) {
    rig.nodes[1] = Node::new(&*port.domain);
    rig.until("the old connection's end", |rig| rig.near().sink.closed.pop().is_some());
    lab.fabric.relocate(2);
}

#[test]
fn a_port_that_has_moved_is_found_again_whoever_calls() {
    let test = |service| {
        let lab = Lab::new(service, &[]);
        let ports = [(); 2].map(|()| lab.port(Model::RICH));
        let mut rig = Rig { nodes: ports.iter().map(|port| Node::new(&*port.domain)).collect() };
        rig.connect(0);
        for is_caller in [true, false, true, false] {
            restart_peer(&lab, &mut rig, &ports[1]);
            rig.nodes.rotate_left(is_caller.into());
            let (near, far) = rig.connect(0);
            rig.nodes.rotate_left(is_caller.into());
            rig.send(if is_caller { far } else { near }, &numbered(0, b"found"));
            rig.until("the message", |rig| has_in_order(rig.far(), 1));
        }
        // There is one each way, and the four that were replaced do not all stay.
        assert!(lab.fabric.census().routes < 6, "{service:?}: {:?}", lab.fabric.census());
    };
    std::thread::scope(|threads| {
        SERVICES.map(|service| threads.spawn(move || test(service))).map(drop)
    });
}

/// An end that is not stepped is as good as suspended.
fn run_alone(rig: &mut Rig, time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        rig.near().step();
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn connections_outlast_a_suspension_from_which_one_end_resumes_first() {
    const KEEPALIVE: Duration = Duration::from_secs(3);
    let test = |service, is_probing: bool| {
        let lab = Lab::new(service, &[("KEEPALIVE_TIMEOUT", "3s")]);
        let mut rig = lab.rig(&[Model::RICH; 2]);
        let (near, _) = rig.connect(0);
        run_alone(&mut rig, if is_probing { KEEPALIVE * 2 / 5 } else { Duration::ZERO });
        std::thread::sleep(KEEPALIVE);
        run_alone(&mut rig, KEEPALIVE / 10);
        assert_eq!(rig.near().sink.closed, [], "{service:?}");
        rig.send(near, &numbered(0, b"back"));
        rig.until("the message", |rig| has_in_order(rig.far(), 1));
    };
    std::thread::scope(|threads| {
        for (service, is_probing) in SERVICES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            threads.spawn(move || test(service, is_probing));
        }
    });
}

#[test]
fn a_dial_outlasts_a_suspension_amid_the_search_for_its_route() {
    let lab = Lab::new(Service::Ud, &[("KEEPALIVE_TIMEOUT", "2s")]);
    let mut rig = lab.rig(&[Model::RICH; 2]);
    let near = rig.dial(0, |_, _| ()).unwrap();
    std::thread::sleep(Duration::from_secs(2));
    run_alone(&mut rig, Duration::from_millis(300));
    assert_eq!(rig.near().sink.closed, []);
    rig.until("the connection", |rig| rig.near().sink.connected == [near]);
}

#[test]
fn a_route_is_sought_three_times() {
    let lab = Lab::new(Service::Ud, &[]);
    let mut rig = lab.rig(&[Model::RICH; 2]);
    lab.fabric.lose_lookups(3);
    rig.dial(0, |_, _| ()).unwrap();
    rig.until("the dial's end", |rig| !rig.near().sink.closed.is_empty());
    let (_, result) = rig.near().sink.closed.pop().unwrap();
    assert_eq!(result.unwrap_err().kind(), ucs::ErrorKind::TimedOut);
    lab.fabric.lose_lookups(2);
    rig.connect(0);
}

#[test]
fn routes_to_ports_that_have_left_do_not_pile_up() {
    for service in [Service::Ud, Service::Dc] {
        let lab = Lab::new(service, &[("DC_INITIATORS", "1")]);
        let mut rig = lab.rig(&[Model::RICH; 2]);
        let (steady, _) = rig.connect(0);
        let mut most = 0;
        rig.until_by("a hundred routes to go", |rig| {
            rig.nodes.push(Node::new(&*lab.port(Model::RICH).domain));
            rig.connect(0);
            rig.nodes.pop();
            rig.until("its end", |rig| rig.near().sink.closed.pop().is_some());
            most = most.max(lab.fabric.census().routes);
            lab.fabric.census().routes + 100 < most
        });
        rig.send(steady, &numbered(0, b"still there"));
        rig.until("the message", |rig| has_in_order(rig.far(), 1));
    }
}

#[test]
fn connections_start_at_packet_numbers_of_their_own() {
    let lab = Lab::new(Service::Rc, &[]);
    for _ in 0..4 {
        let mut rig = lab.rig(&[Model::RICH; 2]);
        for _ in 0..8 {
            let (near, _) = rig.connect(0);
            rig.near().transport.close(near, Ending::Abort);
            rig.until("both ends", |rig| rig.nodes.iter().all(|it| !it.sink.closed.is_empty()));
            rig.nodes.iter_mut().for_each(|node| node.sink.closed.clear());
        }
    }
    // Two of the 32 may be alike by chance.
    assert!(BTreeSet::from_iter(lab.fabric.first_sequences()).len() >= 31);
}
