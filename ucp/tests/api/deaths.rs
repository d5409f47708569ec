use crate::rig::*;
use ferrule_test::Process;
use std::process::Command;
use ucp::{Access, Context, ErrorKind};

const LEN: usize = 1 << 20;

/// Sends `survivor` a key and a last word, offers it a long message, and waits to be killed.
fn be_the_victim(survivor: &str) {
    let worker = Context::with_settings(&settings(&[])).unwrap().worker().unwrap();
    let memory = worker.context().register(vec![7; LEN], Access::ReadWrite).unwrap();
    let peer = worker.connect(&survivor.parse().unwrap()).unwrap();
    peer.send(1, worker.address().to_string().as_bytes()).unwrap();
    peer.send(2, &memory.pack_key()).unwrap();
    peer.send(3, b"last word").unwrap();
    peer.send(4, &payload(4, LEN)).unwrap();
}

#[test]
fn a_killed_peer_fails_only_its_own_requests() {
    if let Ok(survivor) = std::env::var("SURVIVOR") {
        return be_the_victim(&survivor);
    }
    // Where a death is known only from silence, this is how long it takes.
    each_transport_with(&[("KEEPALIVE_TIMEOUT", "4s")], |context| {
        let pair = pair(context);
        let transports = context.settings().values().transports.names().join(",");
        let mut victim = Command::new(std::env::current_exe().unwrap());
        victim.arg("a_killed_peer_fails_only_its_own_requests").env("UCX_TLS", transports);
        let victim = Process::spawn(victim.env("SURVIVOR", pair.alice.address().to_string()));
        let receive = |tag| {
            let (received, bytes) = pair.finish(pair.alice.start_recv(tag, vec![0; 999])).unwrap();
            bytes[..received.len].to_vec()
        };
        let address = String::from_utf8(receive(1)).unwrap().parse().unwrap();
        let doomed = pair.alice.connect(&address).unwrap();
        let key = context.unpack_key(&receive(2)).unwrap();
        assert!(pair.finish(doomed.start_get(&key, 0, vec![0; LEN])).unwrap() == [7; LEN]);
        let unmatched = [8, LEN].map(|len| doomed.start_send_sync(9, payload(9, len)));
        let bystander = pair.to_bob.start_send(5, payload(5, LEN));
        pair.until(|| pair.alice.probe(4).now().is_some() && pair.bob.probe(5).now().is_some());

        victim.kill();
        let get = doomed.start_get(&key, 0, vec![0; LEN]);
        assert!(pair.finish(pair.alice.start_recv(4, vec![0; LEN])).is_err());
        assert!(pair.finish(get).is_err());
        for sending in unmatched {
            assert_eq!(pair.finish(sending).unwrap_err().error.kind(), ErrorKind::Disconnected);
        }
        assert_eq!(receive(3), b"last word");
        assert!(pair.finish(pair.bob.start_recv(5, vec![0; LEN])).unwrap().1 == payload(5, LEN));
        pair.finish(bystander).unwrap();
    });
}
