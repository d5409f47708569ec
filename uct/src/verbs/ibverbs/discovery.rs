//! Finding the port to use, and its address.

use super::{Nic, Owned, Plain, check, mlx5};
use crate::verbs::device::{Address, Device, Port};
use rdma_sys::*;
use std::ffi::{CStr, c_int};
use std::net::Ipv6Addr;
use std::path::Path;
use std::sync::{Arc, Once};
use ucs::dynamic::SharedLibrary;
use ucs::settings::Values;
use ucs::topology::{Locality, Topology};
use ucs::{Result, bail, error, log};

/// Vendors, by their numbers.
const MELLANOX: u32 = 0x02c9;
const BROADCOM: u32 = 0x14e4;
const SOFT_ROCE: u32 = 0xff_ffff;

const LINK_LAYER_ETHERNET: u8 = 2;
const GRH_REQUIRED: u8 = 1;

/// The library's list of devices.
struct List {
    devices: *mut *mut ibv_device,
    len: usize,
}

impl List {
    fn new() -> Self {
        let mut len = 0;
        // SAFETY: the call only writes the count.
        let devices = unsafe { ibv_get_device_list(&mut len) };
        Self { devices, len: if devices.is_null() { 0 } else { len as usize } }
    }

    fn named(&self) -> Vec<(String, *mut ibv_device)> {
        // SAFETY: the list holds `len` devices, each with a name.
        let entry = |index| unsafe {
            let device = *self.devices.add(index);
            (CStr::from_ptr(ibv_get_device_name(device)).to_string_lossy().into_owned(), device)
        };
        (0..self.len).map(entry).collect()
    }
}

impl Drop for List {
    fn drop(&mut self) {
        if !self.devices.is_null() {
            // SAFETY: freed once. Open devices outlive their list.
            unsafe { ibv_free_device_list(self.devices) };
        }
    }
}

fn sysfs(device: &str) -> std::path::PathBuf {
    Path::new("/sys/class/infiniband").join(device)
}

/// An old kernel may leave the pages that a device uses to a forked child, and give the parent
/// copies. The library can keep those pages from children, but some versions would on any kernel.
fn survive_forks() {
    const DISABLED: c_int = 0;
    // SAFETY: the library is loaded already, and that is the function's type.
    let status = unsafe {
        SharedLibrary::load(c"libibverbs.so.1", libc::RTLD_LOCAL, "libibverbs1")
            .and_then(|it| it.function::<extern "C" fn() -> c_int>(c"ibv_is_fork_initialized"))
    };
    if status.is_ok_and(|status| status() != DISABLED) {
        return;
    }
    // SAFETY: it refuses if memory has been registered already.
    if let Err(why) = check(unsafe { ibv_fork_init() }, "protect RDMA memory from forks") {
        log!(Warn, "{why}; set RDMAV_FORK_SAFE=1 if this program forks");
    }
}

/// Opens the nearest port that works. An error gives each device's reason.
pub fn open(settings: &Values, needs_dc: bool) -> Result<Arc<dyn Device>> {
    let list = List::new();
    let locate = |(name, device): (String, _)| (Locality::of_device(&sysfs(&name)), name, device);
    let mut devices: Vec<_> = list.named().into_iter().map(locate).collect();
    if devices.is_empty() {
        bail!(NoDevice, "this host has no RDMA device that libibverbs knows; see `ibv_devinfo`");
    }
    static FORKS: Once = Once::new();
    FORKS.call_once(survive_forks);
    let topology = Topology::of_this_thread();
    devices.sort_by_cached_key(|(locality, name, _)| (topology.distance(locality), name.clone()));
    let mut reasons = Vec::new();
    for (locality, name, device) in devices {
        let node = topology.node_for_buffers(&locality);
        // SAFETY: the list is alive.
        match unsafe { open_device(device, &name, node, settings, needs_dc) } {
            Ok(nic) => return Ok(Arc::new(Arc::new(nic))),
            Err(why) => {
                log!(Debug, "skipping {name}: {why}");
                reasons.push(format!("{name}: {why}"));
            }
        }
    }
    bail!(NoDevice, "{}", reasons.join("; "))
}

/// # Safety
/// `device` must be in a live [`List`].
unsafe fn open_device(
    device: *mut ibv_device,
    name: &str,
    numa_node: Option<u32>,
    settings: &Values,
    needs_dc: bool,
) -> Result<Nic> {
    // SAFETY: the caller's promise.
    let (context, transport) = unsafe {
        (
            Owned::new(ibv_open_device(device), ibv_close_device, "open it")?,
            (*device).transport_type,
        )
    };
    if transport != ibv_transport_type::IBV_TRANSPORT_IB {
        bail!(Unsupported, "it is neither InfiniBand nor RoCE");
    }
    // SAFETY: the caller's promise.
    let mlx5 = needs_dc.then(|| unsafe { mlx5::Library::for_device(device) }).transpose()?;
    let mut limits = ibv_device_attr::zeroed();
    // SAFETY: the context is open.
    check(unsafe { ibv_query_device(context.raw(), &mut limits) }, "query it")?;
    let mut reasons = Vec::new();
    for number in 1..=limits.phys_port_cnt {
        let (port, gid_index) = match describe(&context, name, number, &limits, settings) {
            Ok(found) => found,
            Err(why) => {
                reasons.push(format!("port {number} {why}"));
                continue;
            }
        };
        let action = "allocate a protection domain";
        return Ok(Nic {
            // SAFETY: the context is open.
            domain: unsafe { Owned::new(ibv_alloc_pd(context.raw()), ibv_dealloc_pd, action)? },
            partition_index: find_partition(&context, number, limits.max_pkeys),
            context,
            port: Port { numa_node, ..port },
            number,
            gid_index,
            service_level: settings.ib_service_level.0.map_or(0, |level| level.0 as u8),
            traffic_class: settings.ib_traffic_class.0.map_or(0, |class| class.0 as u8),
            mlx5,
            mailboxes: Default::default(),
        });
    }
    bail!(NoDevice, "{}", reasons.join(", "))
}

/// A port, and the index of its GID. An error completes the sentence "port 1 ...".
fn describe(
    context: &Owned<ibv_context>,
    device: &str,
    number: u8,
    limits: &ibv_device_attr,
    settings: &Values,
) -> Result<(Port, u8)> {
    let name = format!("{device}:{number}");
    if !settings.net_devices.allows(&[&name, device]) {
        bail!(NoDevice, "is left out by UCX_NET_DEVICES");
    }
    let mut port = ibv_port_attr::zeroed();
    // SAFETY: the context is open.
    check(unsafe { ___ibv_query_port(context.raw(), number, &mut port) }, "be queried")?;
    let is_ethernet = port.link_layer == LINK_LAYER_ETHERNET;
    if port.state != ibv_port_state::IBV_PORT_ACTIVE {
        bail!(NoDevice, "is not active");
    } else if !is_ethernet && port.lid == 0 {
        bail!(NoDevice, "has no LID; is a subnet manager running?");
    }
    let read_gid = |index: u8| {
        let mut gid = ibv_gid { raw: [0; 16] };
        // SAFETY: the context is open, and every GID is 16 bytes.
        let bytes = unsafe {
            (ibv_query_gid(context.raw(), number, index.into(), &mut gid) == 0).then_some(gid.raw)
        };
        let bytes = bytes.filter(|bytes| bytes[8..] != [0; 8])?;
        let kind = sysfs(device).join(format!("ports/{number}/gid_attrs/types/{index}"));
        let is_v2 = std::fs::read_to_string(kind).is_ok_and(|kind| kind.contains("v2"));
        Some(Gid { index, bytes, is_v2 })
    };
    let gid = match settings.ib_gid_index.0 {
        Some(index) => {
            let found = u8::try_from(index).ok().and_then(read_gid);
            Some(found.ok_or_else(|| error!(NoDevice, "has no GID {index} (UCX_IB_GID_INDEX)"))?)
        }
        None if is_ethernet || port.flags & GRH_REQUIRED != 0 => {
            let found = best((0..=u8::MAX).take(port.gid_tbl_len as usize).filter_map(read_gid));
            Some(
                found
                    .ok_or_else(|| error!(NoDevice, "has no GID; give its interface an address"))?,
            )
        }
        None => None,
    };
    let lid = if is_ethernet { 0 } else { port.lid };
    // Broadcom's library hides a shared receive that was flushed, which would be lost for good.
    let shares_receives = limits.max_srq > 0 && limits.vendor_id != BROADCOM;
    let count = |limit: i32| limit.max(0) as usize;
    let port = Port {
        name,
        address: Address { lid, gid: gid.map(|gid| gid.bytes) },
        mtu: 128 << port.active_mtu.clamp(1, 5),
        max_transfer: port.max_msg_sz.min(1 << 30),
        max_reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(0, 16) as u8,
        max_work: count(limits.max_qp_wr),
        max_completions: count(limits.max_cqe),
        max_shared_receives: if shares_receives { count(limits.max_srq_wr) } else { 0 },
        atomics: limits.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE,
        empty_writes: matches!(limits.vendor_id, MELLANOX | SOFT_ROCE),
        numa_node: None,
    };
    Ok((port, gid.map_or(0, |gid| gid.index)))
}

/// The first partition of which the port is a full member: limited members cannot talk to each other.
fn find_partition(context: &Owned<ibv_context>, port: u8, entries: u16) -> u16 {
    const FULL_MEMBER: u16 = 1 << 15;
    let is_full = |&index: &u16| {
        let mut key = 0;
        // SAFETY: the context is open.
        let status = unsafe { ibv_query_pkey(context.raw(), port, index.into(), &mut key) };
        status == 0 && u16::from_be(key) > FULL_MEMBER
    };
    (0..entries).find(is_full).unwrap_or(0)
}

#[derive(Clone, Copy)]
struct Gid {
    index: u8,
    bytes: [u8; 16],
    is_v2: bool,
}

/// RoCE v2 before v1, a routable address before a link-local one, and IPv4 before IPv6.
fn best(gids: impl Iterator<Item = Gid>) -> Option<Gid> {
    gids.min_by_key(|gid| {
        let address = Ipv6Addr::from(gid.bytes);
        let ipv4 = address.to_ipv4_mapped();
        let is_local = ipv4.map_or(address.is_unicast_link_local(), |ipv4| ipv4.is_link_local());
        (!gid.is_v2, is_local, ipv4.is_none())
    })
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
        let gid = |((text, is_v2), index): (&(&str, bool), u8)| Gid {
            index,
            bytes: text.parse::<Ipv6Addr>().unwrap().octets(),
            is_v2: *is_v2,
        };
        for len in 1..=table.len() {
            let chosen = best(table[..len].iter().zip(0..).map(gid)).unwrap();
            assert_eq!(usize::from(chosen.index), len - 1);
        }
    }
}
