//! The PMI-1 wire protocol on `PMI_FD`, as Flux's RFC 13 specifies it.
//!
//! Requests and replies go in lock-step, so the descriptor has one owner: whoever takes it first.

use super::launcher::{Deadline, GRACE, Launcher, Seat, number};
use super::lines::Lines;
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use ucs::fork::PerProcess;
use ucs::{OsContext, Result, bail, error};

pub struct Pmi {
    server: Lines,
    seat: Seat,
    /// The job's key-value space.
    space: String,
    longest_key: usize,
    longest_value: usize,
}

/// `PMI_FD`, if it was inherited and is not yet taken. Where the variable outlived its descriptor,
/// the number may be that of one of our own, but those are all closed on exec.
fn inherited() -> Option<BorrowedFd<'static>> {
    let raw = number::<RawFd>("PMI_FD").ok().filter(|&raw| raw >= 0)?;
    // SAFETY: a wrong number only fails these queries, and nothing closes the right one.
    let descriptor = unsafe { BorrowedFd::borrow_raw(raw) };
    let is_socket = rustix::net::sockopt::socket_type(descriptor).is_ok();
    (is_socket && fcntl_getfd(descriptor) == Ok(FdFlags::empty())).then_some(descriptor)
}

impl Pmi {
    pub fn is_offered() -> bool {
        inherited().is_some()
    }

    pub fn from_env(deadline: Deadline) -> Result<Self> {
        let seat = Seat::from_variables("PMI_RANK", "PMI_SIZE")?;
        Self::start(Self::take_descriptor()?, seat, deadline)
    }

    fn take_descriptor() -> Result<OwnedFd> {
        static TAKING: PerProcess<()> = PerProcess::new();
        let _alone = TAKING.lock();
        let Some(descriptor) = inherited() else {
            bail!(InUse, "PMI_FD was not handed down, or this process has joined its job already");
        };
        fcntl_setfd(descriptor, FdFlags::CLOEXEC).context("take PMI_FD")?;
        descriptor.try_clone_to_owned().context("take PMI_FD")
    }

    fn start(socket: OwnedFd, seat: Seat, deadline: Deadline) -> Result<Self> {
        let server = Lines::new(socket, "the launcher");
        let mut pmi = Self { server, seat, space: String::new(), longest_key: 0, longest_value: 0 };
        pmi.call("init pmi_version=1 pmi_subversion=1", "response_to_init", deadline)?;
        let maxes = pmi.call("get_maxes", "maxes", deadline)?;
        // The limits count a terminating zero.
        let limit = |name| {
            let limit = maxes.require(name)?.parse::<usize>().ok().filter(|&limit| limit > 1);
            limit.map(|limit| limit - 1).ok_or_else(|| maxes.unexpected())
        };
        (pmi.longest_key, pmi.longest_value) = (limit("keylen_max")?, limit("vallen_max")?);
        pmi.space = pmi.call("get_my_kvsname", "my_kvsname", deadline)?.require("kvsname")?.into();
        Ok(pmi)
    }

    /// Sends a request, and returns whatever comes back in time.
    fn ask(&mut self, request: &str, deadline: Deadline) -> Result<Option<Reply>> {
        self.server.write(&format!("cmd={request}"), deadline)?;
        Ok(self.server.read(deadline)?.map(Reply))
    }

    /// Sends a request that must succeed, with a reply of the kind `expected`.
    fn call(&mut self, request: &str, expected: &str, deadline: Deadline) -> Result<Reply> {
        let reply = self.ask(request, deadline)?;
        reply.ok_or_else(|| deadline.passed("the launcher did not answer"))?.check(expected)
    }

    fn key(&self, rank: usize, piece: usize) -> Result<String> {
        let key = format!("fr{rank:x}.{piece:x}");
        if key.len() > self.longest_key {
            bail!(LimitExceeded, "the launcher's keys hold only {} bytes", self.longest_key);
        }
        Ok(key)
    }

    fn service(&self, rank: usize) -> String {
        format!("service=ferrule.{}.{rank}", self.space)
    }

    /// Values stay hidden until the barrier ends, but published names do not. Asking while in the
    /// barrier breaks the lock-step, so it is done only for a job that has failed.
    fn find_missing(&mut self) -> Option<Vec<usize>> {
        let (deadline, mut missing) = (Deadline::after(GRACE), Vec::new());
        for rank in 0..self.seat.size {
            let reply =
                self.ask(&format!("lookup_name {}", self.service(rank)), deadline).ok()??;
            if reply.field("cmd") != Some("lookup_result") {
                return None;
            } else if reply.field("port") != Some("joined") {
                missing.push(rank);
            }
        }
        // A launcher that keeps no names does not know of us either.
        (!missing.contains(&self.seat.rank)).then_some(missing)
    }
}

impl Launcher for Pmi {
    fn seat(&self) -> Seat {
        self.seat
    }

    fn exchange(&mut self, card: &str, deadline: Deadline) -> Result<Vec<String>> {
        let (space, Seat { rank, size }) = (self.space.clone(), self.seat);
        let pieces = Vec::from_iter(card.as_bytes().chunks(self.longest_value));
        for (index, piece) in pieces.iter().enumerate() {
            let (key, value) = (self.key(rank, index)?, String::from_utf8_lossy(piece));
            self.call(
                &format!("put kvsname={space} key={key} value={value}"),
                "put_result",
                deadline,
            )?;
        }
        // Only for `find_missing`, so a refusal does no harm.
        self.ask(&format!("publish_name {} port=joined", self.service(rank)), deadline)?
            .ok_or_else(|| deadline.passed("the launcher did not answer"))?;
        match self.ask("barrier_in", deadline)? {
            Some(reply) => reply.check("barrier_out")?,
            None => return Err(deadline.missed_by(&self.find_missing().unwrap_or_default())),
        };
        let deadline = deadline.renewed();
        let mut get = |rank, index| {
            let request = format!("get kvsname={space} key={}", self.key(rank, index)?);
            Ok(self.call(&request, "get_result", deadline)?.require("value")?.to_owned())
        };
        (0..size).map(|rank| (0..pieces.len()).map(|index| get(rank, index)).collect()).collect()
    }

    fn leave(&mut self) {
        let _ = self.ask("finalize", Deadline::after(GRACE));
    }
}

/// A line of `name=value` words, in any order.
struct Reply(String);

impl Reply {
    fn field(&self, name: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    fn require(&self, name: &str) -> Result<&str> {
        self.field(name).ok_or_else(|| self.unexpected())
    }

    /// Success may leave `rc` out.
    fn check(self, expected: &str) -> Result<Self> {
        let succeeded = self.field("rc").is_none_or(|code| code.parse() == Ok(0));
        if succeeded && self.field("cmd") == Some(expected) {
            Ok(self)
        } else {
            Err(self.unexpected())
        }
    }

    fn unexpected(&self) -> ucs::Error {
        error!(Protocol, "cannot join the job: the launcher answered '{}'", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashMap;
    use std::io::{BufRead, BufReader, Write};
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    /// Exchanges `card` through a one-rank server that has short values and no names, and that
    /// passes each reply through `style`.
    fn exchange(card: &str, style: fn(String) -> String) -> Result<Vec<String>> {
        let (client, server) = UnixStream::pair().unwrap();
        std::thread::spawn(move || {
            let mut values = HashMap::new();
            for request in BufReader::new(&server).lines().map_while(Result::ok).map(Reply) {
                let field = |name| request.field(name).unwrap().to_owned();
                let reply = match &*field("cmd") {
                    "init" => "cmd=response_to_init".into(),
                    "get_maxes" => "cmd=maxes kvsname_max=8 keylen_max=8 vallen_max=5".into(),
                    "get_my_kvsname" => "cmd=my_kvsname kvsname=job".into(),
                    "put" if field("key").len() < 8 && field("value").len() < 5 => {
                        assert_eq!(values.insert(field("key"), field("value")), None);
                        "cmd=put_result".into()
                    }
                    "barrier_in" => "cmd=barrier_out".into(),
                    "get" => format!("cmd=get_result value={}", values[&field("key")]),
                    "publish_name" => "cmd=publish_result rc=-1 msg=not implemented".into(),
                    _ => "cmd=put_result rc=-1".into(),
                };
                let _ = writeln!(&server, "{}", style(reply));
            }
        });
        let deadline = Deadline::after(Duration::from_secs(60));
        Pmi::start(client.into(), Seat { rank: 0, size: 1 }, deadline)?.exchange(card, deadline)
    }

    #[test]
    fn a_long_value_is_split_and_every_style_of_reply_is_read() {
        let styles: [fn(String) -> String; 3] = [
            |bare| bare,
            |bare| format!("{bare} rc=0 msg=success"),
            |bare| format!(" rc=+0 \t values=other  {bare} \r"),
        ];
        for style in styles {
            assert_eq!(exchange("0123456789", style).unwrap(), ["0123456789"]);
        }
    }

    #[test]
    fn refusals_and_odd_limits_are_errors() {
        let failure = |style| exchange("0123", style).unwrap_err().to_string();
        assert!(failure(|bare| bare.replace("_out", "_out rc=-1 msg=dead")).contains("msg=dead"));
        assert!(failure(|bare| bare.replace("get_result", "maxes")).contains("cmd=maxes"));
        assert!(failure(|bare| bare.replace("vallen_max=5", "vallen_max=1")).contains("max=1"));
        assert!(failure(|bare| bare.replace("keylen_max=8", "keylen_max=3")).contains("2 bytes"));
    }
}
