//! Order, flow control and reassembly over a wire that is reliable but unordered.
//! Nothing here does I/O or reads a clock.

use super::wire::Header;
use std::collections::VecDeque;
use ucs::{Result, Span, bail};

/// How many packets of messages may be unacknowledged.
const WINDOW: u16 = 128;
/// It bounds what a receiver holds back. The packet that finishes a connection needs no room in the
/// window. And a bare ack that is a whole period late passes for news, which opens it a second time.
const HORIZON: u16 = 2 * WINDOW + 1;
/// After this many packets an ack is sent, if none has travelled with a message.
const ACK_EVERY: u16 = WINDOW / 4;

/// Numbers outgoing packets.
#[derive(Debug, Default)]
pub struct Outbound {
    next: u16,
    acked: u16,
}

impl Outbound {
    #[inline]
    pub fn has_room(&self, packets: usize) -> bool {
        usize::from(self.next.wrapping_sub(self.acked)) + packets <= WINDOW.into()
    }

    /// The number for a packet. Only an ordered one uses it up.
    #[inline]
    pub fn number(&mut self, ordered: bool) -> u16 {
        let number = self.next;
        self.next = number.wrapping_add(ordered.into());
        number
    }

    /// Acks overtake each other too, so one that is not news is ignored.
    #[inline]
    pub fn acknowledge(&mut self, ack: u16) {
        if ack.wrapping_sub(self.acked) <= self.next.wrapping_sub(self.acked) {
            self.acked = ack;
        }
    }
}

/// A packet that came before its turn.
pub type Early = (Header, Vec<u8>);

/// Puts incoming packets in order.
#[derive(Debug, Default)]
pub struct Inbound {
    expected: u16,
    acked: u16,
    /// Entry `n` is for the packet numbered `expected + n`.
    early: VecDeque<Option<Early>>,
}

impl Inbound {
    /// Says whether it is this packet's turn. If not, a copy is kept for [`Self::next_early`].
    #[inline]
    pub fn admit(&mut self, header: &Header, body: Span<'_>) -> Result<bool> {
        let ahead = header.sequence.get().wrapping_sub(self.expected);
        if ahead == 0 {
            self.advance();
            return Ok(true);
        }
        let at = usize::from(ahead);
        if ahead >= HORIZON || self.early.get(at).is_some_and(Option::is_some) {
            bail!(Protocol, "the peer sent a packet twice, or beyond its window");
        }
        self.early.resize(self.early.len().max(at + 1), None);
        self.early[at] = Some((*header, body.to_vec()));
        Ok(false)
    }

    /// A packet that was kept, if its turn has come.
    #[inline]
    pub fn next_early(&mut self) -> Option<Early> {
        let packet = self.early.front_mut()?.take()?;
        self.advance();
        Some(packet)
    }

    #[inline]
    fn advance(&mut self) {
        self.early.pop_front();
        self.expected = self.expected.wrapping_add(1);
    }

    /// Whether every packet before `sequence` has come.
    pub fn has_reached(&self, sequence: u16) -> bool {
        self.expected.wrapping_sub(sequence) as i16 >= 0
    }

    #[inline]
    pub fn owes_ack(&self) -> bool {
        self.expected.wrapping_sub(self.acked) >= ACK_EVERY
    }

    /// The ack for an outgoing packet.
    #[inline]
    pub fn ack(&mut self) -> u16 {
        self.acked = self.expected;
        self.acked
    }
}

/// Joins the packets of a message.
#[derive(Debug, Default)]
pub struct Assembly(Vec<u8>);

impl Assembly {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the next packet in order, and delivers the message that it completes.
    #[inline]
    pub fn push(
        &mut self,
        body: Span<'_>,
        more: bool,
        longest: usize,
        deliver: impl FnOnce(Span<'_>),
    ) -> Result<()> {
        if self.0.is_empty() && !more {
            deliver(body);
            return Ok(());
        } else if self.0.len() + body.len() > longest {
            bail!(Protocol, "the peer sent a message of more than {longest} bytes");
        }
        body.append_to(&mut self.0);
        if !more {
            deliver(self.0[..].into());
            self.0.clear();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use zerocopy::FromZeros;

    fn numbered(sequence: u16) -> Header {
        Header { sequence: sequence.into(), ..Header::new_zeroed() }
    }

    #[test]
    fn any_order_of_packets_and_acks_delivers_in_order_past_the_wrap() {
        const COUNT: u32 = 70_000;
        let mut random = fastrand::Rng::with_seed(1);
        let (mut outbound, mut inbound) = (Outbound::default(), Inbound::default());
        let (mut packets, mut acks, mut sent, mut received) = (vec![], vec![], 0u32, vec![]);
        while received.len() < 4 * COUNT as usize {
            while sent < COUNT && outbound.has_room(1) && random.u8(..4) > 0 {
                packets.push((numbered(outbound.number(true)), sent.to_le_bytes()));
                sent += 1;
            }
            assert!(outbound.has_room(1) || !packets.is_empty() || !acks.is_empty(), "deadlock");
            if !packets.is_empty() {
                let (header, body) = packets.swap_remove(random.usize(..packets.len()));
                if inbound.admit(&header, body[..].into()).unwrap() {
                    received.extend(body);
                }
                received.extend(std::iter::from_fn(|| inbound.next_early()).flat_map(|(_, b)| b));
                acks.extend(inbound.owes_ack().then(|| inbound.ack()));
            }
            if !acks.is_empty() && random.u8(..64) == 0 {
                outbound.acknowledge(acks.swap_remove(random.usize(..acks.len())));
            }
        }
        assert!(received.into_iter().eq((0..COUNT).flat_map(u32::to_le_bytes)));
    }

    #[test]
    fn a_peer_cannot_make_us_hold_more_than_two_windows() {
        let mut inbound = Inbound::default();
        let mut admit = |sequence| inbound.admit(&numbered(sequence), Span::EMPTY).ok();
        assert_eq!([2 * WINDOW, 2 * WINDOW, HORIZON].map(&mut admit), [Some(false), None, None]);
        assert_eq!([admit(0), admit(0)], [Some(true), None]);
    }

    #[test]
    fn an_ack_for_what_was_never_sent_opens_nothing() {
        let mut outbound = Outbound { next: WINDOW, acked: 0 };
        outbound.acknowledge(WINDOW + 1);
        assert!(!outbound.has_room(1));
    }

    #[test]
    fn fragments_are_joined_up_to_the_limit() {
        let (mut assembly, mut whole) = (Assembly::default(), vec![]);
        let mut push = |bytes: &[u8], more| {
            assembly.push(bytes.into(), more, 4, |body| whole.push(body.to_vec())).is_ok()
        };
        assert!(push(b"ab", true) && push(b"cd", false) && push(b"e", false));
        assert!(push(b"abc", true) && !push(b"de", false));
        assert_eq!(whole, [&b"abcd"[..], b"e"]);
    }
}
