//! The transports by themselves.

use crate::{DEVICE, protocols::PATIENCE};
use ferrule_test::run;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use std::process::Command;
use std::task::Poll;
use std::time::Instant;
use ucs::{Settings, Span, SpanMut};
use uct::conformance::{Fixture, Rig};
use uct::{Conn, Message, Remote, conformance_tests};

fn lossy(transport: &str, percent: &str) -> Fixture {
    Fixture::with(transport, &[("NET_DEVICES", DEVICE), ("UD_LOSS_PERCENT", percent)])
}

mod rc {
    use super::*;

    conformance_tests!(lossy("rc", "0"));
    conformance_tests!(lossy("rc", "0");
        atomics_take_effect_in_order_and_return_the_old_value
        cheap_puts_are_copied_and_reported_as_promised
        a_burst_of_puts_keeps_its_order_and_shares_reports
        cheap_puts_of_any_length_keep_their_order
        a_burst_of_gets_lands_each_in_its_place
        a_refused_get_in_a_burst_spoils_none_before_it
        a_put_past_the_region_fails_only_its_connection
    );
}

mod ud {
    use super::*;

    conformance_tests!(lossy("ud", "0"));
}

/// Each connection's sequence numbers wrap after its fortieth packet.
#[test]
fn messages_arrive_exactly_once_and_in_order_when_datagrams_are_dropped() {
    const COUNT: u64 = 300;
    let body = |word: u64| vec![word as u8; word as usize * 997 % 8000];
    for (transport, percent) in [("ud", "1"), ("ud", "10"), ("ud", "30"), ("rc", "30")] {
        let mut rig = Rig::new(&lossy(transport, percent));
        let (near, _) = rig.connect(0);
        for word in 0..COUNT {
            rig.send(near, &Message::new(1, word, &[], body(word)[..].into()));
        }
        rig.near().transport.close(near, uct::Ending::Drain);
        rig.until("the drain", |rig| rig.nodes.iter().all(|node| !node.sink.closed.is_empty()));
        let arrivals = &rig.far().sink.messages;
        assert!(arrivals.iter().map(|got| got.word).eq(0..COUNT), "{transport} at {percent}%");
        assert!(arrivals.iter().all(|got| got.body == body(got.word)), "{transport} at {percent}%");
    }
}

/// Has the far node read `source`, and returns the key that it used.
fn read(rig: &mut Rig, (near, far): (Conn, Conn), source: &[u8], target: &mut [u8]) -> Vec<u8> {
    // SAFETY: the exposure and the get are over when this returns.
    unsafe {
        let exposure = rig.near().transport.expose(near, Span::from(source).detach()).unwrap();
        let mut key = Vec::new();
        rig.until("the key", |rig| match rig.near().transport.exposure_key(near, exposure) {
            Poll::Ready(ready) => ready.map(|ready| key = ready.to_vec()).map(|()| true).unwrap(),
            Poll::Pending => false,
        });
        let address = source.as_ptr() as u64;
        let from = Remote { address, base: address, key: &key };
        rig.far().transport.get(far, SpanMut::from(target).detach(), from, 0).unwrap();
        rig.until("the get", |rig| rig.far().sink.completed.pop().is_some_and(|it| it.1.is_ok()));
        rig.near().transport.conceal(near, exposure);
        key
    }
}

#[test]
fn a_registration_is_reused_until_its_memory_is_mapped_anew() {
    const LEN: usize = 1 << 18;
    let map = |at: *mut u8, flags| {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: only this test's own mappings are replaced, once their slices are out of use.
        unsafe {
            let start = mmap_anonymous(at.cast(), LEN, rights, MapFlags::PRIVATE | flags).unwrap();
            std::slice::from_raw_parts_mut(start.cast::<u8>(), LEN)
        }
    };
    let mut rig = Rig::new(&lossy("rc", "0"));
    let (ends, mut keys) = (rig.connect(0), Vec::new());
    let places = [(); 2].map(|()| map(std::ptr::null_mut(), MapFlags::empty()).as_mut_ptr());
    for round in 1..=3 {
        let [source, target] = places.map(|place| map(place, MapFlags::FIXED));
        // Untouched pages are registered first, and written afterwards.
        let first = read(&mut rig, ends, source, target);
        source.fill(round);
        assert_eq!(read(&mut rig, ends, source, target), first, "the cache missed");
        assert!(source == target, "round {round} carried stale bytes");
        assert!(!keys.contains(&first));
        keys.push(first);
    }
}

#[test]
fn a_port_that_cannot_be_used_says_why() {
    for (transport, name, value, reason) in [
        ("dc", "NET_DEVICES", DEVICE, "rxe0: dc needs an mlx5 device"),
        ("rc", "NET_DEVICES", "lo", "rxe0: port 1 is left out by UCX_NET_DEVICES"),
        ("ud", "IB_GID_INDEX", "200", "rxe0: port 1 has no GID 200"),
    ] {
        let mut settings = Settings::default();
        settings.set(name, value).unwrap();
        let kind = uct::registry::KINDS.iter().find(|kind| kind.name() == transport).unwrap();
        let why = (kind.open)(settings.values()).err().unwrap().to_string();
        assert!(why.contains(reason), "{why}");
    }
}

#[test]
fn a_port_that_is_up_without_an_address_gives_way_to_one_that_has_one() {
    let shell = |script| _ = run(Command::new("sh").args(["-ec", script]));
    shell("ip link add bare0 up type dummy; rdma link add bare type rxe netdev bare0");
    let chosen =
        Fixture::with("rc", &[("NET_DEVICES", &format!("bare,{DEVICE}"))]).domain.devices();
    shell("rdma link delete bare; ip link delete bare0");
    assert_eq!(chosen, [DEVICE]);
}

#[test]
fn a_port_whose_address_is_put_back_takes_new_connections() {
    let shell = |script| _ = run(Command::new("sh").args(["-ec", script]));
    shell("ip link add flap0 up type dummy; rdma link add flap type rxe netdev flap0");
    let has_address = || {
        let entries = std::fs::read_dir("/sys/class/infiniband/flap/ports/1/gids").unwrap();
        let mut gids = entries.flat_map(|entry| std::fs::read_to_string(entry?.path()));
        gids.any(|gid| gid.trim().ends_with(":ffff:c633:6401"))
    };
    // The kernel changes the table a little later.
    let change_address = |script, is_there| {
        shell(script);
        let start = Instant::now();
        while has_address() != is_there {
            assert!(start.elapsed() < PATIENCE, "`{script}` changed no GID");
        }
    };
    change_address("ip address add 198.51.100.1/24 dev flap0", true);
    let mut rigs = ["rc", "ud"]
        .map(|transport| Rig::new(&Fixture::with(transport, &[("NET_DEVICES", "flap")])));
    // Their routes and queue pairs keep the old entry's place.
    rigs.iter_mut().for_each(|rig| _ = rig.connect(0));
    change_address("ip address delete 198.51.100.1/24 dev flap0", false);
    change_address("ip address add 198.51.100.1/24 dev flap0", true);
    for mut rig in rigs {
        let (near, _) = rig.connect(1);
        rig.send(near, &Message::new(1, 7, &[], Span::EMPTY));
        rig.until("the message", |rig| rig.far().sink.messages.len() == 1);
    }
    shell("rdma link delete flap; ip link delete flap0");
}

/// This kernel copies pinned pages at a fork, so they need not be kept from children.
#[test]
fn a_forked_child_would_have_the_pages_of_a_registered_buffer() {
    let mut rig = Rig::new(&lossy("rc", "0"));
    let (ends, source) = (rig.connect(0), vec![1; 1 << 18]);
    read(&mut rig, ends, &source, &mut vec![0; source.len()]);
    let holds_source = |line: &str| {
        let address = |digits| usize::from_str_radix(digits, 16).ok();
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some((address(start)?..address(end)?).contains(&source.as_ptr().addr()))
    };
    let mappings = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let mut lines = mappings.lines().skip_while(|line| holds_source(line) != Some(true));
    let flags = lines.find(|line| line.starts_with("VmFlags:")).unwrap();
    assert!(!flags.contains(" dc"), "{flags}");
}
