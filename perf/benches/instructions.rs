//! Instructions for each short operation, counted by callgrind, so a busy machine does not show.
//!
//! It runs itself under valgrind for each half of each operation, and keeps the profiles.

mod pair;

use anyhow::{Context, Result, ensure};
use pair::{Halves, OPERATIONS, Operation, Pair};
use std::{env, hint::black_box, process::Command};

/// Enough to lap the ring and to return credit, whose cost is shared out.
const ROUNDS: u32 = 20_000;
const PROFILES: &str = env!("CARGO_TARGET_TMPDIR");

#[derive(PartialEq)]
enum Counting {
    Nothing,
    Origin,
    Target,
}

/// Callgrind counts only inside this.
#[inline(never)]
fn counted<T>(work: impl FnOnce() -> T) -> T {
    black_box(work())
}

impl Halves for Counting {
    fn origin<T>(&self, work: impl FnOnce() -> T) -> T {
        if *self == Self::Origin { counted(work) } else { work() }
    }

    fn target<T>(&self, work: impl FnOnce() -> T) -> T {
        if *self == Self::Target { counted(work) } else { work() }
    }
}

fn repeat(operation: Operation, half: Counting) -> Result<()> {
    let mut pair = Pair::new()?;
    for counting in [Counting::Nothing, half] {
        (0..ROUNDS).try_for_each(|_| pair.run(operation, &counting))?;
    }
    Ok(())
}

fn count(name: &str, half: &str) -> Result<f64> {
    let profile =
        format!("{PROFILES}/callgrind.{}.{half}", name.replace(',', "").replace(' ', "-"));
    let mut valgrind = Command::new("valgrind");
    valgrind.args([
        "--tool=callgrind",
        "--fair-sched=yes",
        "--toggle-collect=instructions::counted*",
    ]);
    valgrind.arg(format!("--callgrind-out-file={profile}")).arg(env::current_exe()?);
    let output = valgrind.args([half, name]).output().context("cannot start valgrind")?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{name} failed under valgrind:\n{log}");
    let total = log.lines().find_map(|line| line.split_once("Collected :")?.1.trim().parse().ok());
    let total: f64 = total.with_context(|| format!("callgrind gave no total:\n{log}"))?;
    ensure!(total > 0.0 || half == "target", "callgrind did not see `counted`");
    Ok(total / f64::from(ROUNDS))
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    if let [half, wanted] = &arguments[..]
        && let Some(&(_, operation)) = OPERATIONS.iter().find(|(name, _)| name == wanted)
    {
        return repeat(
            operation,
            if half == "origin" { Counting::Origin } else { Counting::Target },
        );
    }
    println!("{:<28}{:>8}{:>8}", "8 bytes over shared memory", "origin", "target");
    for (name, _) in OPERATIONS {
        println!("{name:<28}{:>8.0}{:>8.0}", count(name, "origin")?, count(name, "target")?);
    }
    println!("Instructions for each operation. For callgrind_annotate: {PROFILES}/callgrind.*");
    Ok(())
}
