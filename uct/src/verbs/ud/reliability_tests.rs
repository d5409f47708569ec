//! Two ends of a connection on a virtual clock, over a wire whose faults come from a seed.

use super::reliability::{Ack, Held, Label, Micros, NEVER, Receiver, Sender, WINDOW};
use std::collections::BTreeMap;

const LATENCY: Micros = 5;

#[derive(Clone, Copy)]
struct Packet {
    data: Option<(Label, u32)>,
    ack: Ack,
    held: Option<Held>,
}

#[derive(Default)]
struct End {
    sender: Sender<u32>,
    receiver: Receiver<u32>,
    unqueued: std::ops::Range<u32>,
    delivered: u32,
    released: u32,
    /// What a packet that took the short path acknowledged.
    unbooked: Option<Ack>,
}

fn count(counter: &mut u32, number: u32) {
    assert_eq!(number, *counter, "out of order, repeated or skipped");
    *counter += 1;
}

impl End {
    fn acknowledge(&mut self, now: Micros, ack: Ack, held: Option<Held>) {
        self.sender.acknowledge(now, ack, held, |number| count(&mut self.released, number));
    }

    fn keep_books(&mut self, now: Micros) {
        if let Some(ack) = self.unbooked.take() {
            self.acknowledge(now, ack, None);
            self.receiver.start_delay(now);
        }
    }
}

#[derive(Default)]
struct Run {
    now: Micros,
    ends: [End; 2],
    /// By time of arrival and then of departure, with the end that each goes to.
    wire: BTreeMap<(Micros, u64), (usize, Packet)>,
    packets: u64,
    resends: u64,
    timeouts: u64,
}

impl Run {
    /// Sends `counts` packets from the two ends. `delays` gives the copies of each transmission.
    fn complete(counts: [u32; 2], mut delays: impl FnMut(&Packet) -> Vec<Micros>) -> Self {
        let mut run = Self::default();
        (run.ends[0].unqueued, run.ends[1].unqueued) = (0..counts[0], 0..counts[1]);
        for _ in 0..100 * (counts[0] + counts[1]) {
            (0..2).for_each(|side| run.transmit(side, &mut delays));
            let timers =
                run.ends.iter().map(|end| end.sender.deadline().min(end.receiver.deadline()));
            let arrival = run.wire.keys().next().map(|&(when, _)| when);
            match timers.chain(arrival).min() {
                Some(NEVER) | None => {
                    assert_eq!([run.ends[1].delivered, run.ends[0].delivered], counts);
                    assert_eq!([run.ends[0].released, run.ends[1].released], counts);
                    return run;
                }
                Some(next) => run.now = run.now.max(next),
            }
            if arrival == Some(run.now) {
                run.deliver();
            }
        }
        panic!("the connection is live-locked");
    }

    fn transmit(&mut self, side: usize, delays: &mut impl FnMut(&Packet) -> Vec<Micros>) {
        let end = &mut self.ends[side];
        let room = (WINDOW + 8).saturating_sub(end.sender.queued());
        let mut packets = Vec::new();
        for (nth, number) in end.unqueued.by_ref().take(room).enumerate() {
            // As in the transport, the first of a burst takes the short path if it can.
            if let (0, Some(label)) = (nth, end.sender.next_label()) {
                packets.push(Packet {
                    data: Some((label, number)),
                    ack: end.receiver.ack_on_data(),
                    held: None,
                });
                end.sender.push_sent(number, self.now);
            } else {
                end.sender.push(number);
            }
        }
        end.keep_books(self.now);
        end.sender.expire(self.now);
        while let Some(next) = end.sender.transmit(self.now) {
            self.resends += u64::from(next.repeated);
            self.timeouts += u64::from(next.after_timeout);
            packets.push(Packet {
                data: Some((next.label, *next.packet)),
                ack: end.receiver.ack_on_data(),
                held: None,
            });
        }
        if end.receiver.deadline() <= self.now {
            let (ack, held) = end.receiver.ack();
            packets.push(Packet { data: None, ack, held: Some(held) });
        }
        for packet in packets {
            for delay in delays(&packet) {
                self.packets += 1;
                self.wire.insert((self.now + delay, self.packets), (1 - side, packet));
            }
        }
    }

    fn deliver(&mut self) {
        let Some(((_, order), (side, packet))) = self.wire.pop_first() else { return };
        let end = &mut self.ends[side];
        // As in the transport, when a poll finds only one.
        if let Some((label, number)) = packet.data.filter(|_| order % 2 == 0)
            && end.receiver.arrive_in_turn(label)
        {
            end.unbooked = Some(packet.ack);
            return count(&mut end.delivered, number);
        }
        end.acknowledge(self.now, packet.ack, packet.held);
        if let Some((label, number)) = packet.data
            && end.receiver.arrive(self.now, label, || number)
        {
            count(&mut end.delivered, number);
            while let Some(number) = end.receiver.pop() {
                count(&mut end.delivered, number);
            }
        }
    }
}

fn faulty(seed: u64, loss_percent: u32) -> impl FnMut(&Packet) -> Vec<Micros> {
    let mut random = fastrand::Rng::with_seed(seed);
    let [repeats, strays] = [(); 2].map(|()| random.u32(0..10));
    move |_| {
        let mut chance = |percent| random.u32(0..100) < percent;
        let copies = if chance(loss_percent) { 0 } else { 1 + usize::from(chance(repeats)) };
        let detour = if chance(strays) { [20, 200, 20_000][seed as usize % 3] } else { 0 };
        (0..copies).map(|_| LATENCY + random.u64(0..=detour)).collect()
    }
}

/// Each run passes the point where sequences wrap.
#[test]
fn delivers_exactly_once_and_in_order_at_any_loss() {
    for loss_percent in [0, 1, 10, 30] {
        for seed in 0..1024 {
            let counts = [200, [0, 5, 100][seed as usize / 3 % 3]];
            let run =
                std::panic::catch_unwind(|| Run::complete(counts, faulty(seed, loss_percent)));
            assert!(run.is_ok(), "seed {seed} at {loss_percent}% loss");
        }
    }
}

#[test]
fn stamps_wrap_too() {
    Run::complete([70_000, 1000], faulty(2, 10));
}

#[test]
fn a_clean_wire_sees_no_resends_and_few_acks() {
    let run = Run::complete([10_000, 0], |_| vec![LATENCY]);
    assert_eq!(run.resends, 0);
    assert!(run.packets < 11_000, "{} packets", run.packets);
}

#[test]
fn a_slow_wire_lengthens_the_timeout() {
    let run = Run::complete([5000, 0], |_| vec![20_000]);
    assert!(run.timeouts <= 4, "{} timeouts", run.timeouts);
}

#[test]
fn only_the_lost_packets_are_resent_and_without_a_timeout() {
    let mut victims = vec![100, 101, 500];
    let run = Run::complete([1000, 0], |packet| {
        let before = victims.len();
        victims.retain(|&victim| packet.data.is_none_or(|(_, number)| number != victim));
        if victims.len() < before { vec![] } else { vec![LATENCY] }
    });
    assert_eq!((run.resends, run.timeouts), (3, 0));
}

#[test]
fn the_window_opens_on_acks_and_closes_on_loss() {
    let mut sender = Sender::default();
    (0..1000).for_each(|number| sender.push(number));
    let flight = |sender: &mut Sender<u32>| -> Vec<Label> {
        std::iter::from_fn(|| sender.transmit(0).map(|next| next.label)).collect()
    };
    let mut receiver = Receiver::default();
    let mut sizes = Vec::new();
    for lost in [None, None, Some(3), None] {
        let labels = flight(&mut sender);
        sizes.push(labels.len());
        for (_, label) in labels.into_iter().enumerate().filter(|(index, _)| Some(*index) != lost) {
            receiver.arrive(0, label, || ());
            while receiver.pop().is_some() {}
        }
        let (ack, held) = receiver.ack();
        sender.acknowledge(0, ack, Some(held), drop);
    }
    assert_eq!(sizes, [16, 32, 64, 32]);
}

#[test]
fn forged_acks_and_labels_break_nothing() {
    let mut random = fastrand::Rng::with_seed(7);
    let (mut sender, mut receiver) = (Sender::default(), Receiver::default());
    let (mut latest, mut released) = (Label::default(), 0);
    for now in (0..20_000).map(|step| step * 500) {
        sender.push(now / 500);
        sender.expire(now);
        while let Some(next) = sender.transmit(now) {
            latest = next.label;
        }
        let near = latest.sequence.wrapping_add_signed(random.i32(-140..10));
        let ack = Ack { next: near, echo: random.u16(..) };
        sender.acknowledge(now, ack, Some(random.u128(..)), |number| {
            assert_eq!(number, released);
            released += 1;
        });
        let sequence = receiver.ack().0.next.wrapping_add(random.u32(0..140));
        if receiver.arrive(now, Label { sequence, ..latest }, || sequence) {
            let rest: Vec<_> = std::iter::from_fn(|| receiver.pop()).collect();
            assert!((1..).zip(rest).all(|(step, held)| held == sequence.wrapping_add(step)));
        }
    }
    assert!(released > 0);
}
