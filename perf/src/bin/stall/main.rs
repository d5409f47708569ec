//! The stall: an application thread and the async thread share a core under a storm of connections.

mod model;

use anyhow::Result;
use clap::Parser;
use model::{Lock, SetUp};
use std::time::{Duration, Instant};

/// Times endpoint creation while the async thread, on the same CPU, accepts connections.
#[derive(Parser)]
struct Options {
    /// How long each row runs
    #[arg(long, default_value_t = 1)]
    seconds: u64,
    /// The CPU time that the model spends on each incoming connection, in microseconds
    #[arg(long, default_value_t = 200)]
    set_up: u64,
}

/// The application's work between endpoints. It leaves a few dozen creations in a time slice,
/// so that a stall at the start of each slice shows in the 99th percentile.
const WORK: Duration = Duration::from_micros(100);
const MEDIAN_TARGET: Duration = Duration::from_micros(5);
const P99_TARGET: Duration = Duration::from_millis(1);

fn compute(length: Duration) {
    let start = Instant::now();
    while start.elapsed() < length {}
}

/// How long each creation took, shortest first, and how many connections came in meanwhile.
struct Outcome {
    times: Vec<Duration>,
    accepted: usize,
}

fn time_creations(
    length: Duration,
    mut create: impl FnMut() -> Result<()>,
) -> Result<Vec<Duration>> {
    let (begun, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || begun.elapsed() < length {
        compute(WORK);
        let start = Instant::now();
        create()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times)
}

fn print(name: &str, Outcome { times, accepted }: Outcome, judged: bool) {
    let [median, p99, longest] = [50, 99, 100].map(|rank| times[(times.len() - 1) * rank / 100]);
    let missed = judged && (median >= MEDIAN_TARGET || p99 >= P99_TARGET);
    let (created, verdict) = (times.len(), if missed { "  missed" } else { "" });
    println!(
        "{name:<42}{median:>10.1?}{p99:>10.1?}{longest:>10.1?}{created:>9}{accepted:>10}{verdict}"
    );
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (length, cost) =
        (Duration::from_secs(options.seconds), Duration::from_micros(options.set_up));
    let [shared_cpu, storm_cpu] = ferrule_perf::two_cpus()?;
    ferrule_perf::pin(shared_cpu)?;
    println!("Targets for Ferrule: a median under {MEDIAN_TARGET:?}, a p99 under {P99_TARGET:?}\n");
    println!("{:<42}    median       p99   longest  created  accepted", "creating an endpoint");
    for (place, locked) in [("under", true), ("outside", false)] {
        for lock in Lock::each() {
            let (name, judged) = (lock.name(), matches!(lock, Lock::Adaptive(_)));
            let outcome = model::run(lock, SetUp { cost, locked }, storm_cpu, length)?;
            print(&format!("{name}, set-up {place} it"), outcome, judged);
        }
    }
    Ok(())
}
