//! Non-blocking stream sockets, of either family, that exchange small records and descriptors.

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrAny, SocketAddrUnix,
    SocketFlags, SocketType, sockopt,
};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use ucs::{OsContext, Result, bail, fork::Fd};
use zerocopy::FromBytes;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const MAX_FILES: usize = 2;

/// Where a listener is.
#[derive(Clone, Debug)]
pub enum Place {
    /// An IP address and port.
    Network(SocketAddr),
    /// The same, on the subnet of an address of ours, from which it is called if that can be.
    Neighbour {
        /// Its address and port.
        to: SocketAddr,
        /// Our address.
        from: IpAddr,
    },
    /// A Unix socket.
    Local(SocketAddrUnix),
}

impl Place {
    fn address(&self) -> SocketAddrAny {
        match self {
            Self::Network(address) | Self::Neighbour { to: address, .. } => (*address).into(),
            Self::Local(address) => address.clone().into(),
        }
    }

    fn socket(&self) -> Result<Fd> {
        let family = self.address().address_family();
        Fd::open("open a socket", || net::socket_with(family, SocketType::STREAM, FLAGS, None))
    }

    /// Opens a listening socket here. The IPv6 wildcard takes IPv4 too.
    pub fn listen(&self) -> Result<Fd> {
        self.listen_with(self.socket()?)
    }

    /// The same, at an address that may not be usable yet, as a new one of IPv6 is for a second.
    pub(crate) fn listen_ahead(&self) -> Result<Fd> {
        let socket = self.socket()?;
        // Sockets of IPv6 heed it too.
        let _ = sockopt::set_ip_freebind(&socket, true);
        self.listen_with(socket)
    }

    fn listen_with(&self, socket: Fd) -> Result<Fd> {
        // A restarted server must not wait for its old connections to time out. But a port that
        // the kernel chooses must be nobody else's.
        if let Self::Network(address) = self {
            let _ = sockopt::set_socket_reuseaddr(&socket, address.port() != 0);
            if self.address().address_family() == AddressFamily::INET6 {
                let _ = sockopt::set_ipv6_v6only(&socket, false);
            }
        }
        net::bind(&socket, &self.address())
            .and_then(|()| net::listen(&socket, i32::MAX))
            .context(format_args!("listen on {self}"))?;
        let _ = sockopt::set_socket_reuseaddr(&socket, true);
        Ok(socket)
    }

    /// Starts to connect. `None` if the listener's queue is full for now.
    pub(super) fn connect(&self, from: Option<SocketAddr>) -> Result<Option<Fd>> {
        let socket = self.socket()?;
        if let Some(from) = from {
            let _ = sockopt::set_socket_reuseaddr(&socket, from.port() != 0);
            net::bind(&socket, &from).context(format_args!("call from {from}"))?;
        } else if let Self::Neighbour { from, .. } = self
            && leave_port_to_connect(&socket)
        {
            let _ = net::bind(&socket, &SocketAddr::new(*from, 0));
        }
        match net::connect(&socket, &self.address()) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(Some(socket)),
            Err(Errno::AGAIN) => Ok(None),
            Err(Errno::ADDRNOTAVAIL) => bail!(
                Unreachable,
                "this host has no address for it, or no free port in net.ipv4.ip_local_port_range"
            ),
            Err(error) => Err(error).context("connect"),
        }
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Network(address) | Self::Neighbour { to: address, .. } => address.fmt(f),
            Self::Local(address) => match (address.abstract_name(), address.path_bytes()) {
                (Some(name), _) => write!(f, "@{}", name.escape_ascii()),
                (_, path) => path.unwrap_or_default().escape_ascii().fmt(f),
            },
        }
    }
}

/// Has `bind` take no port, so that calls to different peers can still share one.
fn leave_port_to_connect(socket: &Fd) -> bool {
    let (socket, on) = (socket.as_fd().as_raw_fd(), 1 as libc::c_int);
    let (value, len) = ((&raw const on).cast(), size_of_val(&on) as libc::socklen_t);
    // SAFETY: the value is as long as is said. Rustix lacks this option.
    unsafe {
        libc::setsockopt(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, value, len) == 0
    }
}

pub(super) fn accept(listener: &Fd) -> Result<Fd, Errno> {
    Fd::try_open(|| net::accept_with(listener, FLAGS))
}

/// The address of this end of an IP socket.
pub fn local_address(socket: &Fd) -> Option<SocketAddr> {
    canonical(net::getsockname(socket).ok()?)
}

/// The address of the other end of an IP socket.
pub fn peer_address(socket: &Fd) -> Option<SocketAddr> {
    canonical(net::getpeername(socket).ok()??)
}

fn canonical(address: SocketAddrAny) -> Option<SocketAddr> {
    let mut address = SocketAddr::try_from(address).ok()?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

/// Who is at the other end of a Unix socket. The pid is zero if we cannot see that process.
pub(crate) fn peer_credentials(socket: &Fd) -> Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: !0, gid: !0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (socket, out) = (socket.as_fd().as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `out` has room for `len` bytes. Rustix's wrapper cannot return a pid of zero.
    if unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) } < 0 {
        return Err(std::io::Error::last_os_error()).context("ask who the peer is");
    }
    Ok(peer)
}

/// Lets only our own user through a Unix socket, since an abstract name has no permissions.
pub(super) fn check_user(socket: &Fd) -> Result<()> {
    if local_address(socket).is_none() {
        let (theirs, ours) = (peer_credentials(socket)?.uid, rustix::process::geteuid().as_raw());
        if theirs != ours {
            bail!(Unreachable, "the other end runs as user {theirs}, and this one as user {ours}");
        }
    }
    Ok(())
}

/// Sends a record. It is among the first bytes of a connection, so the socket has room.
pub(super) fn send(socket: &Fd, record: &[u8]) -> Result<()> {
    pass(socket, record, &[]).map(drop)
}

/// The same, with descriptors. False if it sent nothing, since all this user's processes together
/// have more of them on their way than `ulimit -n`.
pub(super) fn pass(socket: &Fd, record: &[u8], files: &[BorrowedFd<'_>]) -> Result<bool> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        ancillary.push(SendAncillaryMessage::ScmRights(files));
    }
    let sent = net::sendmsg(socket, &[IoSlice::new(record)], &mut ancillary, SendFlags::NOSIGNAL);
    if sent == Err(Errno::TOOMANYREFS) {
        return Ok(false);
    } else if sent.context("send a handshake")? < record.len() {
        bail!(Io, "the socket took only part of a handshake");
    }
    Ok(true)
}

/// A record on its way in.
#[derive(Default)]
pub(super) struct Incoming {
    pub bytes: Vec<u8>,
    pub files: Vec<Fd>,
}

impl Incoming {
    /// Reads no further than the end of a `T`, and returns it once it is whole.
    pub fn read<T: FromBytes>(&mut self, socket: &Fd) -> Result<Option<T>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let mut rest = vec![0; size_of::<T>().saturating_sub(self.bytes.len())];
        let buffers = &mut [IoSliceMut::new(&mut rest)];
        let received = match net::recvmsg(socket, buffers, &mut ancillary, RecvFlags::CMSG_CLOEXEC)
        {
            Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => return Ok(None),
            other => other.context("connect")?,
        };
        if received.bytes == 0 {
            bail!(Disconnected, "the other end hung up during the handshake");
        } else if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE).context("receive the peer's descriptors");
        }
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                self.files.extend(files.map(Fd::from));
                self.files.truncate(MAX_FILES);
            }
        }
        self.bytes.extend(&rest[..received.bytes]);
        Ok(T::read_from_bytes(&self.bytes).ok())
    }
}
