//! Unordered packets to and from named peers. This hides a port's buffers, its address vector
//! and its `-FI_EAGAIN`.

use super::buffers::{Buffer, Buffers};
use super::libfabric::Device;
use super::pinning::Pin;
use super::port::{Action, Address, Limits, Offer, Operation, Port, Tag};
use super::wire::{self, Token};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::sync::Arc;
use ucs::slab::{Id, Slab};
use ucs::{Error, Result, Span, SpanMut, log};

/// For how many sweeps an unused address stays, so that the last packets to it can leave.
const LINGER: u32 = 8;
/// The receives of a worker that has never had a peer. Buffers may be pinned, and so cost memory.
const IDLE_RECEIVES: usize = 64;
/// The most polls between two offers to a peer for which the provider stays busy.
const MAX_BACKOFF: u32 = 1024;
/// Packets of up to this length are put together on the stack, if they can be injected.
const SHORT: usize = 64;

/// A peer's endpoint. All connections to it share one entry of the address vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerId(Id);

struct Peer {
    address: Address,
    connections: usize,
    in_flight: usize,
    /// Packets that the provider has not taken yet.
    backlog: VecDeque<Packet>,
    refusals: u32,
    idle_sweeps: u32,
}

struct Packet {
    buffer: Buffer,
    len: usize,
    peer: PeerId,
    owner: Token,
}

/// A port, with what it takes to keep it receiving and sending.
pub struct Link {
    // The port is closed before its buffers are freed.
    pub port: Box<dyn Port>,
    pub buffers: Buffers,
    pub limits: Limits,
    peers: Slab<Peer>,
    names: HashMap<Box<[u8]>, PeerId>,
    backlogged: Vec<PeerId>,
    sends: Slab<Packet>,
    receives: Slab<Buffer>,
    unposted: Vec<Id>,
    /// The connections that have lost a packet or a write.
    pub failures: Vec<(Token, Error)>,
    /// Those of transfers that have ended, to be released.
    pub spent_pins: Vec<Pin>,
}

impl Link {
    pub fn new(port: Box<dyn Port>, device: &Arc<Device>) -> Result<Self> {
        let limits = port.limits();
        let buffers = Buffers::new(limits.packet, limits.pins.then(|| device.clone()));
        let mut link = Self {
            port,
            buffers,
            limits,
            peers: Slab::default(),
            names: HashMap::default(),
            backlogged: Vec::new(),
            sends: Slab::default(),
            receives: Slab::default(),
            unposted: Vec::new(),
            failures: Vec::new(),
            spent_pins: Vec::new(),
        };
        link.provide_receives(IDLE_RECEIVES)?;
        link.post_receives()?;
        Ok(link)
    }

    fn provide_receives(&mut self, count: usize) -> Result<()> {
        while self.receives.len() < count.min(self.limits.receives) {
            self.unposted.push(self.receives.insert(self.buffers.take()?));
        }
        Ok(())
    }

    /// Counts a connection to the endpoint called `name`, until [`release`](Self::release).
    pub fn acquire(&mut self, name: &[u8]) -> Result<PeerId> {
        let name = wire::trim(name);
        let id = match self.names.get(name) {
            Some(&id) => id,
            None => {
                self.provide_receives(usize::MAX)?;
                let id = PeerId(self.peers.insert(Peer {
                    address: self.port.insert(name)?,
                    connections: 0,
                    in_flight: 0,
                    backlog: VecDeque::new(),
                    refusals: 0,
                    idle_sweeps: 0,
                }));
                self.names.insert(name.into(), id);
                id
            }
        };
        let peer = self.peer(id);
        peer.connections += 1;
        peer.idle_sweeps = 0;
        Ok(id)
    }

    pub fn release(&mut self, id: PeerId) {
        self.peer(id).connections -= 1;
    }

    #[inline]
    fn peer(&mut self, id: PeerId) -> &mut Peer {
        self.peers.get_mut(id.0).expect("a peer outlives its connections and packets")
    }

    pub fn address(&mut self, id: PeerId) -> Address {
        self.peer(id).address
    }

    /// Whether the provider has taken every packet for this peer.
    #[inline]
    pub fn is_clear(&mut self, id: PeerId) -> bool {
        self.peer(id).backlog.is_empty()
    }

    /// Whether something waits to be offered again. No descriptor says when to.
    pub fn is_stalled(&self) -> bool {
        !self.backlogged.is_empty() || !self.unposted.is_empty()
    }

    /// Whether the provider is done with every packet.
    pub fn is_flushed(&self) -> bool {
        self.backlogged.is_empty() && self.sends.is_empty()
    }

    /// Sends `parts` as one packet, now or later. If that fails, `owner` is among the failures.
    #[inline(always)]
    pub fn send(&mut self, peer: PeerId, owner: Token, parts: [Span<'_>; 3]) {
        let [header, first, second] = parts;
        let len = header.len() + first.len() + second.len();
        if len <= SHORT && self.is_injected(len) && self.is_clear(peer) {
            let (mut packet, to) = ([0; SHORT], self.address(peer));
            let bytes = SpanMut::from(&mut packet[..]);
            header.copy_to(bytes);
            first.copy_to(bytes.skip(header.len()));
            second.copy_to(bytes.skip(header.len() + first.len()));
            match self.port.inject(to, bytes.as_span().take(len)) {
                Ok(Offer::Taken) => return,
                Ok(Offer::Busy) => {}
                Err(error) => return self.failures.push((owner, error)),
            }
        }
        self.send_from_buffer(peer, owner, parts);
    }

    /// A bare header never is, so that a probe learns of the provider's errors.
    #[inline]
    fn is_injected(&self, len: usize) -> bool {
        (wire::HEADER + 1..=self.limits.inject).contains(&len)
    }

    #[inline(never)]
    fn send_from_buffer(&mut self, peer: PeerId, owner: Token, parts: [Span<'_>; 3]) {
        let buffer = match self.buffers.take() {
            Ok(buffer) => buffer,
            Err(error) => return self.failures.push((owner, error)),
        };
        let len = parts.iter().fold(0, |len, part| len + part.copy_to(buffer.bytes.skip(len)));
        let packet = Packet { buffer, len, peer, owner };
        if !self.is_clear(peer) {
            self.peer(peer).backlog.push_back(packet);
        } else if let Some(refused) = self.offer(packet) {
            self.peer(peer).backlog.push_back(refused);
            self.backlogged.push(peer);
        }
    }

    /// Hands the packet back if the provider is busy.
    #[inline]
    fn offer(&mut self, packet: Packet) -> Option<Packet> {
        let (to, bytes) = (self.address(packet.peer), packet.buffer.bytes.take(packet.len));
        let (offer, packet) = if self.is_injected(packet.len) {
            (self.port.inject(to, bytes.as_span()), packet)
        } else {
            let (is_alone, peer) = (self.peer(packet.peer).in_flight == 0, packet.peer);
            let (action, region) = (Action::Send(to), self.buffers.region(&packet.buffer));
            let id = self.sends.insert(packet);
            let send = Operation { action, buffer: bytes, region, tag: Tag::Send(id), is_alone };
            // SAFETY: the buffer stays in `sends` until its completion.
            let offer = unsafe { self.port.post(send) };
            if offer == Ok(Offer::Taken) {
                self.peer(peer).in_flight += 1;
                return None;
            }
            (offer, self.sends.remove(id)?)
        };
        match offer {
            Ok(Offer::Busy) => return Some(packet),
            Ok(Offer::Taken) => {}
            Err(error) => self.failures.push((packet.owner, error)),
        }
        self.buffers.put(packet.buffer);
        None
    }

    /// Takes the completion of a send.
    #[inline]
    pub fn sent(&mut self, id: Id, result: Result<usize>) {
        let Some(packet) = self.sends.remove(id) else { return };
        self.peer(packet.peer).in_flight -= 1;
        self.failures.extend(result.err().map(|error| (packet.owner, error)));
        self.buffers.put(packet.buffer);
    }

    /// Takes the completion of a receive. The packet is valid until the next [`restock`](Self::restock).
    #[inline]
    pub fn received(&mut self, id: Id, result: Result<usize>) -> Option<Span<'static>> {
        let bytes = self.receives.get(id)?.bytes.as_span();
        self.unposted.push(id);
        // Whose packet it was is unknown. Its connection finds the gap when it probes.
        result.inspect_err(|error| log!(Debug, "efa: {error}")).ok().map(|len| bytes.take(len))
    }

    fn post_receives(&mut self) -> Result<()> {
        while let Some(&id) = self.unposted.last()
            && let Some(buffer) = self.receives.get(id)
        {
            let (region, tag) = (self.buffers.region(buffer), Tag::Receive(id));
            let receive = Operation {
                action: Action::Receive,
                buffer: buffer.bytes,
                region,
                tag,
                is_alone: false,
            };
            // SAFETY: receive buffers last as long as the port.
            match unsafe { self.port.post(receive) }? {
                Offer::Taken => self.unposted.pop(),
                Offer::Busy => break,
            };
        }
        Ok(())
    }

    /// Posts the receives that earlier polls have used, which an answer need not wait for.
    #[inline]
    pub fn restock(&mut self) {
        if !self.unposted.is_empty()
            && let Err(error) = self.post_receives()
        {
            log!(Warn, "efa has lost a receive buffer: {error}");
            self.unposted.pop();
        }
    }

    /// Offers again what the provider has not taken, and returns how many packets it now took.
    ///
    /// An offer for a dead peer may cost system calls, so they thin out unless `insist` is set.
    #[inline]
    pub fn retry(&mut self, insist: bool) -> usize {
        if self.backlogged.is_empty() { 0 } else { self.retry_backlogs(insist) }
    }

    #[cold]
    fn retry_backlogs(&mut self, insist: bool) -> usize {
        let (mut backlogged, mut taken) = (std::mem::take(&mut self.backlogged), 0);
        backlogged.retain(|&id| {
            let peer = self.peer(id);
            peer.refusals = peer.refusals.wrapping_add(1);
            if insist
                || peer.refusals.is_power_of_two()
                || peer.refusals.is_multiple_of(MAX_BACKOFF)
            {
                taken += self.drain(id);
            }
            !self.is_clear(id)
        });
        self.backlogged = backlogged;
        taken
    }

    fn drain(&mut self, id: PeerId) -> usize {
        let mut taken = 0;
        while let Some(packet) = self.peer(id).backlog.pop_front() {
            if let Some(refused) = self.offer(packet) {
                self.peer(id).backlog.push_front(refused);
                break;
            }
            self.peer(id).refusals = 0;
            taken += 1;
        }
        taken
    }

    /// Forgets the peers that have had no connection for some sweeps, as far as the provider allows.
    pub fn sweep(&mut self) {
        self.names.retain(|_, &mut id| {
            let Some(peer) = self.peers.get_mut(id.0) else { return false };
            peer.idle_sweeps = peer.idle_sweeps.saturating_add((peer.connections == 0).into());
            if peer.idle_sweeps < LINGER {
                return true;
            }
            if !peer.backlog.is_empty() {
                peer.backlog.drain(..).for_each(|packet| self.buffers.put(packet.buffer));
                self.backlogged.retain(|&other| other != id);
            }
            if peer.in_flight > 0 || !self.limits.forgets {
                return true;
            }
            self.port.remove(peer.address);
            self.peers.remove(id.0);
            false
        });
        if self.peers.is_empty() {
            (self.peers, self.names) = Default::default();
        }
    }

    /// How many entries the address vector has.
    #[cfg(test)]
    pub fn peer_count(&self) -> usize {
        self.peers.len()
    }
}
