//! The command line, which follows `ucx_perftest`'s.

use super::spec::{Layout, ReceiveMode, Test, ThreadMode, WaitMode};
use clap::{ValueEnum, value_parser};
use std::{net::IpAddr, path::PathBuf};
use ucs::settings::{Size, Time, Value, nearest};

const EXAMPLES: &str = "\
Examples:
  ferrule perftest                                 latency and bandwidth on this host, by size
  ferrule perftest -x tcp --plot tcp.svg           the same over TCP, drawn
  ferrule perftest --local -t ucp_put_bw -s 1m     one test on this host
  ferrule perftest --server                        on host A, and then on host B:
  ferrule perftest A -t tag_lat -s 4k --json
  ferrule perftest A -t batch_get --block-size 64k --batch-size 1024 -T 16 --verify
  mpirun -n 2 ferrule perftest -t tag_bw           under a launcher, no host is needed

With no host, any of -t, -b, -c, -p, -6 and --bind makes this a server, as with ucx_perftest.
The exit status is 0 on success, 1 if a test failed, and 2 if the request was not valid.";

/// Measure latency, bandwidth and message rate between two processes
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, args_override_self = true)]
pub struct Options {
    /// The server to test against
    #[arg(value_hint = clap::ValueHint::Hostname, group = "role")]
    pub host: Option<String>,
    /// Run both sides on this host, in two pinned processes
    #[arg(long, group = "role")]
    pub local: bool,
    /// Run both sides in this thread, on one worker
    #[arg(short, long, group = "role")]
    pub loopback: bool,
    /// Wait for one client, and run the tests that it asks for
    #[arg(long, group = "role")]
    pub server: bool,
    /// Be the other side of --local, whose link is standard input
    #[arg(long, hide = true, group = "role")]
    pub partner: bool,
    /// The server's port; 0 lets a server take any [default: 13337]
    #[arg(short, long)]
    pub port: Option<u16>,
    /// The address that a server listens on [default: all]
    #[arg(long, value_name = "ADDRESS")]
    pub bind: Option<IpAddr>,
    /// Reach the server by IPv6
    #[arg(short = '6', long)]
    pub ipv6: bool,
    /// How long a client keeps trying to reach its server
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = setting::<Time>)]
    pub connect_timeout: Time,
    /// With 0, do not take a launcher's two ranks for the two sides
    #[arg(short = 'P', value_name = "0|1", default_value_t = 1, value_parser = value_parser!(u8).range(..=1))]
    pub uses_launcher: u8,
    /// Pin the threads to these CPUs in turn; with --local, the two processes share them out
    #[arg(short, long, value_name = "LIST", value_delimiter = ',', value_parser = value_parser!(u16).range(..1024))]
    pub cpus: Vec<u16>,
    /// Run each line of FILE: a name, then test options. Several files multiply
    #[arg(short, long, value_name = "FILE")]
    pub batch: Vec<PathBuf>,

    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub flags: Flags,
}

impl Options {
    /// Whether they are those of a `ucx_perftest` server, given that they name no host.
    pub fn suggest_server(&self) -> bool {
        let listens = self.port.is_some() || self.bind.is_some() || self.ipv6;
        listens || self.flags.test.is_some() || !self.batch.is_empty() || !self.cpus.is_empty()
    }
}

/// How the results are shown.
#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// Print CSV, starting with ucx_perftest's columns
    #[arg(short = 'v', long)]
    pub csv: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "csv")]
    pub json: bool,
    /// Also draw latency and bandwidth against size, as SVG
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,
    /// Show no progress, even on a terminal
    #[arg(short, long = "final")]
    pub final_only: bool,
    /// Separate thousands in the table
    #[arg(short = 'N', long)]
    pub numeric: bool,
    /// The percentile to show in place of the median
    #[arg(short = 'R', long, value_name = "RANK", default_value_t = 50.0, value_parser = rank)]
    pub percentile: f64,
}

/// What describes a test, on the command line or on a line of a batch file.
#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Test")]
pub struct Flags {
    /// The test [default: tag, over a sweep of sizes]
    #[arg(short, long, value_parser = TestParser)]
    pub test: Option<Test>,
    /// The message size, such as 4k; or the sizes of its parts, such as 16,48,8k [default: 8]
    #[arg(short, long, visible_alias = "block-size", value_parser = sizes, overrides_with = "sweep")]
    pub size: Option<Sizes>,
    /// Repeat the test at each size, such as --sweep=8,1k,1m [default: 8 B to 4 MiB]
    #[arg(long, value_name = "SIZES", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = SWEEP, value_parser = sizes)]
    pub sweep: Option<Sizes>,
    /// Iterations per thread [default: as many as fit --duration]
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..))]
    pub iterations: Option<u64>,
    /// How long to measure [default: 1s; in a sweep, 200ms]
    #[arg(long, value_name = "TIME", value_parser = setting::<Time>, overrides_with = "iterations")]
    pub duration: Option<Time>,
    /// Iterations before measuring [default: about 20 ms of them]
    #[arg(short, long, value_name = "COUNT")]
    pub warmup: Option<u64>,
    /// Operations in flight in a bandwidth test [default: 64, or as many as fit 4 MiB]
    #[arg(short = 'O', long, value_name = "COUNT")]
    pub outstanding: Option<usize>,
    /// Blocks in each batch of batch_put and batch_get [default: 128]
    #[arg(long, value_name = "COUNT", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..))]
    pub batch_size: Option<usize>,
    /// Refuse a test whose blocks do not fit this much memory [default: what they need]
    #[arg(long, value_name = "SIZE", value_parser = setting::<Size>)]
    pub buffer_size: Option<Size>,
    /// Check every byte that arrives, which slows the test
    #[arg(long)]
    pub verify: bool,
    /// Threads on each side [default: 1]
    #[arg(short = 'T', long, value_name = "COUNT", value_parser = value_parser!(u16).range(1..=super::spec::MAX_THREADS as i64))]
    pub threads: Option<u16>,
    /// The workers' thread mode [default: single]
    #[arg(short = 'M', long, value_name = "MODE", ignore_case = true)]
    pub thread_mode: Option<ThreadMode>,
    /// The sender's layout and then the receiver's: contig or iov [default: contig,contig]
    #[arg(short = 'D', long, value_name = "LAYOUT[,LAYOUT]", value_parser = layouts)]
    pub layout: Option<[Layout; 2]>,
    /// Receive tags with a wildcard
    #[arg(short = 'C', long)]
    pub wildcard: bool,
    /// Probe before each tag receive, so that every message is unexpected
    #[arg(short = 'U', long)]
    pub unexpected: bool,
    /// How streams are received [default: recv]
    #[arg(short, long, value_name = "MODE", ignore_case = true)]
    pub receive_mode: Option<ReceiveMode>,
    /// How to wait [default: poll]
    #[arg(short = 'E', long, value_name = "MODE", ignore_case = true)]
    pub wait_mode: Option<WaitMode>,
    /// The size of an active message's header, beside its payload [default: 0]
    #[arg(short = 'H', long, value_name = "SIZE", value_parser = setting::<Size>)]
    pub header_size: Option<Size>,
    /// The target of a one-sided test does not call progress
    #[arg(short = 'o', long)]
    pub passive_target: bool,
    /// The transports of both sides, as in UCX_TLS
    #[arg(short = 'x', long, value_name = "NAMES")]
    pub transport: Option<String>,
    /// The network devices of both sides, as in UCX_NET_DEVICES
    #[arg(short, long, value_name = "NAMES")]
    pub device: Option<String>,
    /// It is here to be refused with a remedy.
    #[arg(short = 'S', hide = true)]
    pub synchronous: bool,

    #[command(flatten)]
    _accepted: Accepted,
}

/// `ucx_perftest`'s flags that change nothing here. Wake-up and error handling are always on.
#[derive(clap::Args, Clone)]
struct Accepted {
    #[arg(short = 'm', hide = true, value_parser = ["host"], value_delimiter = ',')]
    memory_types: Vec<String>,
    #[arg(short = 'i', hide = true)]
    iov_stride: Option<usize>,
    #[arg(short = 'I', hide = true)]
    wake_up: bool,
    #[arg(short = 'e', hide = true)]
    error_handling: bool,
    #[arg(short = 'B', hide = true)]
    nonblocking_registration: bool,
    #[arg(short = 'z', hide = true)]
    memory_handle: bool,
    #[arg(short = 'W', hide = true)]
    uct_window: Option<usize>,
    #[arg(short = 'A', hide = true, value_parser = ["thread", "thread_spinlock", "thread_mutex", "signal"])]
    uct_async_mode: Option<String>,
    #[arg(short = 'q', hide = true)]
    quiet: bool,
}

pub const SWEEP: &str = "8,64,256,1k,4k,16k,64k,256k,1m,4m";

/// One value to clap, so that a later list replaces an earlier one.
#[derive(Clone)]
pub struct Sizes(pub Vec<usize>);

impl Flags {
    /// These flags, with `base`'s where they are silent.
    pub fn over(&self, base: &Self) -> Self {
        let mut merged = self.clone();
        macro_rules! inherit {
            (values: $($value:ident),+; switches: $($switch:ident),+) => {
                $(merged.$value = merged.$value.or_else(|| base.$value.clone());)+
                $(merged.$switch |= base.$switch;)+
            };
        }
        inherit!(
            values: test, warmup, outstanding, batch_size, buffer_size, threads, thread_mode, layout,
                receive_mode, wait_mode, header_size, transport, device;
            switches: verify, wildcard, unexpected, passive_target, synchronous
        );
        if self.size.is_none() && self.sweep.is_none() {
            (merged.size, merged.sweep) = (base.size.clone(), base.sweep.clone());
        }
        if self.iterations.is_none() && self.duration.is_none() {
            (merged.iterations, merged.duration) = (base.iterations, base.duration);
        }
        merged
    }
}

fn setting<T: Value>(text: &str) -> Result<T, String> {
    T::parse(text.trim()).map_err(|expected| format!("expected {expected}"))
}

pub fn sizes(text: &str) -> Result<Sizes, String> {
    text.split(',').map(|item| Ok(setting::<Size>(item)?.0)).collect::<Result<_, _>>().map(Sizes)
}

fn rank(text: &str) -> Result<f64, &'static str> {
    let rank = text.parse().ok().filter(|rank| (0.0..=100.0).contains(rank));
    rank.ok_or("expected a number from 0 to 100")
}

fn layouts(text: &str) -> Result<[Layout; 2], &'static str> {
    let (sender, receiver) = text.split_once(',').unwrap_or((text, "contig"));
    match [sender, receiver].map(|name| Layout::from_str(name.trim(), true)) {
        [Ok(sender), Ok(receiver)] => Ok([sender, receiver]),
        _ => Err("expected contig or iov, or two of those with a comma between"),
    }
}

/// Lists the tests for `--help` and the shells, and points from UCT's tests to their like.
#[derive(Clone)]
struct TestParser;

impl clap::builder::TypedValueParser for TestParser {
    type Value = Test;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &std::ffi::OsStr,
    ) -> Result<Test, clap::Error> {
        let parse = |text: &str| {
            Test::from_str(text, true).map_err(|_| {
                let names: Vec<String> =
                    Test::value_variants().iter().map(Test::to_string).collect();
                let hint = match Test::from_str(&format!("ucp_{text}"), true) {
                    Ok(like) => format!("that is a test of UCT, and UCP's is '{like}'"),
                    Err(_) => {
                        format!("did you mean '{}'?", nearest(text, names.iter().map(|n| &**n)))
                    }
                };
                format!("{hint}\nThe tests are {}", names.join(", "))
            })
        };
        parse.parse_ref(command, argument, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = clap::builder::PossibleValue>>> {
        Some(Box::new(Test::value_variants().iter().filter_map(Test::to_possible_value)))
    }
}
