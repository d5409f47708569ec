//! What whole workers do only on a real device.

use crate::DEVICE;
use ferrule_test::{Process, say};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use std::process::Command;
use std::time::Duration;
use ucp::{Access, Atomic, Context, Endpoint, ErrorKind, Settings, Worker};

/// Emulation is slow.
const PATIENCE: Duration = Duration::from_secs(100);

fn context(transports: &str, changes: &[(&str, &str)]) -> Context {
    let mut settings = Settings::default();
    for (name, value) in [&[("TLS", transports), ("NET_DEVICES", DEVICE)], changes].concat() {
        settings.set(name, value).unwrap();
    }
    Context::with_settings(&settings).unwrap()
}

fn carry(endpoint: &Endpoint, receiver: &Worker, len: usize) {
    let message = [1, 2, 3].repeat(len / 3);
    let receive = receiver.start_recv(0, vec![0; message.len()]);
    let sent = endpoint.start_send(0, message).wait_timeout(PATIENCE).unwrap();
    assert!(receive.wait_timeout(PATIENCE).unwrap().1 == sent);
}

/// All are dialled before any is connected, as in a job's first all-to-all.
#[test]
fn peers_beyond_the_set_number_are_reached_over_ud() {
    let context = context("rc,ud", &[("RC_MAX_PEERS", "2")]);
    let (hub, peers) = (context.worker().unwrap(), [(); 4].map(|()| context.worker().unwrap()));
    let endpoints = peers.each_ref().map(|peer| hub.connect(peer.address()).unwrap());
    for connecting in endpoints.each_ref().map(Endpoint::start_establish) {
        connecting.wait_timeout(PATIENCE).unwrap();
    }
    let expected = ["rc", "rc", "ud", "ud"];
    for ((endpoint, peer), transport) in endpoints.iter().zip(&peers).zip(expected) {
        let back = peer.connect(hub.address()).unwrap();
        carry(endpoint, peer, 10_000);
        carry(&back, &hub, 10_000);
        assert_eq!([endpoint.transport(), back.transport()], [Some(transport); 2]);
    }
}

#[test]
fn a_port_that_reaches_nobody_is_waited_for_once_and_warned_of_once() {
    let job = Process::play(&mut Command::new(std::env::current_exe().unwrap()), || {
        let devices = format!("{DEVICE},lo");
        let changes =
            [("UD_LOSS_PERCENT", "100"), ("CONNECT_TIMEOUT", "12s"), ("NET_DEVICES", &devices)];
        let context = context("rc,ud,tcp", &changes);
        let caller = context.worker().unwrap();
        for reason in ["rc: no answer within", "rc: earlier dials got no answer"] {
            let peer = context.worker().unwrap();
            let endpoint = caller.connect(peer.address()).unwrap();
            carry(&endpoint, &peer, 30);
            assert!(caller.dump().contains(reason), "{}", caller.dump());
        }
    });
    let finished = job.wait().succeeded();
    assert_eq!(finished.stderr.matches("using tcp, which is slower").count(), 1, "{finished}");
}

#[test]
fn the_device_takes_the_longest_queues_and_relaxed_ordering() {
    for transport in ["rc", "ud"] {
        let changes = [("NUM_EPS", "100000"), ("IB_PCI_RELAXED_ORDERING", "yes")];
        let worker = context(transport, &changes).worker().unwrap();
        carry(&worker.connect(worker.address()).unwrap(), &worker, 1 << 20);
    }
}

#[test]
fn long_messages_go_in_stripes_both_ways() {
    let job = Process::play(&mut Command::new(std::env::current_exe().unwrap()), || {
        let context = context("rc", &[("IB_NUM_PATHS", "2"), ("STATS", "y")]);
        let workers = [(); 2].map(|()| context.worker().unwrap());
        let endpoints = [0, 1].map(|from| workers[from].connect(workers[1 - from].address()));
        let endpoints = endpoints.map(Result::unwrap);
        // Each is several round trips, and the paths take two.
        (0..40).for_each(|turn| carry(&endpoints[turn % 2], &workers[1 - turn % 2], 300_000));
    });
    let finished = job.wait().succeeded();
    let striped = |line: &&str| line.contains(" queue=rc ") && !line.ends_with(" stripes=0");
    assert_eq!(finished.stderr.lines().filter(striped).count(), 2, "{finished}");
}

#[test]
fn the_nic_does_atomics_while_nothing_drives_the_target() {
    const ADDS: u64 = 100;
    let context = context("rc", &[("NIC_ATOMICS", "y"), ("ASYNC_PROGRESS", "n")]);
    let (target, memory) = (context.worker().unwrap(), context.allocate(16, Access::ReadWrite));
    let memory = memory.unwrap();
    let key = context.unpack_key(&memory.pack_key()).unwrap();
    let endpoints = [(); 2].map(|()| context.worker().unwrap().connect(target.address()).unwrap());
    for endpoint in &endpoints {
        let connecting = endpoint.start_establish();
        while !connecting.is_complete() {
            endpoint.worker().progress();
            target.progress();
        }
        connecting.wait().unwrap();
    }

    let add = |turn: u64| endpoints[turn as usize % 2].start_atomic(&key, 0, Atomic::Add(1u64));
    let adds: Vec<_> = (0..ADDS).map(add).collect();
    let mut old: Vec<_> = adds.into_iter().map(|add| add.wait_timeout(PATIENCE).unwrap()).collect();
    old.sort_unstable();
    assert!(old.into_iter().eq(0..ADDS));

    let atomic = |atomic| endpoints[0].start_atomic(&key, 8, atomic).wait_timeout(PATIENCE);
    assert_eq!(atomic(Atomic::Xor(1u64)).unwrap_err().kind(), ErrorKind::Unsupported);
    for (expected, new, old) in [(0, 7, 0), (0, 9, 7), (7, 8, 7)] {
        assert_eq!(atomic(Atomic::CompareSwap { expected, new }).unwrap(), old);
    }
    assert_eq!(memory.to_vec(), [ADDS, 8].map(u64::to_ne_bytes).concat());
}

#[test]
fn an_idle_worker_with_every_default_transport_is_small() {
    fn resident() -> usize {
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
    }
    let weighing = Process::play(&mut Command::new(std::env::current_exe().unwrap()), || {
        let context = context("all", &[("NET_DEVICES", &format!("{DEVICE},lo"))]);
        let (first, before) = (context.worker().unwrap(), resident());
        let dump = first.dump();
        assert!(["shm", "rc", "ud", "tcp"].iter().all(|it| dump.contains(&format!(" {it}:"))));
        let workers = [(); 8].map(|()| context.worker().unwrap());
        let each = (resident() - before) / workers.len();
        assert!(each < 2 << 20, "{each} bytes");
    });
    weighing.wait().succeeded();
}

#[test]
fn a_get_fills_a_part_of_a_huge_page_each_time_that_is_mapped_anew() {
    const LEN: usize = 100_000;
    let context = context("rc", &[]);
    let (worker, memory) =
        (context.worker().unwrap(), context.register(vec![7; LEN], Access::Read));
    let (memory, endpoint) = (memory.unwrap(), worker.connect(worker.address()).unwrap());
    let key = context.unpack_key(&memory.pack_key()).unwrap();
    // Only in the guest does the test get this far.
    std::fs::write("/proc/sys/vm/nr_hugepages", "4").unwrap();
    let (rights, mut page) = (ProtFlags::READ | ProtFlags::WRITE, std::ptr::null_mut());
    for place in [MapFlags::empty(), MapFlags::FIXED, MapFlags::FIXED] {
        let flags = MapFlags::PRIVATE | MapFlags::HUGETLB | place;
        // SAFETY: only this test's own mapping is replaced, once its slice is out of use.
        let part = unsafe {
            page = mmap_anonymous(page, 2 << 20, rights, flags).unwrap();
            std::slice::from_raw_parts_mut(page.cast::<u8>().add(LEN), LEN)
        };
        endpoint.get(&key, 0, part).unwrap();
        assert!(part == [7; LEN]);
    }
}

/// Runs `role` under a limit on locked memory, without root's exemption from it.
fn with_memlock(kib: usize, role: fn()) -> Process {
    let mut command = Command::new("setpriv");
    command.args(["--bounding-set", "-ipc_lock", "prlimit", &format!("--memlock={}", kib << 10)]);
    Process::play(command.arg(std::env::current_exe().unwrap()), role)
}

#[test]
fn a_low_limit_on_locked_memory_is_named_with_an_amount_that_is_enough() {
    let starved = with_memlock(64, || {
        let refusal = context("rc,ud", &[]).worker().unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::LimitExceeded);
        say("refusal", refusal);
    });
    let refusal = starved.hear("refusal");
    let needed = refusal.split_once("`ulimit -l` is 64 KiB and ").expect(&refusal).1;
    let needed = needed.split_once(" KiB are needed").expect(&refusal).0;

    // The message is too long to be registered within the limit, and must get through anyway.
    let supplied = with_memlock(needed.parse().unwrap(), || {
        let worker = context("rc,ud", &[]).worker().unwrap();
        let endpoint = worker.connect(worker.address()).unwrap();
        carry(&endpoint, &worker, 3 << 20);
        assert_eq!(endpoint.transport(), Some("rc"));
    });
    supplied.wait().succeeded();
}

#[test]
fn a_buffer_beyond_the_limit_on_locked_memory_is_put_and_got_with_one_warning() {
    const LEN: usize = 10 << 20;
    let job = with_memlock((LEN >> 10) + 8192, || {
        let context = context("rc", &[]);
        let (worker, memory) =
            (context.worker().unwrap(), context.allocate(LEN, Access::ReadWrite));
        let (memory, endpoint) = (memory.unwrap(), worker.connect(worker.address()).unwrap());
        let key = context.unpack_key(&memory.pack_key()).unwrap();
        let (written, mut read) = ([1, 2, 3, 4, 5].repeat(LEN / 5), vec![0; LEN]);
        endpoint.put(&key, 0, &written).unwrap();
        endpoint.get(&key, 0, &mut read).unwrap();
        assert!(read == written);
    });
    let finished = job.wait().succeeded();
    assert_eq!(finished.stderr.matches("copied in pieces").count(), 1, "{finished}");
}
