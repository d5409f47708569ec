//! Peers that are killed, stopped and restarted.

use crate::cast::*;
use crate::{Scene, on_each_transport, scaled};
use ferrule_test::{listen, say};
use rustix::process::Signal;
use std::time::{Duration, Instant};
use ucp::{Access, Atomic, Endpoint, ErrorKind, Filter, Memory, RemoteKey};

on_each_transport! {
    a_kill_at_any_moment_ends_its_own_requests_and_no_others,
    a_sleeping_worker_wakes,
    what_had_arrived_is_still_receivable,
    a_flush_reports_the_writes_that_were_lost,
    a_stopped_peer_is_not_dead,
    a_restarted_peer_is_a_new_peer,
}

const KEY: u64 = 1 << 40;
/// Marks the tags of a victim's messages.
const VICTIM: u64 = 1 << 41;
const REGION: usize = 1 << 20;

/// Sends the keys of a region that the peer may map, and of one that it cannot.
fn share_memory(peer: &Endpoint) -> [Memory; 2] {
    let context = peer.worker().context();
    let mappable = context.allocate(REGION, Access::ReadWrite).unwrap();
    let regions = [mappable, context.register(vec![0; REGION], Access::ReadWrite).unwrap()];
    regions.iter().for_each(|region| peer.send(KEY, &region.pack_key()).unwrap());
    regions
}

fn take_keys(peer: &Endpoint) -> [RemoteKey; 2] {
    [(); 2].map(|()| peer.worker().context().unpack_key(&receive(peer.worker(), KEY).1).unwrap())
}

fn host_memory() {
    let peer = meet();
    let _regions = share_memory(&peer);
    echo(&peer);
}

fn send_and_receive_for_ever() {
    let peer = meet();
    let _regions = share_memory(&peer);
    for tag in VICTIM.. {
        drop(peer.worker().claim(1).now().map(|it| it.recv(&mut vec![0; SIZES[4]])));
        peer.send(tag, &bytes_of(tag, SIZES[tag as usize % SIZES.len()])).unwrap();
    }
}

fn a_kill_at_any_moment_ends_its_own_requests_and_no_others(scene: &Scene) {
    // No time-out can be what finds the deaths.
    let scene = &scene.with("KEEPALIVE_TIMEOUT", "inf").with("CONNECT_TIMEOUT", "inf");
    let (worker, mut random) = (scene.worker(), fastrand::Rng::with_seed(1));
    let (_bystander, to_bystander) = scene.peer(&worker, || echo(&meet()));
    let mut delays = Vec::new();
    for round in 0..scaled(24).max(5) as usize {
        let (victim, endpoint) = scene.peer(&worker, send_and_receive_for_ever);
        // Every third is killed before or during wireup.
        let keys = if round % 3 == 0 { Vec::new() } else { take_keys(&endpoint).into() };
        let (mut requests, mut receives) = (Vec::new(), Vec::new());
        let unmatched = [8, SIZES[4]].map(|len| endpoint.start_send_sync(2, vec![0; len]));
        for _ in 0..if keys.is_empty() { round / 3 % 4 } else { random.usize(1..20) } {
            let len = random.choice(SIZES).unwrap();
            requests.push(endpoint.start_send(1, vec![0; len]));
            if let Some(key) = random.choice(&keys) {
                requests.push(endpoint.start_put(key, 0, vec![0; len.min(REGION)]));
                requests.push(endpoint.start_get(key, 0, vec![0; len.min(REGION)]));
            }
            receives.push(worker.start_recv(Filter::masked(VICTIM, VICTIM), vec![0; SIZES[4]]));
            worker.progress();
        }
        let start = Instant::now();
        victim.signal(Signal::KILL);
        until(&worker, || requests.iter().chain(&unmatched).all(|it| it.is_complete()));
        delays.push(start.elapsed());

        assert!(unmatched.map(|send| send.wait().is_err()) == [true; 2]);
        let failure = endpoint.failure().wait_timeout(PATIENCE).unwrap();
        assert!(matches!(failure.kind(), ErrorKind::Disconnected | ErrorKind::Unreachable));
        assert!(keys.iter().all(|key| endpoint.atomic(key, 0, Atomic::Add(1u64)).is_err()));
        for mut receiving in receives {
            receiving.cancel();
            let Ok((received, bytes)) = receiving.wait() else { continue };
            let len = SIZES[received.tag as usize % SIZES.len()];
            assert!(bytes[..received.len] == bytes_of(received.tag, len), "partial data");
        }
        while worker.claim(Filter::ANY).now().is_some() {}
        if round % 6 == 5 {
            converse(&to_bystander);
        }
    }
    converse(&to_bystander);
    assert_eq!(to_bystander.transport(), Some(scene.transport));
    delays.sort();
    let (median, worst) = (delays[delays.len() / 2], delays[delays.len() - 1]);
    println!("from kill to the last error: median {median:?}, worst {worst:?}");
    // An emulated kernel takes half of the real bound just to end a process.
    assert!(median.as_millis() < if scene.is_emulated() { 1000 } else { 100 }, "{delays:?}");
}

fn a_sleeping_worker_wakes(scene: &Scene) {
    let worker = scene.worker();
    let (victim, endpoint) = scene.peer(&worker, || echo(&meet()));
    converse(&endpoint);
    until(&worker, || worker.arm().unwrap());
    victim.kill();
    let readable = rustix::event::PollFlags::IN;
    assert!(ucs::poller::wait_for(&worker, readable, Some(PATIENCE)));
    assert_eq!(endpoint.failure().wait_timeout(PATIENCE).unwrap().kind(), ErrorKind::Disconnected);
}

fn what_had_arrived_is_still_receivable(scene: &Scene) {
    let worker = scene.with("ASYNC_PROGRESS", "n").worker();
    let (victim, endpoint) = scene.peer(&worker, || {
        let peer = meet();
        peer.establish().unwrap();
        let _offer = peer.start_send(100, vec![0; SIZES[4]]);
        (0..20).for_each(|tag| peer.send(tag, &bytes_of(tag, 1000)).unwrap());
        peer.stream_send(b"last words").unwrap();
        peer.send(20, &[]).unwrap();
        say("sent", true);
        listen();
    });
    until(&worker, || victim.has_said("sent"));
    if scene.is_emulated() {
        // What is sent over a device may still wait in its sender, for room or for a resend.
        worker.probe(20).wait_timeout(PATIENCE).unwrap();
    }
    victim.kill();
    endpoint.failure().wait_timeout(PATIENCE).unwrap();
    (0..20).for_each(|tag| assert_eq!(receive(&worker, tag).1, bytes_of(tag, 1000)));
    let mut words = [0; 10];
    endpoint.stream_recv(&mut words).unwrap();
    assert_eq!(&words, b"last words");
    assert_eq!(endpoint.stream_recv(&mut words).unwrap_err().kind(), ErrorKind::Disconnected);
    assert_eq!(worker.recv_vec(100).unwrap_err().kind(), ErrorKind::Disconnected);
}

fn a_flush_reports_the_writes_that_were_lost(scene: &Scene) {
    let worker = scene.worker();
    let (victim, endpoint) = scene.peer(&worker, host_memory);
    let [_, key] = take_keys(&endpoint);
    victim.stop();
    // A put would not do: a device takes it in whether or not its process runs.
    endpoint.post_atomic(&key, 0, Atomic::Add(1u64)).wait_timeout(PATIENCE).unwrap();
    victim.kill();
    endpoint.failure().wait_timeout(PATIENCE).unwrap();
    assert_eq!(worker.flush().unwrap_err().kind(), ErrorKind::Disconnected);
    assert_eq!(worker.flush(), Ok(()));
}

fn a_stopped_peer_is_not_dead(scene: &Scene) {
    // An emulated process may get no turn for a second without being stopped.
    let seconds = if scene.is_emulated() { 8 } else { 1 };
    let limit = format!("{seconds}s");
    let scene = scene.with("KEEPALIVE_TIMEOUT", &limit).with("CLOSE_TIMEOUT", limit);
    let worker = scene.worker();
    let (peer, endpoint) = scene.peer(&worker, host_memory);
    let [_, key] = take_keys(&endpoint);
    peer.stop();
    // More than the ring, the socket or the device's queue holds.
    let sends = (0..100).map(|_| endpoint.start_send(0, vec![1; 8000]));
    let puts = (0..scaled(32)).map(|_| endpoint.start_put(&key, 0, vec![1; REGION]));
    let requests = Vec::from_iter(sends.chain(puts));
    let silence = endpoint.failure().wait_timeout(Duration::from_secs(seconds + 2));
    assert_eq!(silence.unwrap_err().kind(), ErrorKind::TimedOut);
    peer.signal(Signal::CONT);
    requests.into_iter().for_each(|request| drop(request.wait_timeout(PATIENCE).unwrap()));
}

fn a_restarted_peer_is_a_new_peer(scene: &Scene) {
    let worker = scene.worker();
    let (first, old_endpoint) = scene.peer(&worker, host_memory);
    let (old_address, old_keys) = (address_of(&first), take_keys(&old_endpoint));
    first.kill();
    let (_second, endpoint) = scene.peer(&worker, host_memory);
    let stale = worker.connect(&old_address).unwrap();
    for (old, new) in old_keys.iter().zip(take_keys(&endpoint)) {
        assert_eq!(stale.put(old, 0, b"x").unwrap_err().kind(), ErrorKind::Unreachable);
        assert_eq!(endpoint.put(old, 0, b"x").unwrap_err().kind(), ErrorKind::InvalidKey);
        assert_eq!(endpoint.atomic(&new, 0, Atomic::Add(1u64)), Ok(0));
    }
    converse(&endpoint);
}
