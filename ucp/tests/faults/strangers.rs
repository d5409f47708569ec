//! Callers that are not peers, on a worker's sockets and on a listener's.

use crate::cast::*;
use crate::{Scene, descriptors, memory};
use ferrule_test::{listen, say};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::{fd::OwnedFd, unix::net};
use ucp::{Address, ErrorKind};

/// The other transports listen on no socket of ours.
mod strangers_are_dropped_and_peers_do_not_notice {
    crate::on!(strangers_are_dropped_and_peers_do_not_notice: shm, tcp);
}

const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// Calls a worker that has one transport, where `docs/wire-format.md` says that it listens.
fn call(address: &Address) -> OwnedFd {
    match address.as_bytes()[26..30] {
        [7, _, low, high] => {
            TcpStream::connect((Ipv4Addr::LOCALHOST, u16::from_le_bytes([low, high])))
                .unwrap()
                .into()
        }
        _ => {
            let name = format!("ferrule-{:016x}", address.worker_id());
            let name = net::SocketAddr::from_abstract_name(name).unwrap();
            net::UnixStream::connect_addr(&name).unwrap().into()
        }
    }
}

fn strangers_are_dropped_and_peers_do_not_notice(scene: &Scene) {
    let worker = scene.worker();
    let (child, endpoint) = scene.peer(&worker, || {
        let peer = meet();
        let listener = peer.worker().listen(ANY_PORT).unwrap();
        say("listener", listener.local_address());
        let before = (descriptors(), memory("VmRSS"));
        std::thread::spawn(move || {
            listen();
            say("descriptors", descriptors() - before.0);
            say("memory", memory("VmRSS").saturating_sub(before.1));
        });
        echo(&peer);
    });
    let (address, listener) = (address_of(&child), child.hear("listener"));
    converse(&endpoint);
    let version = address.as_bytes()[1];
    let hello = |version: u8| [&b"ferrule"[..], &[version], &[0; 32]].concat();
    let junk = bytes_of(1, 100_000);
    for opening in [junk, hello(version), hello(version + 1)].iter().cycle().take(60) {
        for socket in [call(&address), TcpStream::connect(&listener).unwrap().into()] {
            rustix::net::sockopt::set_socket_timeout(
                &socket,
                rustix::net::sockopt::Timeout::Recv,
                Some(PATIENCE),
            )
            .unwrap();
            let (mut socket, mut answer) = (std::fs::File::from(socket), Vec::new());
            let _ = socket.write_all(opening);
            let ending = socket.read_to_end(&mut answer).map_err(|error| error.kind());
            assert_ne!(ending, Err(std::io::ErrorKind::WouldBlock), "it was not dropped");
            assert_ne!(answer.get(16), Some(&1), "it was admitted");
        }
    }
    // Silence and half greetings, from more than may wait at once.
    let lingering = Vec::from_iter((0..700).map(|count| {
        let mut socket = std::fs::File::from(call(&address));
        let _ = socket.write_all(&hello(version)[..count % 30]);
        socket
    }));
    converse(&endpoint);
    worker.connect(&address).unwrap().start_establish().wait_timeout(PATIENCE).unwrap();
    child.tell("");
    assert!(child.hear("descriptors").parse::<usize>().unwrap() < 530);
    // Most of this is the echo's own buffer.
    assert!(child.hear("memory").parse::<usize>().unwrap() < 12 << 20);
    drop(lingering);
}

#[test]
fn a_version_mismatch_names_both() {
    let (worker, future) = (Scene::over("tcp").worker(), TcpListener::bind(ANY_PORT).unwrap());
    let endpoint = worker.call(future.local_addr().unwrap()).unwrap();
    let mut socket = future.accept().unwrap().0;
    socket.write_all(b"ferrule\xc8\0\0\0\0\0\0\0\0").unwrap();
    let error = endpoint.failure().wait_timeout(PATIENCE).unwrap().to_string();
    let ours = format!("this one version {}", worker.address().as_bytes()[1]);
    assert!(error.contains("wire version 200") && error.contains(&ours), "{error}");
}

#[test]
fn a_listener_with_a_secret_admits_only_those_who_have_it() {
    let scene = Scene::over("tcp");
    let server = scene.with("LISTENER_SECRET", "sesame").spawn(|| {
        let listener = introduce().listen(ANY_PORT).unwrap();
        say("listener", listener.local_address());
        echo(&listener.next_caller().wait().unwrap().accept().unwrap());
    });
    let address = server.hear("listener").parse().unwrap();
    let call = |secret| scene.with("LISTENER_SECRET", secret).worker().call(address).unwrap();
    for wrong in ["", "barley"] {
        let error = call(wrong).failure().wait_timeout(PATIENCE).unwrap();
        assert!(error.kind() == ErrorKind::Rejected && error.to_string().contains("secret"));
    }
    converse(&call("sesame"));
}
