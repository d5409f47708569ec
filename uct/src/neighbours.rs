//! For networks that have no hanging up: sees at once when a peer on this host exits, and knows
//! when it is only stopped. Other peers are judged by their silence alone.

use crate::Services;
use foldhash::HashMap;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::collections::hash_map::Entry;
use ucs::poller::{Interest, Poller};
use ucs::{Result, bail, fork::Fd};

/// A process id, and the namespace in which it has a meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pub id: u32,
    pub namespace: u32,
}

impl Process {
    pub const LEN: usize = 7;

    pub fn encode(self) -> [u8; Self::LEN] {
        let ([a, b, c, _], [d, e, f, g]) = (self.id.to_le_bytes(), self.namespace.to_le_bytes());
        [a, b, c, d, e, f, g]
    }

    /// Zeros stand for none.
    pub fn decode([a, b, c, namespace @ ..]: [u8; Self::LEN]) -> Option<Self> {
        let id = u32::from_le_bytes([a, b, c, 0]);
        (id != 0).then(|| Self { id, namespace: u32::from_le_bytes(namespace) })
    }
}

/// Whether a signal or a debugger has stopped the process that is watched under `id`.
///
/// Merely being alive is no excuse for silence: its worker may have ended, and its last word
/// been lost. Ask well before giving up, so that one which has just gone on has time to answer.
#[cold]
pub fn is_stopped(id: u32) -> bool {
    let status = (id != 0).then(|| std::fs::read(format!("/proc/{id}/stat")).ok()).flatten();
    // The state follows the name, which may hold anything.
    let fields = status.as_ref().and_then(|status| status.rsplit(|&byte| byte == b')').next());
    matches!(fields, Some([b' ', b'T' | b't', ..]))
}

pub struct Neighbours {
    pub own: Option<Process>,
    host: u64,
    exits: Poller,
    /// With the number of connections to each.
    watched: HashMap<u32, (Fd, usize)>,
}

impl Neighbours {
    pub fn new(services: &Services) -> Result<Self> {
        let namespace = rustix::fs::stat("/proc/self/ns/pid").map(|stat| stat.st_ino as u32);
        let own = namespace.ok().map(|namespace| Process { id: std::process::id(), namespace });
        let exits = Poller::new()?;
        services.control.add(&exits, 0, Interest::IN)?;
        Ok(Self { own, host: services.identity.host, exits, watched: HashMap::default() })
    }

    /// The id under which the process is now watched, or zero if it cannot be.
    pub fn watch(&mut self, host: u64, process: Option<Process>) -> Result<u32> {
        let (Some(own), Some(Process { id, namespace })) = (self.own, process) else {
            return Ok(0);
        };
        if host != self.host || host == 0 || namespace != own.namespace || id == own.id {
            return Ok(0);
        }
        match self.watched.entry(id) {
            Entry::Occupied(mut entry) => entry.get_mut().1 += 1,
            Entry::Vacant(entry) => {
                let Some(pid) = Pid::from_raw(id as i32) else { return Ok(0) };
                match Fd::try_open(|| pidfd_open(pid, PidfdFlags::empty())) {
                    Ok(exit) if self.exits.add(&exit, id.into(), Interest::IN).is_ok() => {
                        entry.insert((exit, 1));
                    }
                    Err(Errno::SRCH) => bail!(Unreachable, "process {id} has exited"),
                    _ => return Ok(0),
                }
            }
        }
        Ok(id)
    }

    pub fn unwatch(&mut self, id: u32) {
        if let Entry::Occupied(mut entry) = self.watched.entry(id) {
            entry.get_mut().1 -= 1;
            if entry.get().1 == 0 {
                entry.remove();
            }
        }
    }

    /// Each is named until it is unwatched.
    pub fn exited(&self) -> Vec<u32> {
        match self.watched.is_empty() {
            true => Vec::new(),
            false => self.exits.ready::<16>().map(|id| id as u32).collect(),
        }
    }
}
