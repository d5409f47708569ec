//! The system calls on an established socket. They take spans, which std's sockets cannot.

use crate::handshake::socket::{local_address, peer_address};
use rustix::io::Errno;
use rustix::net::sockopt;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;
use ucs::{Span, SpanMut, fork::Fd, settings::Time};

/// Sets a new connection up for latency. Returns whether to ask now and then if it [`is_cut`].
pub fn tune(socket: &Fd, keepalive: Time) -> bool {
    // Every option is an improvement that the connection can do without.
    let _ = sockopt::set_tcp_nodelay(socket, true);
    let ours = local_address(socket).map(|ours| ours.ip());
    let theirs = peer_address(socket).map(|theirs| theirs.ip());
    let is_loopback = theirs.is_some_and(|theirs| theirs.is_loopback());
    if is_loopback || theirs == ours {
        // Nothing congests it, and a pacing default such as BBR only slows it.
        let _ = sockopt::set_tcp_congestion(socket, "reno");
    }
    // Even a connection within the host is cut, if an interface loses the address.
    let can_be_cut = !is_loopback && keepalive != Time::FOREVER;
    if can_be_cut {
        let probe = probe_period(keepalive);
        let _ = sockopt::set_socket_keepalive(socket, true);
        let _ = sockopt::set_tcp_keepidle(socket, probe);
        let _ = sockopt::set_tcp_keepintvl(socket, probe);
    }
    can_be_cut
}

pub fn probe_period(keepalive: Time) -> Duration {
    (keepalive.0 / 4).clamp(Duration::from_secs(1), Duration::from_secs(3600))
}

/// What the kernel does not know stays zero.
fn info(socket: &Fd) -> libc::tcp_info {
    let (socket, mut len) = (socket.as_fd().as_raw_fd(), size_of::<libc::tcp_info>() as _);
    // SAFETY: it is plain data, of which the call writes at most `len` bytes.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        libc::getsockopt(socket, libc::SOL_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len);
        info
    }
}

pub fn least_round_trip(socket: &Fd) -> Option<Duration> {
    let micros = info(socket).tcpi_min_rtt;
    (micros > 0).then(|| Duration::from_micros(micros.into()))
}

/// Whether the peer's kernel owes an answer, and has been silent for `keepalive`.
///
/// `TCP_USER_TIMEOUT` would also give up on a peer whose window stays shut, as a stopped one's does.
pub fn is_cut(socket: &Fd, keepalive: Time) -> bool {
    let info = info(socket);
    let silence =
        Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into());
    // The answer to one probe may be on its way.
    silence >= keepalive.0 && (info.tcpi_retransmits > 0 || info.tcpi_probes > 1)
}

pub fn vector(span: Span<'_>) -> libc::iovec {
    libc::iovec { iov_base: span.as_ptr().cast_mut().cast(), iov_len: span.len() }
}

fn message(vectors: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeroes is an empty header.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), vectors.len() as _);
    message
}

/// `None` if the call would block, or lacked memory for the moment.
pub fn outcome(returned: libc::c_long) -> Result<Option<usize>, Errno> {
    if returned >= 0 {
        return Ok(Some(returned as usize));
    }
    match Errno::from_io_error(&std::io::Error::last_os_error()) {
        Some(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => Ok(None),
        other => Err(other.unwrap_or(Errno::IO)),
    }
}

// These go through `syscall`, since libc's wrappers are cancellation points, which cost two
// atomic operations and would let `pthread_cancel` unwind through a held lock.

/// Writes what the socket takes of `first` and then `second`.
pub fn write(socket: &Fd, first: Span<'_>, second: Span<'_>) -> Result<usize, Errno> {
    let (socket, flags) = (socket.as_fd().as_raw_fd(), libc::MSG_NOSIGNAL);
    let vectors = &mut [vector(first), vector(second)];
    // SAFETY: the spans are readable.
    let returned = unsafe {
        match second.is_empty() {
            true => libc::syscall(
                libc::SYS_sendto,
                socket,
                first.as_ptr(),
                first.len(),
                flags,
                0usize,
                0usize,
            ),
            false => libc::syscall(libc::SYS_sendmsg, socket, &message(vectors), flags),
        }
    };
    outcome(returned).map(|written| written.unwrap_or(0))
}

/// Reads into `first` and then `second`. Zero bytes mean the end, and `None` nothing yet.
pub fn read(socket: &Fd, first: SpanMut<'_>, second: SpanMut<'_>) -> Result<Option<usize>, Errno> {
    let socket = socket.as_fd().as_raw_fd();
    let vectors = &mut [vector(first.as_span()), vector(second.as_span())];
    // SAFETY: the spans are writable.
    outcome(unsafe {
        match second.is_empty() {
            true => libc::syscall(
                libc::SYS_recvfrom,
                socket,
                first.as_ptr(),
                first.len(),
                0,
                0usize,
                0usize,
            ),
            false => libc::syscall(libc::SYS_recvmsg, socket, &mut message(vectors), 0),
        }
    })
}

/// How many written bytes the peer's kernel has not acknowledged. A shutdown counts as one.
pub fn unacknowledged(socket: &Fd) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one integer.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    bytes as usize
}
