//! One ping-pong task over Ferrule's streams, and over tokio's own sockets.

use anyhow::Result;
use clap::Parser;
use ferrule_perf::{median, pin, two_cpus};
use std::time::{Duration, Instant};
use std::{net, os::unix, thread};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use ucp::{Context, Multi, Settings, Stream};

const RUN: Duration = Duration::from_millis(100);

/// Time 8 bytes one way between two single-threaded tokio runtimes, each on a CPU of its own
#[derive(Parser)]
struct Options {
    /// How many times the contenders take turns
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

type Contender = (&'static str, fn() -> Result<f64>);

const CONTENDERS: [Contender; 4] = [
    ("Ferrule, shm", || ferrule("shm")),
    ("tokio's UnixStream", unix_socket),
    ("Ferrule, tcp", || ferrule("tcp")),
    ("tokio's TcpStream", tcp_socket),
];

fn main() -> Result<()> {
    let mut times = CONTENDERS.map(|_| Vec::new());
    for _ in 0..Options::parse().rounds {
        for ((_, run), times) in CONTENDERS.iter().zip(&mut times) {
            times.push(run()?);
        }
    }
    for ((name, _), times) in CONTENDERS.iter().zip(times) {
        println!("{name:<20}{:>8.2} µs", median(times));
    }
    Ok(())
}

fn ferrule(transport: &str) -> Result<f64> {
    let mut settings = Settings::from_env()?;
    settings.set("TLS", transport)?.set("NET_DEVICES", "lo")?;
    let context = Context::with_settings(&settings)?;
    let (one, other) = (context.shared_worker()?, context.shared_worker()?);
    let ends = [one.connect(other.address())?, other.connect(one.address())?];
    ends[0].establish()?;
    play(ends, |end| -> Result<Stream<Multi>> {
        end.worker().attach_to_tokio()?;
        Ok(end.into_stream())
    })
}

fn unix_socket() -> Result<f64> {
    play(unix::net::UnixStream::pair()?.into(), |end| {
        end.set_nonblocking(true)?;
        Ok(UnixStream::from_std(end)?)
    })
}

fn tcp_socket() -> Result<f64> {
    let listener = net::TcpListener::bind("127.0.0.1:0")?;
    play([net::TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0], |end| {
        end.set_nonblocking(true)?;
        end.set_nodelay(true)?;
        Ok(TcpStream::from_std(end)?)
    })
}

/// Gives each end a runtime, where `adopt` makes a stream of it. Returns the microseconds one way.
fn play<End: Send, S: AsyncRead + AsyncWrite + Unpin>(
    [leader, follower]: [End; 2],
    adopt: fn(End) -> Result<S>,
) -> Result<f64> {
    let cpus = two_cpus()?;
    let side = |index: usize, end| {
        pin(cpus[index])?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        runtime.block_on(async { rally(adopt(end)?, index == 0).await })
    };
    thread::scope(|threads| {
        let follower = threads.spawn(|| side(1, follower));
        let leader = threads.spawn(|| side(0, leader));
        let [leader, follower] = [leader, follower].map(|it| it.join().expect("no side panics"));
        follower.and(leader)
    })
}

/// The leader sends a count, and zero when time is up. The follower echoes.
async fn rally(mut stream: impl AsyncRead + AsyncWrite + Unpin, leads: bool) -> Result<f64> {
    let start = Instant::now();
    for trips in 1u64.. {
        let ball = if leads {
            let is_over = trips.is_multiple_of(64) && start.elapsed() > RUN;
            stream.write_u64(if is_over { 0 } else { trips }).await?;
            stream.flush().await?;
            stream.read_u64().await?
        } else {
            let ball = stream.read_u64().await?;
            stream.write_u64(ball).await?;
            stream.flush().await?;
            ball
        };
        if ball == 0 {
            return Ok(start.elapsed().as_secs_f64() * 1e6 / (2 * trips) as f64);
        }
    }
    unreachable!("time is up long before the count is")
}
