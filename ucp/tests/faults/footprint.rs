//! What things cost. Each test runs in a child, which has its heap and descriptors to itself.

use crate::cast::*;
use crate::{Scene, descriptors, memory, on_each_transport, scaled};
use ferrule_test::say;
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use ucp::{Access, Context, Endpoint, Worker};

on_each_transport! {
    unused_endpoints_unexpected_messages_and_idle_workers_are_small,
    cycles_of_endpoints_and_workers_leave_nothing,
    ten_times_as_much_costs_about_ten_times,
}

pub fn processor_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap()
}

/// Counts the bytes that have been allocated and not freed.
struct Heap(AtomicUsize);

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        self.0.fetch_add(size.wrapping_sub(layout.size()), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static HEAP: Heap = Heap(AtomicUsize::new(0));

fn heap() -> usize {
    HEAP.0.load(Relaxed)
}

fn connected() -> (Worker, Endpoint) {
    let context = Context::new().unwrap();
    let bob = context.worker().unwrap();
    let to_bob = context.worker().unwrap().connect(bob.address()).unwrap();
    // A transport takes its buffers when it meets its first peer.
    let sending = to_bob.start_send(0, vec![0; SIZES[2]]);
    receive(&bob, 0);
    sending.wait().unwrap();
    (bob, to_bob)
}

/// Returns once `count` messages of one byte, with tags from one on, wait at `bob`.
fn surprise(bob: &Worker, to_bob: &Endpoint, count: u64) {
    for tag in 1..=count {
        let sending = to_bob.start_send(tag, b"x");
        while tag.is_multiple_of(64) && !sending.is_complete() {
            to_bob.worker().progress();
            bob.progress();
        }
    }
    // This search also has the queue indexed.
    let last = bob.start_recv(0, Vec::<u8>::new());
    to_bob.send(0, &[]).unwrap();
    last.wait().unwrap();
}

fn unused_endpoints_unexpected_messages_and_idle_workers_are_small(scene: &Scene) {
    fn resident() -> usize {
        memory("VmRSS")
    }
    /// How many to make, and how to weigh them. Whole pages are too coarse for a few.
    fn many() -> (u64, fn() -> usize) {
        if scaled(100_000) == 100_000 { (100_000, resident) } else { (4000, heap) }
    }
    fn each_costs_under<T>(
        most: usize,
        what: &str,
        (count, weigh): (u64, fn() -> usize),
        make: impl FnOnce(u64) -> T,
    ) -> T {
        let before = weigh();
        let made = make(count);
        let each = weigh().saturating_sub(before) / count as usize;
        say(what, each);
        assert!(each < most);
        made
    }
    scene.run(|| {
        let (bob, to_bob) = connected();
        let open = descriptors();
        let _endpoints = each_costs_under(256, "endpoint", many(), |count| {
            Vec::from_iter((0..count).map(|_| bob.connect(to_bob.worker().address()).unwrap()))
        });
        assert_eq!(descriptors(), open);
        each_costs_under(2 << 20, "worker", (8, resident), |count| {
            Vec::from_iter((0..count).map(|_| bob.context().worker().unwrap()))
        });
    });
    scene.run(|| {
        let (bob, to_bob) = connected();
        each_costs_under(128, "message", many(), |count| surprise(&bob, &to_bob, count));
    });
}

fn cycles_of_endpoints_and_workers_leave_nothing(scene: &Scene) {
    fn cycle(alice: &Worker, bob: &Worker, round: u64) {
        let to_bob = alice.connect(bob.address()).unwrap();
        let len = if round.is_multiple_of(16) { SIZES[3] } else { 8 };
        let (sending, receiving) =
            (to_bob.start_send(1, vec![0; len]), bob.start_recv(1, vec![0; len]));
        while !(sending.is_complete() && receiving.is_complete()) {
            if !(alice.progress() | bob.progress()) {
                std::thread::yield_now();
            }
        }
        if round.is_multiple_of(3) { to_bob.abort() } else { to_bob.close().unwrap() }
    }
    // libfabric's addresses are kept for twice this time.
    let keepalive = if scene.transport == "efa" { "2s" } else { "60s" };
    scene.with("KEEPALIVE_TIMEOUT", keepalive).run(|| {
        let context = Context::new().unwrap();
        let (alice, bob) = (context.worker().unwrap(), context.worker().unwrap());
        let after = |rounds| {
            for round in 0..rounds {
                cycle(&alice, &bob, round);
                cycle(&alice, &bob, round + 1);
                cycle(&context.worker().unwrap(), &bob, round);
            }
            for worker in [&alice, &bob] {
                until(worker, || worker.dump().contains(": 0 endpoints"));
            }
            let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
            (descriptors(), mappings, heap())
        };
        let mut before = after(scaled(100).max(4));
        // A table may double when more linger at once than ever did. Only a leak grows in every pass.
        let is_steady = (0..3).any(|_| {
            let (mut now, start) = (after(scaled(1000).max(10)), Instant::now());
            let (descriptors, mappings, heap) = before;
            let has_grown = |now: (_, _, _)| {
                now.0 > descriptors || now.1 > mappings + 4 || now.2 >= heap + 8000
            };
            while has_grown(now) && start.elapsed() < PATIENCE / 4 {
                std::thread::sleep(Duration::from_millis(50));
                now = after(0);
            }
            say("descriptors, mappings and heap", format_args!("{before:?}, then {now:?}"));
            before = now;
            !has_grown(now)
        });
        assert!(is_steady);
    });
}

fn ten_times_as_much_costs_about_ten_times(scene: &Scene) {
    /// The margin is wide, since what this looks for is a hundredfold.
    fn is_linear(what: &str, usual: u64, work: impl Fn(&Worker, &Endpoint, u64)) {
        let cost = |count| {
            let ((bob, to_bob), start, before) = (connected(), processor_time(), heap());
            work(&bob, &to_bob, count);
            (processor_time() - start, heap().saturating_sub(before))
        };
        let (one, ten) = (cost(scaled(usual)), cost(10 * scaled(usual)));
        say(what, format_args!("{one:?}, then {ten:?}"));
        assert!(ten.0 < 40 * one.0 + Duration::from_millis(100) && ten.1 < 20 * one.1 + (2 << 20));
    }
    scene.run(|| {
        is_linear("iov", 10_000, |bob, to_bob, runs| {
            let sending = to_bob.start_send(1, vec![&b"a short run"[..]; runs as usize]);
            let receiving = bob.start_recv(1, vec![vec![0; 11]; runs as usize]);
            assert!(receiving.wait().unwrap().1.iter().all(|run| run == b"a short run"));
            sending.wait().unwrap();
        });
        is_linear("unexpected", 5000, |bob, to_bob, count| {
            surprise(bob, to_bob, count);
            (1..=count).rev().for_each(|tag| assert_eq!(bob.recv(tag, &mut [0]).unwrap().tag, tag));
        });
        is_linear("posted", 5000, |bob, to_bob, count| {
            let posted = Vec::from_iter((1..=count).rev().map(|tag| bob.start_recv(tag, vec![0])));
            surprise(bob, to_bob, count);
            assert!(posted.iter().all(|receive| receive.is_complete()));
        });
        is_linear("endpoints", 10_000, |bob, to_bob, count| {
            drop(Vec::from_iter((0..count).map(|_| to_bob.worker().connect(bob.address()))));
        });
    });
}

#[test]
fn an_endpoint_to_each_of_many_peers_is_small_at_every_count() {
    Scene::over("self").run(|| {
        let context = Context::new().unwrap();
        let peers = Vec::from_iter((0..4000).map(|_| context.worker().unwrap().address().clone()));
        let (worker, mut endpoints) = (context.worker().unwrap(), Vec::with_capacity(peers.len()));
        let before = heap();
        let sizes = peers.iter().map(|peer| {
            endpoints.push(worker.connect(peer).unwrap());
            heap().saturating_sub(before) / endpoints.len()
        });
        let most = sizes.skip(100).max().unwrap();
        say("endpoint", most);
        assert!(most < 256);
    });
}

#[test]
fn a_connection_gives_back_what_a_burst_and_a_long_stream_took() {
    // Every burst is then buffered, and the few buffers that are kept exist before the count.
    Scene::over("tcp").with("COALESCE", "y").run(|| {
        let (bob, to_bob) = connected();
        let (alice, mut kept) =
            (to_bob.worker(), vec![bob.connect(to_bob.worker().address()).unwrap()]);
        let mut use_another = || {
            let [there, back] = [(alice, &bob), (&bob, alice)]
                .map(|(from, to)| from.connect(to.address()).unwrap());
            let burst = Vec::from_iter((0..16).map(|_| there.start_stream_send(vec![0; 8000])));
            burst.into_iter().for_each(|sending| drop(sending.wait().unwrap()));
            there.send(1, &[]).unwrap();
            receive(&bob, 1);
            back.stream_recv(&mut vec![0; 16 * 8000]).unwrap();
            kept.extend([there, back]);
        };
        (0..50).for_each(|_| use_another());
        let before = heap();
        (0..100).for_each(|_| use_another());
        let each = heap().saturating_sub(before) / 100;
        say("connection", each);
        assert!(each < 24 << 10);
    });
}

/// Each get is followed by a put into what it reads.
#[test]
fn a_target_holds_little_for_any_number_of_gets() {
    Scene::over("tcp").with("ASYNC_PROGRESS", "n").run(|| {
        let context = Context::new().unwrap();
        let (alice, bob) = (context.worker().unwrap(), context.worker().unwrap());
        let to_bob = alice.connect(bob.address()).unwrap();
        let [far, near] = [(); 2].map(|()| context.allocate(1 << 20, Access::ReadWrite).unwrap());
        let key = context.unpack_key(&far.pack_key()).unwrap();
        for (gets, len, has_puts) in [(100, 1 << 20, true), (100_000, 2000, false)] {
            for _ in 0..gets {
                drop(to_bob.start_get(&key, 0, near.slice(..len).unwrap()));
                drop(has_puts.then(|| to_bob.post_put(&key, len - 1, b"x")));
            }
            let (flush, before, mut most) = (to_bob.start_flush(), heap(), 0);
            until(&alice, || {
                most = most.max(heap().saturating_sub(before));
                while bob.progress() {
                    most = most.max(heap().saturating_sub(before));
                }
                flush.is_complete()
            });
            flush.wait().unwrap();
            assert!(most < 4 << 20, "{most} bytes for gets of {len}");
        }
    });
}

#[test]
fn a_scope_does_not_grow_with_the_operations_that_it_has_waited_for() {
    Scene::over("self").run(|| {
        let worker = Context::new().unwrap().worker().unwrap();
        let to_itself = worker.connect(worker.address()).unwrap();
        let growth = worker.scope(|scope| {
            let (mut earlier, mut before) = (scope.send(&to_itself, 1, b"x"), 0);
            for round in 0..10_000 {
                before = if round == 100 { heap() } else { before };
                scope.wait(std::mem::replace(&mut earlier, scope.send(&to_itself, 1, b"x")))?;
                worker.recv(1, &mut [0])?;
            }
            Ok(heap().saturating_sub(before))
        });
        assert!(growth.unwrap() < 8000);
    });
}
