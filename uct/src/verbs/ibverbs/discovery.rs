//! Opening the port to use, and reading its address and limits.

use super::gids::{Source, Table};
use super::ports::{self, Candidate};
use super::{Nic, Owned, Plain, check, mlx5, preference, queue_pair};
use crate::verbs::device::{Address, Device, MAX_INLINE, Port};
use rdma_sys::*;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::path::Path;
use std::sync::{Arc, Once};
use ucs::dynamic::SharedLibrary;
use ucs::processor::Design;
use ucs::settings::{Partition, Value, Values};
use ucs::topology::Topology;
use ucs::{Result, bail, error, log};

/// Vendors, by their numbers.
const MELLANOX: u32 = 0x02c9;
const BROADCOM: u32 = 0x14e4;
const HISILICON: u32 = 0x19e5;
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

    fn named(&self) -> BTreeMap<String, *mut ibv_device> {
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

/// Opens the best port that works. An error gives each one's reason.
pub fn open(settings: &Values, needs_dc: bool) -> Result<Arc<dyn Device>> {
    let list = List::new();
    let is_unloadable = std::io::Error::last_os_error().raw_os_error() == Some(libc::ELIBACC);
    let devices = list.named();
    if devices.is_empty() && is_unloadable {
        bail!(
            NoDevice,
            "libibverbs.so.1 cannot be loaded; install libibverbs1, or set LD_LIBRARY_PATH"
        );
    } else if devices.is_empty() {
        bail!(NoDevice, "this host has no RDMA device that libibverbs knows; see `ibv_devinfo`");
    }
    static FORKS: Once = Once::new();
    FORKS.call_once(survive_forks);
    let (topology, mut reasons) = (Topology::of_this_thread(), Vec::new());
    let all = ports::list(Path::new("/sys/class/infiniband"), devices.keys());
    for port in ports::rank(all, settings, &ports::subnets(), &topology) {
        // SAFETY: the list is alive.
        match unsafe { open_port(devices[&port.device], &port, settings, needs_dc) } {
            Ok(mut nic) => {
                nic.port.numa_node = topology.node_for_buffers(&port.locality());
                let gid_index = nic.source.as_ref().map_or(0, Source::last_index);
                nic.port.paths = port.paths(gid_index, Path::new("/sys/class/net"));
                return Ok(Arc::new(Arc::new(nic)));
            }
            Err(why) => {
                log!(Debug, "skipping {}: {why}", port.device);
                reasons.push(format!("{}: {why}", port.device));
            }
        }
    }
    bail!(NoDevice, "{}", reasons.join("; "))
}

/// # Safety
/// `device` must be in a live [`List`].
unsafe fn open_port(
    device: *mut ibv_device,
    candidate: &Candidate,
    settings: &Values,
    needs_dc: bool,
) -> Result<Nic> {
    let number = candidate.number;
    if !candidate.is_among(&settings.net_devices) {
        bail!(NoDevice, "port {number} is left out by UCX_NET_DEVICES");
    }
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
    let (port, sources, partition_index) = describe(&context, candidate, &limits, settings)
        .map_err(|why| error!(NoDevice, "port {number} {why}"))?;
    // The library would abort when the async thread destroys a queue pair beside a poll.
    if limits.vendor_id == MELLANOX
        && std::env::var_os("MLX5_SINGLE_THREADED").is_some_and(|it| it == "1")
    {
        const REMEDY: &str = "unset MLX5_SINGLE_THREADED, since two threads use the device";
        static WARNING: Once = Once::new();
        WARNING.call_once(|| log!(Warn, "{} is left out: {REMEDY}", candidate.device));
        bail!(Unsupported, "{REMEDY}");
    }
    let gains_by_relaxing = limits.vendor_id == MELLANOX && Design::here().is_amd();
    let action = "allocate a protection domain";
    let mut nic = Nic {
        // SAFETY: the context is open.
        domain: unsafe { Owned::new(ibv_alloc_pd(context.raw()), ibv_dealloc_pd, action)? },
        partition_index,
        context,
        port,
        number,
        source: None,
        ack_timeout: queue_pair::ack_timeout(settings.rc_timeout.0),
        service_level: settings.ib_service_level.0.map_or(0, |level| level.0 as u8),
        traffic_class: 0,
        is_relaxed: settings.ib_relaxed_ordering.0.map_or(gains_by_relaxing, |wanted| wanted.0),
        send_segments: send_segments(&limits),
        mlx5,
        mailboxes: Default::default(),
    };
    // A container may see GIDs that it cannot use, and some devices have no datagrams at all.
    let mut refusal = None;
    for source in sources {
        let gid = source.gid;
        (nic.port.address.gid, nic.source) = (Some(gid.bytes), Some(source));
        let class = settings.ib_traffic_class.0.map(|class| class.0 as u8);
        nic.traffic_class = class.unwrap_or_else(|| candidate.traffic_class(gid));
        match nic.handle_for(nic.port.address).map(drop) {
            Ok(()) => return Ok(nic),
            Err(why) => _ = refusal.get_or_insert(why),
        }
    }
    refusal.map_or(Ok(nic), Err)
}

/// One is enough, but HiSilicon's older drivers grant any inline size, and then refuse a send that
/// does not fit in 16 bytes for each segment beyond two.
fn send_segments(limits: &ibv_device_attr) -> u32 {
    let wanted = if limits.vendor_id == HISILICON { 2 + MAX_INLINE as i32 / 16 } else { 1 };
    wanted.min(limits.max_sge).max(1) as u32
}

/// A port, the GIDs to try if it needs one, and the index of its partition. An error completes the
/// sentence "port 1 ...".
fn describe(
    context: &Owned<ibv_context>,
    candidate: &Candidate,
    limits: &ibv_device_attr,
    settings: &Values,
) -> Result<(Port, Vec<Source>, u16)> {
    let number = candidate.number;
    let mut port = ibv_port_attr::zeroed();
    // SAFETY: the context is open.
    check(unsafe { ___ibv_query_port(context.raw(), number, &mut port) }, "be queried")?;
    let is_ethernet = port.link_layer == LINK_LAYER_ETHERNET;
    if port.state != ibv_port_state::IBV_PORT_ACTIVE {
        bail!(NoDevice, "is not active");
    } else if !is_ethernet && port.lid == 0 {
        bail!(NoDevice, "has no LID; is a subnet manager running?");
    }
    let table = Table { port: candidate.clone(), len: port.gid_tbl_len.max(0) as usize };
    let gids = match settings.ib_gid_index.0 {
        Some(index) => {
            let found = u8::try_from(index).ok().and_then(|index| table.get(context, index));
            vec![found.ok_or_else(|| error!(NoDevice, "has no GID {index} (UCX_IB_GID_INDEX)"))?]
        }
        None if is_ethernet || port.flags & GRH_REQUIRED != 0 => {
            let found =
                Some(preference::gids(table.entries(context))).filter(|gids| !gids.is_empty());
            found.ok_or_else(|| error!(NoDevice, "has no GID; give its interface an address"))?
        }
        None => Vec::new(),
    };
    let partition = match is_ethernet {
        true => 0,
        false => find_partition(context, number, port.pkey_tbl_len, settings.ib_partition.0)?,
    };
    let lid = if is_ethernet { 0 } else { port.lid };
    // Broadcom's library hides a shared receive that was flushed, which would be lost for good.
    let shares_receives = limits.max_srq > 0 && limits.vendor_id != BROADCOM;
    let active_mtu: u16 = 128 << port.active_mtu.clamp(1, 5);
    let count = |limit: i32| limit.max(0) as usize;
    let port = Port {
        name: candidate.name(),
        address: Address { lid, gid: None },
        mtu: settings.ib_path_mtu.0.map_or(active_mtu, |most| active_mtu.min(most.0)),
        max_transfer: port.max_msg_sz.min(1 << 30),
        max_reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(0, 16) as u8,
        max_work: count(limits.max_qp_wr),
        max_completions: count(limits.max_cqe),
        max_shared_receives: if shares_receives { count(limits.max_srq_wr) } else { 0 },
        atomics: limits.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE,
        empty_writes: matches!(limits.vendor_id, MELLANOX | SOFT_ROCE),
        paths: 1,
        numa_node: None,
    };
    Ok((port, gids.into_iter().map(|gid| Source::new(table.clone(), gid)).collect(), partition))
}

fn find_partition(
    context: &Owned<ibv_context>,
    port: u8,
    entries: u16,
    wanted: Option<Partition>,
) -> Result<u16> {
    let read_key = |index: u16| {
        let mut key = 0;
        // SAFETY: the context is open. A failure leaves the key zero, which is no partition's.
        unsafe { ibv_query_pkey(context.raw(), port, index.into(), &mut key) };
        u16::from_be(key)
    };
    match (preference::partition((0..entries).map(read_key), wanted), wanted) {
        (None, Some(wanted)) => {
            bail!(NoDevice, "is not in partition {} (UCX_IB_PKEY)", wanted.show())
        }
        (index, _) => Ok(index.unwrap_or(0)),
    }
}
