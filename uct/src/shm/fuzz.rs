//! Both ends of a ring and of a shared copy, while the peer writes anything anywhere.

use super::mapped::{Mapped, segment_size};
use super::ring::{Allowance, Growth, LINE, Memory, Reader, Writer, control, max_body};
use super::shared_copy::{Helper, Invitation, Key, Puller};
use crate::{Arrival, Lendable, Message, Remote};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use ucs::segment::{self, Segment};
use ucs::{SpanMut, settings::RingSize, streaming::Distance};
use zerocopy::FromBytes;

const CAPACITY: usize = *RingSize::RANGE.start();
const FULL: usize = 2 * CAPACITY;

/// Takes steps of eight bytes. Records come out as they went in until the ring is tampered with,
/// and nothing ever leads outside the ring or an exposed buffer.
pub fn ring(bytes: &[u8]) {
    static SOURCE: [u8; CAPACITY] = [7; CAPACITY];
    let (file, allowance) = (segment::create(segment_size(FULL)).unwrap(), Allowance::default());
    let [[written, _], [read, _]] =
        [(); 2].map(|()| Mapped::growing_pair(Segment::map(&file).unwrap(), CAPACITY).unwrap());
    let (mut writer, mut reader) =
        (Writer::new(written, true), Reader::new(read, Growth::within(&allowance)));
    let records = reader.memory.readable(control::SIZE, CAPACITY).as_ptr() as usize;
    let mut helper = Helper::default();
    let exposure = helper.exposed.insert(SOURCE[..].into());
    let (mut unread, mut is_intact) = (std::collections::VecDeque::new(), true);
    let mut loan = None;
    for &step in bytes.as_chunks::<8>().0 {
        let (word, place) = (u64::from_le_bytes(step), usize::from(step[1]));
        let number = (word >> 16) as u16 as usize;
        match step[0] % 16 {
            0..6 => {
                let len = (number >> (place % 16)).min(max_body(CAPACITY));
                let body = SOURCE[..len].into();
                writer.distance = if place < 128 { Distance::FAR } else { Distance::default() };
                if writer.write_line(1, word, body)
                    || writer.write(&Message::new(1, word, &[], body))
                {
                    unread.push_back((word, len));
                    writer.attention();
                }
            }
            6..12 => {
                let mut check = |word, body: ucs::Span<'_>| {
                    let start = body.as_ptr() as usize;
                    assert!(records <= start && start + body.len() <= records + FULL);
                    assert!(!is_intact || unread.pop_front() == Some((word, body.len())));
                };
                if place % 2 == 0 {
                    reader.read_lines((1, place / 16), |word, body| {
                        check(word, body);
                        true
                    });
                    reader.read_small(place % 16, |it| {
                        check(it.word, it.body);
                        true
                    });
                } else if let Some(it) = reader.peek().and_then(|header| reader.read_short(header))
                {
                    check(it.word, it.body);
                }
                let read = reader.read(|Arrival { word, body, .. }, lender| {
                    check(word, body);
                    if let Some(Mapped { lease, .. }) = lender.filter(|_| place % 3 == 0) {
                        loan = loan
                            .take()
                            .xor(Some(Lendable { body, lease, is_worth_fetching: false }.borrow()));
                    }
                });
                assert!(!is_intact || read == Ok(true) || unread.is_empty());
                reader.release_room();
            }
            // A header keeps its stamp, or it would only be ignored.
            12 => {
                let at = control::SIZE + (number * LINE) % CAPACITY;
                let stamp = writer.memory.load(at, Relaxed) as u32;
                writer.memory.store(at, word >> 32 << 32 | u64::from(stamp), Relaxed);
                is_intact = false;
            }
            13 => {
                let value = if place % 2 == 0 { word >> 32 } else { !(word >> 32) };
                match place / 2 % 9 {
                    8 => writer.memory.store(control::HOLE, word & 0x1_ffff_0001_ffff, Relaxed),
                    line => writer.memory.store(line * 128, value, Relaxed),
                }
                is_intact = false;
            }
            14 => drop(reader.announce_sleep(place % 2 == 0)),
            _ => {
                let target = if place % 2 == 0 { word } else { 0 };
                let words = [exposure.0, place as u64, target, number as u64, word >> 32 << 32];
                let invitation = words.map(u64::to_ne_bytes).concat();
                helper.accept(Invitation::read_from_bytes(&invitation).unwrap(), &mut writer);
                is_intact &= target != 0;
                writer.memory.store(control::CLAIMS, word >> 32, Relaxed);
                helper.write_chunk(&mut writer, |chunk, _| {
                    let end = chunk.as_ptr().wrapping_add(chunk.len());
                    assert!(SOURCE.as_ptr() <= chunk.as_ptr() && end <= SOURCE.as_ptr_range().end);
                    true
                });
            }
        }
    }
}

/// Takes steps of eight bytes. Whatever the sender claims and sends, only the target is written.
pub fn shared_copy(bytes: &[u8]) {
    const ROOM: usize = 4 * CAPACITY;
    static SOURCE: [u8; ROOM] = [7; ROOM];
    let file = segment::create(segment_size(CAPACITY)).unwrap();
    let [ring, _] = Mapped::pair(Segment::map(&file).unwrap()).unwrap();
    let mut memory = vec![0u8; 2 * ROOM];
    // SAFETY: the memory outlives the puller, and is not otherwise touched until that is dropped.
    let room = unsafe { SpanMut::from(&mut memory[..]).detach() }.take(ROOM);
    let (mut puller, mut now, mut ended) = (Puller::default(), Instant::now(), Vec::new());
    for &step in bytes.as_chunks::<8>().0 {
        let [choice, slot, generation, front, back, ..] = step.map(u64::from);
        let (slot, generation, len) = (slot % 2, generation % 3, usize::from(step[5]) << 10);
        let claims = control::CLAIMS + slot as usize * 128;
        match choice % 8 {
            0 => {
                let key = Key { exposure: 0, offers_pieces: front % 4 != 0 }.to_bytes();
                puller.push(&ring, 0, room.skip(len), Remote { address: 0, base: 0, key: &key });
                puller.invite(&ring, |_| back % 4 != 0);
            }
            1 => ring.store(claims, generation << 48 | (front % 20) << 24 | (back % 20), Relaxed),
            2 => ring.store(claims + 8, front << 56 | back, Relaxed),
            3..5 => puller.land(slot << 48 | generation << 32 | (back % 20), SOURCE[..len].into()),
            5..7 => {
                now += Duration::from_micros(front % 16);
                let read = |_, to: SpanMut<'_>| {
                    ucs::Span::from(&SOURCE[..]).copy_to(to);
                    Ok(())
                };
                puller.read_chunk(&ring, || now, read);
                puller.collect(&ring, &mut ended);
            }
            _ if front < 16 => _ = puller.abandon(&ring),
            _ => {}
        }
    }
    drop(puller);
    assert!(memory[ROOM..].iter().all(|&byte| byte == 0));
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn tampering_stays_inside(bytes in proptest::collection::vec(0..=255u8, 0..800)) {
        ring(&bytes);
        shared_copy(&bytes);
    }
}
