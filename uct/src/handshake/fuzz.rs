//! Either side of the handshake, against any bytes in any pieces.

use super::socket::Place;
use super::{Call, Event, Lobby, wire};
use crate::{Caller, Identity, Services};
use rustix::net::SocketAddrUnix;
use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Instant;
use zerocopy::IntoBytes;

const WORKER: u64 = 7;
const KEY: u64 = 42;
const CALLER: Caller = Caller { worker: 8, pairing: 9 };

/// Plays the bytes to a listener and to a caller. Only the right opening may get through.
///
/// They are laid over that opening by exclusive or, so that input near zero is nearly right.
pub fn handshake(bytes: &[u8]) {
    let Some((&piece, changes)) = bytes.split_first() else { return };
    let name = format!("ferrule-fuzz-{:x}", ucs::random().unwrap());
    let place = Place::Local(SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap());
    let address = SocketAddr::from_abstract_name(&name).unwrap();
    let services = Services::new(Identity { worker: WORKER, key: KEY, host: 0 }, None).unwrap();
    let play = |mut lobby: Lobby, mut socket: UnixStream, right: &[u8]| {
        let change = |(at, byte): (usize, &u8)| byte ^ changes.get(at).unwrap_or(&0);
        let played: Vec<u8> = right.iter().enumerate().map(change).collect();
        let mut events = lobby.service(Instant::now());
        for piece in played.chunks(usize::from(piece) + 8) {
            let _ = socket.write(piece);
            events.extend([(); 2].iter().flat_map(|()| lobby.service(Instant::now())));
        }
        events.iter().any(|event| matches!(event, Event::Knock(_) | Event::Dialled(_, Ok(_))))
    };
    let is_intact = |len| changes.iter().take(len).all(|&change| change == 0);

    let lobby = Lobby::new(&services, WORKER, KEY, vec![place.listen().unwrap()]).unwrap();
    let hello = wire::Hello::new(KEY, CALLER, 0);
    let has_knocked = play(lobby, UnixStream::connect_addr(&address).unwrap(), hello.as_bytes());
    assert_eq!(has_knocked, is_intact(16));

    let listener = UnixListener::bind_addr(&address).unwrap();
    let mut lobby = Lobby::new(&services, 0, 0, Vec::new()).unwrap();
    let places = vec![place];
    let call = Call {
        places,
        from: None,
        worker: WORKER,
        key: KEY,
        caller: CALLER,
        client_id: 0,
        file: None,
    };
    lobby.dial(0, call).unwrap();
    let greeting = wire::Greeting::new(WORKER);
    let welcome = wire::Welcome::new(wire::Welcome::ADMITTED, &[]);
    let right = [greeting.as_bytes(), welcome.as_bytes()].concat();
    assert_eq!(play(lobby, listener.accept().unwrap().0, &right), is_intact(17));
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn one_changed_byte_is_caught_where_it_matters(piece: u8, at in 0..40usize, change: u8) {
        handshake(&[&[piece][..], &vec![0; at], &[change]].concat());
    }
}
