//! The caller's side: racing the places where a peer might be.

use super::socket::{self, Incoming, Place};
use super::wire::{self, Greeting, Hello, WELCOME_BODY, Welcome};
use crate::Caller;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::poller::{Interest, Poller};
use ucs::{Error, ErrorKind, Result, bail, error, fork::Fd};
use zerocopy::IntoBytes;

/// The head start of each place over the next.
const STAGGER: Duration = Duration::from_millis(80);
/// A listener whose queue overflows may lose a connection that is up at our end. Then we hear
/// nothing, until we give the kernel something to send again.
const UNGREETED: Duration = Duration::from_secs(1);
const FULL_QUEUE_PAUSE: Duration = Duration::from_millis(5);
/// A crowded listener drops its oldest unproven callers, so a hang-up is worth another try. So is
/// a hello that the kernel had no memory for.
const REDIALS: u8 = 3;
/// How often to wait for room to pass descriptors. The pauses double up to 640 ms, and last 6 s in all.
const PAUSES: u8 = 16;

/// Whom to call, and what to say.
pub struct Call {
    /// Where the listener may be, likeliest first.
    pub places: Vec<Place>,
    /// The IP address and port to call from, if not any.
    pub from: Option<SocketAddr>,
    /// The worker that it must name.
    pub worker: u64,
    /// The key that it will want.
    pub key: u64,
    /// Who we are.
    pub caller: Caller,
    /// For the listener's application.
    pub client_id: u64,
    /// A descriptor to pass along, over a Unix socket.
    pub file: Option<Arc<Fd>>,
}

/// A call that was admitted.
pub struct Answer {
    /// The connection.
    pub socket: Fd,
    /// What the listener said.
    pub body: [u8; WELCOME_BODY],
    /// What it passed along.
    pub files: Vec<Fd>,
}

struct Attempt {
    place: Place,
    socket: Fd,
    incoming: Incoming,
    /// How much of the hello has gone ahead of the greeting.
    spoken: usize,
}

impl Attempt {
    /// Whether it goes over a network, and has yet to send anything.
    fn is_mute(&self) -> bool {
        self.spoken == 0 && !matches!(self.place, Place::Local(_))
    }

    fn speak_up(&mut self) {
        // A send would take the error of a call that has just failed.
        let may_speak = self.is_mute() && socket::peer_address(&self.socket).is_some();
        if may_speak && socket::send(&self.socket, wire::preamble()).is_ok() {
            self.spoken = wire::preamble().len();
        }
    }
}

pub(super) struct Dial {
    call: Call,
    untried: VecDeque<Place>,
    attempts: Vec<Attempt>,
    /// The right worker has greeted the one attempt that is left.
    greeted: bool,
    redials: u8,
    pauses: u8,
    failures: Vec<(Place, Error)>,
    /// When the next place joins the race, or silent ones are spoken to.
    pub next_start: Option<Instant>,
}

impl Dial {
    pub fn new(mut call: Call) -> Self {
        let untried = std::mem::take(&mut call.places).into();
        let (attempts, failures) = Default::default();
        Self {
            call,
            untried,
            attempts,
            greeted: false,
            redials: 0,
            pauses: 0,
            failures,
            next_start: None,
        }
    }

    /// Starts the attempts that are due. Fails once every place has.
    pub fn start_due(&mut self, now: Instant, poller: &Poller, token: u64) -> Result<()> {
        while !self.greeted && self.next_start.is_none_or(|start| start <= now) {
            let has_waited = self.next_start.take().is_some();
            let Some(place) = self.untried.pop_front() else {
                if has_waited {
                    self.attempts.iter_mut().for_each(Attempt::speak_up);
                }
                self.next_start =
                    self.attempts.iter().any(Attempt::is_mute).then(|| now + UNGREETED);
                break;
            };
            let watch = |socket| poller.add(&socket, token, Interest::IN).map(|()| socket);
            match place.connect(self.call.from).and_then(|socket| socket.map(watch).transpose()) {
                Ok(Some(socket)) => {
                    self.attempts.push(Attempt {
                        place,
                        socket,
                        incoming: Incoming::default(),
                        spoken: 0,
                    });
                    self.next_start = (!self.untried.is_empty()).then(|| now + STAGGER);
                }
                Ok(None) => {
                    self.untried.push_front(place);
                    self.next_start = Some(now + FULL_QUEUE_PAUSE);
                }
                Err(error) => self.failures.push((place, error)),
            }
        }
        if self.attempts.is_empty() && self.untried.is_empty() {
            return Err(self.verdict());
        }
        Ok(())
    }

    pub fn calling_address(&self) -> Option<SocketAddr> {
        self.attempts.iter().find_map(|attempt| socket::local_address(&attempt.socket))
    }

    /// Reads what has come on any attempt.
    pub fn read(&mut self) -> Option<Answer> {
        let mut index = 0;
        while index < self.attempts.len() {
            let step = match self.greeted {
                false => self.read_greeting(index).map(|()| None),
                true => self.read_welcome(),
            };
            match step {
                Ok(Some(answer)) => return Some(answer),
                Ok(None) => index += 1,
                Err(error) => self.abandon(index, error),
            }
        }
        None
    }

    fn read_greeting(&mut self, index: usize) -> Result<()> {
        let Attempt { socket, incoming, spoken, .. } = &mut self.attempts[index];
        let greeting = incoming.read::<Greeting>(socket)?;
        wire::check_preamble(&incoming.bytes)?;
        let Some(greeting) = greeting else { return Ok(()) };
        if greeting.worker != self.call.worker {
            bail!(Unreachable, "another worker listens there");
        }
        socket::check_user(socket)?;
        let hello = Hello::new(self.call.key, self.call.caller, self.call.client_id);
        let file = self.call.file.as_ref().map(|file| file.as_fd());
        if !socket::pass(socket, &hello.as_bytes()[*spoken..], file.as_slice())? {
            return self.pause(index);
        }
        *incoming = Incoming::default();
        self.attempts = vec![self.attempts.swap_remove(index)];
        self.untried.clear();
        (self.greeted, self.next_start) = (true, None);
        Ok(())
    }

    fn read_welcome(&mut self) -> Result<Option<Answer>> {
        let Attempt { socket, incoming, .. } = &mut self.attempts[0];
        let Some(Welcome { verdict, body }) = incoming.read(socket)? else { return Ok(None) };
        match verdict {
            Welcome::ADMITTED => {
                let Attempt { socket, incoming, .. } = self.attempts.remove(0);
                Ok(Some(Answer { socket, body, files: incoming.files }))
            }
            Welcome::CROWDED => self.pause(0).map(|()| None),
            Welcome::WRONG_KEY => bail!(Rejected, "the key or the listener's secret is wrong"),
            _ => bail!(Rejected, "the listener turned the connection down"),
        }
    }

    /// Calls again later, when the descriptors that are on their way have been read.
    fn pause(&mut self, index: usize) -> Result<()> {
        if self.pauses == PAUSES {
            bail!(LimitExceeded, "this user is passing too many descriptors; raise `ulimit -n`");
        }
        self.untried.push_front(self.attempts.remove(index).place);
        let pause = FULL_QUEUE_PAUSE * (1 << self.pauses.min(7));
        (self.greeted, self.next_start) = (false, Some(Instant::now() + pause));
        self.pauses += 1;
        Ok(())
    }

    fn abandon(&mut self, index: usize, error: Error) {
        let Attempt { place, .. } = self.attempts.remove(index);
        let may_pass = matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::OutOfMemory);
        if may_pass && self.redials < REDIALS {
            self.redials += 1;
            self.untried.push_back(place);
        } else {
            self.failures.push((place, error));
        }
        (self.greeted, self.next_start) = (false, None);
    }

    pub fn describe(&self) -> String {
        let state = if self.greeted { "has not accepted yet" } else { "is silent" };
        let silent = self.attempts.iter().map(|it| format!("{} {state}", it.place));
        let failed = self.failures.iter().map(|(at, why)| format!("{at}: {why}"));
        Vec::from_iter(silent.chain(failed)).join(", ")
    }

    fn verdict(&self) -> Error {
        let kinds = self.failures.iter().map(|(_, error)| error.kind());
        let telling = |kind: &_| matches!(kind, ErrorKind::Rejected | ErrorKind::LimitExceeded);
        let reasons = self.describe();
        match kinds.into_iter().find(telling) {
            _ if reasons.is_empty() => {
                error!(Unreachable, "the peer has no address that we can use")
            }
            kind => Error::new(kind.unwrap_or(ErrorKind::Unreachable), reasons),
        }
    }
}
