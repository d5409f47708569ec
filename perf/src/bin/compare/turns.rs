//! A run that stays alive, and measures once each time that its turn comes.
//!
//! Under emulation a library takes seconds to start, and the machine changes speed meanwhile. Runs
//! that take turns are measured a fraction of a second apart.

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

/// Where its memory lies affects a run for all its life, so each serves only this many rounds.
pub const ROUNDS_A_RUN: usize = 5;

pub struct Waiting {
    child: Child,
    cue: ChildStdin,
    figures: BufReader<ChildStdout>,
}

impl Waiting {
    /// Starts `ucp_bench`, and lets it warm up.
    pub fn start(mut command: Command) -> Result<Self> {
        command.arg("-T").stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut child = command.spawn().context("cannot start ucp_bench")?;
        let pipes = child.stdin.take().zip(child.stdout.take().map(BufReader::new));
        let (cue, figures) = pipes.context("ucp_bench has no pipes")?;
        let mut run = Self { child, cue, figures };
        run.listen().map(|_| run)
    }

    pub fn take_turn(&mut self) -> Result<String> {
        self.signal(Signal::CONT)?;
        self.cue.write_all(&[0; 2])?;
        self.listen()
    }

    /// Reads a line, and then stops the run, lest its library's threads disturb the next.
    fn listen(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.figures.read_line(&mut line)? > 0, "ucp_bench has failed");
        self.signal(Signal::STOP).map(|()| line)
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process_group(Pid::from_child(&self.child), signal)?)
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let _ = self.signal(Signal::KILL);
        let _ = self.child.wait();
    }
}
