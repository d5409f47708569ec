//! Back-pressure, and running out of descriptors or memory.

use crate::cast::*;
use crate::{Scene, descriptors, memory, on_each_transport, scaled};
use ferrule_test::{listen, say};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::{fd::AsFd, unix::net::UnixStream};
use std::time::Duration;
use ucp::{Context, Endpoint, ErrorKind, Filter, Worker};

on_each_transport! {
    a_receiver_that_pauses_under_a_flood_stays_small,
    two_sides_that_send_before_they_receive_finish,
    a_receiver_that_wants_the_last_message_gets_it,
    a_flood_beyond_memory_is_an_error,
    whatever_a_program_piles_up_ends_in_an_error,
    running_out_of_descriptors_is_an_error,
    a_caller_gets_through_once_the_listener_has_descriptors,
    a_close_waits_for_a_receiver_that_is_slow,
}

/// Sends `count` messages of `len` bytes, each with its number as its tag and at both ends.
fn flood(peer: &Endpoint, count: u64, len: usize) -> ucp::Result<()> {
    let mut window = std::collections::VecDeque::new();
    for tag in 0..count {
        let mut bytes = match window.len() {
            64 => window.pop_front().map(ucp::Sending::wait).unwrap()?,
            _ => vec![0; len],
        };
        (bytes[0], bytes[len - 1]) = (tag as u8, tag as u8);
        window.push_back(peer.start_send(tag, bytes));
    }
    window.into_iter().try_for_each(|send| Ok(send.wait().map(drop)?))
}

fn drain(worker: &Worker, count: u64, len: usize) {
    let mut bytes = vec![0; len];
    for tag in 0..count {
        let received = worker.recv(Filter::ANY, &mut bytes).unwrap();
        assert!(received.tag == tag && received.len == len);
        assert!(bytes[0] == tag as u8 && bytes[len - 1] == tag as u8);
    }
}

fn a_receiver_that_pauses_under_a_flood_stays_small(scene: &Scene) {
    let sender = scene.spawn(|| flood(&meet(), scaled(2 << 20), 1024).unwrap());
    let receiver = scene.with_scaled_budget().spawn(|| {
        let peer = meet();
        until(peer.worker(), || peer.worker().dump().contains("its credit is withheld"));
        std::thread::sleep(Duration::from_millis(scaled(3000)));
        drain(peer.worker(), scaled(2 << 20), 1024);
        say("peak", memory("VmHWM") >> 20);
    });
    acquaint(&sender, &receiver);
    let peak: usize = receiver.hear("peak").parse().unwrap();
    println!("the receiver peaked at {peak} MiB");
    assert!(peak < 256);
    sender.wait().succeeded();
}

fn two_sides_that_send_before_they_receive_finish(scene: &Scene) {
    let both = [(); 2].map(|()| {
        scene.with_scaled_budget().spawn(|| {
            let (peer, count) = (meet(), scaled(50 << 10).max(600));
            flood(&peer, count, 4096).unwrap();
            drain(peer.worker(), count, 4096);
        })
    });
    acquaint(&both[0], &both[1]);
    let warnings =
        both_succeed(both).map(|it| it.stderr.matches("FERRULE_UNEXPECTED_BUDGET").count());
    assert!(matches!(warnings, [1, 1] | [0, 1] | [1, 0]), "{warnings:?}");
}

fn a_receiver_that_wants_the_last_message_gets_it(scene: &Scene) {
    let worker = scene.with("UNEXPECTED_BUDGET", "1M").worker();
    let (_sender, _endpoint) = scene.peer(&worker, || flood(&meet(), 1000, 4096).unwrap());
    receive(&worker, 999);
    drain(&worker, 999, 4096);
}

fn a_close_waits_for_a_receiver_that_is_slow(scene: &Scene) {
    const COUNT: u64 = 1200;
    let worker = scene.with("UNEXPECTED_BUDGET", "64K").worker();
    let (sender, _endpoint) = scene.with("CLOSE_TIMEOUT", "3s").peer(&worker, || {
        let peer = meet();
        peer.establish().unwrap();
        (0..COUNT).for_each(|tag| drop(peer.start_send(tag, vec![0; 1024])));
        peer.close().unwrap();
    });
    for tag in 0..COUNT {
        assert_eq!(receive(&worker, Filter::ANY).0, tag);
        // The slowness is what is tested: it outlasts the time-out, and earns no credit.
        std::thread::sleep(Duration::from_millis(if tag < 100 { 40 } else { 0 }));
    }
    sender.wait().succeeded();
}

fn limit(resource: Resource, most: usize) {
    setrlimit(resource, Rlimit { current: Some(most as u64), ..getrlimit(resource) }).unwrap();
}

fn a_flood_beyond_memory_is_an_error(scene: &Scene) {
    let worker = scene.worker();
    let (receiver, endpoint) = scene.with("UNEXPECTED_BUDGET", "16G").peer(&worker, || {
        let peer = meet();
        peer.establish().unwrap();
        limit(Resource::Data, memory("VmData") + (24 << 20) + scaled(40 << 20) as usize);
        say("limited", true);
        assert_eq!(peer.failure().wait().unwrap().kind(), ErrorKind::OutOfMemory);
        drain(peer.worker(), 1000, 1024);
        let huge = peer.worker().context().allocate(usize::MAX / 4, ucp::Access::Read);
        assert_eq!(huge.unwrap_err().kind(), ErrorKind::OutOfMemory);
    });
    receiver.hear("limited");
    assert_eq!(flood(&endpoint, u64::MAX, 1024).unwrap_err().kind(), ErrorKind::Disconnected);
    receiver.wait().succeeded();
}

fn whatever_a_program_piles_up_ends_in_an_error(scene: &Scene) {
    /// Calls `make` until it fails, with room for a few MiB beyond the reserve.
    fn exhaust<T>(what: &str, mut make: impl FnMut(u64) -> ucp::Result<T>) {
        limit(Resource::Data, memory("VmData") + (18 << 20) + scaled(32 << 20) as usize);
        let failure = |count| Some((count, make(count).map(std::mem::forget).err()?));
        let (count, error) = (0..).find_map(failure).unwrap();
        say(what, count);
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    }
    fn pending<T, B: Send>(request: ucp::Request<T, B>) -> ucp::Result<()> {
        match request.is_complete() {
            true => drop(request.wait()?),
            false => std::mem::forget(request),
        }
        Ok(())
    }
    let worker = scene.worker();
    let (child, _endpoint) = scene.with("CLOSE_TIMEOUT", "0s").peer(&worker, || {
        let peer = meet();
        let (worker, context) = (peer.worker(), peer.worker().context());
        peer.establish().unwrap();
        exhaust("endpoints", |_| worker.connect(worker.address()));
        exhaust("receives", |tag| pending(worker.start_recv(tag, Vec::<u8>::new())));
        exhaust("sends", |tag| pending(peer.start_send_sync(tag, b"")));
        exhaust("regions", |_| Ok(context.register(Vec::new(), ucp::Access::Read)?));
        limit(Resource::Data, memory("VmData") + (4 << 20));
        assert_eq!(context.worker().unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(Context::new().unwrap_err().kind(), ErrorKind::OutOfMemory);
    });
    print!("{}", child.wait().succeeded().stdout);
}

#[test]
fn a_connection_that_is_refused_for_memory_leaves_no_endpoint_and_no_wait() {
    Scene::over("tcp").run(|| {
        let context = Context::new().unwrap();
        let (server, client) = (context.worker().unwrap(), context.worker().unwrap());
        let listener = server.listen(([127, 0, 0, 1], 0).into()).unwrap();
        let (calling, unused) = (
            client.call(listener.local_address()).unwrap(),
            client.connect(server.address()).unwrap(),
        );
        let caller = listener.next_caller().wait_timeout(PATIENCE).unwrap();

        limit(Resource::Data, memory("VmData") + (8 << 20));
        assert_eq!(context.worker().unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(caller.accept().unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(
            server.call(listener.local_address()).unwrap_err().kind(),
            ErrorKind::OutOfMemory
        );
        assert_eq!(unused.failure().now().map(|why| why.kind()), Some(ErrorKind::OutOfMemory));

        limit(Resource::Data, usize::MAX / 2);
        assert_eq!(calling.establish().unwrap_err().kind(), ErrorKind::Rejected);
        assert!(server.dump().contains(" 0 endpoints"), "{}", server.dump());
    });
}

fn running_out_of_descriptors_is_an_error(scene: &Scene) {
    let worker = scene.worker();
    let (child, _endpoint) = scene.peer(&worker, || {
        let (address, base) = (listen().parse().unwrap(), descriptors() - 1);
        say("address", &address);
        let attempt = || Context::new()?.worker()?.connect(&address)?.send_sync(1, b"at last");
        // Each call that opens one is, in its turn, the first to fail.
        for most in base..base + 100 {
            limit(Resource::Nofile, most);
            let Err(error) = attempt() else { return };
            assert!(error.to_string().contains("ulimit -n"), "with {most}: {error}");
            say("error", error);
        }
        panic!("the failures leak descriptors");
    });
    until(&worker, || worker.claim(1).now().is_some() || child.has_exited());
    child.wait().succeeded();
}

fn a_caller_gets_through_once_the_listener_has_descriptors(scene: &Scene) {
    let worker = scene.worker();
    let (child, endpoint) = scene.peer(&worker, || {
        let peer = meet();
        limit(Resource::Nofile, 0);
        say("limited", true);
        listen();
        let start = crate::footprint::processor_time();
        std::thread::sleep(Duration::from_millis(500));
        let spent = crate::footprint::processor_time() - start;
        say("milliseconds", spent.as_millis());
        limit(Resource::Nofile, 100);
        echo(&peer);
    });
    child.hear("limited");
    let establishing = endpoint.start_establish();
    child.tell("");
    assert!(establishing.wait_timeout(PATIENCE).is_ok(), "{child}");
    converse(&endpoint);
    // A queue pair takes no descriptor, so the emulated listener has spent that time connecting.
    let spent: u32 = child.hear("milliseconds").parse().unwrap();
    assert!(spent < 100 || scene.is_emulated(), "it spun for {spent} ms");
}

/// As when many ranks of one host all connect at once.
#[test]
fn shm_waits_until_it_may_pass_descriptors() {
    Scene::over("shm").run(|| {
        use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
        use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
        const MOST: usize = 100;
        let none = CapabilitySet::empty();
        let powerless = CapabilitySets { effective: none, permitted: none, inheritable: none };
        set_capabilities(None, powerless).unwrap();
        limit(Resource::Nofile, MOST);
        let context = Context::new().unwrap();
        // With room for one, a hello passes, and a welcome behind another's does not.
        for (parked, callers) in [(MOST + 1, 1), (MOST, 4)] {
            let (sockets, stdin) = (UnixStream::pair().unwrap(), std::io::stdin());
            let files = vec![stdin.as_fd(); parked];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST + 1))];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            assert!(ancillary.push(SendAncillaryMessage::ScmRights(&files)));
            sendmsg(&sockets.0, &[IoSlice::new(b"x")], &mut ancillary, SendFlags::empty()).unwrap();

            let (alice, bob) = (context.worker().unwrap(), context.worker().unwrap());
            let endpoints =
                Vec::from_iter((0..callers).map(|_| alice.connect(bob.address()).unwrap()));
            let dials = Vec::from_iter(endpoints.iter().map(Endpoint::start_establish));
            let has_got_through = dials[0].completes_within(Duration::from_millis(100));
            assert!(!has_got_through || parked == MOST, "{}", alice.dump());
            drop(sockets);
            dials.into_iter().for_each(|dial| dial.wait_timeout(PATIENCE).unwrap());
        }
    });
}

/// Otherwise the listener's sends would complete into rings that nobody reads.
#[test]
fn a_caller_that_cannot_take_the_rings_falls_back_and_loses_nothing() {
    let (scene, mut orders) = (Scene::over("shm").with("TLS", "shm,tcp"), [false; 2]);
    // Which of the two chooses the connection depends on their random ids.
    while orders != [true; 2] {
        let worker = scene.worker();
        let (child, endpoint) = scene.peer(&worker, || {
            let peer = meet();
            listen();
            limit(Resource::Nofile, descriptors());
            peer.establish().unwrap();
            say("transport", peer.transport().unwrap());
            limit(Resource::Nofile, 100);
            echo(&peer);
        });
        child.tell("the endpoint exists");
        assert_eq!(child.hear("transport"), "tcp");
        converse(&endpoint);
        orders[usize::from(worker.address().worker_id() < address_of(&child).worker_id())] = true;
    }
}

/// They are more than are polled, so most of their messages need the doorbell.
#[test]
fn each_of_a_crowd_that_takes_turns_is_heard() {
    Scene::over("shm").with("ASYNC_PROGRESS", "n").run(|| {
        let context = Context::new().unwrap();
        let (alice, bob) = (context.worker().unwrap(), context.worker().unwrap());
        let crowd = Vec::from_iter((0..300).map(|_| alice.connect(bob.address()).unwrap()));
        for (tag, endpoint) in (0..scaled(6000)).zip(crowd.iter().cycle()) {
            let (_sending, receiving) =
                (endpoint.start_send(tag, b""), bob.start_recv(tag, vec![0]));
            let start = std::time::Instant::now();
            while !receiving.is_complete() {
                _ = (alice.progress(), bob.progress());
                assert!(start.elapsed() < PATIENCE, "{}", bob.dump());
            }
        }
    });
}
