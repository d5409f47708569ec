//! What the processes of a test do and say, whichever fault they meet.

use ferrule_test::{Finished, Process, listen, say};
use std::time::{Duration, Instant};
use ucp::{Address, Context, Endpoint, Filter, Growing, Worker};

/// Only a hang reaches it.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// From one cache line to a rendezvous of many chunks.
pub const SIZES: [usize; 5] = [8, 1000, 20_000, 300_000, 3_000_000];

/// Bytes that differ with `seed` and do not repeat at any power of two.
pub fn bytes_of(seed: u64, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|at: u64| (seed + at * (seed % 7 + 1)) as u8).collect();
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

/// A child's worker, whose address its parent can hear.
pub fn introduce() -> Worker {
    let worker = Context::new().unwrap().worker().unwrap();
    say("address", worker.address());
    worker
}

pub fn address_of(child: &Process) -> Address {
    child.hear("address").parse().unwrap()
}

/// A child's endpoint to the address that its parent tells it.
pub fn meet() -> Endpoint {
    introduce().connect(&listen().parse().unwrap()).unwrap()
}

/// Has two children [`meet`].
pub fn acquaint(one: &Process, other: &Process) {
    one.tell(address_of(other));
    other.tell(address_of(one));
}

/// Waits for two children. A failure shows the output of both, as either may have caused it.
#[track_caller]
pub fn both_succeed(both: [Process; 2]) -> [Finished; 2] {
    let [one, other] = both.map(Process::wait);
    assert!(one.status.success() && other.status.success(), "{one}{other}");
    [one, other]
}

#[track_caller]
pub fn receive(worker: &Worker, filter: impl Into<Filter>) -> (u64, Vec<u8>) {
    let receiving = worker.start_recv(filter, Growing::up_to(usize::MAX));
    assert!(receiving.completes_within(PATIENCE), "stalled:\n{}", worker.dump());
    let (received, bytes) = receiving.wait().unwrap();
    (received.tag, bytes.into_vec())
}

/// Sends every message back, until its process is killed.
pub fn echo(peer: &Endpoint) {
    loop {
        let (tag, bytes) = peer.worker().recv_vec(Filter::ANY).unwrap();
        peer.send(tag, &bytes).unwrap();
    }
}

/// Has a peer that [echoes](echo) return one message of each size.
#[track_caller]
pub fn converse(peer: &Endpoint) {
    for (tag, len) in (1..).zip(SIZES) {
        let bytes = bytes_of(tag, len);
        peer.start_send(tag, bytes.clone()).wait_timeout(PATIENCE).unwrap();
        assert!(receive(peer.worker(), tag).1 == bytes, "{len} bytes came back changed");
    }
}

/// Calls progress until `is_done`.
#[track_caller]
pub fn until(worker: &Worker, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        if !worker.progress() {
            worker.wait(Some(Duration::from_millis(1))).unwrap();
        }
        assert!(start.elapsed() < PATIENCE, "stalled:\n{}", worker.dump());
    }
}
