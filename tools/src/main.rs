//! The ferrule command: perftest, info and run.

#![forbid(unsafe_code)]

mod info;
mod perftest;
mod plot;
mod run;
mod stdout;

use clap::{CommandFactory, Parser, Subcommand};
use std::process::ExitCode;

#[cfg(feature = "hwloc")]
ucs::bind_hwloc_late!();
#[cfg(feature = "verbs")]
uct::bind_verbs_late!();

/// Fast messaging and remote memory access between processes
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Perftest(Box<perftest::Options>),
    Info(info::Options),
    Run(run::Options),
    /// Print the script that lets a shell complete this command
    #[command(after_help = "Example:\n  source <(ferrule completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

/// An error, and the exit status that tells a script whose it is.
struct Failure {
    error: anyhow::Error,
    status: u8,
}

impl Failure {
    /// What was asked for cannot be done. The status is that of a bad flag.
    fn invalid(error: impl Into<anyhow::Error>) -> Self {
        Self { error: error.into(), status: 2 }
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self { error: error.into(), status: 1 }
    }
}

fn completions(shell: clap_complete::Shell) -> Result<ExitCode, Failure> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "ferrule", &mut script);
    stdout::print(script)?;
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Perftest(options) => perftest::run(&options),
        Command::Info(options) => info::run(&options),
        Command::Run(options) => Ok(run::run(&options)),
        Command::Completions { shell } => completions(shell),
    };
    outcome.unwrap_or_else(|failure| {
        if failure.error.is::<stdout::Closed>() {
            return ExitCode::SUCCESS;
        }
        ucs::log::print_line(format_args!("{:#}", failure.error));
        ExitCode::from(failure.status)
    })
}
