//! The registration cache, where the kernel reports unmaps. One test, since reports are global.

use memmap2::{MmapMut, MmapOptions, RemapOptions};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::fs::File;
use ucs::rcache::Cache;

const MIB: usize = 1 << 20;

#[test]
fn only_private_memory_is_cached_and_its_mapping_stays_whole() {
    // SAFETY: the descriptor is not used. The flag asks for user mode only.
    let is_allowed = unsafe { userfaultfd(UserfaultfdFlags::from_bits_retain(1)) }.is_ok();
    let cache = Cache::new(8 * MIB);
    let acquire_middle = |memory: &MmapMut| {
        let middle = memory.as_ptr().addr() + MIB..memory.as_ptr().addr() + 2 * MIB;
        cache.acquire(middle.clone(), Ok, || true).map(|_| middle).unwrap()
    };

    let mut private = MmapMut::map_anon(4 * MIB).unwrap();
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit }).unwrap();
    assert!(cache.lookup(acquire_middle(&private)).is_none(), "there is no descriptor, for now");
    setrlimit(Resource::Nofile, limit).unwrap();

    let middle = acquire_middle(&private);
    // Other processors' kernels were much later to watch without faults.
    let is_cached = cache.lookup(middle).is_some();
    assert!(is_cached == is_allowed || (is_allowed && !cfg!(target_arch = "x86_64")));
    // SAFETY: nothing borrows it.
    unsafe { private.remap(64 * MIB, RemapOptions::new().may_move(true)) }.unwrap();

    let file = File::from(memfd_create("pages", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(4 * MIB as u64).unwrap();
    // SAFETY: its bytes are never touched.
    let shared = unsafe { MmapOptions::new().map_mut(&file) }.unwrap();
    let of_file = acquire_middle(&shared);
    file.set_len(0).and_then(|()| file.set_len(4 * MIB as u64)).unwrap();
    assert!(cache.lookup(of_file).is_none(), "its pages have been replaced");

    let middle = acquire_middle(&private);
    drop(private);
    assert!(cache.lookup(middle).is_none());

    let count_mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    let new_buffer = |_| {
        let mut buffer = MmapMut::map_anon(1).unwrap();
        buffer[0] = 1;
        cache.acquire(buffer.as_ptr().addr()..buffer.as_ptr().addr() + 1, Ok, || true).unwrap();
        buffer
    };
    let _kept = Vec::from_iter((0..20_000).map(new_buffer));
    assert!(count_mappings() < 18_000, "watched buffers do not merge");
}
