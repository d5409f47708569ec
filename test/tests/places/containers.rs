//! One host, cut up by namespaces, users and seccomp.

use crate::cast::*;
use crate::{play, shell};
use ferrule_test::{Host, Process, listen, say};
use rustix::process::Uid;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use ucp::{Access, Atomic, ErrorKind};

const KEY: u64 = 100;

/// Has every thread's calls refused, if `REFUSE_<when>` lists their numbers. With `FATAL` they kill.
fn confine(when: &str) {
    let Ok(calls) = std::env::var(format!("REFUSE_{when}")) else { return };
    let rules = calls.split(',').map(|call| (call.parse().unwrap(), Vec::new())).collect();
    let refusal = match std::env::var_os("FATAL") {
        Some(_) => SeccompAction::KillProcess,
        None => SeccompAction::Errno(libc::EPERM as u32),
    };
    let machine = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, machine);
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

fn begin() -> ucp::Endpoint {
    if let Ok(user) = std::env::var("BECOME") {
        rustix::thread::set_thread_uid(Uid::from_raw(user.parse().unwrap())).unwrap();
    }
    confine("FIRST");
    meet()
}

fn serve() {
    let peer = begin();
    let memory = peer.worker().context().allocate(SIZES[3], Access::ReadWrite).unwrap();
    peer.send(KEY, &memory.pack_key()).unwrap();
    for _ in SIZES {
        let (tag, bytes) = receive(peer.worker(), ucp::Filter::ANY);
        peer.send(tag, &bytes).unwrap();
    }
    confine("LATER");
    echo(&peer);
}

fn exercise() {
    let peer = begin();
    let key = peer.worker().context().unpack_key(&receive(peer.worker(), KEY).1).unwrap();
    converse(&peer);
    confine("LATER");
    for round in 0..3 {
        // Long enough for the peer to fall asleep, which takes a barrier.
        std::thread::sleep(std::time::Duration::from_millis(5));
        converse(&peer);
        assert_eq!(peer.atomic(&key, 0, Atomic::Add(1u64)), Ok(round));
    }
    let (bytes, mut back) = (bytes_of(1, SIZES[3]), vec![0; SIZES[3]]);
    peer.put(&key, 0, &bytes).and_then(|()| peer.get(&key, 0, &mut back)).unwrap();
    assert!(back == bytes);
    say("transport", peer.transport().unwrap());
}

#[track_caller]
fn transport_between(server: Process, client: Process) -> String {
    acquaint(&server, &client);
    client.hear("transport")
}

/// With one process, the other, and both in `wrapper`.
#[track_caller]
fn shm_works_in(wrapper: &[&str]) {
    let host = Host::boot();
    for (server, client) in [(wrapper, &[][..]), (&[], wrapper), (wrapper, wrapper)] {
        let transport =
            transport_between(play(&host, server, serve), play(&host, client, exercise));
        assert_eq!(transport, "shm", "between {server:?} and {client:?}");
    }
}

#[test]
fn other_namespaces() {
    shm_works_in(&["unshare", "--pid", "--fork", "--mount-proc"]);
    shm_works_in(&["unshare", "--pid", "--fork"]);
    shm_works_in(&["unshare", "--user", "--map-root-user"]);
    shm_works_in(&["unshare", "--ipc", "--mount"]);
}

#[test]
fn a_small_or_missing_dev_shm_and_a_missing_proc() {
    for mount in ["-o size=4k none /dev/shm", "none /dev", "none /proc"] {
        let script = format!("mount -t tmpfs {mount} && exec \"$0\"");
        shm_works_in(&["unshare", "--mount", "sh", "-c", &script]);
    }
}

#[test]
fn system_calls_refused_from_the_start_or_midway() {
    let (read, write) = (libc::SYS_process_vm_readv, libc::SYS_process_vm_writev);
    let (barrier, pidfd) = (libc::SYS_membarrier, libc::SYS_pidfd_open);
    for calls in [format!("{read},{write}"), format!("{write},{pidfd}"), format!("{barrier}")] {
        shm_works_in(&[&format!("REFUSE_FIRST={calls}")]);
        shm_works_in(&[&format!("REFUSE_LATER={calls}")]);
    }
}

#[test]
fn a_process_that_avoids_cma_never_calls_it() {
    let (read, write) = (libc::SYS_process_vm_readv, libc::SYS_process_vm_writev);
    shm_works_in(&["FERRULE_TLS=^cma", &format!("REFUSE_FIRST={read},{write}"), "FATAL=y"]);
}

#[test]
fn tcp_copies_where_splicing_is_refused() {
    let host = Host::boot();
    for call in [libc::SYS_vmsplice, libc::SYS_splice] {
        let wrapper = [&format!("REFUSE_FIRST={call}"), "FERRULE_TLS=tcp"];
        let [server, client] = [serve, exercise].map(|role| play(&host, &wrapper, role));
        assert_eq!(transport_between(server, client), "tcp");
    }
}

#[test]
fn a_write_that_is_refused_on_a_healthy_socket_fails_the_endpoint() {
    let (host, refusal) = (Host::boot(), format!("REFUSE_LATER={}", libc::SYS_sendmsg));
    let server = play(&host, &["FERRULE_TLS=tcp"], || echo(&meet()));
    let client = play(&host, &["FERRULE_TLS=tcp", &refusal], || {
        let peer = meet();
        converse(&peer);
        confine("LATER");
        let failure = peer.start_send(1, vec![0; 20_000]).wait_timeout(PATIENCE).unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Disconnected);
    });
    acquaint(&server, &client);
    client.wait().succeeded();
}

#[test]
fn an_unprivileged_user_shares_memory_only_with_itself() {
    let host = Host::boot();
    let between =
        |one, other| transport_between(play(&host, &[one], serve), play(&host, &[other], exercise));
    assert_eq!(between("BECOME=1234", "BECOME=1234"), "shm");
    assert_eq!(between("BECOME=1234", "BECOME=0"), "tcp");
}

#[test]
fn a_local_socket_turns_away_another_user_who_has_the_key() {
    use std::io::{Read, Write};
    use std::os::{linux::net::SocketAddrExt, unix::net};
    let host = Host::boot();
    let owner = play(&host, &["FERRULE_LOG_LEVEL=debug"], || drop((introduce(), listen())));
    let stranger = play(&host, &[], || {
        rustix::thread::set_thread_uid(Uid::from_raw(1234)).unwrap();
        let address: ucp::Address = listen().parse().unwrap();
        let name =
            net::SocketAddr::from_abstract_name(format!("ferrule-{:016x}", address.worker_id()));
        let (mut socket, address) =
            (net::UnixStream::connect_addr(&name.unwrap()).unwrap(), address.as_bytes());
        let _ =
            socket.write_all(&[b"ferrule", &address[1..2], &address[10..18], &[1; 24]].concat());
        let mut answer = Vec::new();
        let _ = socket.read_to_end(&mut answer);
        assert!(answer.len() <= 16, "it got more than a greeting");
    });
    stranger.tell(address_of(&owner));
    stranger.wait().succeeded();
    owner.tell("");
    assert!(owner.wait().stderr.contains("the other end runs as user 1234"));
}

#[test]
fn containers_with_separate_networks_meet_in_a_directory() {
    let (one, other) = (Host::boot(), Host::boot());
    let (server, client) = (
        play(&one, &[], || drop((introduce(), listen()))),
        play(&other, &[], || {
            assert_eq!(meet().establish().unwrap_err().kind(), ErrorKind::Unreachable);
        }),
    );
    client.tell(address_of(&server));
    client.wait().succeeded();

    let shared: &[&str] = &[&format!("FERRULE_SHM_DIR={}", one.directory().display())];
    assert_eq!(transport_between(play(&one, shared, serve), play(&other, shared, exercise)), "shm");
    // The next worker removes the socket of one that was killed, and then its own.
    let start = std::time::Instant::now();
    while !shell(&one, "ls").is_empty() {
        play(&one, shared, || drop(introduce())).wait().succeeded();
        assert!(start.elapsed() < PATIENCE);
    }
}

#[test]
fn a_relative_directory_stays_where_it_was_when_the_program_moves() {
    let wander = || {
        let context = ucp::Context::new().unwrap();
        std::env::set_current_dir("/dev/shm").unwrap();
        let _worker = context.worker().unwrap();
        assert_eq!(std::fs::read_dir(std::env::temp_dir()).unwrap().count(), 1);
    };
    let host = Host::boot();
    play(&host, &["FERRULE_SHM_DIR=."], wander).wait().succeeded();
}
