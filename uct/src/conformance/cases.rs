//! The cases.

pub use super::nic::*;
use super::rig::{Fixture, Node, Rig};
use crate::{
    Access, Conn, Ending, Exposure, MAX_EXPOSURE_KEY, MAX_HEADER, MIN_MESSAGE, Message, Remote,
};
use rustix::event::PollFlags;
use std::task::Poll;
use std::time::{Duration, Instant};
use ucs::{ErrorKind, Span, SpanMut, poller::wait_for};

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|at| (at * 7 + seed) as u8).collect();
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

fn plain(word: usize, body: &[u8]) -> Message<'_> {
    Message::new(1, word as u64, &[], body.into())
}

fn words_on(node: &Node, conn: Conn) -> Vec<u64> {
    node.sink.messages.iter().filter(|got| got.conn == conn).map(|got| got.word).collect()
}

pub fn every_size_arrives_intact(fixture: &Fixture) {
    let mut rig = Rig::new(fixture);
    let (near, far) = rig.connect(0);
    let most = rig.near().transport.capabilities().max_message;
    assert!(most >= MIN_MESSAGE);
    let powers =
        (7..31).flat_map(|power| [-17, -16, -1, 0, 1].map(|off| ((1 << power) + off) as usize));
    let sizes: Vec<_> = (0..130).chain(powers.filter(|&size| size < most)).chain([most]).collect();
    for &size in &sizes {
        let body = pattern(size, size);
        let (header, payload) = body.split_at(size % (MAX_HEADER + 1) * (size % 2));
        rig.send(near, &Message::new((size % 128) as u8, !size as u64, header, payload.into()));
    }
    rig.until("every size", |rig| rig.far().sink.messages.len() == sizes.len());
    for (got, &size) in rig.far().sink.messages.iter().zip(&sizes) {
        assert_eq!((got.conn, got.kind, got.word), (far, (size % 128) as u8, !size as u64));
        assert!(got.body == pattern(size, size), "{size} bytes were damaged");
    }
}

pub fn a_flood_in_both_directions_keeps_its_order(fixture: &Fixture) {
    const COUNT: usize = 3000;
    let body = |word: usize| pattern(word, if word.is_multiple_of(5) { word * 2 } else { 8 });
    let mut rig = Rig::new(fixture);
    let (near, far) = rig.connect(0);
    let (mut there, mut back) = (0, 0);
    rig.until("the flood", |rig| {
        while there < COUNT && rig.near().try_send(near, &plain(there, &body(there))) {
            there += 1;
        }
        while back < COUNT && rig.far().try_send(far, &plain(back, &body(back))) {
            back += 1;
        }
        rig.nodes.iter().map(|node| node.sink.messages.len()).sum::<usize>() == 2 * COUNT
    });
    let in_order: Vec<_> = (0..COUNT as u64).collect();
    assert!(words_on(rig.near(), near) == in_order && words_on(rig.far(), far) == in_order);
    let mut arrivals = rig.nodes.iter().flat_map(|node| &node.sink.messages);
    assert!(arrivals.all(|got| got.body == body(got.word as usize)));
    rig.until("posted sends", |rig| rig.nodes.iter().all(|node| node.sink.sent == node.posted));
    rig.until("idleness", |rig| rig.nodes.iter_mut().all(|node| node.progress() == 0));
}

pub fn a_posted_send_is_counted_before_its_answer_arrives(fixture: &Fixture) {
    let mut rig = Rig::new(fixture);
    let (near, far) = rig.connect(0);
    let long = vec![0; rig.near().transport.capabilities().max_message];
    // How many had been posted, up to and with each question.
    let (mut posted, mut answered) = (Vec::new(), 0);
    for burst in [2, 30, 2000] {
        for index in 0..burst {
            let body = if index % 8 == 7 { &long[..] } else { &long[..8] };
            if !rig.near().try_send(near, &plain(posted.len(), body)) {
                break;
            }
            posted.push(rig.near().posted);
        }
        rig.near().transport.flush(near);
        rig.until_by("the answers", |rig| {
            (0..20).for_each(|_| rig.far().step());
            let asked = words_on(rig.far(), far).len();
            while answered < asked && rig.far().try_send(far, &plain(answered, &[])) {
                answered += 1;
            }
            rig.far().transport.flush(far);
            rig.near().step();
            words_on(rig.near(), near).len() == posted.len()
        });
    }
    for answer in rig.near().sink.messages.iter().filter(|got| got.conn == near) {
        assert!(answer.sent_before >= posted[answer.word as usize], "{answer:?} came too soon");
    }
}

pub fn a_posted_send_that_arrives_is_counted_before_its_connection_ends(fixture: &Fixture) {
    for ending in [Ending::Abort, Ending::Drain] {
        let mut rig = Rig::new(fixture);
        let (near, far) = rig.connect(0);
        // How many had been posted, up to and with each message.
        let mut posted = Vec::new();
        while posted.len() < 5 && rig.near().try_send(near, &plain(posted.len(), b"last")) {
            posted.push(rig.near().posted);
        }
        rig.near().transport.flush(near);
        rig.near().transport.close(near, ending);
        let has_ended = |node: &Node, conn| node.sink.closed.iter().any(|end| end.0 == conn);
        rig.until("both ends", |rig| has_ended(rig.near(), near) && has_ended(rig.far(), far));
        for word in words_on(rig.far(), far) {
            assert!(rig.near().sink.sent >= posted[word as usize], "{word} after {ending:?}");
        }
    }
}

pub fn divisible_messages_reassemble(fixture: &Fixture) {
    let mut rig = Rig::new(fixture);
    let (near, _) = rig.connect(0);
    let most = rig.near().transport.capabilities().max_divisible;
    let whole = pattern(1, 3 * most + 5);
    for (piece, zero_copy) in whole.chunks(most).zip([false, true, true, true]) {
        rig.send(near, &Message { divisible: true, zero_copy, ..plain(7, piece) });
    }
    rig.send(near, &plain(8, b"end"));
    rig.until("the end", |rig| rig.far().sink.messages.last().is_some_and(|got| got.word == 8));
    let pieces = rig.far().sink.messages.iter().filter(|got| (got.kind, got.word) == (1, 7));
    assert!(pieces.map(|got| &got.body[..]).collect::<Vec<_>>().concat() == whole);
}

pub fn connections_between_two_workers_stay_apart(fixture: &Fixture) {
    let mut rig = Rig::new(fixture);
    let ends: Vec<_> = (0..5).map(|pairing| rig.connect(pairing)).collect();
    rig.near().transport.close(ends[0].0, Ending::Abort);
    for (word, &(near, _)) in ends.iter().enumerate().skip(1) {
        rig.send(near, &plain(word, &[]));
    }
    rig.until("four messages", |rig| rig.far().sink.messages.len() == 4);
    for (word, &(_, far)) in ends.iter().enumerate().skip(1) {
        assert_eq!(words_on(rig.far(), far), [word as u64]);
    }
}

/// Drives a dial that should come to nothing, which a transport may show by silence.
fn never_connects(rig: &mut Rig, dialled: ucs::Result<Conn>) {
    let Ok(conn) = dialled else { return };
    // A good dial that starts later gives the bad one time to do harm.
    rig.connect(1);
    let has_ended = |rig: &mut Rig| rig.near().sink.closed.iter().any(|&(ended, _)| ended == conn);
    if !has_ended(rig) {
        rig.near().transport.close(conn, Ending::Abort);
    }
    rig.until("the dial's end", has_ended);
    assert!(rig.far().sink.accepted.is_empty() && rig.near().sink.connected.is_empty());
}

pub fn a_wrong_key_or_worker_never_connects(fixture: &Fixture) {
    let mut rig = Rig::new(fixture);
    let dialled = rig.dial(0, |identity, _| identity.worker ^= 2);
    never_connects(&mut rig, dialled);
    if !fixture.one_worker {
        let mut rig = Rig::new(fixture);
        let dialled = rig.dial(0, |identity, _| identity.key ^= 1);
        never_connects(&mut rig, dialled);
    }
}

pub fn a_damaged_contact_is_an_error(fixture: &Fixture) {
    let mut rig = Rig::new(fixture);
    let needs_contact = !rig.far().transport.contact(64).unwrap().is_empty();
    assert_eq!(rig.dial(0, |_, contact| contact.clear()).is_err(), needs_contact);
}

pub fn a_drain_delivers_everything_and_both_ends_hear(fixture: &Fixture) {
    let mut rig = Rig::new(fixture);
    let (near, far) = rig.connect(0);
    // Unread input is what makes a careless TCP close lose its output.
    rig.until("room to send", |rig| rig.far().try_send(far, &plain(0, b"unread")));
    let body = pattern(0, MIN_MESSAGE);
    let sent = (0..1000).take_while(|&word| rig.near().try_send(near, &plain(word, &body))).count();
    rig.near().transport.close(near, Ending::Drain);
    let ended = |node: &Node, conn| {
        node.sink.closed.iter().find(|end| end.0 == conn).map(|end| end.1.clone())
    };
    rig.until("both ends", |rig| ended(rig.near(), near).and(ended(rig.far(), far)).is_some());
    assert_eq!(words_on(rig.far(), far), (0..sent as u64).collect::<Vec<_>>());
    assert_eq!(ended(rig.near(), near), Some(Ok(())));
    assert_eq!(ended(rig.far(), far).unwrap().unwrap_err().kind(), ErrorKind::Disconnected);
}

pub fn an_abandoned_dial_ends_once(fixture: &Fixture) {
    let mut rig = Rig::new(fixture);
    let conn = rig.dial(0, |_, _| ()).unwrap();
    rig.near().transport.close(conn, Ending::Abort);
    rig.until("the end", |rig| !rig.near().sink.closed.is_empty());
    (0..100).for_each(|_| rig.step());
    let sink = &rig.near().sink;
    assert_eq!(sink.closed.iter().filter(|end| **end == (conn, Ok(()))).count(), 1);
    assert!(sink.connected.is_empty());
}

/// The near end has not heard of the abort, so what it sends lies in the far end's queue.
pub fn an_end_may_go_with_messages_unread(fixture: &Fixture) {
    let mut rig = Rig::new(fixture);
    let (near, far) = rig.connect(0);
    rig.far().transport.close(far, Ending::Abort);
    (0..1000).for_each(|_| _ = rig.far().progress());
    if !fixture.one_worker {
        (0..8).for_each(|word| _ = rig.near().try_send(near, &plain(word, b"unread")));
        rig.near().transport.flush(near);
        rig.nodes.pop();
    }
    rig.until("the loss", |rig| {
        rig.near().sink.closed.iter().any(|end| end.0 == near && end.1.is_err())
    });
}

pub fn a_vanished_peer_is_noticed(fixture: &Fixture) {
    let mut rig = Rig::new(fixture);
    let (near, far) = rig.connect(0);
    if fixture.one_worker {
        rig.far().transport.close(far, Ending::Abort);
    } else {
        rig.nodes.pop();
    }
    rig.until("the loss", |rig| {
        rig.near().sink.closed.iter().any(|end| end.0 == near && end.1.is_err())
    });
}

/// Runs `node` as a sleeping worker is run: not at all, until a descriptor or its timer fires.
fn doze(node: &mut Node, asleep: &mut bool, mut work: impl FnMut(&mut Node) -> bool) {
    if node.service_if_due() || wait_for(&node.services.data, PollFlags::IN, Some(Duration::ZERO)) {
        *asleep = false;
    }
    if !*asleep {
        node.transport.arm();
        *asleep = (node.progress() == 0) & !work(node);
    }
}

pub fn a_sleeper_wakes_for_data_and_for_room(fixture: &Fixture) {
    const COUNT: usize = 1000;
    let mut rig = Rig::new(fixture);
    let (near, _) = rig.connect(0);
    let (body, mut sent, mut steps) = (pattern(0, MIN_MESSAGE), 0, 0);
    let (mut sender_asleep, mut receiver_asleep) = (false, false);
    rig.until_by("the sleepers", |rig| {
        doze(rig.near(), &mut sender_asleep, |node| {
            let before = sent;
            sent +=
                (sent..COUNT).take_while(|&word| node.try_send(near, &plain(word, &body))).count();
            sent > before
        });
        // A slow receiver makes the sender run out of room.
        steps += 1;
        if !fixture.one_worker && steps % 4 == 0 {
            doze(rig.far(), &mut receiver_asleep, |_| false);
        }
        rig.far().sink.messages.len() == COUNT
    });
}

/// An exposure and its key, unless the transport has no get, and says so.
fn expose(rig: &mut Rig, conn: Conn, source: &[u8]) -> Option<(Exposure, Vec<u8>)> {
    // SAFETY: each case keeps `source` for as long as the exposure lasts.
    let exposure = unsafe { rig.near().transport.expose(conn, Span::from(source).detach()) };
    if rig.near().transport.capabilities().get.is_none() {
        assert_eq!(exposure.unwrap_err().kind(), ErrorKind::Unsupported);
        return None;
    }
    let (exposure, mut key) = (exposure.unwrap(), Vec::new());
    rig.until("the key", |rig| match rig.near().transport.exposure_key(conn, exposure) {
        Poll::Ready(ready) => ready.map(|ready| key = ready.to_vec()).map(|()| true).unwrap(),
        Poll::Pending => false,
    });
    Some((exposure, key))
}

pub fn a_buffer_that_is_reused_after_an_abort_is_not_read(fixture: &Fixture) {
    for (len, is_read_first) in [(100, false), (1 << 20, false), (100, true), (16 << 20, true)] {
        let (mut source, mut target) = (vec![1; len], vec![0; len]);
        let mut rig = Rig::new(fixture);
        let (near, far) = rig.connect(0);
        let Some((_, key)) = expose(&mut rig, near, &source) else { return };
        let from =
            Remote { address: source.as_ptr() as u64, base: source.as_ptr() as u64, key: &key };
        let mut read = |reader: &mut Node| {
            // SAFETY: `target` outlives the rig.
            let _ = unsafe {
                reader.transport.get(far, SpanMut::from(&mut target[..]).detach(), from, 0)
            };
        };
        if is_read_first {
            read(rig.far());
            rig.far().step();
        }
        rig.near().transport.close(near, Ending::Abort);
        // The reader is kept from hearing of it, unless the abort waits for that.
        let grace = Instant::now() + Duration::from_millis(200);
        let has_closed = |node: &Node, conn| node.sink.closed.iter().any(|it| it.0 == conn);
        rig.until_by("the abort", |rig| {
            let driven = if Instant::now() < grace { 1 } else { rig.nodes.len() };
            rig.nodes[..driven].iter_mut().for_each(Node::step);
            has_closed(rig.near(), near)
        });
        source.fill(2);
        if !is_read_first {
            read(rig.far());
        }
        rig.until("the reader's end", |rig| has_closed(rig.far(), far));
        let has_succeeded = rig.far().sink.completed.iter().any(|(_, result)| result.is_ok());
        assert!(!has_succeeded || target == vec![1; len], "{len} bytes");
    }
}

pub fn exposed_buffers_can_be_read(fixture: &Fixture) {
    let mut rig = Rig::new(fixture);
    let (near, far) = rig.connect(0);
    let source = pattern(3, 9 << 20);
    let Some((exposure, key)) = expose(&mut rig, near, &source) else { return };
    assert!(key.len() <= MAX_EXPOSURE_KEY);
    let sizes = [1, 4096, 65_537, source.len() - 3].into_iter().chain([100_000; 40]);
    let mut targets: Vec<_> = sizes.map(|size| vec![0; size]).collect();
    let base = source.as_ptr() as u64;
    for (token, target) in (0..).zip(&mut targets) {
        let from = Remote { address: base + 3, base, key: &key };
        // SAFETY: `target` outlives the get.
        unsafe {
            rig.far().transport.get(far, SpanMut::from(&mut target[..]).detach(), from, token)
        }
        .unwrap();
    }
    rig.until("the gets", |rig| rig.far().sink.completed.len() == targets.len());
    assert!(rig.far().sink.completed.iter().all(|(_, result)| result.is_ok()));
    assert!(targets.iter().all(|target| source[3..].starts_with(target)));
    rig.near().transport.conceal(near, exposure);
}

pub fn registered_memory_takes_puts_and_gets(fixture: &Fixture) {
    let mut rig = Rig::new(fixture);
    let (near, _) = rig.connect(0);
    let (mut region, written, mut read) = (vec![0; 1 << 20], pattern(5, 100_001), vec![0; 100_001]);
    let base = region.as_ptr() as u64;
    // SAFETY: all three buffers outlive the registration and the operations.
    unsafe {
        let registration =
            fixture.domain.register(SpanMut::from(&mut region[..]).detach(), Access::ReadWrite);
        let registration = registration.unwrap();
        let place = Remote {
            address: base + 9,
            base,
            key: registration.as_ref().map_or(&[], |it| it.key()),
        };
        let put = rig.near().transport.put(near, Span::from(&written[..]).detach(), place, 1);
        if registration.is_none() {
            return assert_eq!(put.unwrap_err().kind(), ErrorKind::Unsupported);
        }
        put.unwrap();
        assert!(place.key.len() <= crate::MAX_DEVICE_KEY);
        // GASNet announces a put with no flush.
        rig.send(near, &plain(0, &[]));
        rig.until("the message", |rig| !rig.far().sink.messages.is_empty());
        assert!(Span::new((base + 9) as _, written.len()).to_vec() == written);
        rig.until("the put", |rig| rig.near().sink.completed.len() == 1);
        rig.near().transport.get(near, SpanMut::from(&mut read[..]).detach(), place, 2).unwrap();
        rig.until("the get", |rig| rig.near().sink.completed.len() == 2);
    }
    assert!(region[9..].starts_with(&written) && read == written);
}
