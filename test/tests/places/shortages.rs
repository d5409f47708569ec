//! The kernel runs short for a moment: each system call that can fail does so in turn, once.

use crate::cast::{PATIENCE, bytes_of};
use crate::play;
use crate::saboteur::{self, Fault};
use ferrule_test::{Host, say};
use libc::*;
use std::time::{Duration, Instant};
use ucp::{Access, Atomic, Caller, Context, Endpoint, Request, Result, Worker};

const SIZES: [usize; 3] = [8, 20_000, 600_000];
/// Some calls come with the clock, and so have no last turn.
const MAX_TURNS: usize = 48;

macro_rules! fault {
    ($call:ident, $error:ident) => {
        fault!($call, $error, |_| true)
    };
    ($call:ident, $error:ident, $applies:expr) => {
        Fault { name: stringify!($call), call: $call, applies: $applies, error: $error }
    };
}

/// These may fail what is being made, and nothing else.
const IN_MAKING: &[Fault] = &[
    fault!(SYS_accept4, EMFILE),
    fault!(SYS_bind, ENOMEM),
    fault!(SYS_clone3, EAGAIN),
    fault!(SYS_connect, EADDRNOTAVAIL),
    fault!(SYS_epoll_create1, EMFILE),
    fault!(SYS_epoll_ctl, ENOSPC, |arguments| arguments[1] == EPOLL_CTL_ADD as u64),
    fault!(SYS_eventfd2, EMFILE),
    fault!(SYS_fcntl, EMFILE, |arguments| arguments[1] == F_DUPFD_CLOEXEC as u64),
    fault!(SYS_ftruncate, ENOMEM),
    fault!(SYS_listen, EADDRINUSE),
    fault!(SYS_memfd_create, EMFILE),
    fault!(SYS_mmap, ENOMEM, |arguments| arguments[3] & MAP_SHARED as u64 != 0),
    fault!(SYS_openat, EMFILE),
    fault!(SYS_recvmsg, ENOMEM),
    fault!(SYS_sendmsg, ENOBUFS),
    fault!(SYS_sendto, ENOBUFS),
    fault!(SYS_socket, EMFILE),
];

/// These fail nothing once the workers have connected.
const IN_TRAFFIC: &[Fault] = &[
    fault!(SYS_membarrier, ENOMEM),
    fault!(SYS_pidfd_open, EMFILE),
    fault!(SYS_pipe2, EMFILE),
    fault!(SYS_ppoll, EINTR),
    fault!(SYS_process_vm_readv, ENOMEM),
    fault!(SYS_process_vm_writev, ENOMEM),
    fault!(SYS_recvmsg, ENOMEM),
    fault!(SYS_sendmsg, ENOBUFS),
    fault!(SYS_sendto, ENOBUFS),
    fault!(SYS_splice, ENOMEM),
    fault!(SYS_vmsplice, ENOMEM),
];

/// Two workers of one thread. While it waits on one, the async thread serves the other.
struct Pair([Worker; 2]);

impl Pair {
    fn new() -> Result<Self> {
        Ok(Self([Context::new()?.worker()?, Context::new()?.worker()?]))
    }

    #[track_caller]
    fn end<T, B: Send + 'static>(&self, request: Request<T, B>) -> Result<T> {
        let dumps = || self.0.each_ref().map(Worker::dump).concat();
        assert!(request.completes_within(PATIENCE), "stalled:\n{}", dumps());
        Ok(request.wait()?)
    }

    fn connect(&self) -> Result<Endpoint> {
        let peer = self.0[0].connect(self.0[1].address())?;
        self.end(peer.start_establish()).map(|()| peer)
    }

    fn send(&self, peer: &Endpoint, len: usize) -> Result<()> {
        let (bytes, receiving) = (bytes_of(len as u64, len), self.0[1].start_recv(1, vec![0; len]));
        self.end(peer.start_send_sync(1, bytes.clone()))?;
        assert!(self.end(receiving)?.1 == bytes, "{len} bytes were changed");
        Ok(())
    }

    fn access(&self, peer: &Endpoint, len: usize) -> Result<()> {
        let (owner, bytes) = (self.0[1].context(), bytes_of(9, len));
        let allocated = owner.allocate(len, Access::ReadWrite)?;
        for memory in [allocated, owner.register(vec![0; len], Access::ReadWrite)?] {
            let key = self.0[0].context().unpack_key(&memory.pack_key())?;
            assert_eq!(self.end(peer.start_atomic(&key, 0, Atomic::Add(1u64)))?, 0);
            self.end(peer.start_put(&key, 0, bytes.clone()))?;
            assert!(self.end(peer.start_get(&key, 0, vec![0; len]))? == bytes);
        }
        Ok(())
    }

    /// The client calls again if the server could not admit it.
    fn call(&self) -> Result<()> {
        let ([client, server], start) = (&self.0, Instant::now());
        let listener = server.listen(([127, 0, 0, 1], 0).into())?;
        let calling = client.call(listener.local_address())?;
        let (sending, mut accepted) = (calling.start_stream_send(bytes_of(7, 100)), None);
        while !sending.completes_within(Duration::from_millis(1)) {
            server.progress();
            accepted = listener.next_caller().now().map(Caller::accept).transpose()?.or(accepted);
            assert!(start.elapsed() < PATIENCE, "stalled:\n{}{}", client.dump(), server.dump());
        }
        sending.wait()?;
        assert!(self.end(accepted.unwrap().start_stream_recv(vec![0; 100]))?.1 == bytes_of(7, 100));
        self.end(calling.start_close())
    }
}

fn make_everything() -> Result<()> {
    let pair = Pair::new()?;
    let peer = pair.connect()?;
    pair.send(&peer, 8).and_then(|()| pair.access(&peer, 8)).and_then(|()| pair.call())?;
    pair.end(peer.start_close())
}

fn number(name: &str) -> usize {
    std::env::var(name).unwrap().parse().unwrap()
}

fn suffer_in_making() {
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let before = descriptors();
    saboteur::hire(IN_MAKING[number("FAULT")]);
    saboteur::aim(number("TURN"));
    let outcome = make_everything();
    if !saboteur::stand_down() {
        outcome.unwrap();
        return say("spared", "");
    }
    make_everything().expect("the shortage has passed");
    let start = Instant::now();
    // One is the saboteur's.
    while descriptors() > before + 1 {
        assert!(start.elapsed() < PATIENCE, "a descriptor has leaked after {outcome:?}");
        std::thread::yield_now();
    }
}

fn suffer_in_traffic() {
    saboteur::hire(IN_TRAFFIC[number("FAULT")]);
    let pair = Pair::new().unwrap();
    let peer = pair.connect().unwrap();
    saboteur::aim(number("TURN"));
    SIZES.into_iter().try_for_each(|len| pair.send(&peer, len)).unwrap();
    pair.access(&peer, SIZES[2]).unwrap();
    if !saboteur::stand_down() {
        say("spared", "");
    }
}

/// Has a process for each turn of each fault, until one is spared.
fn sweep(faults: &[Fault], transport: &str, role: fn()) {
    let host = Host::boot();
    let strikes = |index: usize| {
        let is_struck = |turn: &usize| {
            let name = faults[index].name;
            let settings = format!("FERRULE_TLS={transport} NAME={name} FAULT={index} TURN={turn}");
            let child = play(&host, &Vec::from_iter(settings.split(' ')), role);
            !child.wait().succeeded().stdout.contains("spared")
        };
        (0..MAX_TURNS).take_while(is_struck).count()
    };
    let total: usize = (0..faults.len()).map(strikes).sum();
    assert!(total > 20, "only {total} calls were failed over {transport}");
}

#[test]
fn a_shortage_fails_only_what_is_being_made_and_leaks_nothing() {
    for transport in ["shm", "tcp"] {
        sweep(IN_MAKING, transport, suffer_in_making);
    }
}

#[test]
fn a_shortage_amid_traffic_goes_unnoticed() {
    for transport in ["shm", "tcp"] {
        sweep(IN_TRAFFIC, transport, suffer_in_traffic);
    }
}
