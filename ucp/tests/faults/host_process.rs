//! The library leaves its host process alone: forks and signals.

use crate::cast::*;
use crate::{Scene, on_each_transport, scaled};
use ferrule_test::{listen, say};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use ucp::{Context, ErrorKind};

on_each_transport! {
    a_forked_child_neither_harms_nor_uses_its_parents_workers,
    a_forked_child_does_not_hide_its_parents_death,
    signals_are_left_alone,
    a_limit_on_file_sizes_raises_no_signal,
}

/// Returns the child's process id, and zero in the child.
fn fork() -> libc::pid_t {
    // SAFETY: the only other thread is the library's, which is what the tests are about.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    child
}

fn a_forked_child_neither_harms_nor_uses_its_parents_workers(scene: &Scene) {
    let echoing = scene.spawn(|| echo(&meet()));
    let forking = scene.spawn(|| {
        let peer = meet();
        for round in 0..scaled(20).max(2) {
            let pending = peer.start_send(9, vec![0; SIZES[3]]);
            let (child, mut status) = (fork(), -1);
            if child == 0 {
                assert_eq!(peer.send(1, b"mine").unwrap_err().kind(), ErrorKind::Unsupported);
                if round % 2 == 0 {
                    drop((pending, peer));
                }
                let context = Context::new().unwrap();
                let (alice, bob) = (context.worker().unwrap(), context.worker().unwrap());
                alice.connect(bob.address()).unwrap().send(1, b"afresh").unwrap();
                assert_eq!(receive(&bob, 1).1, b"afresh");
                std::process::exit(0);
            }
            // SAFETY: it writes one integer.
            unsafe { libc::waitpid(child, &mut status, 0) };
            assert_eq!(status, 0);
            assert!(receive(peer.worker(), 9).1 == pending.wait().unwrap());
        }
    });
    acquaint(&echoing, &forking);
    forking.wait().succeeded();
}

fn a_forked_child_does_not_hide_its_parents_death(scene: &Scene) {
    let worker = scene.worker();
    let (parent, endpoint) = scene.peer(&worker, || {
        let peer = meet();
        peer.establish().unwrap();
        if fork() == 0 {
            say("forked", true);
        }
        listen();
    });
    endpoint.establish().unwrap();
    parent.hear("forked");
    parent.signal(Signal::KILL);
    assert_eq!(endpoint.failure().wait_timeout(PATIENCE).unwrap().kind(), ErrorKind::Disconnected);
}

fn signals_are_left_alone(scene: &Scene) {
    /// The C library keeps two signals for itself, from its first thread on.
    fn dispositions() -> Vec<u64> {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let is_set =
            |line: &&str| ["SigBlk", "SigIgn", "SigCgt"].iter().any(|it| line.starts_with(it));
        let bits = |line: &str| u64::from_str_radix(&line[8..], 16).unwrap() & !(3 << 31);
        status.lines().filter(is_set).map(bits).collect()
    }
    let echoing = scene.spawn(|| echo(&meet()));
    let watching = scene.spawn(|| {
        let before = dispositions();
        assert_eq!(before[1] & 1 << (libc::SIGPIPE - 1), 0, "SIGPIPE must be fatal here");
        let peer = meet();
        converse(&peer);
        assert_eq!(dispositions(), before);
        say("talked", true);
        while peer.send(1, b"to the dead").is_ok() {}
        drop(peer);
        assert_eq!(dispositions(), before);
    });
    acquaint(&echoing, &watching);
    watching.hear("talked");
    echoing.kill();
    watching.wait().succeeded();
}

fn a_limit_on_file_sizes_raises_no_signal(scene: &Scene) {
    let allocating = scene.spawn(|| {
        let limit = Rlimit { current: Some(4 << 20), maximum: Some(4 << 20) };
        setrlimit(Resource::Fsize, limit).unwrap();
        Context::new().unwrap().allocate(5 << 20, ucp::Access::ReadWrite).unwrap();
    });
    allocating.wait().succeeded();
}
