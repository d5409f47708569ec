//! One connection: its handshake, its order, and whether its peer lives.

use super::link::{Link, PeerId};
use super::rma::Accesses;
use super::sequence::{Assembly, Inbound, Outbound};
use super::wire::{self, Greeting, HEADER, Header, Key, Token, kind};
use crate::neighbours::{self, Process};
use crate::{
    Caller, Conn, Ending, Identity, MIN_MESSAGE, Message, Sent, Sink, Target, WIRE_VERSION,
};
use std::time::Duration;
use ucs::{Error, Result, Span, bail, error};
use zerocopy::IntoBytes;

enum Stage {
    /// We have called, and wait for the greeting.
    Calling {
        callee: Identity,
        pairing: u64,
        process: [u8; Process::LEN],
    },
    /// We have shown the key, and wait for the welcome.
    Introduced,
    /// We have greeted a caller, and wait for the key. The sink does not know of it.
    Greeted,
    Open,
    /// We have sent our finish, and wait for the reset that says that all arrived.
    Draining,
    /// It has broken, but what has arrived is still delivered.
    Failed(Error),
    /// It waits only to be reported.
    Ended(Result<()>),
    /// It ended before the sink knew of it.
    Dismissed,
}

/// How long a peer may be silent, counted in sweeps so that a pause of our own blames nobody.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    pub sweep: Duration,
    timeout: Duration,
    sweeps: u32,
}

impl Patience {
    const PROBES: u32 = 4;
    /// After this many sweeps, a caller that has not shown the key is forgotten.
    const STRANGER: u32 = 60;

    pub fn new(timeout: Duration) -> Self {
        let sweep =
            (timeout / Self::PROBES).clamp(Duration::from_millis(1), Duration::from_secs(1));
        let sweeps = (timeout.div_duration_f64(sweep).ceil() as u32).max(Self::PROBES);
        Self { sweep, timeout, sweeps }
    }
}

pub struct Connection {
    pub token: Token,
    pub peer: PeerId,
    pub accesses: Accesses,
    /// The peer's process, if that is watched.
    pub process: u32,
    remote: Token,
    stage: Stage,
    outbound: Outbound,
    inbound: Inbound,
    assembly: Assembly,
    silent_sweeps: u32,
}

/// The longest message, for packets of `packet` bytes.
pub fn max_message(packet: usize) -> usize {
    (packet - HEADER).max(MIN_MESSAGE)
}

impl Connection {
    /// A connection that has yet to get its token, and to dial or greet.
    pub fn new(peer: PeerId) -> Self {
        let (accesses, outbound, inbound, assembly) = Default::default();
        let (token, remote, stage) = (Token::NONE, Token::NONE, Stage::Dismissed);
        let (process, silent_sweeps) = (0, 0);
        Self {
            token,
            peer,
            accesses,
            process,
            remote,
            stage,
            outbound,
            inbound,
            assembly,
            silent_sweeps,
        }
    }

    pub fn dial(&mut self, link: &mut Link, target: &Target<'_>, process: [u8; Process::LEN]) {
        self.stage = Stage::Calling { callee: target.identity, pairing: target.pairing, process };
        self.call(link);
    }

    /// Answers a call.
    pub fn greet(&mut self, link: &mut Link, caller: Token, own: Identity) {
        (self.stage, self.remote) = (Stage::Greeted, caller);
        let greeting = Greeting { version: WIRE_VERSION, worker: own.worker.into() };
        self.signal(link, kind::GREETING, greeting.as_bytes());
    }

    fn call(&mut self, link: &mut Link) {
        let name = wire::trim(link.port.name()).to_vec();
        self.signal(link, kind::CALL, &name);
    }

    pub fn conn(&self) -> Conn {
        Conn(self.token.index() as u32)
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open)
    }

    pub fn is_stranger(&self) -> bool {
        matches!(self.stage, Stage::Greeted)
    }

    pub fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Failed(_) | Stage::Ended(_) | Stage::Dismissed)
    }

    /// What the sink is to be told of a connection that is over, if anything.
    pub fn outcome(self) -> Option<Result<()>> {
        match self.stage {
            Stage::Failed(error) => Some(Err(error)),
            Stage::Ended(result) => Some(result),
            _ => None,
        }
    }

    #[inline(always)]
    fn emit(&mut self, link: &mut Link, kind: u8, word: u64, more: bool, body: [Span<'_>; 2]) {
        let header = Header {
            to: self.remote.0.into(),
            word: word.into(),
            sequence: self.outbound.number(kind::is_ordered(kind)).into(),
            ack: self.inbound.ack().into(),
            kind,
            more: more.into(),
        };
        link.send(self.peer, self.token, [header.as_bytes().into(), body[0], body[1]]);
    }

    /// Sends a packet of the transport's own.
    fn signal(&mut self, link: &mut Link, kind: u8, body: &[u8]) {
        self.emit(link, kind, self.token.0, false, [body.into(), Span::EMPTY]);
    }

    #[inline(always)]
    pub fn send(&mut self, link: &mut Link, message: &Message<'_>) -> Sent {
        let (room, len) = (link.limits.packet - HEADER, message.body_len());
        let packets = if len <= room { 1 } else { len.div_ceil(room) };
        if !self.is_open() || !self.outbound.has_room(packets) || !link.is_clear(self.peer) {
            return Sent::Retry;
        }
        let (mut header, mut rest) = (Span::from(message.header), message.payload);
        for left in (0..packets).rev() {
            let piece = rest.take(room - header.len());
            let more = left > 0 && !message.divisible;
            self.emit(link, message.kind, message.word, more, [header, piece]);
            (header, rest) = (Span::EMPTY, rest.skip(piece.len()));
        }
        Sent::Done
    }

    pub fn close(&mut self, link: &mut Link, ending: Ending) {
        match (&self.stage, ending) {
            (Stage::Open, Ending::Drain) => {
                self.signal(link, kind::FINISH, &[]);
                self.stage = Stage::Draining;
            }
            (Stage::Draining, Ending::Drain) | (Stage::Dismissed, _) => {}
            (Stage::Greeted, _) => self.end(link, Stage::Dismissed),
            _ => self.end(link, Stage::Ended(Ok(()))),
        }
    }

    pub fn fail(&mut self, link: &mut Link, error: Error) {
        match self.stage {
            Stage::Open => self.end(link, Stage::Failed(error)),
            Stage::Draining => self.end(link, Stage::Ended(Ok(()))),
            Stage::Greeted => self.end(link, Stage::Dismissed),
            Stage::Calling { .. } | Stage::Introduced => {
                self.end(link, Stage::Ended(Err(error!(Unreachable, "{error}"))));
            }
            Stage::Failed(_) | Stage::Ended(_) | Stage::Dismissed => {}
        }
    }

    /// Fails with no word to the peer, who is not there to hear it.
    pub fn abandon(&mut self, link: &mut Link, error: Error) {
        self.remote = Token::NONE;
        self.fail(link, error);
    }

    fn end(&mut self, link: &mut Link, last: Stage) {
        if !self.is_over() && self.remote != Token::NONE {
            self.signal(link, kind::RESET, &[]);
        }
        self.stage = last;
    }

    /// Takes a packet that bears our token.
    #[inline(always)]
    pub fn receive(
        &mut self,
        link: &mut Link,
        own: &Identity,
        header: &Header,
        body: Span<'_>,
        sink: &mut dyn Sink,
    ) {
        let handled = match kind::is_ordered(header.kind) {
            true => self.receive_ordered(link, header, body, sink),
            false => self.receive_unordered(link, own, header, body, sink),
        };
        if let Err(breach) = handled {
            self.fail(link, breach.clone());
            if matches!(self.stage, Stage::Failed(_)) {
                self.stage = Stage::Ended(Err(breach));
            }
        }
    }

    #[inline(always)]
    fn receive_ordered(
        &mut self,
        link: &mut Link,
        header: &Header,
        body: Span<'_>,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        self.outbound.acknowledge(header.ack.get());
        if matches!(self.stage, Stage::Calling { .. } | Stage::Greeted) {
            bail!(Protocol, "the peer skipped the handshake");
        } else if !self.inbound.admit(header, body)? {
            return Ok(());
        }
        self.silent_sweeps = 0;
        if self.is_open()
            && header.kind < kind::CALL
            && header.more == 0
            && self.assembly.is_empty()
        {
            sink.message(self.conn(), header.kind, header.word.get(), body);
        } else {
            self.deliver(link, header, body, sink)?;
        }
        while let Some((header, body)) = self.inbound.next_early() {
            self.deliver(link, &header, body[..].into(), sink)?;
        }
        if self.inbound.owes_ack() && !self.is_over() {
            self.signal(link, kind::ACK, &[]);
        }
        Ok(())
    }

    #[inline(never)]
    fn deliver(
        &mut self,
        link: &mut Link,
        header: &Header,
        body: Span<'_>,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let conn = self.conn();
        match (&self.stage, header.kind) {
            (Stage::Open | Stage::Failed(_), ..kind::CALL) => {
                let deliver =
                    |body: Span<'_>| sink.message(conn, header.kind, header.word.get(), body);
                self.assembly.push(
                    body,
                    header.more != 0,
                    max_message(link.limits.packet),
                    deliver,
                )?;
            }
            (Stage::Introduced, kind::WELCOME) => {
                self.stage = Stage::Open;
                sink.connected(conn);
            }
            (Stage::Introduced, _) | (_, kind::WELCOME) => {
                bail!(Protocol, "the peer broke the order of the handshake")
            }
            (_, kind::FINISH) => self.fail(link, error!(Disconnected, "the peer has closed")),
            _ => {}
        }
        Ok(())
    }

    #[inline(never)]
    fn receive_unordered(
        &mut self,
        link: &mut Link,
        own: &Identity,
        header: &Header,
        body: Span<'_>,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let sender = Token(header.word.get());
        if let (&Stage::Calling { callee, pairing, process }, kind::GREETING) =
            (&self.stage, header.kind)
        {
            self.remote = sender;
            check_greeting(wire::read(body), callee)?;
            let (key, worker, pairing) = (callee.key.into(), own.worker.into(), pairing.into());
            let shown = Key { key, worker, pairing, host: own.host.into(), process };
            self.signal(link, kind::KEY, shown.as_bytes());
            (self.stage, self.silent_sweeps) = (Stage::Introduced, 0);
            return Ok(());
        } else if sender != self.remote || self.is_over() {
            // A call that was repeated has several answers, and only the first counts.
            return Ok(());
        }
        match (&self.stage, header.kind) {
            (Stage::Greeted, kind::KEY) => {
                let shown = wire::read::<Key>(body).filter(|shown| shown.key == own.key);
                let shown =
                    shown.ok_or_else(|| error!(Rejected, "the caller has the wrong key"))?;
                self.signal(link, kind::WELCOME, &[]);
                (self.stage, self.silent_sweeps) = (Stage::Open, 0);
                let caller = Caller { worker: shown.worker.get(), pairing: shown.pairing.get() };
                sink.accepted(self.conn(), caller);
            }
            (_, kind::RESET) => {
                let verb = if self.is_open() { "dropped" } else { "refused" };
                self.abandon(link, error!(Disconnected, "the peer has {verb} the connection"));
            }
            (Stage::Open | Stage::Draining | Stage::Introduced, kind::ACK | kind::PROBE) => {
                self.outbound.acknowledge(header.ack.get());
                // A peer whose packets were lost on the way is as good as dead.
                if self.inbound.has_reached(header.sequence.get()) {
                    self.silent_sweeps = 0;
                }
                if header.kind == kind::PROBE {
                    self.signal(link, kind::ACK, &[]);
                }
            }
            _ => bail!(Protocol, "the peer sent an unexpected packet of kind {}", header.kind),
        }
        Ok(())
    }

    /// Probes a silent peer, and gives up on one that stays so.
    pub fn sweep(&mut self, link: &mut Link, patience: Patience) {
        if self.silent_sweeps >= patience.sweeps / 2 && neighbours::is_stopped(self.process) {
            self.silent_sweeps = 0;
        }
        let silent = self.silent_sweeps;
        self.silent_sweeps = silent.saturating_add(1);
        if silent >= patience.sweeps || self.is_stranger() && silent >= Patience::STRANGER {
            let timeout = patience.timeout;
            let silence = error!(
                Disconnected,
                "the peer has been silent for {timeout:?} (FERRULE_KEEPALIVE_TIMEOUT)"
            );
            return self.fail(link, silence);
        } else if silent == 0 || !link.is_clear(self.peer) {
            return;
        }
        match self.stage {
            // A provider with connections of its own loses a call that crosses its hanging up.
            Stage::Calling { .. } if silent.is_power_of_two() => self.call(link),
            Stage::Open | Stage::Draining
                if silent.is_multiple_of(patience.sweeps / Patience::PROBES) =>
            {
                self.signal(link, kind::PROBE, &[]);
            }
            _ => {}
        }
    }
}

fn check_greeting(greeting: Option<Greeting>, callee: Identity) -> Result<()> {
    match greeting {
        None => bail!(Protocol, "the peer's greeting is cut short"),
        Some(Greeting { version, .. }) if version != WIRE_VERSION => {
            bail!(Protocol, "the peer speaks wire version {version}, and we {WIRE_VERSION}")
        }
        Some(Greeting { worker, .. }) if worker != callee.worker => {
            bail!(Unreachable, "another worker now has the peer's libfabric address")
        }
        Some(_) => Ok(()),
    }
}
