//! Which of a port's addresses and partitions to prefer.

use std::net::Ipv6Addr;
use ucs::settings::Partition;

#[derive(Clone, Copy)]
pub struct Gid {
    pub index: u8,
    pub bytes: [u8; 16],
    pub is_v2: bool,
}

pub fn is_routable(gid: Ipv6Addr) -> bool {
    let is_local =
        gid.to_ipv4_mapped().map_or(gid.is_unicast_link_local(), |it| it.is_link_local());
    !is_local && !gid.is_unspecified()
}

/// Worst first: RoCE v1, a link-local address, and IPv6.
fn drawbacks(gid: &Gid) -> [bool; 3] {
    let address = Ipv6Addr::from(gid.bytes);
    [!gid.is_v2, !is_routable(address), address.to_ipv4_mapped().is_none()]
}

/// Best first.
pub fn gids(table: impl Iterator<Item = Gid>) -> Vec<Gid> {
    let mut gids = Vec::from_iter(table);
    gids.sort_by_key(drawbacks);
    gids
}

/// The first of [`gids`]. An entry may cost a read of sysfs, so it stops at one that has no drawback.
pub fn best_gid(table: impl Iterator<Item = Gid>) -> Option<Gid> {
    let mut others = Vec::new();
    for gid in table {
        if drawbacks(&gid) == [false; 3] {
            return Some(gid);
        }
        others.push(gid);
    }
    others.into_iter().min_by_key(drawbacks)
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
        let sorted = gids(table.iter().zip(0..).map(entry));
        assert!(sorted.iter().map(|gid| gid.index).eq((0..6).rev()));
        for last in 0..6 {
            assert_eq!(best_gid(table.iter().zip(0..=last).map(entry)).unwrap().index, last);
        }
        let beyond = std::iter::from_fn(|| panic!("it reads past the best"));
        assert_eq!(best_gid(table.iter().zip(0..).map(entry).chain(beyond)).unwrap().index, 5);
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
