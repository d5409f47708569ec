//! Standard output, whose reader may stop early.

use anyhow::{Context, Result, bail};
use std::fmt;
use std::io::{self, ErrorKind, Write};

/// The reader has had enough, as `head` does. It ends the command, but is no failure.
#[derive(Debug)]
pub struct Closed;

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

pub fn print(text: impl AsRef<[u8]>) -> Result<()> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => bail!(Closed),
        written => written.context("cannot write to standard output"),
    }
}
