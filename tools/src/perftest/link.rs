//! The out-of-band link, on which the two sides agree on tests and learn of each other's failure.

use super::spec::Spec;
use anyhow::{Context, Result, anyhow, bail};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use std::io::{BufRead, BufReader, Read, Write};
use std::sync::{Arc, OnceLock};
use std::thread;

/// One line of JSON on the link.
#[derive(Serialize, Deserialize)]
pub enum Note {
    Run(Box<Spec>),
    /// A thread's address, and later its key.
    Card {
        thread: usize,
        bytes: Vec<u8>,
    },
    /// That thread has done its part, in so many iterations with the warm-up.
    Finished {
        thread: usize,
        iterations: u64,
    },
    Failed(String),
    Goodbye,
}

impl Note {
    /// The next test, or none at the end.
    pub fn order(&self) -> Option<Option<Spec>> {
        match self {
            Self::Run(spec) => Some(Some(Spec::clone(spec))),
            Self::Goodbye => Some(None),
            _ => None,
        }
    }

    pub fn finished(&self, wanted: usize) -> Option<u64> {
        match *self {
            Self::Finished { thread, iterations } if thread == wanted => Some(iterations),
            _ => None,
        }
    }
}

const LONGEST_NOTE: u64 = 1 << 20;

#[derive(Default)]
struct Inbox {
    notes: Mutex<Vec<Note>>,
    changed: Condvar,
    failure: OnceLock<String>,
}

impl Inbox {
    fn fill(&self, source: impl Read) -> Result<()> {
        let mut source = BufReader::new(source);
        loop {
            let mut line = String::new();
            if !matches!((&mut source).take(LONGEST_NOTE).read_line(&mut line), Ok(1..)) {
                bail!("the other side has gone");
            }
            let note = serde_json::from_str(&line).context("the other side sent nonsense")?;
            let last = matches!(note, Note::Goodbye);
            match note {
                Note::Failed(reason) => bail!("the other side failed: {reason}"),
                note => self.notes.lock().push(note),
            }
            self.changed.notify_all();
            if last {
                return Ok(());
            }
        }
    }

    fn fail(&self, reason: String) {
        let _held = self.notes.lock();
        self.failure.get_or_init(|| reason);
        self.changed.notify_all();
    }
}

/// All of a side's threads share it. A failure of any, or of the other side, stops them all.
pub struct Link {
    sink: Mutex<Box<dyn Write + Send>>,
    inbox: Arc<Inbox>,
}

impl Link {
    pub fn new(source: impl Read + Send + 'static, sink: impl Write + Send + 'static) -> Self {
        let inbox = Arc::new(Inbox::default());
        let filled = inbox.clone();
        thread::spawn(move || {
            filled.fill(source).map_err(|error| filled.fail(format!("{error:#}")))
        });
        Self { sink: Mutex::new(Box::new(sink)), inbox }
    }

    /// For a process that plays both sides.
    pub fn to_nobody() -> Self {
        Self { sink: Mutex::new(Box::new(std::io::sink())), inbox: Arc::default() }
    }

    /// Trades `bytes` for those of the same thread on the other side.
    pub fn swap(&self, own: usize, bytes: Vec<u8>) -> Result<Vec<u8>> {
        self.send(&Note::Card { thread: own, bytes });
        self.take(|note| match note {
            Note::Card { thread, bytes } if *thread == own => Some(bytes.clone()),
            _ => None,
        })
    }

    /// If the other side has gone, the next wait says so, with its reason if it gave one.
    pub fn send(&self, note: &Note) {
        let line = serde_json::to_string(note).expect("a note is plain data") + "\n";
        let _ = self.sink.lock().write_all(line.as_bytes());
    }

    /// Stops both sides, and returns the first failure, of which later ones are consequences.
    pub fn abort(&self, error: &anyhow::Error) -> anyhow::Error {
        self.inbox.fail(format!("{error:#}"));
        let first = self.inbox.failure.wait();
        self.send(&Note::Failed(first.clone()));
        anyhow!("{first}")
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.inbox.failure.get().map_or(Ok(()), |reason| Err(anyhow!("{reason}")))
    }

    /// Takes the first note that `wanted` makes something of, if one has come.
    pub fn try_take<T>(&self, wanted: impl Fn(&Note) -> Option<T>) -> Option<T> {
        remove(&mut self.inbox.notes.lock(), &wanted)
    }

    /// Sleeps until there is such a note.
    pub fn take<T>(&self, wanted: impl Fn(&Note) -> Option<T>) -> Result<T> {
        let mut notes = self.inbox.notes.lock();
        loop {
            if let Some(found) = remove(&mut notes, &wanted) {
                return Ok(found);
            }
            self.check()?;
            self.inbox.changed.wait(&mut notes);
        }
    }
}

fn remove<T>(notes: &mut Vec<Note>, wanted: impl Fn(&Note) -> Option<T>) -> Option<T> {
    let (index, found) = notes.iter().enumerate().find_map(|(n, note)| Some((n, wanted(note)?)))?;
    notes.remove(index);
    Some(found)
}
