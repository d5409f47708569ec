//! One worker's end: routes completions to connections, and reports to the sink.

use super::connection::{Connection, Patience, max_message};
use super::libfabric::Usage;
use super::link::Link;
use super::pace::Pace;
use super::pinning::{Pin, Registrar};
use super::pledging::{Pledging, locate_with_pledge};
use super::port::{Completion, Tag};
use super::rma::{Direction, Path, Piece, Transfer};
use super::wire::{self, HEADER, Header, Key, Token, kind};
use crate::neighbours::{Neighbours, Process};
use crate::pin::Pinner;
use crate::{
    Capabilities, Conn, Cost, Ending, Exposure, Message, Remote, Sent, Services, Sink, Target,
    Transport,
};
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};
use ucs::poller::Interest;
use ucs::slab::Slab;
use ucs::{Result, Span, SpanMut, bail, error, log};

/// The most callers that may be waiting to show the key. Others call again.
const MAX_STRANGERS: usize = 4096;
/// The most polls in one service.
const SERVICE_POLLS: usize = 32;
/// A watched descriptor slows each arrival, so a worker that stays awake for this many drops it.
const WATCHED_POLLS: u32 = 64;
/// How long a transport that is dropped tries to tell its peers.
const FAREWELL: Duration = Duration::from_millis(20);

pub struct Efa {
    // The port is closed first, which ends its use of the connections' regions.
    pub(super) link: Link,
    connections: Slab<Connection>,
    /// If peers can read.
    pledging: Option<Pledging>,
    pub(super) pieces: Slab<Piece>,
    completions: Vec<Completion>,
    /// The connections that have transfers to post.
    transferring: Vec<Conn>,
    /// The connections that are over, and not yet reported.
    ending: Vec<Conn>,
    strangers: usize,
    neighbours: Neighbours,
    registrar: Arc<Registrar>,
    services: Arc<Services>,
    dialect: u8,
    patience: Patience,
    next_sweep: Instant,
    pace: Pace,
    /// For how many more busy polls the queue's descriptor stays among the worker's.
    watched_for: u32,
    has_warned: bool,
}

impl Efa {
    pub fn new(
        link: Link,
        registrar: Arc<Registrar>,
        services: Arc<Services>,
        patience: Patience,
    ) -> Result<Self> {
        services.service_soon();
        let dialect = format!("{} {}", registrar.device.dialect(), link.limits.packet);
        Ok(Self {
            pledging: link.limits.reads.then(|| Pledging::new(&registrar.device)).transpose()?,
            link,
            connections: Slab::default(),
            pieces: Slab::default(),
            completions: Vec::new(),
            transferring: Vec::new(),
            ending: Vec::new(),
            strangers: 0,
            neighbours: Neighbours::new(&services)?,
            registrar,
            services,
            dialect: dialect.bytes().fold(0, |hash, byte| hash.wrapping_mul(31) ^ byte),
            patience,
            next_sweep: Instant::now() + patience.sweep,
            pace: Pace::default(),
            watched_for: 0,
            has_warned: false,
        })
    }

    /// Runs `act` on a connection, and notes what became of it.
    #[inline(always)]
    fn with<T>(
        &mut self,
        conn: Conn,
        act: impl FnOnce(&mut Connection, &mut Link) -> T,
    ) -> Option<T> {
        let connection = find(&mut self.connections, conn)?;
        let (was_over, was_stranger) = (connection.is_over(), connection.is_stranger());
        let outcome = act(connection, &mut self.link);
        self.strangers -= usize::from(was_stranger && !connection.is_stranger());
        if connection.is_over() && !was_over {
            self.ending.push(conn);
        }
        Some(outcome)
    }

    /// Like [`with`](Self::with), unless the token is stale or forged.
    #[inline(always)]
    fn with_token(&mut self, token: Token, act: impl FnOnce(&mut Connection, &mut Link)) {
        self.with(Conn(token.index() as u32), |connection, link| {
            if connection.token == token {
                act(connection, link);
            }
        });
    }

    /// Adds a connection to the endpoint called `name`.
    #[inline(never)]
    fn add(&mut self, name: &[u8], start: impl FnOnce(&mut Connection, &mut Link)) -> Result<Conn> {
        if self.connections.len() > Token::MAX_INDEX {
            bail!(LimitExceeded, "efa has no room for another connection");
        }
        let random = ucs::random()?;
        let id = self.connections.insert(Connection::new(self.link.acquire(name)?));
        let connection = self.connections.get_mut(id).expect("it has just been inserted");
        connection.token = Token::new(id.index(), random);
        start(connection, &mut self.link);
        Ok(connection.conn())
    }

    #[inline(always)]
    fn receive(&mut self, packet: Span<'_>, sink: &mut dyn Sink) {
        let Some(header) = wire::read::<Header>(packet) else { return };
        let (own, body) = (self.services.identity, packet.skip(HEADER));
        if header.kind != kind::CALL {
            self.with_token(Token(header.to.get()), |connection, link| {
                connection.receive(link, &own, &header, body, sink);
            });
            if header.kind == kind::KEY {
                self.watch_caller(Token(header.to.get()), body);
            }
        } else if self.strangers < MAX_STRANGERS {
            let caller = Token(header.word.get());
            match self.add(&body.to_vec(), |connection, link| connection.greet(link, caller, own)) {
                Ok(_) => self.strangers += 1,
                Err(error) => log!(Debug, "efa cannot answer a call: {error}"),
            }
        }
    }

    /// Watches the process of a caller whose key has been accepted.
    #[cold]
    fn watch_caller(&mut self, token: Token, shown: Span<'_>) {
        let found = find(&mut self.connections, Conn(token.index() as u32));
        let Some(connection) =
            found.filter(|it| it.token == token && it.is_open() && it.process == 0)
        else {
            return;
        };
        let Some(Key { host, process, .. }) = wire::read(shown) else { return };
        match self.neighbours.watch(host.get(), Process::decode(process)) {
            Ok(process) => connection.process = process,
            Err(why) => self.with_token(token, |connection, link| connection.abandon(link, why)),
        }
    }

    /// Ends the connections to a process that has exited.
    fn bury(&mut self, process: u32) {
        let why = error!(Disconnected, "the peer, process {process}, has exited");
        for id in self.connections.ids_where(|connection| connection.process == process) {
            self.neighbours.unwatch(process);
            self.with(Conn(id.index() as u32), |connection, link| {
                connection.process = 0;
                connection.abandon(link, why.clone());
            });
        }
    }

    fn own_process(&self) -> [u8; Process::LEN] {
        self.neighbours.own.map(Process::encode).unwrap_or_default()
    }

    /// Polls once. Returns how many completions there were.
    #[inline(always)]
    fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        self.link.port.poll(&mut self.completions);
        let count = self.completions.len();
        if count == 0 {
            return 0;
        }
        let mut completions = std::mem::take(&mut self.completions);
        for Completion { tag, result } in completions.drain(..) {
            match tag {
                Tag::Send(id) => self.link.sent(id, result),
                Tag::Receive(id) => {
                    if let Some(packet) = self.link.received(id, result) {
                        self.receive(packet, sink);
                    }
                }
                Tag::Transfer(id) => {
                    let Some(piece) = self.pieces.remove(id) else { continue };
                    let mut has_begun_to_wait = None;
                    self.with_token(piece.owner, |connection, link| {
                        let (conn, accesses) = (connection.conn(), &mut connection.accesses);
                        sink.advanced(conn);
                        let report = |token, result| sink.completed(conn, token, result);
                        let was_waiting = accesses.has_waiting();
                        accesses.complete(link, piece, result, report);
                        has_begun_to_wait =
                            (accesses.has_waiting() && !was_waiting).then_some(conn);
                    });
                    self.transferring.extend(has_begun_to_wait);
                }
            }
        }
        self.completions = completions;
        count
    }

    /// Does one round of everything, and returns how much that was.
    #[inline(always)]
    fn turn(&mut self, insist: bool, sink: &mut dyn Sink) -> usize {
        self.link.restock();
        let completions = self.poll(sink);
        let mut work = completions + self.link.retry(insist);
        if !self.transferring.is_empty() {
            work += self.post_transfers(sink);
        }
        while let Some(pin) = self.link.spent_pins.pop() {
            pin.release(&self.services);
        }
        while let Some((owner, error)) = self.link.failures.pop() {
            self.with_token(owner, |connection, link| connection.fail(link, error));
            work += 1;
        }
        // What arrived before a connection broke may be behind the bad news in the queue.
        if completions == 0 && !self.ending.is_empty() {
            work += self.report_endings(sink);
        }
        work
    }

    #[inline(never)]
    fn post_transfers(&mut self, sink: &mut dyn Sink) -> usize {
        let mut steps = 0;
        self.transferring.retain(|&conn| {
            let connection = find(&mut self.connections, conn).filter(|found| !found.is_over());
            connection.is_some_and(|Connection { token, peer, accesses, .. }| {
                let report = |token, result| sink.completed(conn, token, result);
                steps +=
                    accesses.advance(&mut self.link, &mut self.pieces, (*token, *peer), report);
                accesses.has_waiting()
            })
        });
        steps
    }

    #[inline(never)]
    fn report_endings(&mut self, sink: &mut dyn Sink) -> usize {
        let before = self.ending.len();
        self.ending.retain(|&conn| {
            if find(&mut self.connections, conn).is_some_and(|found| !found.accesses.is_idle()) {
                return true;
            }
            let id = self.connections.id_at(conn.0 as usize);
            if let Some(connection) = id.and_then(|id| self.connections.remove(id)) {
                if connection.accesses.has_exposures() {
                    self.pledging.iter().for_each(|it| it.pledges.revoke(conn));
                }
                self.link.release(connection.peer);
                self.neighbours.unwatch(connection.process);
                self.transferring.retain(|&other| other != conn);
                if let Some(result) = connection.outcome() {
                    sink.closed(conn, result);
                }
            }
            false
        });
        before - self.ending.len()
    }

    fn each(&mut self, mut act: impl FnMut(&mut Connection, &mut Link)) {
        for id in self.connections.ids_where(|connection| !connection.is_over()) {
            self.with(Conn(id.index() as u32), &mut act);
        }
    }

    /// Returns whether the descriptor is watched.
    fn watch_for(&mut self, polls: u32) -> bool {
        let Some(descriptor) = self.link.port.descriptor() else { return false };
        match (self.watched_for, polls) {
            (0, 1..) if self.services.data.add(descriptor, 0, Interest::IN).is_err() => {
                return false;
            }
            (1.., 0) => self.services.data.remove(descriptor),
            _ => {}
        }
        self.watched_for = polls;
        polls > 0
    }

    /// Whether there is something to do that no completion will announce.
    fn is_stalled(&self) -> bool {
        self.link.is_stalled() || !self.transferring.is_empty()
    }

    /// # Safety
    /// As for [`Registrar::pin_at_once`].
    unsafe fn pin(&self, memory: Span<'static>, usage: Usage) -> Pin {
        match self.link.limits.pins {
            true => self.registrar.pin(memory, usage, &self.services),
            // SAFETY: the caller's promise.
            false => unsafe { self.registrar.pin_at_once(memory, usage) },
        }
    }

    /// # Safety
    /// As for [`Transport::get`]. A write only reads `local`.
    unsafe fn transfer(
        &mut self,
        conn: Conn,
        direction: Direction,
        local: SpanMut<'static>,
        remote: Remote<'_>,
        token: u64,
    ) -> Result<()> {
        let (supported, usage) = match direction {
            Direction::Read => (self.link.limits.reads, Usage::Local),
            Direction::Write => (self.link.limits.writes, Usage::LocalSource),
        };
        if !supported {
            bail!(Unsupported, "{} has no RDMA of this kind", self.registrar.device.name());
        }
        let (remote, pledged) = locate_with_pledge(remote)?;
        let path = match self.link.limits.pins {
            false => Path::Direct,
            true if Path::is_worth_copying(local.len()) => Path::Copied,
            // SAFETY: the caller's promise.
            true => Path::Pinned(unsafe { self.pin(local.as_span(), usage) }),
        };
        let connection = find(&mut self.connections, conn).ok_or_else(unknown)?;
        let (is_open, to) = (!connection.is_over(), (connection.token, connection.peer));
        let (is_first, accesses) = (!connection.accesses.has_waiting(), &mut connection.accesses);
        accesses.push(Transfer { direction, path, local, remote, token, pledged });
        // The program may compute before its next progress.
        if is_first && is_open {
            accesses.post(&mut self.link, &mut self.pieces, to);
        }
        if is_first && accesses.has_waiting() {
            self.transferring.push(conn);
        }
        Ok(())
    }
}

#[inline]
fn find(connections: &mut Slab<Connection>, conn: Conn) -> Option<&mut Connection> {
    connections.at_mut(conn.0 as usize)
}

fn unknown() -> ucs::Error {
    error!(Disconnected, "the connection has ended")
}

impl Transport for Efa {
    fn capabilities(&self) -> Capabilities {
        let limits = self.link.limits;
        // Estimates. On a device, a read saves two copies for the price of two round trips.
        let (send, get) = match limits.pins {
            true => {
                (Cost { fixed: 10_000.0, per_byte: 0.25 }, Cost { fixed: 45_000.0, per_byte: 0.12 })
            }
            false => {
                (Cost { fixed: 8_000.0, per_byte: 0.8 }, Cost { fixed: 40_000.0, per_byte: 0.3 })
            }
        };
        Capabilities {
            max_message: max_message(limits.packet),
            max_divisible: 4 * (limits.packet - HEADER),
            send,
            get: limits.reads.then_some(get),
            always_poll: true,
        }
    }

    fn contact(&self, room: usize) -> Option<Vec<u8>> {
        let contact =
            [&[self.dialect], &self.own_process()[..], wire::trim(self.link.port.name())].concat();
        (contact.len() <= room).then_some(contact)
    }

    fn connect(&mut self, target: Target<'_>) -> Result<Conn> {
        let contact = target.contact.strip_prefix(&[self.dialect]);
        let Some((&process, name)) = contact.and_then(<[u8]>::split_first_chunk) else {
            bail!(Unreachable, "the peer uses another libfabric provider, fabric or packet size");
        };
        let process = self.neighbours.watch(target.identity.host, Process::decode(process))?;
        let own = self.own_process();
        let added = self.add(name, |connection, link| {
            connection.process = process;
            connection.dial(link, &target, own);
        });
        self.services.service_soon();
        added.inspect_err(|_| self.neighbours.unwatch(process))
    }

    #[inline]
    fn send(&mut self, conn: Conn, message: &Message<'_>) -> Sent {
        let connection = find(&mut self.connections, conn).filter(|it| !it.accesses.is_writing());
        connection.map_or(Sent::Retry, |connection| connection.send(&mut self.link, message))
    }

    fn send_now(&mut self, conn: Conn, kind: u8, word: u64, payload: Span<'_>) -> bool {
        let message = Message::new(kind, word, &[], payload);
        HEADER + payload.len() <= self.link.limits.packet && self.send(conn, &message) == Sent::Done
    }

    fn close(&mut self, conn: Conn, ending: Ending) {
        self.with(conn, |connection, link| connection.close(link, ending));
        self.services.service_soon();
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        let work = self.turn(false, sink);
        self.pace.progressed(work);
        if work > 0 && self.watched_for > 0 {
            self.watch_for(self.watched_for - 1);
        }
        work
    }

    fn service(&mut self, now: Instant, sink: &mut dyn Sink) {
        // What a process sent before it exited is with the provider by now.
        let exited = self.neighbours.exited();
        let turns = std::iter::repeat_with(|| self.turn(true, sink)).take(SERVICE_POLLS);
        let mut work = turns.take_while(|&work| work > 0).sum();
        exited.into_iter().for_each(|process| self.bury(process));
        if now >= self.next_sweep {
            let patience = self.patience;
            self.next_sweep = now + patience.sweep;
            self.each(|connection, link| connection.sweep(link, patience));
            self.link.sweep();
        }
        while let Some(trouble) = self.link.port.take_trouble() {
            if !std::mem::replace(&mut self.has_warned, true) {
                log!(Warn, "efa may lose packets: {trouble}");
            }
        }
        self.registrar.tidy(now, &self.services);
        // Under steady traffic the queue is never empty, so this does not wait for that.
        work += self.report_endings(sink);
        let pause = self.pace.serviced(work, self.is_stalled());
        self.services.service_by(self.next_sweep.min(now + pause));
    }

    fn arm(&mut self) {
        if !(self.watch_for(WATCHED_POLLS) && self.link.port.arm()) || self.is_stalled() {
            self.services.service_by(Instant::now() + self.pace.relied_on());
        }
    }

    unsafe fn expose(&mut self, conn: Conn, source: Span<'static>) -> Result<Exposure> {
        if !self.link.limits.reads {
            bail!(Unsupported, "{} has no RDMA read", self.registrar.device.name());
        }
        // SAFETY: the caller keeps `source` until the exposure, and with it the region, ends.
        let pin = unsafe { self.pin(source, Usage::RemoteRead) };
        Ok(find(&mut self.connections, conn).ok_or_else(unknown)?.accesses.expose(pin))
    }

    fn exposure_key(&mut self, conn: Conn, exposure: Exposure) -> Poll<Result<&[u8]>> {
        let accesses = &find(&mut self.connections, conn).ok_or_else(unknown)?.accesses;
        let pledging = self.pledging.as_mut().ok_or_else(unknown)?;
        Poll::Ready(pledging.key(conn, ready!(accesses.key(exposure))?))
    }

    fn conceal(&mut self, conn: Conn, exposure: Exposure) {
        let pin = self.with(conn, |connection, _| connection.accesses.conceal(exposure)).flatten();
        // One that pins nothing ends here, and its key with it.
        if let Some(pin) = pin.filter(|_| self.link.limits.pins) {
            pin.release(&self.services);
        }
    }

    unsafe fn get(
        &mut self,
        conn: Conn,
        target: SpanMut<'static>,
        from: Remote<'_>,
        token: u64,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(conn, Direction::Read, target, from, token) }
    }

    unsafe fn put(
        &mut self,
        conn: Conn,
        source: Span<'static>,
        to: Remote<'_>,
        token: u64,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and a write never writes to its source.
        unsafe {
            let source = SpanMut::new(source.as_ptr().cast_mut(), source.len());
            self.transfer(conn, Direction::Write, source, to, token)
        }
    }
}

impl Drop for Efa {
    /// Datagrams have no hanging up, so peers that are not told would wait out their keepalive.
    fn drop(&mut self) {
        self.each(|connection, link| connection.close(link, Ending::Abort));
        let deadline = Instant::now() + FAREWELL;
        while !self.link.is_flushed() && Instant::now() < deadline {
            self.link.port.poll(&mut self.completions);
            for Completion { tag, result } in self.completions.drain(..) {
                if let Tag::Send(id) = tag {
                    self.link.sent(id, result);
                }
            }
            self.link.retry(true);
            std::thread::yield_now();
        }
        self.watch_for(0);
    }
}
