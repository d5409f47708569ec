//! What the workers have been asked to do, and what may therefore come of it.

use crate::{Address, Error, ErrorKind, Memory};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

/// The most bytes in one operation.
pub const MAX_LEN: usize = 600_000;

/// Bytes that depend on `seed` and on their offset.
pub fn pattern(seed: u64, offset: usize, len: usize) -> &'static [u8] {
    const PERIOD: usize = 65_521;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut period = vec![0; PERIOD];
        fastrand::Rng::with_seed(1).fill(&mut period);
        period.repeat(MAX_LEN / PERIOD + 2)
    });
    &NOISE[(fastrand::Rng::with_seed(seed).usize(..PERIOD) + offset) % PERIOD..][..len]
}

/// One direction of a pair of endpoints: the `nth` that `from` created to `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Path {
    pub from: u64,
    pub to: u64,
    pub nth: u64,
}

impl Path {
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }

    pub fn seed(self) -> u64 {
        self.from ^ self.to.rotate_left(7) ^ self.nth
    }
}

/// A tagged or an active message.
#[derive(Debug)]
pub struct Message {
    pub path: Path,
    pub len: usize,
    pub is_active: bool,
    /// How its send has ended.
    pub sent: Option<Result<(), ErrorKind>>,
    /// The receive that took it: when it was posted, and its mask.
    pub taken: Option<(u64, u64)>,
}

#[derive(Debug, Default)]
pub struct Stream {
    pub written: usize,
    pub read: usize,
    /// Whether its writer has closed.
    pub is_closed: bool,
    /// Whether its reader has stopped.
    pub is_broken: bool,
}

/// Memory of the path's target that only the path accesses.
pub struct Window {
    /// `None` once unmapped.
    pub memory: Option<Memory>,
    pub expected: Vec<u8>,
}

#[derive(Default)]
pub struct Model {
    /// Every worker that there has been.
    pub addresses: Vec<Address>,
    pub killed: BTreeSet<u64>,
    /// Those that were killed, or have exited.
    pub gone: BTreeSet<u64>,
    /// Pairs whose link was cut, or one of whose endpoints was aborted.
    disturbed: BTreeSet<(u64, u64)>,
    /// By tag, which rises in the order of sending.
    pub messages: BTreeMap<u64, Message>,
    pub streams: BTreeMap<Path, Stream>,
    pub windows: BTreeMap<Path, Window>,
    /// Whether an access to a region that has been unmapped may fail its whole endpoint.
    pub is_refusal_fatal: bool,
    clock: u64,
}

impl Model {
    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn disturb(&mut self, one: u64, other: u64) {
        self.disturbed.extend([(one, other), (other, one)]);
    }

    pub fn unmap(&mut self, path: Path) {
        self.windows.get_mut(&path).unwrap().memory = None;
        if self.is_refusal_fatal {
            self.disturb(path.from, path.to);
        }
    }

    /// One whose send has completed, and that must arrive but has not.
    pub fn missed_message(&self) -> Option<&Message> {
        let is_missed = |it: &Message| it.sent == Some(Ok(())) && it.taken.is_none();
        self.messages.values().find(|message| is_missed(message) && self.delivers(message.path))
    }

    /// Whether a send that has completed must arrive.
    fn delivers(&self, Path { from, to, .. }: Path) -> bool {
        !self.disturbed.contains(&(from, to))
            && !self.killed.contains(&from)
            && !self.gone.contains(&to)
    }

    /// Whether nothing has happened that could fail an operation.
    pub fn is_sound(&self, path: Path) -> bool {
        self.delivers(path) && !self.gone.contains(&path.from)
    }

    /// Whether a read of the stream must end by itself.
    pub fn has_ended(&self, path: Path) -> bool {
        self.streams[&path].is_closed || self.gone.contains(&path.from)
    }

    #[track_caller]
    pub fn check_failure(&self, path: Path, error: &Error) {
        let is_unmapped = self.windows.get(&path).is_some_and(|window| window.memory.is_none());
        let is_stale = is_unmapped && error.kind() == ErrorKind::InvalidKey;
        assert!(is_stale || !self.is_sound(path), "{error:?} on {path:x?}");
        assert_ne!(error.kind(), ErrorKind::Protocol);
    }

    /// For an operation that involves any peer of `worker`.
    #[track_caller]
    pub fn check_any_failure(&self, worker: u64, error: &Error) {
        let is_disturbed = self.disturbed.iter().any(|&(one, _)| one == worker);
        let is_stale = error.kind() == ErrorKind::InvalidKey;
        assert!(is_stale || is_disturbed || !self.gone.is_empty(), "{error:?} at {worker:x}");
    }

    /// Notes that `worker` has got `bytes`, which is all of a message unless there was no `room`.
    pub fn check_arrival(&self, worker: u64, tag: u64, bytes: &[u8], room: usize) {
        let message = &self.messages[&tag];
        assert_eq!((message.path.to, bytes.len()), (worker, message.len.min(room)), "{message:x?}");
        assert!(bytes == pattern(tag, 0, bytes.len()), "wrong bytes in {message:x?}");
    }

    pub fn take(&mut self, tag: u64, receive: (u64, u64)) {
        let message = self.messages.get_mut(&tag).unwrap();
        assert!(message.taken.replace(receive).is_none(), "{message:x?} has arrived twice");
    }

    /// What must hold once everything has settled.
    pub fn audit(&self) {
        assert!(self.missed_message().is_none(), "lost {:x?}", self.missed_message());
        for (&tag, message) in &self.messages {
            let Some((posted, mask)) = message.taken else { continue };
            if message.sent == Some(Err(ErrorKind::Cancelled)) {
                let Path { from, to, .. } = message.path;
                assert!(self.disturbed.contains(&(from, to)), "cancelled {message:x?}");
            }
            for (other, earlier) in self.messages.range(..tag) {
                let competes = (earlier.path, earlier.is_active)
                    == (message.path, message.is_active)
                    && (other ^ tag) & mask == 0;
                let is_overtaken = competes && earlier.taken.is_some_and(|(then, _)| then > posted);
                assert!(!is_overtaken, "{message:x?} has overtaken {earlier:x?}");
            }
        }
        for (&path, stream) in self.streams.iter().filter(|(_, stream)| !stream.is_broken) {
            let is_whole = stream.read == stream.written;
            assert!(is_whole || !self.is_sound(path), "{stream:?} on {path:x?}");
        }
        for (&path, window) in self.windows.iter().filter(|(path, _)| self.is_sound(**path)) {
            let agrees = |memory: &Memory| memory.to_vec() == window.expected;
            assert!(window.memory.iter().all(agrees), "wrong bytes in the window of {path:x?}");
        }
    }
}
