//! The short path allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use ucp::{Context, Settings};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn short_messages_allocate_nothing_once_the_pools_are_warm() -> ucp::Result<()> {
    for transport in ["shm", "tcp"] {
        let mut settings = Settings::default();
        settings.set("TLS", transport)?.set("NET_DEVICES", "lo")?;
        let context = Context::with_settings(&settings)?;
        let (alice, bob) = (context.worker()?, context.worker()?);
        let to_bob = alice.connect(bob.address())?;
        let mut buffer = vec![0; 8];
        // Enough rounds to lap the ring and to return credit.
        let mut allocations = || {
            let before = ALLOCATIONS.get();
            for _ in 0..3000 {
                let expected = bob.start_recv(1, std::mem::take(&mut buffer));
                to_bob.send(2, b"surprise")?;
                to_bob.send(1, b"expected")?;
                buffer = expected.wait()?.1;
                bob.recv(2, &mut buffer)?;
                to_bob.send(3, b"probed")?;
                bob.claim(3).wait()?.recv(&mut buffer)?;
                alice.progress();
            }
            Ok::<_, ucp::Error>(ALLOCATIONS.get() - before)
        };
        assert!(allocations()? > 0);
        assert_eq!(allocations()?, 0, "over {transport}");
    }
    Ok(())
}

#[test]
fn claimed_messages_stay_in_their_ring() -> ucp::Result<()> {
    let mut settings = Settings::default();
    let context = Context::with_settings(settings.set("TLS", "shm")?.set("RNDV_THRESH", "inf")?)?;
    let (alice, bob) = (context.worker()?, context.worker()?);
    let (to_bob, mut buffer) = (alice.connect(bob.address())?, [0; 6000]);
    let mut allocations = || {
        let before = ALLOCATIONS.get();
        // No copy of one could be reused for the next.
        for len in [3000, 6000].into_iter().cycle().take(200) {
            to_bob.send(1, &buffer[..len])?;
            bob.claim(1).wait()?.recv(&mut buffer)?;
        }
        Ok::<_, ucp::Error>(ALLOCATIONS.get() - before)
    };
    allocations()?;
    assert!(allocations()? < 20);
    Ok(())
}
