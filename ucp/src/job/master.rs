//! A job without a launcher: rank 0 listens at `MASTER_ADDR` and `MASTER_PORT`.
//!
//! ```text
//! ferrule-job RANK SIZE CARD SECRET  ->
//!                                    <-  seated, unless it is refused
//! missing?                           ->  (only from a rank that gives up)
//!                                    <-  cards, and a line for each | missing RANK... | refused WHY
//! ```

use super::launcher::{Deadline, GRACE, Launcher, Seat, exceeds, number, required};
use super::lines::Lines;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;
use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind::{AddrNotAvailable, ConnectionAborted, WouldBlock};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::Duration;
use ucs::{ErrorKind, OsContext, Result, bail, error, log};

const GREETING: &str = "ferrule-job";
/// Rank 0 answers a greeting at once, so that its end can be told from its absence.
const SEATED: &str = "seated";
const RETRY: Duration = Duration::from_millis(50);
/// How many callers may be silent beyond the job's size. Then the oldest is dropped.
const MAX_STRANGERS: usize = 64;
/// How many missing ranks fit in a line.
const MAX_NAMED: usize = 4096;

pub struct Master {
    seat: Seat,
    host: String,
    port: u16,
    secret: String,
}

impl Master {
    pub fn from_env(secret: &str) -> Result<Self> {
        let seat = Seat::from_variables("RANK", "WORLD_SIZE")?;
        if ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"].iter().any(|size| exceeds(size, seat.size)) {
            log!(
                Warn,
                "the launcher started more ranks than WORLD_SIZE={}; unset RANK to join them all",
                seat.size
            );
        }
        let host = required("MASTER_ADDR")?.trim_matches(['[', ']']).to_owned();
        Ok(Self { seat, host, port: number("MASTER_PORT")?, secret: format!("{secret:?}") })
    }

    fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let found = (&*self.host, self.port).to_socket_addrs();
        Ok(found.context(format_args!("resolve MASTER_ADDR={}", self.host))?.collect())
    }

    /// A container's own name may be published only after it has started.
    fn await_name(&self, deadline: Deadline) -> Result<Vec<SocketAddr>> {
        let mut found = self.resolve().inspect_err(|why| log!(Warn, "{why}; trying again"));
        while let Err(why) = found {
            deadline
                .left()
                .ok_or_else(|| deadline.passed(format_args!("{why}; it did not appear")))?;
            std::thread::sleep(RETRY);
            found = self.resolve();
        }
        found
    }

    fn listen(&self, deadline: Deadline) -> Result<TcpListener> {
        let named = self.await_name(deadline)?;
        // Many hosts resolve their own name to loopback, where the others would not find them. And
        // of several addresses, each rank may reach another.
        let is_literal = self.host == "localhost" || self.host.parse::<IpAddr>().is_ok();
        let is_plain = is_literal || matches!(named[..], [one] if !one.ip().is_loopback());
        let listener = match is_plain.then(|| TcpListener::bind(&named[..])) {
            // An address that is not this host's may be translated to one that is.
            Some(bound) if !bound.as_ref().is_err_and(|why| why.kind() == AddrNotAvailable) => {
                bound
            }
            _ => ucs::wildcard::listen(self.port),
        };
        let listener = listener.context(format_args!("listen at MASTER_PORT={}", self.port))?;
        rustix::net::listen(&listener, i32::MAX).context("listen for the other ranks")?;
        listener.set_nonblocking(true).context("listen for the other ranks")?;
        Ok(listener)
    }

    /// Calls until rank 0 answers, and returns its first line if that comes in time. Its name too
    /// may appear only when it starts, and until then a port forwarder accepts and hangs up.
    fn dial(&self, card: &str, deadline: Deadline) -> Result<(Lines, Option<String>)> {
        let (mut cause, Seat { rank, size }) = (String::new(), self.seat);
        let greeting = format!("{GREETING} {rank} {size} {card} {}", self.secret);
        while let Some(left) = deadline.left() {
            for address in
                self.resolve().inspect_err(|why| cause = why.to_string()).into_iter().flatten()
            {
                match TcpStream::connect_timeout(&address, left.min(GRACE)) {
                    // A call to a free port of one's own host may be given that port, and answer itself.
                    // A reset frees the port at once, where a close would hold it for a minute.
                    Ok(stream) if stream.local_addr().ok() == Some(address) => {
                        let _ = sockopt::set_socket_linger(&stream, Some(Duration::ZERO));
                    }
                    Ok(stream) => {
                        let mut master = Lines::new(stream, "rank 0");
                        match master.write(&greeting, deadline).and_then(|()| master.read(deadline))
                        {
                            Err(why) if why.kind() != ErrorKind::Protocol => {
                                cause = why.to_string()
                            }
                            answer => return Ok((master, answer?)),
                        }
                    }
                    Err(why) => cause = format!("cannot reach {address}: {why}"),
                }
            }
            std::thread::sleep(RETRY);
        }
        bail!(TimedOut, "{}; {cause}", deadline.missed_by(&[0]))
    }

    fn attend(&self, card: &str, deadline: Deadline) -> Result<Vec<String>> {
        let ((mut master, first), size) = (self.dial(card, deadline)?, self.seat.size);
        let past_seating = |line: Option<String>, master: &mut Lines, deadline| match line {
            Some(line) if line == SEATED => master.read(deadline),
            line => Ok(line),
        };
        let mut verdict = past_seating(first, &mut master, deadline)?;
        if verdict.is_none() {
            let grace = Deadline::after(GRACE);
            master.write("missing?", grace)?;
            verdict = past_seating(master.read(grace)?, &mut master, grace)?;
        }
        let deadline = deadline.renewed();
        let silence =
            || deadline.passed(format_args!("rank 0 did not answer at port {}", self.port));
        let verdict = verdict.ok_or_else(silence)?;
        match verdict.split_once(' ').unwrap_or((&verdict, "")) {
            ("cards", _) => (0..size).map(|_| master.read(deadline)?.ok_or_else(silence)).collect(),
            ("missing", ranks) => {
                Err(deadline.missed_by(&Vec::from_iter(ranks.split(' ').flat_map(str::parse))))
            }
            ("refused", why) => bail!(Rejected, "rank 0 turned this process away: {why}"),
            _ => bail!(Protocol, "another program listens at MASTER_PORT={}", self.port),
        }
    }

    fn host(&self, card: &str, deadline: Deadline) -> Result<Vec<String>> {
        if self.seat.size == 1 {
            return Ok(vec![card.into()]);
        }
        let listener = self.listen(deadline)?;
        let (strangers, guests, departed) = Default::default();
        let mut lobby = Lobby { master: self, strangers, guests, departed };
        while lobby.guests.len() + 1 < self.seat.size {
            let Some(left) = deadline.left() else {
                let missing = lobby.missing();
                lobby.tell_all(&list_missing(&missing), Deadline::after(GRACE));
                return Err(deadline.missed_by(&missing));
            };
            lobby.serve(&listener, left)?;
        }
        drop(listener);
        let guests = lobby.guests.values().map(|(_, card)| card.clone());
        let cards = Vec::from_iter([card.to_owned()].into_iter().chain(guests));
        lobby.tell_all(&format!("cards\n{}", cards.join("\n")), deadline.renewed());
        Ok(cards)
    }
}

impl Launcher for Master {
    fn seat(&self) -> Seat {
        self.seat
    }

    fn exchange(&mut self, card: &str, deadline: Deadline) -> Result<Vec<String>> {
        if self.seat.rank == 0 { self.host(card, deadline) } else { self.attend(card, deadline) }
    }
}

/// Those who have called rank 0.
struct Lobby<'a> {
    master: &'a Master,
    strangers: Vec<Lines>,
    /// Each rank's connection and card.
    guests: BTreeMap<usize, (Lines, String)>,
    /// The ranks that came and gave up.
    departed: BTreeSet<usize>,
}

impl Lobby<'_> {
    /// Waits up to `timeout` for something to happen, and deals with it.
    fn serve(&mut self, listener: &TcpListener, timeout: Duration) -> Result<()> {
        let lines = self.guests.values().map(|(lines, _)| lines).chain(&self.strangers);
        let sockets = lines.map(Lines::as_fd).chain([listener.as_fd()]);
        let mut watched =
            Vec::from_iter(sockets.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        let _ = poll(&mut watched, Timespec::try_from(timeout).ok().as_ref());

        // A guest speaks again only to give up. Its rank is then free for a restarted process.
        let ranks = self.guests.keys().zip(&watched).filter(|(_, fd)| !fd.revents().is_empty());
        for rank in Vec::from_iter(ranks.map(|(&rank, _)| rank)) {
            let missing = list_missing(&self.missing());
            if let Some((mut lines, _)) = self.guests.remove(&rank) {
                self.departed.insert(rank);
                let _ = lines.try_read();
                let _ = lines.write(&missing, Deadline::after(GRACE));
            }
        }
        for mut lines in std::mem::take(&mut self.strangers) {
            match lines.try_read().map(|line| line.map(|line| self.check(&line))) {
                Ok(Some(Ok((rank, card)))) => {
                    let _ = lines.write(SEATED, Deadline::after(GRACE));
                    self.guests.insert(rank, (lines, card));
                }
                Ok(Some(Err(why))) => {
                    drop(lines.write(&format!("refused {why}"), Deadline::after(GRACE)))
                }
                Ok(None) => self.strangers.push(lines),
                Err(_) => {}
            }
        }
        match listener.accept() {
            Err(why) if matches!(why.kind(), WouldBlock | ConnectionAborted) => {}
            accepted => {
                self.strangers.push(Lines::new(accepted.context("accept a rank")?.0, "a rank"))
            }
        }
        if self.strangers.len() > self.master.seat.size + MAX_STRANGERS {
            self.strangers.remove(0);
        }
        Ok(())
    }

    /// The rank and the card of a caller that belongs here.
    fn check(&self, line: &str) -> Result<(usize, String)> {
        let own_size = self.master.seat.size;
        let [GREETING, rank, size, card, secret] = Vec::from_iter(line.splitn(5, ' '))[..] else {
            bail!(Rejected, "this port is for the ranks of a Ferrule job");
        };
        if secret != self.master.secret {
            bail!(Rejected, "FERRULE_LISTENER_SECRET differs");
        } else if size.parse() != Ok(own_size) {
            bail!(Rejected, "its WORLD_SIZE is {own_size}, not {size}");
        }
        let is_free =
            |rank: &usize| (1..own_size).contains(rank) && !self.guests.contains_key(rank);
        let free = rank.parse().ok().filter(is_free);
        Ok((free.ok_or_else(|| error!(Rejected, "RANK={rank} is taken"))?, card.into()))
    }

    /// Those who tired of waiting are blamed only if nobody else is absent.
    fn missing(&self) -> Vec<usize> {
        let absent = (1..self.master.seat.size).filter(|rank| !self.guests.contains_key(rank));
        let is_unseen = |rank: &usize| !self.departed.contains(rank);
        let all_came = !absent.clone().any(|rank| is_unseen(&rank));
        absent.filter(|rank| all_came || is_unseen(rank)).take(MAX_NAMED).collect()
    }

    /// A rank that has gone meanwhile is found out when it is first sent to.
    fn tell_all(&mut self, text: &str, deadline: Deadline) {
        for (lines, _) in self.guests.values_mut() {
            let _ = lines.write(text, deadline);
        }
    }
}

fn list_missing(ranks: &[usize]) -> String {
    ranks.iter().fold("missing".into(), |line, rank| format!("{line} {rank}"))
}
