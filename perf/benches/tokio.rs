//! An 8-byte ping-pong between two tokio runtimes: Ferrule beside tokio's own sockets.

use anyhow::{Result, anyhow};
use ferrule_perf::{pin, two_cpus};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{net, thread};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use ucp::{Context, Endpoint, Serialized, Settings};

/// The contenders take turns, so that a change in the machine's load meets them all.
const TURNS: usize = 7;
const WARM_UP: usize = 500;
const ROUND_TRIPS: usize = 3000;

/// One side's end, on the way to its thread.
enum End {
    Tags(Serialized),
    Stream(Serialized),
    Unix(UnixStream),
    Tcp(net::TcpStream),
}

type Connect = fn() -> Result<[End; 2]>;

const CONTENDERS: [(&str, Connect); 8] = [
    ("Ferrule tags, shm", || Ok(ferrule("shm", 0)?.map(End::Tags))),
    ("Ferrule stream, shm", || Ok(ferrule("shm", 0)?.map(End::Stream))),
    ("  beside an idle one", || Ok(ferrule("shm", 1)?.map(End::Stream))),
    ("  beside 256 idle ones", || Ok(ferrule("shm", 256)?.map(End::Stream))),
    ("tokio UnixStream", || Ok(<[_; 2]>::from(UnixStream::pair()?).map(End::Unix))),
    ("Ferrule tags, tcp", || Ok(ferrule("tcp", 0)?.map(End::Tags))),
    ("Ferrule stream, tcp", || Ok(ferrule("tcp", 0)?.map(End::Stream))),
    ("tokio TcpStream", || Ok(tcp()?.map(End::Tcp))),
];

fn ferrule(transport: &str, idle: usize) -> Result<[Serialized; 2]> {
    let mut settings = Settings::from_env()?;
    let context =
        Context::with_settings(settings.set("TLS", transport)?.set("NET_DEVICES", "lo")?)?;
    let (one, other) = (context.worker()?, context.worker()?);
    let ends = |_| Ok((one.connect(other.address())?, other.connect(one.address())?));
    let (there, back): (Vec<_>, Vec<_>) = (0..=idle).map(ends).collect::<Result<_>>()?;
    let pack = |worker, ends| Serialized::new(worker, ends).map_err(|_| anyhow!("it is shared"));
    Ok([pack(one, there)?, pack(other, back)?])
}

fn tcp() -> Result<[net::TcpStream; 2]> {
    let listener = net::TcpListener::bind((net::Ipv4Addr::LOCALHOST, 0))?;
    Ok([net::TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0])
}

/// Returns the first endpoint. Each other one gets a task that waits to read its stream.
fn attach(packed: Serialized) -> Result<Endpoint> {
    let (worker, mut endpoints) = packed.into_parts();
    worker.attach_to_tokio()?;
    for idle in endpoints.split_off(1) {
        tokio::task::spawn_local(async { idle.into_stream().read_u8().await });
    }
    Ok(endpoints.remove(0))
}

/// How 8 bytes are sent and received. The buffer is passed along, as Ferrule's tags need.
trait Channel {
    async fn send(&mut self, bytes: Vec<u8>) -> Result<Vec<u8>>;
    async fn receive(&mut self, bytes: Vec<u8>) -> Result<Vec<u8>>;
}

impl Channel for Endpoint {
    async fn send(&mut self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        Ok(self.start_send(1, bytes).await?)
    }

    async fn receive(&mut self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        Ok(self.worker().start_recv(1, bytes).await?.1)
    }
}

struct Bytes<S>(S);

impl<S: AsyncRead + AsyncWrite + Unpin> Channel for Bytes<S> {
    async fn send(&mut self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        self.0.write_all(&bytes).await?;
        self.0.flush().await?;
        Ok(bytes)
    }

    async fn receive(&mut self, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        self.0.read_exact(&mut bytes).await?;
        Ok(bytes)
    }
}

/// Returns the time of each round trip.
async fn rally(mut channel: impl Channel, serves: bool) -> Result<Vec<Duration>> {
    let (mut ball, mut times) = (vec![0; 8], Vec::with_capacity(WARM_UP + ROUND_TRIPS));
    for round in 0..WARM_UP + ROUND_TRIPS {
        if serves {
            ball.copy_from_slice(&(round as u64).to_le_bytes());
            let start = Instant::now();
            ball = channel.send(ball).await?;
            ball.fill(0xff);
            ball = channel.receive(ball).await?;
            times.push(start.elapsed());
        } else {
            ball = channel.receive(ball).await?;
            ball = channel.send(ball).await?;
        }
        assert_eq!(ball, (round as u64).to_le_bytes());
    }
    Ok(times.into_iter().skip(WARM_UP).collect())
}

fn play(end: End, cpu: usize, serves: bool) -> Result<Vec<Duration>> {
    pin(cpu)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        match end {
            End::Tags(packed) => rally(attach(packed)?, serves).await,
            End::Stream(packed) => rally(Bytes(attach(packed)?.into_stream()), serves).await,
            End::Unix(socket) => {
                socket.set_nonblocking(true)?;
                rally(Bytes(tokio::net::UnixStream::from_std(socket)?), serves).await
            }
            End::Tcp(socket) => {
                socket.set_nonblocking(true)?;
                socket.set_nodelay(true)?;
                rally(Bytes(tokio::net::TcpStream::from_std(socket)?), serves).await
            }
        }
    })
}

fn turn(connect: Connect, cpus: [usize; 2]) -> Result<Vec<Duration>> {
    let [near, far] = connect()?;
    let sides = [(near, cpus[0], true), (far, cpus[1], false)];
    let [near, far] = sides.map(|(end, cpu, serves)| thread::spawn(move || play(end, cpu, serves)));
    far.join().expect("it does not panic")?;
    near.join().expect("it does not panic")
}

fn main() -> Result<()> {
    let [first, second] = two_cpus()?;
    for (title, cpus) in [("on two cores", [first, second]), ("on one core", [first, first])] {
        let mut times = CONTENDERS.map(|_| Vec::new());
        for _ in 0..TURNS {
            for ((_, connect), times) in CONTENDERS.iter().zip(&mut times) {
                times.extend(turn(*connect, cpus)?);
            }
        }
        println!("{:<24}{:>11}{:>11}", format!("One way, {title}"), "median µs", "p99 µs");
        for ((name, _), mut times) in CONTENDERS.iter().zip(times) {
            times.sort();
            let at = |percent: usize| times[times.len() * percent / 100].as_secs_f64() * 1e6 / 2.0;
            println!("  {name:<22}{:>11.2}{:>11.2}", at(50), at(99));
        }
    }
    Ok(())
}
