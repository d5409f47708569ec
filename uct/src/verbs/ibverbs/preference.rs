//! Which port to prefer, and which of its addresses, partitions and traffic classes.

use std::cmp::Reverse;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use ucs::settings::Partition;
use ucs::topology::{Locality, Topology};

/// A port as sysfs shows it, which is much quicker to ask than an open device.
pub struct Candidate {
    pub device: String,
    pub number: u8,
    /// The device's.
    directory: PathBuf,
}

impl Candidate {
    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.directory.join(file)).unwrap_or_default()
    }

    fn attribute(&self, name: &str) -> String {
        self.read(&format!("ports/{}/{name}", self.number))
    }

    pub fn locality(&self) -> Locality {
        Locality::of_device(&self.directory)
    }

    /// From a line such as `2.5 Gb/sec (1X SDR)`.
    fn megabits(&self) -> u32 {
        let gigabits = self.attribute("rate").split(' ').next().and_then(|it| it.parse().ok());
        (1000.0 * gigabits.unwrap_or(0.0_f64)) as u32
    }

    pub fn gid(&self, index: u8, bytes: [u8; 16]) -> Gid {
        let is_v2 = self.attribute(&format!("gid_attrs/types/{index}")).contains("v2");
        Gid { index, bytes, is_v2 }
    }

    /// What UCX would use, since sites have made that their switches' lossless class.
    pub fn traffic_class(&self, gid: Option<Gid>) -> u8 {
        const DSCP_26_WITH_ECN: u8 = 106;
        if !gid.is_some_and(|gid| gid.is_v2) {
            return 0;
        }
        let set = self.read(&format!("tc/{}/traffic_class", self.number));
        let class = set.lines().find_map(|line| line.strip_prefix("Global tclass=")?.parse().ok());
        class.unwrap_or(DSCP_26_WITH_ECN)
    }
}

/// The ports of `devices`, best first. `class` is the directory that has one for each device.
///
/// Distance counts only among equals: ranks that each took their nearest port could end up on
/// fabrics that do not meet, such as the one for computing and the one for storage.
pub fn ports(class: &Path, devices: &[&str], topology: &Topology) -> Vec<Candidate> {
    let mut ports = Vec::new();
    for &device in devices {
        let directory = class.join(device);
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
    ports.sort_by_cached_key(|port| {
        let link = (port.attribute("link_layer").contains("Ethernet"), Reverse(port.megabits()));
        (link, topology.distance(&port.locality()), port.device.clone(), port.number)
    });
    ports
}

#[derive(Clone, Copy)]
pub struct Gid {
    pub index: u8,
    pub bytes: [u8; 16],
    is_v2: bool,
}

/// RoCE v2 before v1, a routable address before a link-local one, and IPv4 before IPv6.
pub fn gid(table: impl Iterator<Item = Gid>) -> Option<Gid> {
    table.min_by_key(|gid| {
        let address = Ipv6Addr::from(gid.bytes);
        let ipv4 = address.to_ipv4_mapped();
        let is_local = ipv4.map_or(address.is_unicast_link_local(), |ipv4| ipv4.is_link_local());
        (!gid.is_v2, is_local, ipv4.is_none())
    })
}

/// The index of a key in a port's `table`. Full membership comes first, since limited members
/// cannot talk to each other.
pub fn partition(table: impl Iterator<Item = u16>, wanted: Option<Partition>) -> Option<u16> {
    let suits = |key| Partition::of_key(key).is_some_and(|it| wanted.is_none_or(|one| one == it));
    let mut suitable = table.zip(0..).filter(|&(key, _)| suits(key)).peekable();
    let first = suitable.peek().copied();
    suitable.find(|&(key, _)| key & Partition::FULL_MEMBER != 0).or(first).map(|(_, index)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(class: &Path, file: &str, text: &str) {
        let path = class.join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{text}\n")).unwrap();
    }

    #[test]
    fn infiniband_and_speed_come_before_distance() {
        let class = tempfile::tempdir().unwrap();
        let best_first = [
            ("ib1", 2, "InfiniBand", "200 Gb/sec (4X HDR)", "0-3"),
            ("ib0", 1, "InfiniBand", "200 Gb/sec (4X HDR)", "4-7"),
            ("ib1", 1, "InfiniBand", "2.5 Gb/sec (1X SDR)", "0-3"),
            ("roce", 1, "Ethernet", "400 Gb/sec (4X NDR)", "4-7"),
            ("an0", 1, "Ethernet", "40 Gb/sec (4X QDR)", "0-3"),
        ];
        for (device, number, layer, rate, cpus) in best_first {
            write(class.path(), &format!("{device}/ports/{number}/link_layer"), layer);
            write(class.path(), &format!("{device}/ports/{number}/rate"), rate);
            write(class.path(), &format!("{device}/device/local_cpulist"), cpus);
        }
        let topology = Topology::seen_from([0].into());
        let ranked = ports(class.path(), &["an0", "ib0", "ib1", "roce"], &topology);
        let ranked: Vec<_> = ranked.iter().map(|port| (&*port.device, port.number)).collect();
        assert_eq!(ranked, best_first.map(|(device, number, ..)| (device, number)));
    }

    #[test]
    fn only_roce_v2_has_a_traffic_class_and_the_hosts_own_comes_first() {
        let class = tempfile::tempdir().unwrap();
        write(class.path(), "roce/ports/1/gid_attrs/types/0", "IB/RoCE v1");
        write(class.path(), "roce/ports/1/gid_attrs/types/1", "RoCE v2");
        let port = &ports(class.path(), &["roce"], &Topology::default())[0];
        let classes = || [0, 1].map(|index| port.traffic_class(Some(port.gid(index, [1; 16]))));
        assert_eq!((classes(), port.traffic_class(None)), ([0, 106], 0));
        write(class.path(), "roce/tc/1/traffic_class", "Global tclass=162");
        assert_eq!(classes(), [0, 162]);
    }

    #[test]
    fn a_routable_roce_v2_entry_is_preferred() {
        let table = [
            ("fe80::1", false),
            ("::ffff:192.0.2.1", false),
            ("fe80::1", true),
            ("::ffff:169.254.0.1", true),
            ("2001:db8::1", true),
            ("::ffff:192.0.2.1", true),
        ];
        let entry = |((text, is_v2), index): (&(&str, bool), u8)| Gid {
            index,
            bytes: text.parse::<Ipv6Addr>().unwrap().octets(),
            is_v2: *is_v2,
        };
        for len in 1..=table.len() {
            let chosen = gid(table[..len].iter().zip(0..).map(entry)).unwrap();
            assert_eq!(usize::from(chosen.index), len - 1);
        }
    }

    #[test]
    fn a_partition_is_found_by_its_number_and_as_a_full_member_if_possible() {
        let table = [0x8000, 0x7fff, 0x0002, 0x8003, 0x8002];
        let index = |len, wanted| partition(table.into_iter().take(len), Partition::of_key(wanted));
        assert_eq!([1, 3, 5].map(|len| index(len, 0)), [None, Some(1), Some(3)]);
        assert_eq!(
            [2, 0x8003, 0x7fff, 4].map(|key| index(5, key)),
            [Some(4), Some(3), Some(1), None]
        );
    }
}
