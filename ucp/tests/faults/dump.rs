//! A stalled worker says why.

use crate::Scene;
use crate::cast::*;
use ferrule_test::listen;

#[test]
fn the_dump_lists_transports_reasons_counters_and_every_waiting_operation() {
    let worker = Scene::over("shm,tcp").worker();
    let (peer, endpoint) = Scene::over("tcp").peer(&worker, || {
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
    let expected = [
        "connected over tcp\n  chosen as the best transport that both have (the peer has no shm)",
        "messages sent, ",
        "posted receives:\n    tag 0xb2 mask 0xffffffffffffffff, up to 22 B, for ",
        "unexpected messages:\n    tag 0xa1, 11 B, for ",
        "synchronous send, tag 0xc3, 33 B, unmatched for ",
        "send, tag 0xd4, 4000000 B, unreceived for ",
        "Tag send, tag 0xe5, 5555 B",
    ];
    until(&worker, || !worker.dump().contains("for 0.0 s"));
    let dump = worker.dump();
    println!("{dump}");
    expected.iter().for_each(|text| assert!(dump.contains(text), "no {text:?}"));
    peer.kill();
    until(&worker, || worker.dump().contains("failed: lost worker"));
}
