//! Which device is nearest, and which NUMA node should hold its buffers.
//!
//! The machine's shape comes from hwloc (feature `hwloc`). Without it, a device is either local
//! to the thread or not, and buffers go wherever the kernel puts them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

/// Has the binary that invokes it [load libhwloc on first use](crate::late_binding).
#[macro_export]
macro_rules! bind_hwloc_late {
    () => {
        $crate::stand_ins! {
            c"libhwloc.so.15" from "libhwloc15":
            fn hwloc_bitmap_free(bitmap: *mut ());
            fn hwloc_bitmap_next(bitmap: *mut (), previous: i32) -> i32;
            fn hwloc_get_nbobjs_by_depth(topology: *mut (), depth: i32) -> i32;
            fn hwloc_get_obj_by_depth(topology: *mut (), depth: i32, index: u32) -> *mut ();
            fn hwloc_topology_destroy(topology: *mut ());
            fn hwloc_topology_get_depth(topology: *mut ()) -> i32;
            fn hwloc_topology_get_support(topology: *mut ()) -> *mut ();
            fn hwloc_topology_init(topology: *mut ()) -> i32;
            fn hwloc_topology_load(topology: *mut ()) -> i32;
            fn hwloc_topology_set_flags(topology: *mut (), flags: u64) -> i32;
        }
    };
}

/// Processors, by the kernel's numbers.
pub type Cpus = BTreeSet<u32>;

/// The processors that the calling thread may run on; none if the kernel does not tell.
pub fn binding() -> Cpus {
    // The kernel refuses a mask that is shorter than its own, and libc's has 1,024 bits.
    const MOST: u32 = 8192;
    let mut mask = [0u64; MOST as usize / 64];
    // SAFETY: the mask is as long as is said.
    unsafe { libc::sched_getaffinity(0, size_of_val(&mask), mask.as_mut_ptr().cast()) };
    (0..MOST).filter(|cpu| mask[*cpu as usize / 64] >> (cpu % 64) & 1 == 1).collect()
}

/// Where a device is attached.
#[derive(Clone, Debug, Default)]
pub struct Locality {
    /// The processors next to it; none if that is unknown.
    pub cpus: Cpus,
}

impl Locality {
    /// Reads it from the device's directory under `/sys/class`.
    pub fn of_device(directory: &Path) -> Self {
        let list = std::fs::read_to_string(directory.join("device/local_cpulist"));
        Self::from_list(&list.unwrap_or_default())
    }

    /// From a list such as `0-3,8`.
    pub fn from_list(list: &str) -> Self {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
        };
        Self { cpus: list.trim().split(',').filter_map(range).flatten().map(u32::from).collect() }
    }
}

/// The machine, as seen from a thread.
#[derive(Clone, Debug, Default)]
pub struct Topology {
    binding: Cpus,
    /// The processors of every core, cache, package and group.
    groups: Vec<Cpus>,
    nodes: BTreeMap<u32, Cpus>,
}

impl Topology {
    /// From the processors that the calling thread may run on.
    pub fn of_this_thread() -> Self {
        Self::seen_from(binding())
    }

    /// From the processors in `binding`.
    pub fn seen_from(binding: Cpus) -> Self {
        // Discovery takes many milliseconds on a large machine.
        static MACHINE: LazyLock<Topology> = LazyLock::new(|| Topology::load().unwrap_or_default());
        Self { binding, ..MACHINE.clone() }
    }

    #[cfg(feature = "hwloc")]
    fn load() -> Option<Self> {
        // A device may be next to none of the processors that a cgroup leaves us.
        let machine = hwloc2::Topology::with_flags(vec![hwloc2::TopologyFlag::IncludeDisallowed])?;
        let mut this = Self::default();
        for object in (0..machine.depth()).flat_map(|depth| machine.objects_at_depth(depth)) {
            let cpus: Cpus = object.cpuset()?.into_iter().collect();
            // Memory hangs beside the tree of processors, where hwloc2 cannot list it.
            if let [node] = object.nodeset()?.into_iter().collect::<Vec<_>>()[..] {
                this.nodes.entry(node).or_default().extend(&cpus);
            }
            this.groups.push(cpus);
        }
        Some(this)
    }

    #[cfg(not(feature = "hwloc"))]
    fn load() -> Option<Self> {
        None
    }

    /// Lower is nearer: the size of the smallest part of the machine that holds the thread and
    /// touches the device, or zero if the thread never leaves the device's side.
    pub fn distance(&self, device: &Locality) -> usize {
        if !device.cpus.is_empty() && self.binding.is_subset(&device.cpus) {
            return 0;
        }
        let joins =
            |group: &&Cpus| self.binding.is_subset(group) && !group.is_disjoint(&device.cpus);
        self.groups.iter().filter(joins).map(Cpus::len).min().unwrap_or(usize::MAX)
    }

    /// The thread's node if it stays in one, and otherwise the device's.
    pub fn node_for_buffers(&self, device: &Locality) -> Option<u32> {
        let node_of = |cpus: &Cpus| {
            self.nodes.iter().find(|(_, node)| !cpus.is_empty() && cpus.is_subset(node))
        };
        let found = node_of(&self.binding).or_else(|| node_of(&device.cpus));
        found.filter(|_| self.nodes.len() > 1).map(|(&node, _)| node)
    }
}

/// Asks that the untouched pages at `bytes` come from `node`, and says whether the kernel agreed.
pub fn prefer_node(bytes: Range<usize>, node: u32) -> bool {
    const MPOL_PREFERRED: usize = 1;
    let mut mask = vec![0u64; node as usize / 64 + 1];
    mask[node as usize / 64] = 1 << (node % 64);
    // The kernel reads one bit fewer than it is told.
    let bits = 64 * mask.len() + 1;
    // SAFETY: a preference changes no memory's contents, and the mask is as long as is said.
    unsafe {
        libc::syscall(
            libc::SYS_mbind,
            bytes.start,
            bytes.len(),
            MPOL_PREFERRED,
            mask.as_ptr(),
            bits,
            0,
        ) == 0
    }
}
