//! An RDMA fabric in memory, for tests and benchmarks.
//!
//! It is stricter than hardware: where a device would overrun a queue or read stray memory, this
//! panics. It is the only device on which `dc` has run.

mod disorder;
mod engine;
mod lag;

use super::Service;
use super::device::{
    Address, Alert, BATCH, Completion, Device, Far, MAX_PATHS, Notify, Partner, Port, QueuePair,
    Receive, Region, Rights, Role, Route, Segment, Station, Verb, Work,
};
use super::handles::{PairHandle, StationHandle};
use crate::Domain;
use engine::{Engine, Pair, Queues};
use parking_lot::Mutex;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use ucs::settings::Values;
use ucs::{Result, Span, bail, poller::Signal};

/// A kind of device.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    /// A power of two from 256 to 4096.
    pub mtu: u16,
    /// The longest inline send.
    pub max_inline: usize,
    /// The longest read or write.
    pub max_transfer: u32,
    /// The most requests in a queue.
    pub max_work: usize,
    /// Whether it has shared receive queues.
    pub shared_receives: bool,
    /// Whether it takes a write of no bytes.
    pub empty_writes: bool,
    /// Whether a halt spares the completions that have not been polled. On ionic it does not.
    pub keeps_completions: bool,
    /// How many queue pairs it takes to read at full speed.
    pub paths: u8,
}

impl Model {
    /// Like a current NIC.
    pub const RICH: Self = Self {
        mtu: 4096,
        max_inline: 192,
        max_transfer: 1 << 30,
        max_work: 32768,
        shared_receives: true,
        empty_writes: true,
        keeps_completions: true,
        paths: 1,
    };
    /// With little of everything.
    pub const POOR: Self = Self {
        mtu: 512,
        max_inline: 0,
        max_transfer: 20_000,
        max_work: 16,
        shared_receives: false,
        empty_writes: false,
        keeps_completions: false,
        paths: 1,
    };
}

/// What the fabric does with the requests on one of a connection's paths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PathState {
    /// It carries them.
    #[default]
    Sound,
    /// They wait.
    Held,
    /// They fail.
    Cut,
    /// Their queue pair fails with an alert, and flushes nothing.
    Fatal,
}

/// Ports that can reach each other.
#[derive(Clone, Default)]
pub struct Fabric(Arc<Mutex<Engine>>);

impl Fabric {
    /// Plugs in a device, and opens `service` on it. Ports are numbered from 1.
    pub fn plug(
        &self,
        service: Service,
        model: Model,
        settings: &Values,
    ) -> Result<Arc<dyn Domain>> {
        super::domain(self.add_device(model), service, settings, || true)
    }

    pub(super) fn add_device(&self, model: Model) -> Arc<dyn Device> {
        let lid = self.0.lock().add_port(model);
        let port = Port {
            name: format!("simulated_{lid}:1"),
            address: Address { lid, gid: None },
            mtu: model.mtu,
            max_transfer: model.max_transfer,
            max_reads: 16,
            max_work: model.max_work,
            max_completions: 1 << 16,
            max_shared_receives: if model.shared_receives { model.max_work } else { 0 },
            atomics: true,
            empty_writes: model.empty_writes,
            paths: model.paths,
            numa_node: None,
        };
        Arc::new(Nic { fabric: self.clone(), port })
    }

    /// From now on one datagram in ten is late, and one in ten comes twice.
    pub fn disorder(&self, seed: u64) {
        self.0.lock().disorder = Some(disorder::Disorder::new(seed));
    }

    /// From now on requests run some time after they are posted, and complete later still.
    pub fn lag(&self, seed: u64) {
        lag::Lag::start(&self.0, seed);
    }

    /// From now on longer datagrams are lost, as at a switch with that MTU.
    pub fn narrow(&self, mtu: u32) {
        self.0.lock().path_mtu = Some(mtu);
    }

    /// From now on only so many bytes `more` than now can be registered at a time.
    pub fn cap_memory(&self, more: usize) {
        let mut engine = self.0.lock();
        engine.max_registered = Some(engine.registered_bytes() + more);
    }

    /// From now on a queue pair that is halted keeps the shared receive that it was filling.
    pub fn lose_receives(&self) {
        self.0.lock().loses_receives = true;
    }

    /// From now on nothing reaches the port, or leaves it.
    pub fn unplug(&self, port: u16) {
        self.0.lock().unplug(port);
    }

    /// The routes that have been found to the port lead nowhere now, as if its MAC address had changed.
    pub fn relocate(&self, port: u16) {
        self.0.lock().routes.values_mut().for_each(|to| _ = to.take_if(|to| *to == port));
    }

    /// The next `count` searches for a route get no answer.
    pub fn lose_lookups(&self, count: usize) {
        self.0.lock().lost_lookups = count;
    }

    /// The first packet number of each queue pair that was ever connected.
    pub fn first_sequences(&self) -> Vec<u32> {
        self.0.lock().sequences.clone()
    }

    /// From now on reliable requests to the port neither complete nor fail.
    pub fn stall(&self, port: u16) {
        self.0.lock().stalled.insert(port);
    }

    /// From now on each connection's path of this index is in that state.
    pub fn set_path(&self, index: usize, state: PathState) {
        self.0.lock().set_path(index, state);
    }

    /// How many bytes have been read over the paths of each index.
    pub fn read_over_paths(&self) -> [usize; MAX_PATHS] {
        self.0.lock().paths.map(|path| path.1)
    }

    /// From now on only so many queue pairs `more` than now can exist.
    pub fn cap_queue_pairs(&self, more: usize) {
        let mut engine = self.0.lock();
        engine.max_pairs = Some(engine.pairs.len() + more);
    }

    /// Takes so many `more` lists of requests, to send or to receive, and then refuses one.
    pub fn refuse_after(&self, more: usize) {
        self.0.lock().until_refusal = Some(more);
    }

    /// Whether that has happened.
    pub fn has_refused(&self) -> bool {
        self.0.lock().until_refusal.is_none()
    }

    /// Takes the port's device away, as unloading its driver would.
    pub fn remove(&self, port: u16) {
        self.0.lock().remove(port);
    }

    /// Fails the port's datagram queue pairs, as an error in the device would.
    pub fn fail_datagram_queues(&self, port: u16) {
        self.0.lock().fail_datagram_queues(port);
    }

    /// Has them send nothing more, and report nothing, until they are reset.
    pub fn jam_datagram_queues(&self, port: u16) {
        self.0.lock().jam_datagram_queues(port);
    }

    /// How many requests wait in them.
    pub fn unsent(&self, port: u16) -> usize {
        self.0.lock().unsent(port)
    }

    /// How many completions wait to be polled at the port.
    pub fn unread(&self, port: u16) -> usize {
        self.0.lock().unread(port)
    }

    /// Has them go on where they stopped.
    pub fn unjam(&self, port: u16) {
        self.0.lock().unjam(port);
    }

    /// What exists now, on all ports.
    pub fn census(&self) -> Census {
        let engine = self.0.lock();
        let registered_bytes = engine.registered_bytes();
        let shared_receives = engine.stations.values().map(Queues::posted_receives).sum();
        Census {
            registered_bytes,
            regions: engine.regions.len(),
            queue_pairs: engine.pairs.len(),
            routes: engine.routes.len(),
            shared_receives,
        }
    }
}

/// The resources in use on a [`Fabric`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// The total length of the regions.
    pub registered_bytes: usize,
    /// Their number.
    pub regions: usize,
    /// Of every kind.
    pub queue_pairs: usize,
    /// With those that lead nowhere.
    pub routes: usize,
    /// Those that are posted.
    pub shared_receives: usize,
}

/// Removes something from the fabric when it is dropped.
struct Handle {
    fabric: Fabric,
    number: u32,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.fabric.0.lock().destroy(self.number);
    }
}

struct Nic {
    fabric: Fabric,
    port: Port,
}

impl Device for Nic {
    fn port(&self) -> &Port {
        &self.port
    }

    fn register(&self, bytes: Range<usize>, rights: Rights) -> Result<Region> {
        let mut engine = self.fabric.0.lock();
        if engine.max_registered.is_some_and(|most| engine.registered_bytes() + bytes.len() > most)
        {
            bail!(LimitExceeded, "the fabric takes no more memory");
        }
        let number = engine.next_number();
        engine.regions.insert(number, (self.port.address.lid, bytes, rights));
        let owner = Box::new(Handle { fabric: self.fabric.clone(), number });
        Ok(Region { local_key: number, remote_key: number, _owner: owner })
    }

    fn route(&self, address: Address) -> Result<Route> {
        let mut engine = self.fabric.0.lock();
        if !engine.has_port(address.lid) {
            bail!(Unreachable, "there is no LID {}", address.lid);
        } else if engine.lost_lookups > 0 {
            engine.lost_lookups -= 1;
            bail!(TimedOut, "LID {} does not answer", address.lid);
        }
        let number = engine.next_number();
        engine.routes.insert(number, Some(address.lid));
        let owner = Box::new(Handle { fabric: self.fabric.clone(), number });
        Ok(Route { address, handle: number as _, _owner: owner })
    }

    fn station(&self, depth: usize, shared_receives: usize) -> Result<StationHandle> {
        assert!(
            depth <= self.port.max_completions && shared_receives <= self.port.max_shared_receives
        );
        let (events, alerts) = (Arc::new(Signal::new()?), Arc::new(Signal::new()?));
        let queues = Queues::new(
            self.port.address.lid,
            depth,
            shared_receives,
            [events.clone(), alerts.clone()],
        );
        let mut engine = self.fabric.0.lock();
        let number = engine.next_number();
        engine.stations.insert(number, queues);
        let handle = Handle { fabric: self.fabric.clone(), number };
        Ok(StationHandle(Arc::new(Stop { handle, events, alerts })))
    }
}

struct Stop {
    handle: Handle,
    events: Arc<Signal>,
    alerts: Arc<Signal>,
}

impl Handle {
    fn with<T>(&self, act: impl FnOnce(&mut Engine, u32) -> T) -> T {
        act(&mut self.fabric.0.lock(), self.number)
    }
}

impl Station for Stop {
    fn queue_pair(
        self: Arc<Self>,
        role: Role,
        sends: usize,
        receives: usize,
    ) -> Result<PairHandle> {
        let number = self
            .handle
            .with(|engine, station| engine.create(Pair::new(station, role, sends, receives)))?;
        let handle = Handle { fabric: self.handle.fabric.clone(), number };
        Ok(PairHandle(Arc::new(End { handle, _station: self })))
    }

    unsafe fn post_receives(&self, receives: &[Receive]) -> Result<()> {
        self.handle.with(|engine, station| {
            engine.admit(receives, |engine, taken| engine.post_shared_receives(station, taken))
        })
    }

    fn poll(&self, completions: &mut [Completion; BATCH]) -> usize {
        self.handle.with(|engine, station| {
            let found = completions.iter_mut().zip(std::iter::from_fn(|| engine.poll(station)));
            found.map(|(place, completion)| *place = completion).count()
        })
    }

    fn poll_one(&self) -> Option<Completion> {
        self.handle.with(|engine, station| engine.poll(station))
    }

    fn notify(&self, of: Notify) {
        self.handle.with(|engine, station| engine.station(station).arm(of));
    }

    fn events(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    fn take_events(&self) -> bool {
        self.events.take()
    }

    fn alerts(&self) -> BorrowedFd<'_> {
        self.alerts.as_fd()
    }

    fn take_alerts(&self) -> Vec<Alert> {
        self.alerts.take();
        self.handle.with(Engine::take_alerts)
    }
}

struct End {
    handle: Handle,
    _station: Arc<Stop>,
}

impl End {
    fn post_inline(&self, id: u64, bytes: Span<'_>, verb: Verb, signalled: bool) -> Result<()> {
        let local = Segment { address: bytes.as_ptr() as u64, len: bytes.len() as u32, key: 0 };
        // SAFETY: an inline request is through with its bytes when the call returns.
        unsafe { self.post(&[Work { inline: true, signalled, ..Work::new(id, verb, local) }]) }
    }
}

impl QueuePair for End {
    fn number(&self) -> u32 {
        self.handle.number
    }

    fn max_inline(&self) -> usize {
        self.handle.with(|engine, pair| engine.model_of(pair).max_inline)
    }

    fn connect(&self, partner: Partner) -> Result<()> {
        self.handle.with(|engine, pair| engine.connect(pair, partner));
        Ok(())
    }

    fn send_inline(&self, id: u64, bytes: Span<'_>, signalled: bool) -> Result<()> {
        self.post_inline(id, bytes, Verb::Send, signalled)
    }

    fn write_inline(&self, id: u64, bytes: Span<'_>, to: Far, signalled: bool) -> Result<()> {
        self.post_inline(id, bytes, Verb::Write(to), signalled)
    }

    unsafe fn post(&self, work: &[Work]) -> Result<()> {
        assert!(work.len() <= BATCH);
        self.handle.with(|engine, pair| {
            engine.admit(work, |engine, taken| taken.iter().for_each(|&it| engine.post(pair, it)))
        })
    }

    unsafe fn post_receives(&self, receives: &[Receive]) -> Result<()> {
        self.handle.with(|engine, pair| {
            engine.admit(receives, |engine, taken| engine.post_receives(pair, taken))
        })
    }

    fn halt(&self) {
        self.handle.with(Engine::halt_on_request);
    }

    fn revive(&self) -> Result<()> {
        self.handle.with(Engine::revive);
        Ok(())
    }
}
