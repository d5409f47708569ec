//! Endpoints made by socket address.
//!
//! A client calls the listener over TCP. The server's application accepts by answering with its
//! worker's address, which the client then dials over the best transport.

use super::Engine;
use super::endpoints::CLIENT_SERVER;
use super::hub::Event;
use super::link::Link;
use crate::Address;
use std::net::SocketAddr;
use std::time::Instant;
use ucs::poller::{Interest, Poller};
use ucs::slab::{Id, Slab};
use ucs::{Error, Result, error, fork::Fd};
use uct::Caller;
use uct::handshake::socket::{Place, local_address, peer_address};
use uct::handshake::{self, Answer, Call, Knock, Lobby};

/// A listener greets as this worker, since its callers know no other.
const ANY_WORKER: u64 = 0;
/// Callers beyond this many, while the application decides on none, are turned down.
const MAX_UNDECIDED: usize = 4096;

/// A client that waits to be accepted.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionRequest {
    /// For accepting or rejecting it.
    pub id: Id,
    /// The listener that it called.
    pub listener: Id,
    /// Where it calls from.
    pub client: SocketAddr,
    /// The number that the client chose to show.
    pub client_id: u64,
}

#[derive(Default)]
pub struct Listeners {
    lobbies: Slab<Lobby>,
    undecided: Slab<(Id, Knock)>,
    /// For our own calls. Each has its endpoint's slot as its token.
    dialler: Option<Lobby>,
    /// The calls of accepted clients that have yet to dial, by their endpoints.
    introductions: Option<Poller>,
}

impl Link {
    fn introduce(&mut self, call: Fd) {
        self.wireup.socket_addresses = local_address(&call).zip(peer_address(&call));
        let is_kept = self.wireup.keeps_introduction && self.closing.failure.is_none();
        self.wireup.introduction = (self.is_connecting() || is_kept).then_some(call);
    }
}

impl Listeners {
    pub fn hang_up(&mut self, endpoint: Id) {
        self.dialler.iter_mut().for_each(|dialler| dialler.hang_up(endpoint.index() as u64));
    }

    pub fn describe_call(&self, endpoint: Id) -> Option<String> {
        self.dialler.as_ref()?.describe(endpoint.index() as u64)
    }

    /// A request to tell the application of. One whose listener has closed is turned down.
    pub fn announce(&mut self, id: Id) -> Option<ConnectionRequest> {
        let &(listener, ref knock) = self.undecided.get(id)?;
        if !self.is_open(listener) {
            self.undecided.remove(id)?.1.refuse();
            return None;
        }
        let client = peer_address(&knock.socket).unwrap_or(([0; 4], 0).into());
        Some(ConnectionRequest { id, listener, client, client_id: knock.client_id })
    }

    /// Takes a request, to admit or to refuse its caller.
    pub fn decide(&mut self, id: Id) -> Result<Knock> {
        let decided =
            || error!(InvalidInput, "the connection request has been accepted or rejected already");
        self.undecided.remove(id).map(|(_, knock)| knock).ok_or_else(decided)
    }

    pub fn is_open(&self, listener: Id) -> bool {
        self.lobbies.get(listener).is_some()
    }

    /// Requests that the application has heard of stay open.
    pub fn close(&mut self, listener: Id) {
        self.lobbies.remove(listener);
    }
}

impl Engine {
    /// FNV-1a, which is enough for a secret that crosses the network in the clear.
    fn listener_key(&self) -> u64 {
        let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        self.settings.listener_secret.0.bytes().fold(0xcbf2_9ce4_8422_2325, step)
    }

    pub fn listen(&mut self, address: SocketAddr) -> Result<(Id, SocketAddr)> {
        let socket = Place::Network(address).listen()?;
        let bound = local_address(&socket).unwrap_or(address);
        let lobby = Lobby::new(&self.services, ANY_WORKER, self.listener_key(), vec![socket])?;
        Ok((self.listeners.lobbies.insert(lobby), bound))
    }

    /// Creates an endpoint to a listener. Failure to connect fails the endpoint.
    pub fn call(
        &mut self,
        address: SocketAddr,
        from: Option<SocketAddr>,
        client_id: u64,
    ) -> Result<Id> {
        let (key, pairing) = (self.listener_key(), ucs::random()? | CLIENT_SERVER);
        let dialler = match &mut self.listeners.dialler {
            Some(dialler) => dialler,
            none => none.insert(Lobby::new(&self.services, ANY_WORKER, key, Vec::new())?),
        };
        let id = self.state.insert(Caller { worker: ANY_WORKER, pairing });
        self.state.start_created(id)?;
        let caller = Caller { worker: self.state.worker, pairing };
        let call = Call {
            places: vec![Place::Network(address)],
            from,
            worker: ANY_WORKER,
            key,
            caller,
            client_id,
            file: None,
        };
        let dialled = dialler.dial(id.index() as u64, call);
        let wireup = &mut self.state.activate(id)?.0.wireup;
        wireup.keeps_introduction = from.is_some();
        wireup.socket_addresses = dialler.calling_address(id.index() as u64).zip(Some(address));
        dialled.unwrap_or_else(|error| self.state.abort(id, error));
        Ok(id)
    }

    pub fn accept(&mut self, knock: Knock, address: &Address) -> Result<Id> {
        let peer = Caller { pairing: knock.caller.pairing | CLIENT_SERVER, ..knock.caller };
        let id = self.state.insert(peer);
        self.state.pair(id);
        if let Err(error) = self.state.start_created(id) {
            knock.refuse();
            return Err(error);
        }
        let admitted = self
            .watch_client(id, &knock.socket)
            .and_then(|()| knock.admit(address.as_bytes(), &[]));
        self.state.activate(id)?.0.introduce(knock.socket);
        admitted.unwrap_or_else(|error| self.state.abort(id, error));
        Ok(id)
    }

    fn watch_client(&mut self, id: Id, call: &Fd) -> Result<()> {
        let poller = match &mut self.listeners.introductions {
            Some(poller) => poller,
            none => {
                let poller = Poller::new()?;
                self.services.control.add(&poller, 0, Interest::IN)?;
                none.insert(poller)
            }
        };
        poller.add(call, id.0, Interest::RDHUP | Interest::ONESHOT)
    }

    pub fn serve_listeners(&mut self, now: Instant) {
        let Listeners { lobbies, undecided, dialler, introductions } = &mut self.listeners;
        for id in introductions.iter().flat_map(Poller::ready::<8>).map(Id) {
            if self.state.link(id).is_some_and(|(link, _)| link.is_connecting()) {
                self.state
                    .abort(id, error!(Disconnected, "the client hung up before it connected"));
            }
        }
        for (listener, lobby) in lobbies.iter_mut() {
            for event in lobby.service(now) {
                match event {
                    handshake::Event::Knock(knock) if undecided.len() < MAX_UNDECIDED => {
                        let id = undecided.insert((listener, knock));
                        self.state.hub.events.push_back(Event::ConnectionRequest(id));
                    }
                    handshake::Event::Knock(knock) => knock.refuse(),
                    handshake::Event::Dialled(..) => {}
                }
            }
        }
        for event in dialler.as_mut().map(|dialler| dialler.service(now)).unwrap_or_default() {
            if let handshake::Event::Dialled(slot, answer) = event
                && let Some(id) = self.state.endpoints.id_at(slot as usize)
                && let Err(error) = answer.and_then(|answer| self.answered(id, answer))
            {
                self.state
                    .abort(id, Error::new(error.kind(), format_args!("cannot connect to {error}")));
            }
        }
    }

    fn answered(&mut self, id: Id, answer: Answer) -> Result<()> {
        let address = Address::from_bytes(&answer.body[..Address::LEN])?;
        let Some(endpoint) = self.state.endpoints.get_mut(id) else { return Ok(()) };
        (endpoint.peer.worker, endpoint.address) = (address.worker_id(), Some(address.trimmed()));
        let (link, hub) = self.state.activate(id)?;
        link.introduce(answer.socket);
        link.schedule(hub);
        Ok(())
    }
}
