//! A stalled worker says why.

use crate::cast::*;
use crate::{Scene, on_each_transport};
use ferrule_test::listen;

on_each_transport!(the_dump_lists_transports_reasons_counters_and_every_waiting_operation);

fn the_dump_lists_transports_reasons_counters_and_every_waiting_operation(scene: &Scene) {
    let transport = scene.transport;
    let worker = scene.with("TLS", format!("shm,{transport}")).worker();
    let (peer, endpoint) = scene.peer(&worker, || {
        let peer = meet();
        receive(peer.worker(), 1);
        peer.send(0xa1, &[0; 11]).unwrap();
        listen();
    });
    endpoint.send(1, &[]).unwrap();
    worker.probe(0xa1).wait_timeout(PATIENCE).unwrap();
    peer.stop();
    let _posted = worker.start_recv(0xb2, vec![0; 22]);
    let _sends = [
        endpoint.start_send_sync(0xc3, vec![0; 33]),
        endpoint.start_send(0xd4, vec![0; 4_000_000]),
    ];
    let _queued = Vec::from_iter((0..1000).map(|_| endpoint.start_send(0xe5, vec![0; 5555])));
    let why = if transport == "shm" { "" } else { " (the peer has no shm)" };
    let expected = [
        &format!("connected over {transport}\n  chosen as the best transport that both have{why}"),
        "messages sent, ",
        "posted receives:\n    tag 0xb2 mask 0xffffffffffffffff, up to 22 B, for ",
        "unexpected messages:\n    tag 0xa1, 11 B, for ",
        "synchronous send, tag 0xc3, 33 B, unmatched for ",
        "send, tag 0xd4, 4000000 B, unreceived for ",
        "Tag send, tag 0xe5, 5555 B",
    ];
    let is_complete = |dump: String| expected.iter().all(|text| dump.contains(text));
    until(&worker, || is_complete(worker.dump()) && !worker.dump().contains("for 0.0 s"));
    println!("{}", worker.dump());
    peer.kill();
    until(&worker, || worker.dump().contains("failed: lost worker"));
}
