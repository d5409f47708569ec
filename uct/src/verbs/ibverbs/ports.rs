//! The host's ports as sysfs shows them, which is much quicker to ask than open devices, and which
//! of them to prefer.

use super::preference::{self, Gid, is_routable};
use crate::verbs::device::MAX_PATHS;
use std::cmp::Reverse;
use std::fs::DirEntry;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use ucs::settings::{NameList, Values};
use ucs::topology::{Locality, Topology};

#[derive(Clone)]
pub struct Candidate {
    pub device: String,
    pub number: u8,
    /// The device's.
    directory: PathBuf,
}

/// What two ports of a host share if each is likely to reach whatever the other does.
#[derive(PartialEq)]
enum Fabric {
    InfiniBand { prefix: u64, manager: String },
    Ethernet { subnet: u128 },
}

/// An address of the host's, and the length of its prefix.
pub type Subnet = (IpAddr, u8);

impl Candidate {
    /// Such as `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    pub fn is_among(&self, allowed: &NameList) -> bool {
        allowed.allows(&[&self.name(), &self.device])
    }

    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.directory.join(file)).unwrap_or_default()
    }

    fn attribute(&self, name: &str) -> String {
        self.read(&format!("ports/{}/{name}", self.number))
    }

    pub fn locality(&self) -> Locality {
        Locality::of_device(&self.directory)
    }

    fn is_ethernet(&self) -> bool {
        self.attribute("link_layer").contains("Ethernet")
    }

    /// From a line such as `2.5 Gb/sec (1X SDR)`.
    fn megabits(&self) -> u32 {
        let gigabits = self.attribute("rate").split(' ').next().and_then(|it| it.parse().ok());
        (1000.0 * gigabits.unwrap_or(0.0_f64)) as u32
    }

    /// `None` for an Ethernet port that has only the addresses that it made up itself.
    fn fabric(&self, gid_index: Option<u32>, subnets: &[Subnet]) -> Option<Fabric> {
        let entry =
            |index| self.attribute(&format!("gids/{index}")).trim().parse::<Ipv6Addr>().ok();
        if !self.is_ethernet() {
            let prefix = entry(0).map_or(0, |gid| (gid.to_bits() >> 64) as u64);
            return Some(Fabric::InfiniBand { prefix, manager: self.attribute("sm_lid") });
        }
        let routable = |index| entry(index).filter(|&gid| is_routable(gid));
        let indices = (0..=u8::MAX).filter(|&index| gid_index.is_none_or(|it| it == index.into()));
        let table = indices.filter_map(|index| Some(self.gid(index, routable(index)?.octets())));
        let gid = Ipv6Addr::from(preference::best_gid(table)?.bytes);
        let own = subnets.iter().find(|(address, _)| *address == gid.to_canonical());
        let host_bits = own.map_or(0, |&(address, prefix)| {
            (if address.is_ipv4() { 32u32 } else { 128 }).saturating_sub(prefix.into())
        });
        Some(Fabric::Ethernet { subnet: gid.to_bits().unbounded_shr(host_bits) })
    }

    pub fn gid(&self, index: u8, bytes: [u8; 16]) -> Gid {
        let is_v2 = self.attribute(&format!("gid_attrs/types/{index}")).contains("v2");
        Gid { index, bytes, is_v2 }
    }

    /// What tells a GID's entry from others with its bytes: its type and its interface, unless those
    /// cannot be read, as without a spare descriptor.
    pub fn gid_traits(&self, index: u8) -> Option<[String; 2]> {
        let traits =
            ["types", "ndevs"].map(|name| self.attribute(&format!("gid_attrs/{name}/{index}")));
        Some(traits).filter(|traits| traits.iter().all(|it| !it.is_empty()))
    }

    /// What UCX would use, since sites have made that their switches' lossless class.
    pub fn traffic_class(&self, gid: Gid) -> u8 {
        const DSCP_26_WITH_ECN: u8 = 106;
        if !gid.is_v2 {
            return 0;
        }
        let set = self.read(&format!("tc/{}/traffic_class", self.number));
        let class = set.lines().find_map(|line| line.strip_prefix("Global tclass=")?.parse().ok());
        class.unwrap_or(DSCP_26_WITH_ECN)
    }

    /// How many queue pairs it takes to read at full speed. Each keeps to one link of a bond.
    /// `interfaces` is the directory that has one for each network interface.
    pub fn paths(&self, gid_index: u8, interfaces: &Path) -> u8 {
        /// What UCX's authors have measured of one queue pair on NVIDIA's quickest NICs.
        const MEGABITS_EACH: u32 = 280_000;
        let interface = self.attribute(&format!("gid_attrs/ndevs/{gid_index}"));
        let links = shared_links(&interfaces.join(interface.trim())).unwrap_or(1);
        (links * self.megabits().div_ceil(MEGABITS_EACH).max(1) as usize).clamp(1, MAX_PATHS) as u8
    }
}

/// How many links share the flows of a bond that is this interface, or lies under it as under a VLAN.
fn shared_links(interface: &Path) -> Option<usize> {
    let read = |file| std::fs::read_to_string(interface.join("bonding").join(file));
    let Ok(mode) = read("mode") else {
        let is_lower =
            |entry: &DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"lower_");
        let mut lower = std::fs::read_dir(interface).ok()?.flatten().filter(is_lower);
        return lower.find_map(|entry| shared_links(&entry.path()));
    };
    let shares = ["802.3ad", "balance-xor"].iter().any(|name| mode.starts_with(name));
    read("slaves").ok().filter(|_| shares).map(|links| links.split_whitespace().count())
}

pub fn subnets() -> Vec<Subnet> {
    let subnet = |interface: if_addrs::Interface| match interface.addr {
        if_addrs::IfAddr::V4(address) => (address.ip.into(), address.prefixlen),
        if_addrs::IfAddr::V6(address) => (address.ip.into(), address.prefixlen),
    };
    if_addrs::get_if_addrs().into_iter().flatten().map(subnet).collect()
}

/// The ports of `devices`. `class` is the directory that has one for each device.
pub fn list(class: &Path, devices: impl IntoIterator<Item: AsRef<str>>) -> Vec<Candidate> {
    let mut ports = Vec::new();
    for device in devices {
        let (device, directory) = (device.as_ref(), class.join(device.as_ref()));
        let entries = std::fs::read_dir(directory.join("ports")).into_iter().flatten().flatten();
        let mut numbers: Vec<u8> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        if numbers.is_empty() {
            numbers.push(1);
        }
        let port =
            |number| Candidate { device: device.into(), number, directory: directory.clone() };
        ports.extend(numbers.into_iter().map(port));
    }
    ports
}

/// Best first.
///
/// A job's ranks must meet on one fabric, wherever on their hosts they run. So distance chooses
/// only among the ports that are as good as the first, and share its fabric.
pub fn rank(
    ports: Vec<Candidate>,
    settings: &Values,
    subnets: &[Subnet],
    topology: &Topology,
) -> Vec<Candidate> {
    let appraise = |port: Candidate| {
        let is_usable =
            port.is_among(&settings.net_devices) && port.attribute("state").contains("ACTIVE");
        let fabric = is_usable.then(|| port.fabric(settings.ib_gid_index.0, subnets)).flatten();
        let grade = (!is_usable, fabric.is_none(), Reverse(port.megabits()), port.is_ethernet());
        (grade, fabric, port)
    };
    let mut ports: Vec<_> = ports.into_iter().map(appraise).collect();
    ports.sort_by_cached_key(|(grade, _, port)| (*grade, port.name()));
    if let [(best, Some(fabric), _), ..] = &ports[..] {
        let is_equal =
            |(grade, its, _): &(_, Option<_>, _)| (grade, its.as_ref()) == (best, Some(fabric));
        let equals = ports.iter().enumerate().filter(|(_, port)| is_equal(port));
        let nearest = equals.min_by_key(|(_, (.., port))| topology.distance(&port.locality()));
        let nearest = nearest.map_or(0, |(index, _)| index);
        ports[..=nearest].rotate_right(1);
    }
    ports.into_iter().map(|(.., port)| port).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use ucs::settings::Settings;

    /// A name, a rate in Gb/s, a subnet manager's LID or an IP address, and the processor next to it.
    type Spec<'a> = (&'a str, &'a str, &'a str, u32);

    fn write(class: &Path, file: &str, text: &str) {
        let path = class.join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{text}\n")).unwrap();
    }

    /// The best port as seen from processor 0, and from 1.
    fn best(ports: &[Spec<'_>], (name, value): (&str, &str)) -> [String; 2] {
        let (class, mut subnets) = (tempfile::tempdir().unwrap(), Vec::new());
        for &(name, rate, place, cpu) in ports {
            let set = |file, text: &str| write(class.path(), &format!("{name}/{file}"), text);
            set("device/local_cpulist", &cpu.to_string());
            set("ports/1/state", if name == "down" { "1: DOWN" } else { "4: ACTIVE" });
            set("ports/1/rate", &format!("{rate} Gb/sec (4X EDR)"));
            set("ports/1/gids/0", "fe80:0000:0000:0000:0000:0000:0000:0001");
            set("ports/1/gids/1", "0000:0000:0000:0000:0000:0000:0000:0000");
            if let Ok(address) = place.parse::<IpAddr>() {
                set("ports/1/link_layer", "Ethernet");
                if !place.starts_with("169.254.") {
                    set("ports/1/gids/2", &format!("2001:db8::{name}"));
                }
                set("ports/1/gids/3", &format!("::ffff:{address}"));
                subnets.push((address, 24));
            } else {
                set("ports/1/link_layer", "InfiniBand");
                set("ports/1/sm_lid", place);
            }
        }
        let mut settings = Settings::default();
        settings.set(name, value).unwrap();
        [0, 1].map(|cpu| {
            let ports = list(class.path(), ports.iter().map(|port| port.0));
            let from = Topology::seen_from([cpu].into());
            rank(ports, settings.values(), &subnets, &from).remove(0).device
        })
    }

    #[test]
    fn an_address_speed_and_infiniband_come_before_distance() {
        let best_first = [
            ("f", "400", "192.0.2.1", 0),
            ("e", "100", "0x1", 1),
            ("d", "100", "192.0.2.2", 0),
            ("c", "2.5", "0x1", 1),
            ("b", "800", "169.254.0.1", 0),
            ("down", "800", "0x1", 1),
        ];
        for (index, (name, ..)) in best_first.into_iter().enumerate() {
            assert_eq!(best(&best_first[index..], ("NET_DEVICES", "all")), [name; 2]);
        }
    }

    #[test]
    fn distance_chooses_only_within_one_fabric() {
        for [first, same, other] in
            [["0x1", "0x1", "0x7"], ["192.0.2.1", "192.0.2.2", "198.51.100.1"]]
        {
            let ports = [("a", "200", first, 0), ("b", "200", other, 1), ("c", "200", same, 1)];
            assert_eq!(best(&ports, ("NET_DEVICES", "all")), ["a", "c"]);
            assert_eq!(best(&ports, ("NET_DEVICES", "^c")), ["a", "a"]);
            assert_eq!(best(&ports, ("NET_DEVICES", "^a")), ["b", "b"]);
        }
    }

    #[test]
    fn the_subnet_is_that_of_the_gid_in_use() {
        let ports = [("a", "200", "192.0.2.1", 0), ("b", "200", "192.0.2.2", 1)];
        assert_eq!(best(&ports, ("IB_GID_INDEX", "3")), ["a", "b"]);
        assert_eq!(best(&ports, ("IB_GID_INDEX", "2")), ["a", "a"]);
    }

    #[test]
    fn a_port_has_a_path_for_each_link_and_for_each_280_gigabits() {
        let (class, net) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        for (bond, mode) in [
            ("lacp", "802.3ad 4"),
            ("spare", "active-backup 1"),
            ("vlan/lower_xor", "balance-xor 2"),
        ] {
            write(net.path(), &format!("{bond}/bonding/mode"), mode);
            write(net.path(), &format!("{bond}/bonding/slaves"), "a b c");
        }
        write(net.path(), "plain/mtu", "9000");
        for (gigabits, interface, paths) in [
            ("200", "", 1),
            ("400", "", 2),
            ("800", "plain", 3),
            ("25", "lacp", 3),
            ("25", "spare", 1),
            ("400", "vlan", 6),
            ("800", "lacp", 8),
            ("", "lacp", 3),
        ] {
            write(class.path(), "nic/ports/1/rate", &format!("{gigabits} Gb/sec (4X NDR)"));
            write(class.path(), "nic/ports/1/gid_attrs/ndevs/3", interface);
            let port = &list(class.path(), ["nic"])[0];
            assert_eq!(port.paths(3, net.path()), paths, "{gigabits} on {interface:?}");
        }
    }

    #[test]
    fn only_roce_v2_has_a_traffic_class_and_the_hosts_own_comes_first() {
        let class = tempfile::tempdir().unwrap();
        write(class.path(), "roce/ports/1/gid_attrs/types/0", "IB/RoCE v1");
        write(class.path(), "roce/ports/1/gid_attrs/types/1", "RoCE v2");
        let port = &list(class.path(), ["roce"])[0];
        let classes = || [0, 1].map(|index| port.traffic_class(port.gid(index, [1; 16])));
        assert_eq!(classes(), [0, 106]);
        write(class.path(), "roce/tc/1/traffic_class", "Global tclass=162");
        assert_eq!(classes(), [0, 162]);
    }
}
