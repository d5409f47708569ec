//! The library leaves its host process alone: forks and signals.

use crate::cast::*;
use crate::{Scene, on_each_transport, scaled};
use ferrule_test::{listen, say};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use std::io::{BufRead, BufReader, Write};
use std::os::{fd::IntoRawFd, unix::net::UnixStream};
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

#[test]
fn a_forked_child_does_not_end_its_parents_part_in_a_job() {
    /// A PMI server for one rank. Returns how often that has said it is done.
    fn launch(socket: UnixStream) -> usize {
        let (mut stored, mut farewells) = (String::new(), 0);
        for request in BufReader::new(&socket).lines().map_while(Result::ok) {
            let reply = match request.split([' ', '=']).nth(1).unwrap() {
                "init" => "response_to_init",
                "get_maxes" => "maxes kvsname_max=99 keylen_max=99 vallen_max=999",
                "get_my_kvsname" => "my_kvsname kvsname=job",
                "put" => {
                    stored =
                        format!("get_result value={}", request.split_once("value=").unwrap().1);
                    "put_result"
                }
                "barrier_in" => "barrier_out",
                "get" => &stored,
                "finalize" => "finalize_ack",
                _ => "publish_result",
            };
            farewells += usize::from(reply == "finalize_ack");
            writeln!(&socket, "cmd={reply}").unwrap();
        }
        farewells
    }
    Scene::over("shm").run(|| {
        let (rank, launcher) = UnixStream::pair().unwrap();
        rustix::io::fcntl_setfd(&rank, rustix::io::FdFlags::empty()).unwrap();
        let descriptor = rank.into_raw_fd();
        for (name, value) in [("PMI_FD", descriptor), ("PMI_RANK", 0), ("PMI_SIZE", 1)] {
            // SAFETY: no other thread reads the environment yet.
            unsafe { std::env::set_var(name, value.to_string()) };
        }
        let launching = std::thread::spawn(|| launch(launcher));
        let (job, mut status) = (ucp::Job::join().unwrap(), -1);
        let child = fork();
        if child == 0 {
            drop(job);
            std::process::exit(0);
        }
        // SAFETY: it writes one integer.
        unsafe { libc::waitpid(child, &mut status, 0) };
        drop(job);
        // SAFETY: it only ends the traffic on a socket of this test's.
        unsafe { libc::shutdown(descriptor, libc::SHUT_WR) };
        assert_eq!((status, launching.join().unwrap()), (0, 1));
    });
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
