//! A connection's segment, as two rings.

use super::loan::Lease;
use super::ring::{LINE, Line, Memory, control};
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use ucs::settings::RingSize;
use ucs::{Result, Span, SpanMut, bail, segment::Segment};

pub fn segment_size(capacity: usize) -> usize {
    2 * (control::SIZE + capacity)
}

/// One ring of a segment.
pub struct Mapped {
    bytes: SpanMut<'static>,
    /// Turns a position into the offset of its line among the records.
    mask: usize,
    /// The mapping goes on after `bytes`, up to this capacity.
    full_capacity: usize,
    pub lease: Lease,
}

impl Mapped {
    /// The listener's ring to the caller, and the caller's to the listener.
    pub fn pair(segment: Segment) -> Result<[Self; 2]> {
        let len = segment.bytes().len();
        let capacity = (len / 2).saturating_sub(control::SIZE);
        if RingSize::new(capacity).is_none() {
            bail!(Protocol, "the peer's segment of {len} bytes does not hold two rings");
        }
        let (segment, half) = (Arc::new(segment), segment_size(capacity) / 2);
        Ok([0, half].map(|start| Self {
            // SAFETY: the span is kept beside its segment, and lent out for no longer.
            bytes: unsafe { segment.bytes().skip(start).take(half).detach() },
            mask: capacity - LINE,
            full_capacity: capacity,
            lease: Lease::new(segment.clone()),
        }))
    }

    /// The same, using only `first` bytes of each ring until that grows.
    pub fn growing_pair(segment: Segment, first: usize) -> Result<[Self; 2]> {
        let rings = Self::pair(segment)?;
        if RingSize::new(first).is_none() || first > rings[0].full_capacity {
            bail!(Protocol, "the peer's segment does not hold rings of {first} bytes");
        }
        let shrink = |ring: Self| Self {
            bytes: ring.bytes.take(control::SIZE + first),
            mask: first - LINE,
            ..ring
        };
        Ok(rings.map(shrink))
    }

    /// Another view of the ring, for a thread that looks only at its [control] words.
    pub fn controls(&self) -> Self {
        Self { lease: self.lease.separate(), ..*self }
    }

    #[inline(always)]
    pub fn word(&self, at: usize) -> &AtomicU64 {
        assert!(at.is_multiple_of(8) && (at < control::SIZE || at < self.bytes.len()));
        // SAFETY: aligned and within the mapping; atomics allow any contents and any writer.
        unsafe { AtomicU64::from_ptr(self.bytes.as_ptr().add(at).cast()) }
    }
}

impl Memory for Mapped {
    #[inline(always)]
    fn capacity(&self) -> usize {
        self.bytes.len() - control::SIZE
    }

    fn full_capacity(&self) -> usize {
        self.full_capacity
    }

    fn grow(&mut self) {
        // SAFETY: this is the span that `pair` made.
        self.bytes =
            unsafe { SpanMut::new(self.bytes.as_ptr(), control::SIZE + self.full_capacity) };
        self.mask = self.full_capacity - LINE;
    }

    #[inline(always)]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    #[inline(always)]
    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }

    fn clear(&self, at: usize, bits: u64) -> u64 {
        self.word(at).fetch_and(!bits, Ordering::Relaxed)
    }

    #[inline(always)]
    fn readable(&self, at: usize, len: usize) -> Span<'_> {
        self.writable(at, len).as_span()
    }

    #[inline(always)]
    fn writable(&self, at: usize, len: usize) -> SpanMut<'_> {
        self.bytes.skip(at).take(len)
    }

    #[inline(always)]
    fn line(&self, position: u64) -> impl Line<'_> {
        let offset = control::SIZE + (position as usize & self.mask);
        MappedLine(self.bytes.as_ptr().wrapping_add(offset), PhantomData)
    }

    #[inline(always)]
    fn has_loans(&self) -> bool {
        self.lease.has_loans()
    }
}

/// The start of a line that lies wholly in the mapping, as the mask sees to.
#[derive(Clone, Copy)]
struct MappedLine<'a>(*mut u8, PhantomData<&'a Mapped>);

impl<'a> MappedLine<'a> {
    #[inline(always)]
    fn first_word(self) -> &'a AtomicU64 {
        // SAFETY: as in `Mapped::word`.
        unsafe { AtomicU64::from_ptr(self.0.cast()) }
    }
}

impl<'a> Line<'a> for MappedLine<'a> {
    #[inline(always)]
    fn header(self, order: Ordering) -> u64 {
        self.first_word().load(order)
    }

    #[inline(always)]
    fn set_header(self, value: u64, order: Ordering) {
        self.first_word().store(value, order);
    }

    #[inline(always)]
    fn rest(self) -> Span<'a> {
        self.rest_mut().as_span()
    }

    #[inline(always)]
    fn rest_mut(self) -> SpanMut<'a> {
        // SAFETY: the whole line lies in the mapping.
        unsafe { SpanMut::new(self.0.add(8), LINE - 8) }
    }

    #[inline(always)]
    fn prefetch(self, ahead: usize, for_writing: bool) {
        let address = self.0.wrapping_add(ahead);
        if for_writing { ucs::prefetch::to_write(address) } else { ucs::prefetch::to_read(address) }
    }
}

#[cfg(test)]
mod tests {
    use super::super::ring::{
        Allowance, Growth, Reader, Tactics, Win, Writer, body_offset, max_body, record_size,
    };
    use super::*;
    use crate::{Arrival, Lendable, Message};
    use ucs::processor::Design;

    const CAPACITY: usize = *RingSize::RANGE.start();

    fn ring() -> (Writer<Mapped>, Reader<Mapped>) {
        ring_growing_to(CAPACITY, &Allowance::default())
    }

    fn ring_growing_to(full: usize, allowance: &Allowance) -> (Writer<Mapped>, Reader<Mapped>) {
        let file = ucs::segment::create(segment_size(full)).unwrap();
        let [[written, _], [read, _]] =
            [(); 2].map(|()| Mapped::growing_pair(Segment::map(&file).unwrap(), CAPACITY).unwrap());
        (Writer::new(written, true), Reader::new(read, Growth::within(allowance)))
    }

    /// Each payload is made of the headers that the next lap will have in its place.
    #[test]
    fn old_payload_never_passes_for_a_record() {
        let (mut writer, mut reader) = ring();
        // Winning lines by stores would clear them.
        writer.tactics = Tactics::of(Design::Other);
        let mut random = fastrand::Rng::with_seed(1);
        let mut position = 0;
        for word in 0..20_000 {
            let len = if random.bool() { 8 } else { random.usize(..=max_body(CAPACITY)) };
            let (size, start) = (record_size(len), body_offset(len));
            if position % CAPACITY + size > CAPACITY {
                position = position.next_multiple_of(CAPACITY);
            }
            let mut body = vec![0; len];
            for at in (64 - start..len.saturating_sub(3)).step_by(64) {
                let stamp = (position + start + at + CAPACITY) as u32 + 1;
                body[at..at + 4].copy_from_slice(&stamp.to_le_bytes());
            }
            position += size;
            assert!(
                (random.bool() && writer.write_line(1, word, body[..].into()))
                    || writer.write(&Message::new(1, word, &[], body[..].into()))
            );
            let mut got = Vec::new();
            reader.read_small(2, |it| {
                got.push((it.word, it.body.to_vec()));
                true
            });
            while reader.read(|it, _| got.push((it.word, it.body.to_vec()))).unwrap() {}
            assert_eq!(got, [(word, body)]);
            reader.release_room();
        }
    }

    /// The ring is kept nearly full, so that the lines ahead of the writer hold unread records.
    #[test]
    fn winning_lines_by_stores_spares_unread_records() {
        let (mut writer, mut reader) = ring();
        writer.tactics = Tactics::of(Design::Zen4);
        let mut random = fastrand::Rng::with_seed(1);
        let mut unread = std::collections::VecDeque::new();
        for word in 0..20_000 {
            let len = if random.bool() { 8 } else { random.usize(..=max_body(CAPACITY)) };
            let body = vec![word as u8 | 1; len];
            while !writer.write_line(1, word, body[..].into())
                && !writer.write(&Message::new(1, word, &[], body[..].into()))
            {
                let check = |it: Arrival<'_>, _: Option<&_>| {
                    assert_eq!(Some((it.word, it.body.to_vec())), unread.pop_front());
                };
                assert!(reader.read(check).unwrap(), "a header was cleared");
                reader.release_room();
            }
            unread.push_back((word, body));
            writer.after_question(Win::StoreAfter, random.bool());
            (0..random.u8(..4)).for_each(|_| writer.idle());
        }
    }

    /// Loans last from no time to many laps, in a ring that is at times full and at times empty.
    #[test]
    fn loans_keep_their_bytes_and_never_stall_the_writer() {
        for seed in 0..16 {
            let (holes, lent, _) = lend_at_random(seed, CAPACITY, 4000);
            assert!(lent > 20 && holes > 20, "{lent} loans, {holes} holes");
        }
    }

    #[test]
    fn a_ring_grows_amid_unread_records_and_loans() {
        let grows = |&seed: &u64| lend_at_random(seed, (2 * CAPACITY) << (seed % 3), 500).2;
        assert!((0..48).filter(grows).count() > 36);
    }

    /// The lines are left with what the grown ring will take for headers. The writer hears of the
    /// growth amid its last long record, or if that `is_late`, amid a short one.
    #[test]
    fn payload_from_before_a_growth_never_passes_for_a_record() {
        for is_late in [false, true] {
            let (allowance, full) = (Allowance::default(), 4 * CAPACITY);
            let (mut writer, mut reader) = ring_growing_to(full, &allowance);
            writer.tactics = Tactics::of(Design::Other);
            while let position = writer.position() as usize
                && position < 3 * full
            {
                let mut body = vec![0; if position <= full { 4096 - LINE } else { 8 }];
                for (nth, line) in (1..).zip(body.chunks_mut(LINE)) {
                    let stamp = 2 * full + (position + nth * LINE) % CAPACITY + 1;
                    line[..4].copy_from_slice(&(stamp as u32).to_le_bytes());
                }
                assert!(writer.write(&Message::new(1, 0, &[], body[..].into())));
                assert_eq!([(); 2].map(|()| reader.read(|_, _| ())), [Ok(true), Ok(false)]);
                if !(is_late && reader.position() == full as u64) {
                    reader.release_room();
                }
            }
            assert_eq!(writer.memory.capacity(), full);
        }
    }

    /// Returns how often there was a hole, how many records were lent, and whether the ring grew.
    fn lend_at_random(seed: u64, full: usize, records: u64) -> (u32, u32, bool) {
        let allowance = Allowance::default();
        let (mut writer, mut reader) = ring_growing_to(full, &allowance);
        writer.tactics = Tactics::of([Design::Zen4, Design::Other][seed as usize % 2]);
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut unread, mut loans) = (std::collections::VecDeque::new(), Vec::new());
        let (mut holes, mut lent) = (0, 0);
        for word in 0..records {
            let most = *random.choice(&[8, 3000, 8000, max_body(CAPACITY)]).unwrap();
            let body = vec![word as u8 | 1; random.usize(most * 3 / 4..=most)];
            let drains = random.u8(..) < 16;
            let mut write = || {
                writer.write_line(1, word, body[..].into())
                    || writer.write(&Message::new(1, word, &[], body[..].into()))
            };
            while (drains && !unread.is_empty()) || !write() {
                let take = |Arrival { word, body, .. }: Arrival<'_>, lender: Option<&Mapped>| {
                    assert_eq!(Some((word, body.to_vec())), unread.pop_front());
                    if let Some(Mapped { lease, .. }) = lender {
                        loans.push((
                            Lendable { body, lease, is_worth_fetching: false }.borrow(),
                            body.to_vec(),
                        ));
                        lent += 1;
                    }
                };
                assert!(reader.read(take).unwrap(), "the ring is empty and has no room");
                reader.release_room();
            }
            unread.push_back((word, body));
            writer.after_question(Win::StoreAfter, random.bool());
            writer.idle();
            holes += u32::from(reader.memory.load(control::HOLE, Ordering::Relaxed) != 0);
            loans.retain(|(loan, bytes)| {
                assert!(loan.bytes().as_span().to_vec() == *bytes, "a loan was overwritten");
                random.u8(..) > seed as u8 % 16 * 4 + 4
            });
        }
        (holes, lent, writer.memory.capacity() > CAPACITY)
    }

    proptest::proptest! {
        #[test]
        fn no_header_leads_outside_the_ring(lengths: Vec<u32>) {
            let (writer, mut reader) = ring();
            let (start, mut position) = (reader.memory.bytes.as_ptr() as usize, 0);
            for len in lengths.iter().map(|&bits| u64::from(bits >> 8) >> (bits % 24)) {
                let header = (position + 1) | (len << 40);
                writer.memory.store(writer.memory.offset_of(position), header, Ordering::Relaxed);
                let within = |Arrival { body, .. }: Arrival<'_>, _: Option<&_>| {
                    assert_eq!(body.len() as u64, len);
                    assert!(body.as_ptr() as usize + body.len() <= start + control::SIZE + CAPACITY);
                };
                if reader.read(within).is_ok() {
                    position += record_size(len as usize) as u64;
                }
            }
        }
    }
}
