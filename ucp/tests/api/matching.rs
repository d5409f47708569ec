//! Whole workers against a plain list: whatever the timing, the nth receive gets the oldest
//! message that it matches and that no earlier receive has taken.

use crate::rig::*;
use ucp::{Filter, Growing};

const MASKS: [u64; 5] = [u64::MAX, 0, 0b11, 0b1100, 0b0101];

#[test]
fn matching_agrees_with_a_list_across_masks_sizes_and_wireup() {
    each_transport(|context| (0..12).for_each(|seed| run(&pair(context), seed)));
}

fn run(pair: &Pair, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut size =
        || if random.u8(..8) == 0 { SIZES[random.usize(..11)] } else { random.usize(..100) };
    let sizes: Vec<_> = (0..150).map(|_| size()).collect();
    let messages: Vec<_> =
        (0..).zip(sizes).map(|(index, len)| (random.u64(..16), payload(index, len))).collect();

    let mut unmatched: Vec<_> = messages.iter().collect();
    let mut receives = Vec::new();
    while let Some(&&(tag, _)) = random.choice(&unmatched) {
        let mask = MASKS[random.usize(..MASKS.len())];
        let oldest = unmatched.iter().position(|(other, _)| (other ^ tag) & mask == 0).unwrap();
        receives.push((Filter::masked(tag, mask), unmatched.remove(oldest)));
    }

    let (mut sendings, mut receivings) = (Vec::new(), Vec::new());
    let eagerness = random.u8(1..10);
    while sendings.len() < messages.len() || receivings.len() < receives.len() {
        if random.u8(..10) < eagerness {
            sendings.extend(messages.get(sendings.len()).map(
                |(tag, bytes)| match random.u8(..8) {
                    0 => pair.to_bob.start_send_sync(*tag, bytes.clone()),
                    _ => pair.to_bob.start_send(*tag, bytes.clone()),
                },
            ));
        } else if let Some(&(filter, _)) = receives.get(receivings.len()) {
            receivings.push(pair.bob.start_recv(filter, Growing::up_to(1 << 20)));
        }
        if random.u8(..4) == 0 {
            [&pair.alice, &pair.bob][random.usize(..2)].progress();
        }
    }
    for (receiving, (_, (tag, bytes))) in receivings.into_iter().zip(receives) {
        let (received, got) = pair.finish(receiving).unwrap();
        assert!(received.tag == *tag && got[..] == bytes[..], "seed {seed}");
    }
    assert!(sendings.into_iter().all(|sending| pair.finish(sending).is_ok()));
}
