//! Socket addresses, between C and Rust.

use crate::abi::ucs_sock_addr_t;
use libc::{AF_INET, AF_INET6, sa_family_t, sockaddr_in, sockaddr_in6, sockaddr_storage};
use std::net::{SocketAddr, SocketAddrV6};
use ucs::{Result, bail};

/// Reads an IPv4 or IPv6 address.
pub unsafe fn read(ucs_sock_addr_t { addr, addrlen }: ucs_sock_addr_t) -> Result<SocketAddr> {
    let len = addrlen as usize;
    if addr.is_null() || len < size_of::<sa_family_t>() {
        bail!(InvalidInput, "the socket address is empty");
    }
    // SAFETY: the caller passes `len` bytes, and each read is checked against that.
    unsafe {
        match addr.cast::<sa_family_t>().read_unaligned().into() {
            AF_INET if len >= size_of::<sockaddr_in>() => {
                let v4 = addr.cast::<sockaddr_in>().read_unaligned();
                Ok((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into())
            }
            AF_INET6 if len >= size_of::<sockaddr_in6>() => {
                let v6 = addr.cast::<sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Ok(SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into())
            }
            family => bail!(
                InvalidInput,
                "a socket address of family {family} and {len} bytes is neither IPv4 nor IPv6"
            ),
        }
    }
}

/// The C form of `address`.
pub fn storage(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: these structs are plain data, and the storage has room and alignment for either.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        match address {
            SocketAddr::V4(address) => {
                let v4 = &mut *(&raw mut storage).cast::<sockaddr_in>();
                v4.sin_family = AF_INET as sa_family_t;
                v4.sin_port = address.port().to_be();
                v4.sin_addr.s_addr = u32::from_ne_bytes(address.ip().octets());
            }
            SocketAddr::V6(address) => {
                let v6 = &mut *(&raw mut storage).cast::<sockaddr_in6>();
                v6.sin6_family = AF_INET6 as sa_family_t;
                v6.sin6_port = address.port().to_be();
                v6.sin6_addr.s6_addr = address.ip().octets();
                v6.sin6_scope_id = address.scope_id();
            }
        }
        storage
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_reads_back_unless_it_is_cut_short() {
        for text in ["10.1.2.3:13337", "[fe80::1%7]:80"] {
            let address = text.parse().unwrap();
            let storage = storage(address);
            let addr = (&raw const storage).cast();
            // SAFETY: the storage is longer than either length.
            let read = |addrlen| unsafe { read(ucs_sock_addr_t { addr, addrlen }) };
            assert_eq!(read(28).unwrap(), address);
            assert!(read(15).is_err());
        }
    }
}
