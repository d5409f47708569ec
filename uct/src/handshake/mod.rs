//! The handshake on stream sockets, shared by shm, TCP and listeners.
//!
//! The listener greets with its worker and wire version, the caller shows the key, and the
//! listener welcomes or refuses. Until then a caller costs a descriptor and a few bytes, for a
//! bounded time, and only so many wait at once.

mod dial;
#[cfg(any(test, all(fuzzing, feature = "conformance")))]
pub(crate) mod fuzz;
pub mod socket;
#[cfg(test)]
mod tests;
mod wire;

use crate::{Caller, Services};
use dial::Dial;
pub use dial::{Answer, Call};
use rustix::io::Errno;
use socket::Incoming;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::poller::{Interest, Poller};
use ucs::{OsContext, Result, bail, fork::Fd, log};
use wire::{Greeting, Hello, Welcome};
use zerocopy::IntoBytes;

const MAX_UNPROVEN: usize = 512;
const UNPROVEN_PATIENCE: Duration = Duration::from_secs(20);
/// For so long a caller is not dropped to free its descriptor or its place.
const GRACE: Duration = Duration::from_secs(1);
const EXHAUSTED_PAUSE: Duration = Duration::from_millis(100);
/// Few, since a turn holds the worker's lock.
const EVENTS_PER_TURN: usize = 4;

/// The two top bits of an epoll token say what it stands for. A dial's are zero.
const LISTENER: u64 = 1 << 63;
const UNPROVEN: u64 = 1 << 62;

/// What [`Lobby::service`] has to report.
pub enum Event {
    /// A caller has shown the key.
    Knock(Knock),
    /// The dial with this token is over.
    Dialled(u64, Result<Answer>),
}

/// A proven caller that waits for a welcome.
pub struct Knock {
    /// The connection.
    pub socket: Fd,
    /// Who calls.
    pub caller: Caller,
    /// The caller's [`Call::client_id`].
    pub client_id: u64,
    /// What it passed along.
    pub files: Vec<Fd>,
}

impl Knock {
    /// Welcomes the caller with `body` and `files`.
    pub fn admit(&self, body: &[u8], files: &[BorrowedFd<'_>]) -> Result<()> {
        if !socket::pass(&self.socket, Welcome::new(Welcome::ADMITTED, body).as_bytes(), files)? {
            socket::send(&self.socket, Welcome::new(Welcome::CROWDED, &[]).as_bytes())?;
            bail!(Disconnected, "it will call again");
        }
        Ok(())
    }

    /// Turns the caller down.
    pub fn refuse(self) {
        let _ = socket::send(&self.socket, Welcome::new(Welcome::REFUSED, &[]).as_bytes());
    }
}

struct Unproven {
    socket: Fd,
    incoming: Incoming,
    deadline: Instant,
}

/// Listening sockets, and the handshakes in progress in both directions.
pub struct Lobby {
    services: Arc<Services>,
    poller: Poller,
    worker: u64,
    key: u64,
    listeners: Vec<Fd>,
    paused_until: Option<Instant>,
    /// The pause ends as soon as a caller has left.
    awaits_room: bool,
    /// The slow callers that have been dropped since one was proven, or there was room to spare.
    dropped: usize,
    warned_of_exhaustion: bool,
    /// By token, which is also by age.
    unproven: BTreeMap<u64, Unproven>,
    callers_seen: u64,
    dials: BTreeMap<u64, Dial>,
    /// When dials have a further attempt due. Some may no longer have.
    starts: BTreeSet<(Instant, u64)>,
}

impl Lobby {
    /// A lobby that greets as `worker` on `listeners`, and admits those who show `key`.
    pub fn new(
        services: &Arc<Services>,
        worker: u64,
        key: u64,
        listeners: Vec<Fd>,
    ) -> Result<Self> {
        let poller = Poller::new()?;
        services.control.add(&poller, 0, Interest::IN)?;
        for (index, listener) in (0..).zip(&listeners) {
            poller.add(listener, LISTENER | index, Interest::IN)?;
        }
        Ok(Self {
            services: services.clone(),
            poller,
            worker,
            key,
            listeners,
            paused_until: None,
            awaits_room: false,
            dropped: 0,
            warned_of_exhaustion: false,
            unproven: BTreeMap::new(),
            callers_seen: 0,
            dials: BTreeMap::new(),
            starts: BTreeSet::new(),
        })
    }

    /// Starts a call, which ends in [`Event::Dialled`] with `token`, a number below 2^62.
    pub fn dial(&mut self, token: u64, call: Call) -> Result<()> {
        let mut dial = Dial::new(call);
        dial.start_due(Instant::now(), &self.poller, token)?;
        if let Some(start) = dial.next_start {
            self.starts.insert((start, token));
            self.services.service_by(start);
        }
        self.dials.insert(token, dial);
        Ok(())
    }

    /// How the places of a call have fared so far.
    pub fn describe(&self, token: u64) -> Option<String> {
        self.dials.get(&token).map(Dial::describe)
    }

    /// Where a call's first connection over a network comes from.
    pub fn calling_address(&self, token: u64) -> Option<SocketAddr> {
        self.dials.get(&token)?.calling_address()
    }

    /// Gives up a call.
    pub fn hang_up(&mut self, token: u64) {
        self.dials.remove(&token);
    }

    /// Advances the handshakes. Call it whenever the worker's control descriptor or timer fires.
    pub fn service(&mut self, now: Instant) -> Vec<Event> {
        let mut events = Vec::new();
        for token in self.poller.ready::<EVENTS_PER_TURN>() {
            if token & LISTENER != 0 {
                self.accept((token & !LISTENER) as usize, now);
            } else if token & UNPROVEN != 0 {
                events.extend(self.read_hello(token).map(Event::Knock));
            } else if let Some(answer) = self.dials.get_mut(&token).and_then(Dial::read) {
                self.poller.remove(&answer.socket);
                self.dials.remove(&token);
                events.push(Event::Dialled(token, Ok(answer)));
            } else {
                events.extend(self.race_on(token, now));
            }
        }
        while let Some(&(_, token)) = self.starts.first().filter(|&&(start, _)| start <= now) {
            self.starts.pop_first();
            events.extend(self.race_on(token, now));
        }
        self.run_timers(now);
        events
    }

    /// Starts a dial's attempts that are due, and gives its failure if it has none left.
    fn race_on(&mut self, token: u64, now: Instant) -> Option<Event> {
        let dial = self.dials.get_mut(&token)?;
        let Err(error) = dial.start_due(now, &self.poller, token) else {
            self.starts.extend(dial.next_start.map(|start| (start, token)));
            return None;
        };
        self.dials.remove(&token);
        Some(Event::Dialled(token, Err(error)))
    }

    fn run_timers(&mut self, now: Instant) {
        while let Some(late) = self.unproven.first_entry().filter(|one| one.get().deadline <= now) {
            late.remove();
        }
        let has_room = self.awaits_room && self.unproven.len() < MAX_UNPROVEN;
        if self.paused_until.take_if(|until| *until <= now || has_room).is_some() {
            self.set_listening(Interest::IN);
        }
        let oldest = self.unproven.values().next().map(|caller| caller.deadline);
        let start = self.starts.first().map(|&(start, _)| start);
        if let Some(next) = [start, oldest, self.paused_until].into_iter().flatten().min() {
            self.services.service_by(next);
        }
    }

    fn set_listening(&self, interest: Interest) {
        for (index, listener) in (0..).zip(&self.listeners) {
            let _ = self.poller.modify(listener, LISTENER | index, interest);
        }
    }

    fn accept(&mut self, listener: usize, now: Instant) {
        if !self.make_room(now) {
            return self.pause(now, true);
        }
        match socket::accept(&self.listeners[listener]) {
            Ok(socket) => {
                self.greet(socket, now).unwrap_or_else(|why| log!(Debug, "dropped a caller: {why}"))
            }
            Err(cause @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
                self.pause(now, false);
                self.drop_a_slow_caller(now);
                if let Err(error) = Err::<(), _>(cause).context("accept a connection")
                    && !std::mem::replace(&mut self.warned_of_exhaustion, true)
                {
                    log!(Warn, "{error}");
                }
            }
            Err(_) => {}
        }
    }

    /// A hello takes a round trip, in which thousands of ranks may call, so the next has to wait.
    /// But once many have stayed silent, this is a flood of strangers, and nobody waits behind those.
    fn make_room(&mut self, now: Instant) -> bool {
        const MANY: usize = MAX_UNPROVEN / 2;
        match self.unproven.len() {
            ..MANY => self.dropped = 0,
            MAX_UNPROVEN if self.dropped >= MANY => drop(self.unproven.pop_first()),
            MAX_UNPROVEN => self.dropped += usize::from(self.drop_a_slow_caller(now)),
            _ => {}
        }
        self.unproven.len() < MAX_UNPROVEN
    }

    /// Callers stay in the kernel's queue, which would wake us without end.
    fn pause(&mut self, now: Instant, awaits_room: bool) {
        self.set_listening(Interest::empty());
        (self.paused_until, self.awaits_room) = (Some(now + EXHAUSTED_PAUSE), awaits_room);
    }

    fn drop_a_slow_caller(&mut self, now: Instant) -> bool {
        let oldest = self.unproven.first_entry();
        oldest
            .filter(|it| it.get().deadline + GRACE <= now + UNPROVEN_PATIENCE)
            .map(|it| it.remove())
            .is_some()
    }

    fn greet(&mut self, socket: Fd, now: Instant) -> Result<()> {
        socket::send(&socket, Greeting::new(self.worker).as_bytes())?;
        socket::check_user(&socket)?;
        self.callers_seen += 1;
        let token = UNPROVEN | self.callers_seen;
        self.poller.add(&socket, token, Interest::IN)?;
        let deadline = now + UNPROVEN_PATIENCE;
        self.unproven.insert(token, Unproven { socket, incoming: Incoming::default(), deadline });
        Ok(())
    }

    fn read_hello(&mut self, token: u64) -> Option<Knock> {
        let Unproven { socket, incoming, .. } = self.unproven.get_mut(&token)?;
        let hello = incoming.read::<Hello>(socket).and_then(|hello| {
            wire::check_preamble(&incoming.bytes)?;
            if hello.as_ref().is_some_and(|hello| hello.key != self.key) {
                socket::send(socket, Welcome::new(Welcome::WRONG_KEY, &[]).as_bytes())?;
                bail!(Rejected, "its key is wrong");
            }
            Ok(hello)
        });
        let hello = hello.transpose()?;
        let Unproven { socket, incoming, .. } = self.unproven.remove(&token)?;
        self.poller.remove(&socket);
        let hello = hello.inspect_err(|why| log!(Debug, "dropped a caller: {why}")).ok()?;
        self.dropped = 0;
        let caller = Caller { worker: hello.worker.get(), pairing: hello.pairing.get() };
        Some(Knock { socket, caller, client_id: hello.client_id.get(), files: incoming.files })
    }
}
