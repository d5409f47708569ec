use crate::rig::*;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

const LEN: usize = 1 << 20;

/// Fresh pages, in place of those at `place` unless it is null.
fn map(place: *mut u8) -> &'static mut [u8] {
    let fixed = if place.is_null() { MapFlags::empty() } else { MapFlags::FIXED };
    let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | fixed);
    // SAFETY: only this test's own mappings are replaced, once their slices are out of use.
    unsafe {
        let start = mmap_anonymous(place.cast(), LEN, rights, flags).unwrap();
        std::slice::from_raw_parts_mut(start.cast(), LEN)
    }
}

/// A registration that outlived its mapping would go on using the old pages.
#[test]
fn memory_that_is_mapped_anew_sends_and_receives_its_new_bytes() {
    each_pair(|pair| {
        let places = [(); 2].map(|()| map(std::ptr::null_mut()).as_mut_ptr());
        for round in 0..4 {
            let [source, target] = places.map(map);
            source.copy_from_slice(&payload(round, LEN));
            let received = pair.bob.scope(|scope| {
                scope.send(&pair.to_bob, 1, source);
                let stalled = |_: &_| eprint!("{}{}", pair.alice.dump(), pair.bob.dump());
                scope.wait_timeout(scope.recv(1, target), PATIENCE).inspect_err(stalled)
            });
            assert!(received.unwrap().len == LEN && source == target, "round {round}");
        }
        for place in places {
            // SAFETY: the slices are out of use.
            unsafe { munmap(place.cast(), LEN) }.unwrap();
        }
    });
}
