//! Listening on every address of the host.

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use std::io::{self, ErrorKind::AddrInUse};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

/// Takes calls over IPv4 and, if the kernel has it, IPv6, whatever `net.ipv6.bindv6only` says.
pub fn listen(port: u16) -> io::Result<TcpListener> {
    let on_both = || -> io::Result<_> {
        let socket =
            net::socket_with(AddressFamily::INET6, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        sockopt::set_ipv6_v6only(&socket, false)?;
        net::bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))?;
        net::listen(&socket, i32::MAX)?;
        Ok(socket.into())
    };
    match on_both() {
        Err(why) if why.kind() != AddrInUse => TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)),
        outcome => outcome,
    }
}
