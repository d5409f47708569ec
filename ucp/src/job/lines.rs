//! Lines of text over a socket, with deadlines and without SIGPIPE.

use super::launcher::Deadline;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use ucs::poller::wait_for;
use ucs::{OsContext, Result, bail};

const LONGEST: usize = 64 << 10;

pub struct Lines {
    socket: OwnedFd,
    /// Who is at the other end, for errors.
    peer: &'static str,
    unread: Vec<u8>,
}

impl Lines {
    pub fn new(socket: impl Into<OwnedFd>, peer: &'static str) -> Self {
        Self { socket: socket.into(), peer, unread: Vec::new() }
    }

    /// Sends `text` and a newline.
    pub fn write(&mut self, text: &str, deadline: Deadline) -> Result<()> {
        let line = format!("{text}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            match send(&self.socket, rest, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN | Errno::INTR) if self.wait(PollFlags::OUT, deadline) => {}
                Err(Errno::AGAIN | Errno::INTR) => {
                    return Err(deadline.passed(format_args!("{} did not listen", self.peer)));
                }
                sent => rest = &rest[sent.context(format_args!("write to {}", self.peer))?..],
            }
        }
        Ok(())
    }

    /// The next line, or `None` once the deadline has passed.
    pub fn read(&mut self, deadline: Deadline) -> Result<Option<String>> {
        loop {
            let line = self.try_read()?;
            if line.is_some() || !self.wait(PollFlags::IN, deadline) {
                return Ok(line);
            }
        }
    }

    /// The next line, if all of it has arrived.
    pub fn try_read(&mut self) -> Result<Option<String>> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line = String::from_utf8_lossy(&self.unread[..end]).trim().to_owned();
                self.unread.drain(..=end);
                return Ok(Some(line));
            } else if self.unread.len() > LONGEST {
                bail!(Protocol, "{} sent a line of more than {LONGEST} bytes", self.peer);
            }
            let mut bytes = [0; 4096];
            match recv(&self.socket, &mut bytes, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Ok((0, _)) => bail!(Disconnected, "{} has hung up", self.peer),
                got => {
                    let (len, _) = got.context(format_args!("read from {}", self.peer))?;
                    self.unread.extend(&bytes[..len]);
                }
            }
        }
    }

    /// Says whether there was any time left to wait.
    fn wait(&self, events: PollFlags, deadline: Deadline) -> bool {
        deadline.left().map(|left| wait_for(&self.socket, events, Some(left))).is_some()
    }
}

impl AsFd for Lines {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
