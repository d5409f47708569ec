//! The ferrule command: perftest, info and run.

#![forbid(unsafe_code)]

mod run;

use clap::{CommandFactory, Parser, Subcommand};
use std::{io, process::ExitCode};

/// Fast messaging and remote memory access between processes
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Options),
    /// Print the script that lets a shell complete this command
    #[command(after_help = "Example:\n  source <(ferrule completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    match Arguments::parse().command {
        Command::Run(options) => run::run(&options),
        Command::Completions { shell } => {
            clap_complete::generate(shell, &mut Arguments::command(), "ferrule", &mut io::stdout());
            ExitCode::SUCCESS
        }
    }
}
