//! A worker's TCP connections: making them, polling them and ending them.

use super::glances::Glances;
use super::splice::{self, Splicer};
use super::stream::Stream;
use super::{Config, frames, socket};
use crate::coalescing::Coalescing;
use crate::handshake::{Call, Event, Lobby};
use crate::{
    Caller, Capabilities, Conn, Cost, Ending, Message, Sent, Services, Sink, Target, Transport,
};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::poller::{Interest, Poller};
use ucs::{Result, Span, error, fork::Fd, log, slab::Slab};

const SCRATCH: usize = 64 << 10;
/// Hot sockets are read directly and taken out of epoll, which saves a call on each side.
const MAX_HOT: usize = 2;
/// A socket turns hot after this many reads with no sleep between them.
const READS_TO_HEAT: u32 = 16;
/// It cools after this many empty reads in a row.
const MISSES_TO_COOL: u32 = 4096;
/// So many connections keep the memory that their longest output took.
const MAX_ROOMY: usize = 32;
/// How many sockets one service checks for a cut link, which takes a system call each.
const SWEEP_STEP: usize = 256;
const SWEEP_PAUSE: Duration = Duration::from_millis(2);
const PIPE_CHECK: Duration = Duration::from_millis(100);

struct Open {
    stream: Stream,
    /// What epoll watches for. `None` while the socket is hot.
    watched: Option<Interest>,
    /// Reads while cool, misses while hot.
    streak: u32,
    is_sending: bool,
    is_roomy: bool,
    is_cut: bool,
}

enum Connection {
    Dialling,
    Open(Open),
    Draining(Stream),
    /// With the count of its [unreported](Stream::unreported) messages.
    Ended(usize, Result<()>),
}

impl Connection {
    fn unreported(&self) -> usize {
        match self {
            Self::Dialling => 0,
            Self::Open(Open { stream, .. }) | Self::Draining(stream) => stream.unreported,
            Self::Ended(unreported, _) => *unreported,
        }
    }
}

pub struct Tcp {
    connections: Slab<Connection>,
    hot: Vec<Conn>,
    /// Those that have sent since the last progress, or have output waiting. Some may have ended since.
    sending: Vec<Conn>,
    /// Those whose outboxes have grown, oldest first.
    roomy: VecDeque<Conn>,
    /// Each with when it began to.
    ending: Vec<(Conn, Instant)>,
    coalescing: Coalescing,
    glances: Glances,
    reads_since_sleep: u32,
    /// When to look for cut links, while any may lead to another host.
    next_sweep: Option<Instant>,
    sweep_from: usize,
    splicer: Splicer,
    /// When to see whether the splicer's pipe is idle, while it may have one.
    next_pipe_check: Option<Instant>,
    scratch: Vec<u8>,
    poller: Poller,
    lobby: Lobby,
    port: u16,
    config: Config,
    services: Arc<Services>,
}

fn open(connections: &mut Slab<Connection>, conn: Conn) -> Option<&mut Open> {
    match connections.at_mut(conn.0 as usize)? {
        Connection::Open(open) => Some(open),
        _ => None,
    }
}

impl Open {
    fn watch(&mut self, poller: &Poller, conn: Conn, interest: Interest) -> Result<()> {
        match self.watched {
            None => poller.add(&self.stream.socket, conn.0.into(), interest)?,
            Some(watched) if watched == interest => {}
            Some(_) => poller.modify(&self.stream.socket, conn.0.into(), interest)?,
        }
        self.watched = Some(interest);
        Ok(())
    }
}

impl Tcp {
    pub fn new(config: Config, services: &Arc<Services>) -> Result<Self> {
        let (listeners, port) = config.interfaces.listen(&config.ports)?;
        let poller = Poller::new()?;
        services.data.add(&poller, 0, Interest::IN)?;
        Ok(Self {
            connections: Slab::default(),
            hot: Vec::with_capacity(MAX_HOT),
            sending: Vec::new(),
            roomy: VecDeque::new(),
            ending: Vec::new(),
            coalescing: config.coalescing,
            glances: Glances::new(Instant::now()),
            reads_since_sleep: 0,
            next_sweep: None,
            sweep_from: 0,
            splicer: Splicer::default(),
            next_pipe_check: None,
            scratch: vec![0; SCRATCH],
            poller,
            lobby: Lobby::new(
                services,
                services.identity.worker,
                services.identity.key,
                listeners,
            )?,
            port,
            config,
            services: services.clone(),
        })
    }

    fn reserve(&mut self) -> Conn {
        Conn(self.connections.insert(Connection::Dialling).index() as u32)
    }

    fn establish(&mut self, conn: Conn, socket: Fd) -> Result<()> {
        if socket::tune(&socket, self.config.keepalive) && self.next_sweep.is_none() {
            self.next_sweep = Some(Instant::now());
        }
        let mut open = Open {
            stream: Stream::new(socket),
            watched: None,
            streak: 0,
            is_sending: false,
            is_roomy: false,
            is_cut: false,
        };
        open.watch(&self.poller, conn, Interest::IN)?;
        if let Some(connection) = self.connections.at_mut(conn.0 as usize) {
            *connection = Connection::Open(open);
        }
        self.glances.hurry();
        Ok(())
    }

    fn greet(&mut self, event: Event, sink: &mut dyn Sink) {
        match event {
            Event::Knock(knock) => {
                let conn = self.reserve();
                match knock.admit(&[], &[]).and_then(|()| self.establish(conn, knock.socket)) {
                    Ok(()) => sink.accepted(conn, knock.caller),
                    Err(why) => {
                        log!(Info, "cannot admit a TCP peer: {why}");
                        self.connections.remove_at(conn.0 as usize);
                    }
                }
            }
            Event::Dialled(token, answer) => {
                let conn = Conn(token as u32);
                match answer.and_then(|answer| self.establish(conn, answer.socket)) {
                    Ok(()) => sink.connected(conn),
                    Err(error) => self.end(conn, Ending::Abort, Err(error)),
                }
            }
        }
    }

    fn end(&mut self, conn: Conn, ending: Ending, result: Result<()>) {
        let Some(connection) = self.connections.at_mut(conn.0 as usize) else { return };
        self.lobby.hang_up(conn.0.into());
        self.hot.retain(|&other| other != conn);
        if let Connection::Dialling | Connection::Open(_) = connection {
            self.ending.push((conn, Instant::now()));
        }
        let ended = Connection::Ended(connection.unreported(), result);
        match (std::mem::replace(connection, ended), ending) {
            (
                Connection::Open(Open { stream, .. }) | Connection::Draining(stream),
                Ending::Drain,
            ) => {
                self.poller.remove(&stream.socket);
                *connection = Connection::Draining(stream);
            }
            (Connection::Open(Open { stream, .. }), Ending::Abort) => {
                self.poller.remove(&stream.socket)
            }
            (ended @ Connection::Ended(..), _) => *connection = ended,
            _ => {}
        }
    }

    /// Ends the connections whose link is cut. What has arrived on them is still read first.
    fn sweep(&mut self, now: Instant) {
        let (keepalive, slots) = (self.config.keepalive, self.connections.slots());
        let end = slots.min(self.sweep_from + SWEEP_STEP);
        for index in self.sweep_from..end {
            let Some(connection) = self.connections.at_mut(index) else { continue };
            match connection {
                Connection::Open(open) if socket::is_cut(&open.stream.socket, keepalive) => {
                    open.is_cut = true;
                    let _ = rustix::net::shutdown(&open.stream.socket, rustix::net::Shutdown::Both);
                }
                Connection::Draining(stream) if socket::is_cut(&stream.socket, keepalive) => {
                    *connection = Connection::Ended(stream.unreported, Ok(()));
                }
                _ => {}
            }
        }
        (self.sweep_from, self.next_sweep) = match end < slots {
            true => (end, Some(now + SWEEP_PAUSE)),
            false => {
                (0, (!self.connections.is_empty()).then(|| now + socket::probe_period(keepalive)))
            }
        };
    }

    fn check_pipe(&mut self, now: Instant) {
        if self.next_pipe_check.is_none_or(|due| due <= now) {
            self.splicer.close_if_idle();
            self.next_pipe_check = self.splicer.has_pipe().then(|| now + PIPE_CHECK);
        }
        self.next_pipe_check.into_iter().for_each(|due| self.services.service_by(due));
    }

    #[cold]
    fn report_ended(&mut self, sink: &mut dyn Sink) -> usize {
        let before = self.ending.len();
        self.ending.retain(|&(conn, since)| {
            if let Some(Connection::Draining(stream)) = self.connections.at_mut(conn.0 as usize)
                && !stream.drain(&mut self.scratch)
            {
                // No event tells of an acknowledgement.
                self.services.service_with_backoff(since);
                return true;
            }
            let connection = self.connections.remove_at(conn.0 as usize);
            if let Some(sent @ 1..) = connection.as_ref().map(Connection::unreported) {
                sink.sent(conn, sent);
            }
            let result = match connection {
                Some(Connection::Ended(_, result)) => result,
                _ => Ok(()),
            };
            sink.closed(conn, result);
            false
        });
        before - self.ending.len()
    }

    fn finish_bursts(&mut self, sink: &mut dyn Sink) -> usize {
        let mut count = 0;
        self.sending.retain(|&conn| {
            let Some(open) = open(&mut self.connections, conn) else { return false };
            count += usize::from(open.stream.flush());
            open.stream.in_burst = false;
            if let sent @ 1.. = std::mem::take(&mut open.stream.unreported) {
                sink.sent(conn, sent);
                count += sent;
            }
            open.is_sending = open.stream.blocked;
            if !open.is_sending && open.watched.is_some() {
                // On failure we keep being told of room, which is harmless.
                let _ = open.watch(&self.poller, conn, Interest::IN);
            }
            if open.stream.is_roomy() && !std::mem::replace(&mut open.is_roomy, true) {
                self.roomy.push_back(conn);
            }
            open.is_sending
        });
        if self.roomy.len() > MAX_ROOMY {
            self.shrink_outboxes();
        }
        count
    }

    #[cold]
    fn shrink_outboxes(&mut self) {
        for conn in self.roomy.drain(..self.roomy.len() - MAX_ROOMY) {
            if let Some(open) = open(&mut self.connections, conn) {
                open.is_roomy = false;
                open.stream.shrink_if_flushed();
            }
        }
    }

    /// Reads a socket once, and lets it heat or cool.
    fn receive(&mut self, conn: Conn, sink: &mut dyn Sink) -> usize {
        let Some(open) = open(&mut self.connections, conn) else { return 0 };
        let received = match open.stream.receive(&mut self.scratch, conn, sink) {
            Ok(received) => received,
            Err(mut error) => {
                if open.is_cut {
                    let timeout = self.config.keepalive.0;
                    error = error!(
                        Disconnected,
                        "its host has been silent for {timeout:?} (FERRULE_KEEPALIVE_TIMEOUT)"
                    );
                }
                self.end(conn, Ending::Abort, Err(error));
                return 1;
            }
        };
        let is_hot = open.watched.is_none();
        open.streak = if received == is_hot { 0 } else { open.streak.saturating_add(1) };
        self.reads_since_sleep = self.reads_since_sleep.saturating_add(received.into());
        let has_heat = open.streak.min(self.reads_since_sleep) > READS_TO_HEAT;
        if is_hot && open.streak > MISSES_TO_COOL {
            self.cool(conn);
        } else if !is_hot && has_heat && self.hot.len() < MAX_HOT {
            self.poller.remove(&open.stream.socket);
            (open.watched, open.streak) = (None, 0);
            self.hot.push(conn);
        }
        received.into()
    }

    /// Puts a socket under epoll, for room too if it is blocked.
    fn cool(&mut self, conn: Conn) {
        let Some(open) = open(&mut self.connections, conn) else { return };
        let interest =
            if open.stream.blocked { Interest::IN | Interest::OUT } else { Interest::IN };
        open.streak = 0;
        self.hot.retain(|&other| other != conn);
        if let Err(error) = open.watch(&self.poller, conn, interest) {
            self.end(conn, Ending::Abort, Err(error));
        }
    }
}

impl Transport for Tcp {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_message: frames::MAX_MESSAGE,
            max_divisible: 512 << 10,
            send: Cost { fixed: 8000.0, per_byte: 0.2 },
            get: None,
            always_poll: false,
        }
    }

    fn contact(&self, room: usize) -> Option<Vec<u8>> {
        self.config.interfaces.contact(self.port, room)
    }

    fn connect(&mut self, target: Target<'_>) -> Result<Conn> {
        let (me, conn) = (self.services.identity, self.reserve());
        let call = Call {
            places: self.config.interfaces.places(
                target.contact,
                me.may_share_host(target.identity),
                target.call,
            ),
            from: None,
            worker: target.identity.worker,
            key: target.identity.key,
            caller: Caller { worker: me.worker, pairing: target.pairing },
            client_id: 0,
            file: None,
        };
        self.lobby.dial(conn.0.into(), call).map(|()| conn).inspect_err(|_| {
            self.connections.remove_at(conn.0 as usize);
        })
    }

    fn describe_dial(&self, conn: Conn) -> Option<String> {
        let places = self.lobby.describe(conn.0.into())?;
        Some(places + "; behind a firewall, open the ports of UCX_TCP_PORT_RANGE")
    }

    fn send(&mut self, conn: Conn, message: &Message<'_>) -> Sent {
        let Some(open) = open(&mut self.connections, conn) else { return Sent::Retry };
        if !std::mem::replace(&mut open.is_sending, true) {
            self.sending.push(conn);
        }
        let sent = open.stream.send(message, &mut self.splicer, &mut self.coalescing);
        if message.zero_copy && self.next_pipe_check.is_none() {
            self.check_pipe(Instant::now());
        }
        sent
    }

    fn append(&mut self, conn: Conn, kind: u8, word: u64, payload: Span<'_>) -> bool {
        let has_joined = open(&mut self.connections, conn)
            .is_some_and(|open| open.stream.append(&Message::new(kind, word, &[], payload)));
        if has_joined {
            self.coalescing.note_joining();
        }
        has_joined
    }

    fn prefers_zero_copy(&mut self, conn: Conn, len: usize) -> bool {
        self.config.zero_copy
            && open(&mut self.connections, conn)
                .and_then(|open| socket::least_round_trip(&open.stream.socket))
                .is_some_and(|round_trip| splice::pays(len, round_trip))
    }

    fn flush(&mut self, conn: Conn) {
        self.coalescing.end_burst();
        if let Some(open) = open(&mut self.connections, conn).filter(|open| !open.stream.blocked) {
            open.stream.flush();
            open.stream.in_burst = false;
        }
    }

    fn close(&mut self, conn: Conn, ending: Ending) {
        self.end(conn, ending, Ok(()));
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        self.coalescing.end_burst();
        let mut count = self.finish_bursts(sink);
        for index in (0..self.hot.len()).rev() {
            count += self.receive(self.hot[index], sink);
        }
        if self.connections.len() > self.hot.len() && self.glances.is_due(Instant::now) {
            for token in self.poller.ready::<16>() {
                count += self.receive(Conn(token as u32), sink);
                self.glances.hurry();
            }
        }
        if self.ending.is_empty() { count } else { count + self.report_ended(sink) }
    }

    fn polls_the_kernel(&self) -> bool {
        true
    }

    fn service(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.lobby.service(now).into_iter().for_each(|event| self.greet(event, sink));
        if self.next_sweep.is_some_and(|due| due <= now) {
            self.sweep(now);
        }
        self.next_sweep.into_iter().for_each(|due| self.services.service_by(due));
        self.check_pipe(now);
        self.report_ended(sink);
    }

    fn arm(&mut self) {
        for conn in [&self.hot[..], &self.sending].concat() {
            self.flush(conn);
            self.cool(conn);
        }
        self.glances.hurry();
        self.reads_since_sleep = 0;
    }
}
