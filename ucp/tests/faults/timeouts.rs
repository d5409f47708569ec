//! Every wait can time out, even on a peer that is stopped.

use crate::cast::*;
use crate::{Scene, on_each_transport};
use rustix::process::Signal;
use std::io::{self, Read, Write};
use std::time::Duration;
use ucp::ErrorKind;

on_each_transport!(
    a_scope_times_out_and_gets_its_buffers_back,
    a_stream_times_out_and_loses_no_byte,
    a_receive_that_gives_up_amid_its_message_says_so
);

const BRIEFLY: Duration = Duration::from_millis(20);

fn a_scope_times_out_and_gets_its_buffers_back(scene: &Scene) {
    let worker = scene.with("CLOSE_TIMEOUT", "200ms").worker();
    let (peer, endpoint) = scene.peer(&worker, || echo(&meet()));
    let mut buffer = [0; 5];
    let echoed = worker.scope(|scope| {
        scope.send(&endpoint, 1, b"hello");
        let nothing = scope.wait_timeout(scope.recv(2, &mut []), BRIEFLY);
        assert_eq!(nothing.unwrap_err().kind(), ErrorKind::TimedOut);
        scope.wait_timeout(scope.recv(1, &mut buffer), PATIENCE)
    });
    assert_eq!((echoed.unwrap().len, &buffer), (5, b"hello"));

    // Only the peer can give an offer back, so the scope has to break with it.
    peer.stop();
    let long = vec![0; SIZES[4]];
    let kept = worker.scope(|scope| {
        let ticket = scope.send(&endpoint, 1, &long);
        until(&worker, || worker.dump().contains("unreceived"));
        scope.wait_timeout(ticket, BRIEFLY)
    });
    assert_eq!(kept.unwrap_err().kind(), ErrorKind::TimedOut);
    let failure = endpoint.failure().now().unwrap();
    assert!(failure.to_string().contains("FERRULE_CLOSE_TIMEOUT"), "{failure}");
}

fn a_receive_that_gives_up_amid_its_message_says_so(scene: &Scene) {
    let scene = scene.with("CLOSE_TIMEOUT", "200ms");
    let worker = scene.worker();
    let (peer, _endpoint) = scene.peer(&worker, || {
        let peer = meet();
        let sends = [1, 2].map(|tag| peer.start_send(tag, vec![vec![0u8; 64]; 50_000]));
        sends.map(|send| send.wait()).into_iter().for_each(drop);
    });
    worker.probe(2).wait_timeout(PATIENCE).unwrap();
    peer.stop();
    let mut buffer = vec![0; 64 * 50_000];
    let owned = worker.start_recv(1, buffer.clone()).wait_timeout(BRIEFLY).map(drop);
    let borrowed = worker.scope(|it| it.wait_timeout(it.recv(2, &mut buffer), BRIEFLY)).map(drop);
    assert_eq!([owned, borrowed].map(|it| it.unwrap_err().kind()), [ErrorKind::Discarded; 2]);
}

fn a_stream_times_out_and_loses_no_byte(scene: &Scene) {
    let worker = scene.worker();
    let (peer, endpoint) = scene.peer(&worker, || {
        let (mut stream, mut bytes) = (meet().into_stream(), vec![0; SIZES[4] / 2]);
        stream.read_exact(&mut bytes).unwrap();
        stream.write_all(&[u8::from(bytes == bytes_of(1, bytes.len()))]).unwrap();
    });
    endpoint.establish().unwrap();
    peer.stop();
    let (mut stream, mut answer) = (endpoint.into_stream(), Vec::new());
    stream.set_timeout(Some(BRIEFLY));
    assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::TimedOut);
    // This is more than the credit.
    let bytes = bytes_of(1, SIZES[4] / 2);
    let mut left = &bytes[..];
    while let Ok(taken) = stream.write(left) {
        left = &left[taken..];
    }
    assert_eq!(stream.flush().unwrap_err().kind(), io::ErrorKind::TimedOut);
    peer.signal(Signal::CONT);
    stream.set_timeout(Some(PATIENCE));
    stream.write_all(left).unwrap();
    stream.read_to_end(&mut answer).unwrap();
    assert_eq!(answer, [1]);
}
