//! How the two sides find each other.

use super::link::Link;
use super::options::Options;
use anyhow::{Context, Result, bail, ensure};
use rustix::net::{Shutdown, sockopt};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, thread};
use ucp::{Endpoint, Job, Multi};
use ucs::settings::Time;

const DEFAULT_PORT: u16 = 13337;
const GREETING: &str = concat!("ferrule perftest ", env!("CARGO_PKG_VERSION"), "\n");
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const KEEPALIVE_PROBES: u32 = 3;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Waits for a client. Whatever else connects, such as a health check, is turned away.
pub fn accept(options: &Options, keepalive: Time) -> Result<Link> {
    let port = options.port.unwrap_or(DEFAULT_PORT);
    let listener = match options.bind {
        Some(address) => TcpListener::bind((address, port)),
        None => ucs::wildcard::listen(port),
    };
    let listener = listener.with_context(|| format!("cannot listen on port {port} (see -p)"))?;
    eprintln!(
        "Waiting for a client on {}. To run both sides here, use --local.",
        listener.local_addr()?
    );
    let (listener, (found, clients)) = (Arc::new(listener), mpsc::channel());
    loop {
        let (stream, caller) = match listener.accept() {
            Ok(accepted) => accepted,
            Err(error) => {
                let client = clients.try_recv().or(Err(error));
                return link(client.context("cannot accept a client")?, keepalive);
            }
        };
        let (listener, found) = (listener.clone(), found.clone());
        // Each has a thread, so that a silent one holds up no other.
        let admit = move || match greet(&stream).and_then(|()| await_order(&stream)) {
            Ok(()) => {
                let _ = found.send(stream);
                // This frees the port, and fails the call of `accept`.
                let _ = rustix::net::shutdown(&listener, Shutdown::Read);
            }
            Err(error) => eprintln!("Turned {caller} away: {error}"),
        };
        thread::Builder::new().spawn(admit).context("cannot start a thread")?;
    }
}

/// Keeps trying for a while, since scripts start the server and the client together. A forwarder,
/// such as `ssh -L`, accepts before there is a server, so a try lasts until the greeting.
pub fn connect(host: &str, options: &Options, keepalive: Time) -> Result<Link> {
    let port = options.port.unwrap_or(DEFAULT_PORT);
    let found = (host.trim_matches(['[', ']']), port).to_socket_addrs();
    let found = found.with_context(|| format!("cannot find the host '{host}'"))?;
    let addresses: Vec<SocketAddr> = found.filter(|each| each.is_ipv6() || !options.ipv6).collect();
    ensure!(!addresses.is_empty(), "{host} has no IPv6 address; leave out -6");
    let (start, patience) = (Instant::now(), options.connect_timeout.0);
    let mut attempts = 0;
    loop {
        let address = &addresses[attempts % addresses.len()];
        attempts += 1;
        let share = (patience / addresses.len() as u32).max(RETRY_INTERVAL);
        match TcpStream::connect_timeout(address, share).and_then(|it| greet(&it).map(|()| it)) {
            Ok(stream) => return link(stream, keepalive),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                bail!("cannot test with {address}: {error}")
            }
            Err(_) if attempts % addresses.len() != 0 => {}
            Err(_) if start.elapsed() < patience => thread::sleep(RETRY_INTERVAL),
            Err(error) => bail!(
                "cannot reach {host} on port {port}: {error}. \
                 Start `ferrule perftest --server -p {port}` there first"
            ),
        }
    }
}

/// Fails with `InvalidData` if another program answers, which no retry would mend.
fn greet(mut stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(GREETING_TIMEOUT))?;
    // What the other side said before it hung up tells more than a failure to write.
    let _ = stream.write_all(GREETING.as_bytes());
    let mut answer = Vec::new();
    let read = stream.take(GREETING.len() as u64).read_to_end(&mut answer);
    if answer.is_empty() {
        Err(silence(read))
    } else if answer != GREETING.as_bytes() {
        let complaint = format!("it is not {}; both sides must be", GREETING.trim());
        Err(io::Error::new(ErrorKind::InvalidData, complaint))
    } else {
        Ok(())
    }
}

/// A client asks for a test at once, unless it gave up before it was greeted.
fn await_order(stream: &TcpStream) -> io::Result<()> {
    match stream.peek(&mut [0]) {
        Ok(1..) => Ok(()),
        peeked => Err(silence(peeked)),
    }
}

/// Why a read gave nothing.
fn silence(read: io::Result<usize>) -> io::Error {
    io::Error::other(match read {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            format!("it did not answer within {GREETING_TIMEOUT:?}")
        }
        _ => "it closed the connection".into(),
    })
}

/// The link fails when the other host has been silent for `keepalive`.
fn link(stream: TcpStream, keepalive: Time) -> Result<Link> {
    if keepalive != Time::FOREVER {
        let period = keepalive.0 / (KEEPALIVE_PROBES + 1);
        let period = period.clamp(Duration::from_secs(1), Duration::from_secs(3600));
        sockopt::set_tcp_keepidle(&stream, period)?;
        sockopt::set_tcp_keepintvl(&stream, period)?;
        sockopt::set_tcp_keepcnt(&stream, KEEPALIVE_PROBES)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        // No probes go out while a note is unacknowledged.
        let millis = keepalive.0.max(period).as_millis().min(i32::MAX as u128);
        sockopt::set_tcp_user_timeout(&stream, millis as u32)?;
    }
    stream.set_read_timeout(None)?;
    Ok(Link::new(stream.try_clone()?, stream))
}

/// A stream each way, on the job's own worker.
pub fn other_rank(job: &Job<Multi>) -> Result<Link> {
    let other = &job.addresses()[1 - job.rank()];
    let stream = || job.worker().connect(other).map(Endpoint::into_stream);
    let (first, second) = (stream()?, stream()?);
    Ok(if job.rank() == 0 { Link::new(first, second) } else { Link::new(second, first) })
}

/// The second process of `--local`. It ends when its link closes.
pub fn start_partner(cpus: &[usize]) -> Result<(Link, Child)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(env::current_exe()?);
    command.args(["perftest", "--partner"]).stdin(OwnedFd::from(theirs));
    command.args(cpus.iter().map(|cpu| format!("--cpus={cpu}")));
    let child = command.spawn().context("cannot start the second process")?;
    Ok((Link::new(ours.try_clone()?, ours), child))
}

/// The other end of [`start_partner`]'s link.
pub fn join_parent() -> Result<Link> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    Ok(Link::new(socket.try_clone()?, socket))
}
