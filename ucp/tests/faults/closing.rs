//! Closing, exiting and cancelling, whatever the peer is doing.

use crate::cast::*;
use crate::{Scene, on_each_transport, scaled};
use ferrule_test::{listen, say};
use rustix::process::Signal;
use std::io::Read;
use std::time::Duration;
use ucp::{Endpoint, ErrorKind, Filter};

on_each_transport! {
    close_ends_if_the_peer_is_gone,
    close_ends_if_the_peer_is_closing_too,
    close_ends_if_the_peer_never_calls_progress,
    close_and_drop_give_up_on_a_stopped_peer,
    close_ends_though_a_stopped_peer_is_amid_a_transfer,
    a_completed_send_survives_the_exit_of_its_process,
    a_send_is_delivered_whole_or_cancelled,
    a_stream_that_is_cut_short_does_not_read_as_whole,
    a_close_that_gives_up_warns_though_nobody_waits_for_it,
}

fn close_ends_if_the_peer_is_gone(scene: &Scene) {
    let worker = scene.with("CLOSE_TIMEOUT", "inf").worker();
    let (peer, endpoint) = scene.peer(&worker, || echo(&meet()));
    converse(&endpoint);
    peer.stop();
    let sends: Vec<_> = (0..1000).map(|_| endpoint.start_send(0, vec![0; 8000])).collect();
    let closing = endpoint.start_close();
    peer.kill();
    assert_eq!(closing.wait_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Disconnected);
    assert!(sends.iter().all(|send| send.is_complete()));
}

fn close_ends_if_the_peer_is_closing_too(scene: &Scene) {
    fn send_close_and_receive() {
        let (worker, address) = (introduce(), listen().parse().unwrap());
        for tag in 0..scaled(50).max(4) {
            let peer = worker.connect(&address).unwrap();
            let sending = peer.start_send(tag, bytes_of(tag, SIZES[tag as usize % 4]));
            peer.close().unwrap();
            assert!(receive(&worker, tag).1 == sending.wait().unwrap());
        }
    }
    let both = [(); 2].map(|()| scene.with("CLOSE_TIMEOUT", "inf").spawn(send_close_and_receive));
    acquaint(&both[0], &both[1]);
    both_succeed(both);
}

fn close_ends_if_the_peer_never_calls_progress(scene: &Scene) {
    for takeover in ["y", "n"] {
        let worker = scene.with("CLOSE_TIMEOUT", "inf").worker();
        let (peer, endpoint) = scene.with("ASYNC_PROGRESS", takeover).peer(&worker, || {
            let peer = meet();
            listen();
            assert_eq!(receive(peer.worker(), 1).1, b"goodbye");
        });
        endpoint.start_send(1, b"goodbye").wait_timeout(PATIENCE).unwrap();
        endpoint.start_close().wait_timeout(PATIENCE).unwrap();
        drop(worker);
        peer.tell("");
        peer.wait().succeeded();
    }
}

fn close_and_drop_give_up_on_a_stopped_peer(scene: &Scene) {
    let worker = scene.with("CLOSE_TIMEOUT", "200ms").worker();
    let (peer, closed) = scene.peer(&worker, || echo(&meet()));
    let dropped = worker.connect(&address_of(&peer)).unwrap();
    closed.establish().and(dropped.establish()).unwrap();
    peer.stop();
    for endpoint in [&closed, &dropped] {
        (0..1000).for_each(|_| drop(endpoint.start_send(0, vec![0; 8000])));
    }
    let error = closed.close().unwrap_err();
    assert!(error.to_string().contains("FERRULE_CLOSE_TIMEOUT"), "{error}");
    drop((dropped, worker));
}

#[test]
fn a_close_and_a_drop_outlast_a_suspension_of_the_whole_job() {
    fn send_and_leave() {
        let peer = meet();
        peer.establish().unwrap();
        say("connected", "");
        let closes = listen() == "close";
        (0..200).for_each(|tag| drop(peer.start_send(tag, vec![0; 8000])));
        say("leaving", "");
        if closes {
            peer.close().unwrap();
        }
    }
    fn receive_all() {
        let peer = meet();
        (0..200).for_each(|tag| drop(receive(peer.worker(), tag)));
    }
    let scene = Scene::over("shm").with("CLOSE_TIMEOUT", "5s");
    let jobs = ["close", "drop"].map(|how| {
        let [sender, receiver] = [scene.spawn(send_and_leave), scene.spawn(receive_all)];
        acquaint(&sender, &receiver);
        sender.hear("connected");
        receiver.stop();
        sender.tell(how);
        sender.hear("leaving");
        // These pauses are the fault. The first lets the sender begin to count.
        std::thread::sleep(Duration::from_millis(150));
        sender.stop();
        [sender, receiver]
    });
    std::thread::sleep(Duration::from_secs(5));
    for turn in 0..2 {
        jobs.iter().for_each(|job| job[turn].signal(Signal::CONT));
        std::thread::sleep(Duration::from_millis(150));
    }
    jobs.into_iter().for_each(|job| drop(both_succeed(job)));
}

/// The peer may be writing to the buffer, so the receive need not end. The close must.
fn close_ends_though_a_stopped_peer_is_amid_a_transfer(scene: &Scene) {
    fn queue_sends(endpoint: Endpoint) -> Endpoint {
        (0..200).for_each(|_| drop(endpoint.start_send(0, vec![0; 8000])));
        endpoint
    }
    fn abort_and_flush(endpoint: Endpoint) -> ucp::Request<(), ()> {
        let worker = endpoint.worker().clone();
        endpoint.abort();
        worker.start_flush()
    }
    stop_a_sender_amid_a_transfer(scene, |endpoint| queue_sends(endpoint).start_close());
    stop_a_sender_amid_a_transfer(scene, abort_and_flush);
    stop_a_sender_amid_a_transfer(scene, |endpoint| abort_and_flush(queue_sends(endpoint)));
}

fn stop_a_sender_amid_a_transfer(scene: &Scene, end: fn(ucp::Endpoint) -> ucp::Request<(), ()>) {
    let worker = scene.with("CLOSE_TIMEOUT", "200ms").worker();
    let (peer, endpoint) = scene.peer(&worker, || {
        let (peer, bytes) = (meet(), bytes_of(1, SIZES[4]));
        while peer.send(1, &bytes).is_ok() {}
    });
    worker.probe(1).wait_timeout(PATIENCE).unwrap();
    let receiving = worker.start_recv(1, vec![0; SIZES[4]]);
    peer.stop();
    assert!(end(endpoint).completes_within(PATIENCE), "{}", worker.dump());
    peer.kill();
    assert!(receiving.completes_within(PATIENCE), "{}", worker.dump());
    assert!(receiving.wait().map_or(true, |(_, bytes)| bytes == bytes_of(1, SIZES[4])));
}

fn a_completed_send_survives_the_exit_of_its_process(scene: &Scene) {
    let worker = scene.worker();
    // Two hundred are more than the credit, a ring or a window of packets.
    for count in [1, 200, 10, 1, 2, 100, 1, 1000].into_iter().take(scaled(8).max(2) as usize) {
        let (peer, endpoint) = scene.with("CLOSE_TIMEOUT", "inf").peer(&worker, || {
            let peer = meet();
            for tag in 0..listen().parse().unwrap() {
                peer.send(tag, &bytes_of(tag, 8000)).unwrap();
            }
            std::process::exit(0);
        });
        // Unread input is what makes a careless TCP close lose its output.
        (0..count).for_each(|_| drop(endpoint.start_send(0, vec![0; 8000])));
        peer.tell(count);
        peer.wait().succeeded();
        for tag in 0..count {
            assert!(receive(&worker, Filter::ANY) == (tag, bytes_of(tag, 8000)));
        }
    }
}

fn a_send_is_delivered_whole_or_cancelled(scene: &Scene) {
    const END: u64 = 400;
    let (worker, mut random) = (scene.worker(), fastrand::Rng::with_seed(1));
    let (peer, endpoint) = scene.peer(&worker, || {
        let (peer, mut tags) = (meet(), Vec::new());
        peer.worker().probe(0).wait().unwrap();
        while let (tag @ ..END, bytes) = receive(peer.worker(), Filter::ANY) {
            assert!(bytes == bytes_of(tag, SIZES[tag as usize % 4]));
            tags.push(tag);
            std::thread::sleep(Duration::from_micros(tag % 300));
        }
        say("received", format_args!("{tags:?}"));
    });
    // The peer matches nothing until it sees tag zero, so this one can only time out.
    let unmatched = endpoint.start_send_sync(1, vec![0; 8]).wait_timeout(Duration::from_millis(20));
    assert_eq!(unmatched.unwrap_err().kind(), ErrorKind::TimedOut);
    endpoint.send(0, &bytes_of(0, SIZES[0])).unwrap();
    let mut delivered = vec![0];
    for tag in 2..scaled(END).max(20) {
        let bytes = bytes_of(tag, SIZES[tag as usize % 4]);
        let start = if random.bool() { Endpoint::start_send } else { Endpoint::start_send_sync };
        let mut sending = start(&endpoint, tag, bytes);
        _ = sending.completes_within(Duration::from_micros(random.u64(..200)));
        sending.cancel();
        match sending.wait() {
            Ok(_) => delivered.push(tag),
            Err(failed) => assert_eq!(failed.error.kind(), ErrorKind::Cancelled),
        }
    }
    endpoint.send(END, &[]).unwrap();
    assert_eq!(peer.hear("received"), format!("{delivered:?}"));
}

fn a_stream_that_is_cut_short_does_not_read_as_whole(scene: &Scene) {
    let worker = scene.with("UNEXPECTED_BUDGET", "64K").worker();
    let (peer, endpoint) = scene.with("CLOSE_TIMEOUT", "200ms").peer(&worker, || {
        let peer = meet();
        peer.establish().unwrap();
        drop(peer.start_stream_send(vec![0; 64 << 20]));
    });
    let said = peer.wait().succeeded().stderr;
    assert!(said.contains("FERRULE_CLOSE_TIMEOUT"), "{said}");
    assert!(endpoint.into_stream().read_to_end(&mut Vec::new()).is_err());
}

/// The endpoint's own time-out comes first here, so the worker ends with nothing left to send.
fn a_close_that_gives_up_warns_though_nobody_waits_for_it(scene: &Scene) {
    fn give_up(close: fn(Endpoint)) {
        let peer = meet();
        peer.establish().unwrap();
        let sending = peer.start_stream_send(vec![0; 64 << 20]);
        close(peer);
        assert_eq!(sending.wait().unwrap_err().error.kind(), ErrorKind::TimedOut);
    }
    let roles: [fn(); 2] = [|| give_up(drop), || give_up(|peer| drop(peer.start_close()))];
    for role in roles {
        let worker = scene.with("UNEXPECTED_BUDGET", "64K").worker();
        let (peer, endpoint) = scene.with("CLOSE_TIMEOUT", "200ms").peer(&worker, role);
        let finished = peer.wait().succeeded();
        assert!(finished.stderr.contains("FERRULE_CLOSE_TIMEOUT"), "{finished}");
        assert!(endpoint.into_stream().read_to_end(&mut Vec::new()).is_err());
    }
}
