//! The host's interfaces, and the contact that advertises them.

use crate::handshake::socket::{Place, local_address};
use std::collections::{BTreeMap, BTreeSet};
use std::iter::repeat_n;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::{cmp::Reverse, fs, path::Path};
use ucs::settings::{NameList, Ports, Value};
use ucs::{ErrorKind, OsContext, Result, bail, fork::Fd};

const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// Bridges to containers and guests, which other hosts seldom reach.
const PRIVATE_BRIDGES: [&str; 5] = ["docker", "virbr", "br-", "cni", "podman"];
/// The speed of an interface that does not tell.
const USUAL_MEGABITS: u32 = 1000;

#[derive(Clone, Debug)]
struct Interface {
    name: String,
    address: IpAddr,
    prefix: u8,
}

impl Interface {
    /// Its name without a label, such as that of `eth0:1`.
    fn device(&self) -> &str {
        self.name.split(':').next().unwrap_or_default()
    }

    fn is_private(&self) -> bool {
        self.device() == "lo" || PRIVATE_BRIDGES.iter().any(|prefix| self.name.starts_with(prefix))
    }

    fn subnet(&self) -> (bool, u128) {
        self.subnet_of(self.address)
    }

    fn is_neighbour_of(&self, other: IpAddr) -> bool {
        self.subnet_of(other) == self.subnet()
    }

    /// The family of `address`, and as many of its first bits as our prefix has.
    fn subnet_of(&self, address: IpAddr) -> (bool, u128) {
        let (bits, width): (u128, u32) = match address {
            IpAddr::V4(address) => (address.to_bits().into(), Ipv4Addr::BITS),
            IpAddr::V6(address) => (address.to_bits(), Ipv6Addr::BITS),
        };
        (address.is_ipv6(), bits.unbounded_shr(width.saturating_sub(self.prefix.into())))
    }
}

/// The addresses that the settings allow, likeliest to be reachable first, and then the fastest.
#[derive(Clone, Debug)]
pub struct Interfaces {
    allowed: Vec<Interface>,
    narrowed: bool,
}

impl Interfaces {
    pub fn find(wanted: &NameList) -> Result<Self> {
        let found = if_addrs::get_if_addrs().context("list the network interfaces")?;
        // Two hosts on one cable may have no other. IPv6's would need the interface's number too.
        let is_named = |name| matches!(wanted, NameList::Only(_)) && wanted.allows(&[name]);
        let usable = found
            .iter()
            .filter(|one| one.is_loopback() || one.is_oper_up())
            .filter(|one| !one.is_link_local() || (one.ip().is_ipv4() && is_named(&one.name)));
        let describe = |one: &if_addrs::Interface| {
            let prefix = match &one.addr {
                if_addrs::IfAddr::V4(address) => address.prefixlen,
                if_addrs::IfAddr::V6(address) => address.prefixlen,
            };
            Interface { name: one.name.clone(), address: one.ip(), prefix }
        };
        let mut present =
            Self { allowed: usable.map(describe).collect(), narrowed: *wanted != NameList::All };
        let names = present.names();
        present.allowed.retain(|one| wanted.allows(&[&one.name, one.device()]));
        if names.is_empty() {
            bail!(NoDevice, "no network interface is up; try `ip link set lo up`");
        } else if present.allowed.is_empty() {
            bail!(
                NoDevice,
                "UCX_NET_DEVICES allows none of the interfaces that are up and have a usable address: {}",
                names.join(", ")
            );
        }
        present.sort(|device| megabits(&Path::new("/sys/class/net").join(device)));
        Ok(present)
    }

    /// A contact has room for few, so an interface's further addresses in a subnet come last.
    fn sort(&mut self, megabits: impl Fn(&str) -> Option<u32>) {
        let (mut subnets, mut speeds) = (BTreeSet::new(), BTreeMap::new());
        let rank = |one: Interface| {
            let is_spare = !subnets.insert((one.device().to_owned(), one.subnet()));
            let speed = speeds.entry(one.device().to_owned()).or_insert_with_key(|it| megabits(it));
            let speed = Reverse(speed.unwrap_or(USUAL_MEGABITS));
            ((is_spare, one.is_private(), one.address.is_ipv6(), speed), one)
        };
        let mut ranked = Vec::from_iter(self.allowed.drain(..).map(rank));
        ranked.sort_by_key(|(rank, _)| *rank);
        self.allowed.extend(ranked.into_iter().map(|(_, one)| one));
    }

    pub fn names(&self) -> Vec<String> {
        let names = BTreeSet::from_iter(self.allowed.iter().map(|one| &one.name));
        names.into_iter().cloned().collect()
    }

    /// Such as `eth0 has 192.0.2.7/24`.
    pub fn addresses(&self) -> Vec<String> {
        let describe = |one: &Interface| format!("{} has {}/{}", one.name, one.address, one.prefix);
        self.allowed.iter().map(describe).collect()
    }

    /// Listens on every allowed address, at the first of `ports` that is free on all.
    pub fn listen(&self, ports: &Ports) -> Result<(Vec<Fd>, u16)> {
        // The port that the kernel picks for the first address may be taken on another.
        let candidates = ports.0.clone().flat_map(|it| repeat_n(it, if it == 0 { 16 } else { 1 }));
        candidates
            .map(|port| self.listen_at(port))
            .find(|it| !it.as_ref().is_err_and(|why| why.kind() == ErrorKind::InUse))
            .unwrap_or_else(|| {
                bail!(
                    InUse,
                    "no port is free in UCX_TCP_PORT_RANGE={}; each worker needs one",
                    ports.show()
                )
            })
    }

    fn listen_at(&self, port: u16) -> Result<(Vec<Fd>, u16)> {
        if self.narrowed {
            let addresses = BTreeSet::from_iter(self.allowed.iter().map(|one| one.address));
            return listen_on(addresses, port);
        }
        match listen_on([Ipv6Addr::UNSPECIFIED.into()], port) {
            Err(why) if why.kind() != ErrorKind::InUse => {
                listen_on([Ipv4Addr::UNSPECIFIED.into()], port)
            }
            outcome => outcome,
        }
    }

    /// The port, a byte of two loopback flags and the count of IPv4 addresses, those addresses,
    /// and then the IPv6 ones.
    pub fn contact(&self, port: u16, room: usize) -> Option<Vec<u8>> {
        let (mut room, mut flags) = (room.checked_sub(3)?, 0u8);
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        for Interface { address, .. } in &self.allowed {
            let (list, bytes) = match address {
                IpAddr::V4(address) => (&mut v4, address.octets().to_vec()),
                IpAddr::V6(address) => (&mut v6, address.octets().to_vec()),
            };
            if let Some(bit) = LOOPBACKS.iter().position(|loopback| loopback == address) {
                flags |= 1 << bit;
            } else if !address.is_loopback() && bytes.len() <= room {
                room -= bytes.len();
                list.extend(bytes);
            }
        }
        Some([&port.to_le_bytes()[..], &[flags | (v4.len() as u8 / 4) << 2], &v4, &v6].concat())
    }

    /// The places in a peer's contact that are worth a try, best first. The very best is where
    /// a `call` has gone, which the peer may not know as its own.
    pub fn places(
        &self,
        contact: &[u8],
        same_host: bool,
        call: Option<(SocketAddr, SocketAddr)>,
    ) -> Vec<Place> {
        let Some((&[low, high, flags], rest)) = contact.split_first_chunk() else {
            return Vec::new();
        };
        let Some((v4, v6)) = rest.split_at_checked(usize::from(flags >> 2) * 4) else {
            return Vec::new();
        };
        let v4 = v4.as_chunks::<4>().0.iter().map(|&octets| IpAddr::from(octets));
        let v6 = v6.as_chunks::<16>().0.iter().map(|&octets| IpAddr::from(octets));
        let may_leave_host =
            !self.narrowed || self.allowed.iter().any(|one| !one.address.is_loopback());
        let mut outside: Vec<_> = v4.chain(v6).filter(|_| may_leave_host).collect();
        outside.sort_by_key(|&address| {
            let is_ours_too = !same_host && self.allowed.iter().any(|one| one.address == address);
            (is_ours_too, !self.allowed.iter().any(|one| one.is_neighbour_of(address)))
        });
        let loopbacks =
            (0..2).filter(|bit| same_host && flags & 1 << bit != 0).map(|bit| LOOPBACKS[bit]);
        let port = u16::from_le_bytes([low, high]);
        let place = |to: SocketAddr| {
            let address = to.ip();
            // Where two interfaces share a subnet, the source decides which one is left by.
            let chooses = self.narrowed && !address.is_loopback();
            match self.allowed.iter().find(|one| chooses && one.is_neighbour_of(address)) {
                Some(own) => Place::Neighbour { to, from: own.address },
                None => Place::Network(to),
            }
        };
        let is_allowed =
            |own: IpAddr| !self.narrowed || self.allowed.iter().any(|it| it.address == own);
        let called = call.filter(|(own, _)| is_allowed(own.ip())).map(|(_, mut theirs)| {
            theirs.set_port(port);
            theirs
        });
        let others = loopbacks.chain(outside).filter(|&it| called.is_none_or(|at| at.ip() != it));
        called.into_iter().chain(others.map(|it| SocketAddr::new(it, port))).map(place).collect()
    }
}

/// The speed of a NIC, or of what stands on some, as a bond does. That of a tunnel or a veth is made up.
fn megabits(directory: &Path) -> Option<u32> {
    let is_hardware = |name: &str| name == "device" || name.starts_with("lower_");
    fs::read_dir(directory)
        .ok()?
        .flatten()
        .find(|it| is_hardware(&it.file_name().to_string_lossy()))?;
    fs::read_to_string(directory.join("speed")).ok()?.trim().parse().ok()
}

/// Passes over addresses that cannot be bound, as in a family that the kernel lacks.
fn listen_on(addresses: impl IntoIterator<Item = IpAddr>, mut port: u16) -> Result<(Vec<Fd>, u16)> {
    let (mut listeners, mut failure) = (Vec::new(), None);
    for address in addresses {
        match Place::Network(SocketAddr::new(address, port)).listen_ahead() {
            Ok(listener) => {
                port = local_address(&listener).map_or(0, |bound| bound.port());
                listeners.push(listener);
            }
            Err(error) if error.kind() == ErrorKind::InUse => return Err(error),
            Err(error) => failure = Some(error),
        }
    }
    failure.filter(|_| listeners.is_empty()).map_or(Ok((listeners, port)), Err)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(addresses: &[&str]) -> Interfaces {
        let describe = |text: &&str| Interface {
            name: "net".into(),
            address: text.parse().unwrap(),
            prefix: 24,
        };
        Interfaces { allowed: addresses.iter().map(describe).collect(), narrowed: false }
    }

    #[test]
    fn neighbours_come_first_and_our_own_address_last() {
        let peer = host(&["127.0.0.1", "192.0.2.1", "2001:db8::1", "198.51.100.2"])
            .contact(9, 40)
            .unwrap();
        let order = |us: &Interfaces, same_host| -> Vec<_> {
            us.places(&peer, same_host, None).iter().map(Place::to_string).collect()
        };
        let us = host(&["192.0.2.1", "198.51.100.1"]);
        assert_eq!(order(&us, false), ["198.51.100.2:9", "[2001:db8::1]:9", "192.0.2.1:9"]);
        let confined = Interfaces { narrowed: true, ..host(&["127.0.0.1"]) };
        assert_eq!(order(&confined, true), ["127.0.0.1:9"]);
    }

    #[test]
    fn service_addresses_and_old_ones_leave_room_for_one_of_each_subnet() {
        let numbered = |name: &'static str, stem: &'static str, prefix, count| {
            let address = move |nth| format!("{stem}{nth}").parse().unwrap();
            (1..=count).map(move |nth| Interface {
                name: name.into(),
                address: address(nth),
                prefix,
            })
        };
        let allowed = numbered("lo", "203.0.113.", 32, 20)
            .chain(numbered("eth0", "2001:db8:1::", 64, 5))
            .chain(numbered("eth0", "2001:db8:2::", 64, 1))
            .chain(numbered("eth0", "192.0.2.", 24, 1));
        let mut crowded = Interfaces { allowed: allowed.collect(), narrowed: false };
        crowded.sort(|_| None);
        let places = host(&[]).places(&crowded.contact(9, 40).unwrap(), false, None);
        let places = Vec::from_iter(places.iter().map(Place::to_string));
        assert_eq!(places, ["192.0.2.1:9", "[2001:db8:1::1]:9", "[2001:db8:2::1]:9"]);
    }

    #[test]
    fn the_address_that_was_called_comes_first_unless_its_interface_is_left_out() {
        let peer = host(&["192.0.2.2", "198.51.100.2"]).contact(9, 40).unwrap();
        let first = |narrowed, own: &str| {
            let us = Interfaces { narrowed, ..host(&["192.0.2.1", "198.51.100.1"]) };
            let call = (own.parse().unwrap(), "198.51.100.2:80".parse().unwrap());
            let places = us.places(&peer, false, Some(call));
            assert_eq!(places.len(), 2);
            places[0].to_string()
        };
        assert_eq!(first(false, "203.0.113.1:1"), "198.51.100.2:9");
        assert_eq!(first(true, "198.51.100.1:1"), "198.51.100.2:9");
        assert_eq!(first(true, "203.0.113.1:1"), "192.0.2.2:9");
    }

    #[test]
    fn only_hardware_is_believed_about_its_speed() {
        let cases =
            [("device", "100000\n"), ("lower_eth0", "25000"), ("device", "-1"), ("mtu", "10000")];
        let speeds = cases.map(|(entry, speed)| {
            let directory = tempfile::tempdir().unwrap();
            fs::write(directory.path().join(entry), "").unwrap();
            fs::write(directory.path().join("speed"), speed).unwrap();
            megabits(directory.path())
        });
        assert_eq!(speeds, [Some(100_000), Some(25_000), None, None]);
    }

    proptest::proptest! {
        #[test]
        fn no_contact_panics(contact: Vec<u8>) {
            assert!(host(&["192.0.2.1"]).places(&contact, true, None).len() <= 2 + contact.len() / 4);
        }
    }
}
