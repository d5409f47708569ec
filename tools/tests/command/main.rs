//! The `ferrule` command, as a user runs it.

mod info;
mod measuring;
mod meeting;
mod output;
mod refusals;
mod run;

use ferrule_test::{Finished, Process};
use serde_json::Value;
use std::process::Command;

/// The command with these words, on loopback and with none of the user's settings.
fn ferrule(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrule"));
    command.env_clear().env("UCX_NET_DEVICES", "lo").args(words.split_whitespace());
    command
}

/// What a run with `--json` printed.
#[track_caller]
fn rows(finished: Finished) -> Vec<Value> {
    serde_json::from_str(&finished.succeeded().stdout).unwrap()
}

#[track_caller]
fn measure(options: &str) -> Vec<Value> {
    rows(Process::spawn(&mut ferrule(&format!("perftest --json {options}"))).wait())
}

/// Checks the exit status, and that standard error has each of `phrases`.
#[track_caller]
fn assert_fails(process: Process, status: i32, phrases: &[&str]) {
    let finished = process.wait();
    assert_eq!(finished.status.code(), Some(status), "{finished}");
    for phrase in phrases {
        assert!(finished.stderr.contains(phrase), "no {phrase:?} in {finished}");
    }
}
