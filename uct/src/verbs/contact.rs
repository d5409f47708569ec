//! A datagram queue pair's address, in 6 to 29 bytes.

use super::device::Address;
use crate::neighbours::Process;

const LID: u8 = 1 << 3;
const IPV4: u8 = 1 << 4;
const GID: u8 = 1 << 5;
const PROCESS: u8 = 1 << 6;
const MTU: u8 = 0b111;
const IPV4_PREFIX: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contact {
    pub address: Address,
    pub queue: u32,
    pub mtu: u16,
    pub process: Option<Process>,
}

impl Contact {
    pub const MAX_LEN: usize = 29;

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![(self.mtu >> 8).ilog2() as u8];
        let mut add = |flag, part: &[u8]| {
            bytes[0] |= flag;
            bytes.extend(part);
        };
        add(0, &self.queue.to_le_bytes()[..3]);
        if self.address.lid != 0 {
            add(LID, &self.address.lid.to_le_bytes());
        }
        match self.address.gid {
            Some(gid) if gid.starts_with(&IPV4_PREFIX) => add(IPV4, &gid[12..]),
            Some(gid) => add(GID, &gid),
            None => {}
        }
        if let Some(process) = self.process {
            add(PROCESS, &process.encode());
        }
        bytes
    }

    /// Ignores what follows the contact.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&flags, mut rest) = bytes.split_first()?;
        let mut take = |flag, len| rest.split_off(..if flags & flag == flag { len } else { 0 });
        let number = |part: &[u8]| part.iter().rfold(0, |sum, &byte| sum << 8 | u32::from(byte));
        let (queue, lid) = (number(take(0, 3)?), number(take(LID, 2)?) as u16);
        let gid = match (take(IPV4, 4)?, take(GID, 16)?) {
            ([], gid) => gid.try_into().ok(),
            (ipv4, _) => [&IPV4_PREFIX, ipv4].concat().try_into().ok(),
        };
        let process = take(PROCESS, Process::LEN)?.try_into().ok().and_then(Process::decode);
        (flags & MTU <= 4 && (lid != 0 || gid.is_some())).then(|| Self {
            address: Address { lid, gid },
            queue,
            mtu: 256 << (flags & MTU),
            process,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::Ipv4Addr;

    #[test]
    fn every_kind_of_address_comes_back_and_none_survives_truncation() {
        let ipv4 = Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped().octets();
        let process = Some(Process { id: 4_194_303, namespace: 4_026_531_836 });
        for (lid, gid, process, mtu, len) in [
            (7, None, None, 4096, 6),
            (0, Some(ipv4), process, 1024, 15),
            (0, Some([9; 16]), None, 256, 20),
            (7, Some([9; 16]), process, 2048, Contact::MAX_LEN),
        ] {
            let contact = Contact { address: Address { lid, gid }, queue: 0xab_cdef, mtu, process };
            let bytes = contact.encode();
            assert_eq!((bytes.len(), Contact::decode(&bytes)), (len, Some(contact)));
            assert!((0..len).all(|len| Contact::decode(&bytes[..len]).is_none()));
        }
    }

    proptest::proptest! {
        #[test]
        fn whatever_decodes_encodes_again(bytes: Vec<u8>) {
            if let Some(contact) = Contact::decode(&bytes) {
                assert_eq!(Contact::decode(&contact.encode()), Some(contact));
            }
        }
    }
}
