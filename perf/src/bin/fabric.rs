//! Ferrule's tagged ping-pong over a libfabric provider, beside `fi_pingpong` on the bare provider.

use anyhow::{Context, Result, ensure};
use clap::Parser;
use ferrule_perf::{median, pin, two_cpus};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

/// A size, how many round trips make a run, whether Ferrule has a wait object, and the least ratio
/// that meets the target. `fi_pingpong` never has one, so the second row shows the provider's price.
const ROWS: [(usize, u32, &str, Option<f64>); 4] = [
    (8, 20_000, "n", Some(1.0 / 1.1)),
    (8, 20_000, "y", None),
    (1 << 20, 500, "n", Some(1.0)),
    (1 << 20, 500, "y", Some(1.0)),
];
/// `fi_pingpong`'s port, as `/proc/net/tcp` shows it while it listens.
const LISTENING: &str = ":B9E8 00000000:0000 0A";

/// Compare Ferrule over libfabric with fi_pingpong, on loopback in a network namespace
#[derive(Parser)]
struct Options {
    /// The libfabric provider
    #[arg(long, default_value = "tcp")]
    provider: String,
    /// How many times the two take turns
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    #[arg(long, hide = true)]
    isolated: bool,
    /// Be one end of a run: its size and its round trips
    #[arg(long, hide = true, num_args = 2)]
    play: Option<Vec<usize>>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(&[size, trips]) = options.play.as_deref() {
        return play(size, trips);
    } else if !options.isolated {
        let inside = r#"PATH=$PATH:/usr/sbin ip link set lo up && exec "$@" --isolated"#;
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "--map-root-user", "sh", "-c", inside, "sh"]);
        let failure = unshare.arg(env::current_exe()?).args(env::args_os().skip(1)).exec();
        return Err(failure).context("cannot start unshare");
    }
    println!("   bytes  wait object       Ferrule   fi_pingpong   ratio  target");
    for (size, trips, waits, target) in ROWS {
        let run =
            Run { provider: &options.provider, size: size.to_string(), trips: trips.to_string() };
        let rounds = (0..options.rounds).map(|_| Ok((run.ferrule(waits)?, run.fi_pingpong()?)));
        let rounds = rounds.collect::<Result<Vec<_>>>()?;
        let median = |figure: fn(&(f64, f64)) -> f64| median(rounds.iter().map(figure));
        let (ours, theirs) = (median(|round| round.0), median(|round| round.1));
        let ratio = median(|(ours, theirs)| theirs / ours);
        let verdict = match target {
            Some(target) if ratio < target => format!("{target:>8.2}  missed"),
            Some(target) => format!("{target:>8.2}"),
            None => String::new(),
        };
        println!("{size:>8}{waits:>13}{ours:>11.2} µs{theirs:>11.2} µs{ratio:>8.2}{verdict}");
    }
    Ok(())
}

/// Like `fi_pingpong`, this polls, and counts the time to connect. Rank 0 prints the time one way.
fn play(size: usize, trips: usize) -> Result<()> {
    let job = ucp::Job::join()?;
    let (worker, peer) = (job.worker(), job.endpoint(1 - job.rank()));
    let (mut outgoing, mut incoming) = (vec![1u8; size], vec![2u8; size]);
    job.barrier()?;
    let start = Instant::now();
    for turn in job.rank()..job.rank() + 2 * trips {
        if turn.is_multiple_of(2) {
            outgoing = poll(worker, peer.start_send(0, outgoing))?;
        } else {
            (_, incoming) = poll(worker, worker.start_recv(0, incoming))?;
        }
    }
    let one_way = start.elapsed() / (2 * trips) as u32;
    ensure!(peer.transport() == Some("efa") && incoming == outgoing, "efa did not carry it");
    println!("{}", one_way.as_secs_f64() * 1e6);
    Ok(job.barrier()?)
}

fn poll<T>(worker: &ucp::Worker, request: ucp::Request<T, Vec<u8>>) -> Result<T> {
    while !request.is_complete() {
        worker.progress();
    }
    Ok(request.wait().map_err(ucp::Error::from)?)
}

/// Each method returns the microseconds that a message takes one way.
struct Run<'a> {
    provider: &'a str,
    size: String,
    trips: String,
}

impl Run<'_> {
    fn ferrule(&self, waits: &str) -> Result<f64> {
        let start = |rank: usize| {
            let mut end = Command::new("timeout");
            end.arg("60").arg(env::current_exe()?).args(["--play", &self.size, &self.trips]);
            end.envs([("UCX_TLS", "efa"), ("FERRULE_EFA_PROVIDER", self.provider)]);
            end.env("FERRULE_EFA_WAIT_OBJECT", waits);
            end.envs([("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", "29500")]);
            start_on(rank, end.env("RANK", rank.to_string()))
        };
        Ok(output([start(0)?, start(1)?])?.trim().parse()?)
    }

    fn fi_pingpong(&self) -> Result<f64> {
        let start = |cpu, server: Option<&str>| {
            let mut end = Command::new("timeout");
            end.args(["60", "fi_pingpong", "-e", "rdm", "-p", self.provider]);
            start_on(cpu, end.args(["-S", &self.size, "-I", &self.trips]).args(server))
        };
        let mut server = start(1, None)?;
        while !fs::read_to_string("/proc/net/tcp")?.contains(LISTENING) {
            ensure!(server.try_wait()?.is_none(), "fi_pingpong ended; install libfabric-bin");
            std::thread::sleep(Duration::from_millis(5));
        }
        let table = output([start(0, Some("127.0.0.1"))?, server])?;
        Ok(table
            .split_whitespace()
            .nth_back(1)
            .context("fi_pingpong printed no figure")?
            .parse()?)
    }
}

fn start_on(cpu: usize, command: &mut Command) -> Result<Child> {
    let cpu = two_cpus()?[cpu];
    let start = || pin(cpu).and_then(|()| Ok(command.stdout(Stdio::piped()).spawn()?));
    std::thread::scope(|scope| scope.spawn(start).join().expect("starting does not panic"))
}

/// What the first of the two printed.
fn output(ends: [Child; 2]) -> Result<String> {
    let [first, second] = ends.map(Child::wait_with_output);
    let (first, second) = (first?, second?);
    ensure!(first.status.success() && second.status.success(), "a run failed");
    Ok(String::from_utf8(first.stdout)?)
}
