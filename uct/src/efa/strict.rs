//! A layer that makes any provider as strict as EFA's device, so that tests without one mean
//! something. `FERRULE_EFA_STRICT` puts it in.

use super::port::{Action, Address, Completion, Limits, Offer, Operation, Port, Tag};
use foldhash::{HashMap, HashSet};
use std::os::fd::BorrowedFd;
use ucs::{Result, Span, bail};

const PACKET: usize = 8192;
const INJECT: usize = 32;
/// Small, so that ordinary transfers are split.
const TRANSFER: usize = 256 << 10;
/// One offer in this many is turned down.
const BUSY_ODDS: u32 = 8;

/// Reorders completions, is busy at random, has no wait object, and fails whatever EFA would.
pub struct Strict<P> {
    inner: P,
    limits: Limits,
    random: fastrand::Rng,
    held: Vec<Completion>,
    addresses: HashSet<Address>,
    in_flight: HashMap<Tag, Address>,
    /// A rule was broken by a call that cannot fail, so every later one does.
    spoilt: bool,
}

impl<P: Port> Strict<P> {
    /// With `rdma` it is a device that reads and writes, if `inner` does.
    pub fn new(inner: P, rdma: bool) -> Self {
        let own = inner.limits();
        let limits = Limits {
            packet: own.packet.min(PACKET),
            inject: own.inject.min(INJECT),
            receives: own.receives,
            transfer: own.transfer.min(TRANSFER),
            reads: own.reads && rdma,
            writes: own.writes && rdma,
            pins: true,
            forgets: own.forgets,
        };
        Self {
            inner,
            limits,
            random: fastrand::Rng::with_seed(0xefa),
            held: Vec::new(),
            addresses: HashSet::default(),
            in_flight: HashMap::default(),
            spoilt: false,
        }
    }

    fn admit(&mut self, to: Option<Address>, len: usize, most: usize) -> Result<Offer> {
        if self.spoilt {
            bail!(Protocol, "EFA forbids removing an address that has operations in flight");
        } else if to.is_some_and(|to| !self.addresses.contains(&to)) {
            bail!(Protocol, "EFA forbids using an address that is not in the vector");
        } else if len > most {
            bail!(Protocol, "EFA forbids {len} bytes in this operation; the most is {most}");
        }
        Ok(if self.random.u32(..BUSY_ODDS) == 0 { Offer::Busy } else { Offer::Taken })
    }
}

impl<P: Port> Port for Strict<P> {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn name(&self) -> &[u8] {
        self.inner.name()
    }

    fn insert(&mut self, name: &[u8]) -> Result<Address> {
        let address = self.inner.insert(name)?;
        self.addresses.insert(address);
        Ok(address)
    }

    fn remove(&mut self, address: Address) {
        self.spoilt |= self.in_flight.values().any(|&busy| busy == address);
        self.addresses.remove(&address);
        self.inner.remove(address);
    }

    fn inject(&mut self, to: Address, packet: Span<'_>) -> Result<Offer> {
        match self.admit(Some(to), packet.len(), self.limits.inject)? {
            Offer::Taken => self.inner.inject(to, packet),
            Offer::Busy => Ok(Offer::Busy),
        }
    }

    unsafe fn post(&mut self, operation: Operation<'_>) -> Result<Offer> {
        let Limits { packet, transfer, reads, writes, .. } = self.limits;
        let (to, most) = match operation.action {
            Action::Receive => (None, packet),
            Action::Send(to) => (Some(to), packet),
            Action::Read(to, _) => (Some(to), if reads { transfer } else { 0 }),
            Action::Write(to, _) => (Some(to), if writes { transfer } else { 0 }),
        };
        if !operation.region.is_some_and(|region| region.covers(operation.buffer.as_span())) {
            bail!(Protocol, "EFA forbids a buffer that is not registered");
        }
        if self.admit(to, operation.buffer.len(), most)? == Offer::Busy {
            return Ok(Offer::Busy);
        }
        // SAFETY: the caller's promise.
        let offer = unsafe { self.inner.post(operation) }?;
        if let (Offer::Taken, Some(to)) = (offer, to) {
            self.in_flight.insert(operation.tag, to);
        }
        Ok(offer)
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        // Reading twice lets a packet be overtaken by those that were sent well after it.
        self.inner.poll(&mut self.held);
        if self.held.is_empty() {
            return;
        }
        self.inner.poll(&mut self.held);
        for _ in 0..self.random.usize(1..=self.held.len()) {
            let completion = self.held.swap_remove(self.random.usize(..self.held.len()));
            self.in_flight.remove(&completion.tag);
            completions.push(completion);
        }
    }

    fn take_trouble(&mut self) -> Option<ucs::Error> {
        self.inner.take_trouble()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self) -> bool {
        false
    }
}
