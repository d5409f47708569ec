//! Placement on a machine that hwloc makes up: two packages, each of two NUMA nodes of four cores.

use ucs::topology::{Locality, Topology};

#[test]
fn the_nearest_device_and_node_are_chosen() {
    // The last two have our cgroup forbid whatever of it this machine lacks.
    for (name, value) in [
        ("HWLOC_SYNTHETIC", "package:2 group:2 [numa] core:4 pu:1"),
        ("HWLOC_THISSYSTEM", "1"),
        ("HWLOC_THISSYSTEM_ALLOWED_RESOURCES", "1"),
    ] {
        // SAFETY: this is the program's only test, so no other thread reads the environment.
        unsafe { std::env::set_var(name, value) };
    }
    let devices = ["", "0-3", "8-11", "12-15"].map(Locality::from_list);
    for (binding, nearest, node) in [
        ("1", 1, 0),
        // No device is on its own node, but one is in its package.
        ("5", 1, 1),
        ("9,10", 2, 2),
        ("15", 3, 3),
        // It spans two nodes, so the buffers go to the device's.
        ("8-15", 2, 2),
        ("0-15", 1, 0),
    ] {
        let topology = Topology::seen_from(Locality::from_list(binding).cpus);
        let chosen = (0..devices.len()).min_by_key(|&index| topology.distance(&devices[index]));
        assert_eq!(chosen, Some(nearest), "bound to {binding}");
        assert_eq!(topology.node_for_buffers(&devices[nearest]), Some(node), "bound to {binding}");
    }
}
