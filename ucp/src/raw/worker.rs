//! A worker: the engine behind its lock, and the calls that start no operation.

use super::alternation::Alternation;
use super::chain::Cursor;
use super::deputy::Deputy;
use super::lingering::Lingering;
use super::outer::Outer;
use super::request_pool::RequestPool;
use super::sleep::Alarm;
use super::sleepers::Sleepers;
use super::tasks::Tasks;
use super::{
    ClientArea, ConnectionRequest, Context, EndpointInfo, Handler, Id, Opening, Request,
    TransportInfo, ending,
};
use crate::engine::{Engine, Traffic};
use crate::{Address, memory::RegionCache};
use std::net::SocketAddr;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use ucs::async_thread::Handle;
use ucs::barrier::{self, Scope};
use ucs::lock::{AdaptiveLock, Guard};
use ucs::{Error, Result, error, fork::Generation, log, pacing::Pacer, seldom};
use uct::{Identity, Services};

/// How to make a worker.
#[derive(Clone, Copy, Default)]
pub struct WorkerOptions {
    /// Whether threads may call it at the same time.
    pub is_shared: bool,
    /// The client's part of each request.
    pub client_area: ClientArea,
    /// Whether to log why an unwatched endpoint failed, for clients that see only a status code.
    pub logs_failures: bool,
    /// Says by a receive's mask that only a call of progress may match it, once it is posted.
    pub is_fickle: Option<fn(u64) -> bool>,
    /// For simulations: it has this identity and no async thread. See [`Worker::service`].
    pub simulated: Option<Identity>,
}

/// What the worker's lock guards.
pub(super) struct Core {
    pub engine: Engine,
    pub pacer: Pacer,
    pub alternation: Alternation,
    /// The async thread sleeps without a timer, and must be told that the owner is back.
    pub is_deputy_parked: bool,
    /// Work has been done that no call of progress has reported.
    pub has_news: bool,
    /// Someone may be asleep on the worker's descriptor.
    pub is_armed: bool,
    /// The program has armed it, and may sleep on it even after progress has done some work.
    pub is_owed_a_signal: bool,
    /// The transports are armed, and nothing has happened since.
    pub is_primed: bool,
    pub has_ended: bool,
    pub sleepers: Sleepers,
    pub lingering: Lingering,
    /// How many calls wait for another thread's callback to return.
    pub awaiting_turn: u32,
}

impl Core {
    /// Follows a lone request, so that the next progress is the short one that watches.
    #[inline(always)]
    pub fn await_answer(&mut self) {
        self.is_primed = false;
        self.pacer.begin_waiting();
    }

    /// Makes a change, and sends whatever it calls for.
    #[inline(always)]
    pub fn change<T>(&mut self, change: impl FnOnce(&mut Engine) -> T) -> T {
        let value = change(&mut self.engine);
        self.catch_up();
        value
    }

    /// Sends whatever a change has called for.
    #[inline(always)]
    pub fn catch_up(&mut self) {
        if self.engine.state.hub.has_chores() {
            self.is_primed = false;
            self.engine.do_chores(true);
        }
    }
}

/// A worker. It must be [ended](Worker::end) before it is dropped.
pub struct Worker {
    pub(super) core: AdaptiveLock<Core>,
    pub(super) requests: RequestPool,
    pub(super) chain: Cursor,
    pub(super) outer_passing: Outer,
    pub(super) generation: Generation,
    /// The same, unless it is shared. So one test serves the commonest case.
    unshared_generation: Generation,
    is_shared: bool,
    /// A hint that `core.sleepers` is not empty, or that a shared worker is armed.
    pub(super) has_sleepers: AtomicBool,
    /// The thread that is running a callback, or zero. A shared worker's is claimed under the lock.
    pub(super) deliverer: AtomicU64,
    pub(super) deputy: Deputy,
    pub(super) alarm: Alarm,
    pub(super) tasks: Tasks,
    pub(super) handler: Arc<dyn Handler>,
    pub(super) services: Arc<Services>,
    address: Address,
    context: Arc<Context>,
}

#[cold]
pub(super) fn forked() -> Error {
    error!(Unsupported, "a forked child cannot use its parent's workers; open a new context")
}

impl Worker {
    /// Opens the context's transports for a new worker.
    ///
    /// # Safety
    /// Unless it is shared, calls on the worker and its requests must not overlap, except
    /// [`Worker::signal`]. The functions of the client area must suit its size.
    pub unsafe fn new(
        context: &Arc<Context>,
        options: WorkerOptions,
        handler: Arc<dyn Handler>,
    ) -> Result<Arc<Self>> {
        if !context.generation.is_current() {
            return Err(forked());
        }
        ucs::headroom::claim("another worker", 2 << 20, 0)?;
        ucs::host::setting_up(|| Self::open(context, options, handler))
    }

    fn open(
        context: &Arc<Context>,
        options: WorkerOptions,
        handler: Arc<dyn Handler>,
    ) -> Result<Arc<Self>> {
        // Registering takes milliseconds once the process has a second thread.
        for scope in [Scope::Process, Scope::Host] {
            barrier::register(scope);
        }
        let services = match options.simulated {
            Some(identity) => Services::new(identity, None)?,
            None => Services::new(context.new_identity()?, Some(Handle::new()?))?,
        };
        let (deputy, settings) = (Deputy::default(), context.settings().values());
        let (transports, regions) =
            (open_transports(context, &services)?, RegionCache::new(context.regions.clone()));
        let mut engine = Engine::new(
            transports,
            services.clone(),
            settings,
            regions,
            deputy.clock.clone(),
            options.logs_failures,
        );
        engine.state.withheld.is_fickle = options.is_fickle;
        engine.state.hub.keeps_messages = options.is_shared;
        let address = engine.address();
        let core = Core {
            engine,
            pacer: Pacer::NEW,
            alternation: Alternation::default(),
            is_deputy_parked: false,
            has_news: false,
            lingering: Lingering::default(),
            is_armed: false,
            is_owed_a_signal: false,
            is_primed: false,
            has_ended: false,
            sleepers: Sleepers::default(),
            awaiting_turn: 0,
        };
        let worker = Arc::new(Self {
            core: AdaptiveLock::biased(core),
            requests: RequestPool::new(options.client_area, options.is_shared),
            chain: Cursor::default(),
            outer_passing: Outer::default(),
            generation: context.generation,
            unshared_generation: if options.is_shared {
                Generation::NONE
            } else {
                context.generation
            },
            is_shared: options.is_shared,
            has_sleepers: AtomicBool::new(false),
            deliverer: AtomicU64::new(0),
            deputy,
            alarm: Alarm::new(&services)?,
            tasks: Tasks::default(),
            handler,
            services,
            address,
            context: context.clone(),
        });
        worker.appoint_deputy()?;
        ending::enrol(&worker);
        Ok(worker)
    }

    /// Locks the worker for a call of the application's.
    #[inline(always)]
    pub(super) fn enter(&self) -> Result<Guard<'_, Core>> {
        let mut core = if self.unshared_generation.is_current() {
            // SAFETY: the creator has promised that calls do not overlap, and no guard is held
            // while the application's code runs.
            unsafe { self.core.lock_as_owner() }
        } else {
            self.enter_shared().ok_or_else(forked)?
        };
        if core.is_deputy_parked {
            self.rouse_deputy(&mut core);
        }
        Ok(core)
    }

    #[inline(never)]
    fn enter_shared(&self) -> Option<Guard<'_, Core>> {
        // SAFETY: unless this is a forked child it is shared, and then only the claimant locks it as the owner.
        self.generation.is_current().then(|| unsafe { self.core.claim() })
    }

    /// Like [`enter`](Self::enter), but only if that costs next to nothing.
    ///
    /// A shared worker's does while no second thread has ever entered it. One may at any time after the guard.
    #[inline(always)]
    pub(super) fn enter_now(&self) -> Option<Guard<'_, Core>> {
        // SAFETY: as in `enter`.
        self.enter_by(true, |core| unsafe { core.try_lock_as_owner() })
    }

    /// Like [`enter_now`](Self::enter_now), for a few instructions' work. See [`AdaptiveLock::glance`].
    #[inline(always)]
    pub(super) fn glance(&self) -> Option<Guard<'_, Core>> {
        // SAFETY: as in `enter`.
        self.enter_by(true, |core| unsafe { core.glance() })
    }

    /// The same, unless the worker is shared.
    #[inline(always)]
    pub(super) fn glance_unshared(&self) -> Option<Guard<'_, Core>> {
        // SAFETY: as in `enter`.
        self.enter_by(false, |core| unsafe { core.glance() })
    }

    #[inline(always)]
    fn enter_by<'a>(
        &'a self,
        may_be_shared: bool,
        lock: impl FnOnce(&'a AdaptiveLock<Core>) -> Option<Guard<'a, Core>>,
    ) -> Option<Guard<'a, Core>> {
        if !self.unshared_generation.is_current() {
            seldom();
            if !(may_be_shared && self.generation.is_current() && self.core.is_claimant()) {
                return None;
            }
        }
        let core = lock(&self.core)?;
        if core.is_deputy_parked {
            seldom();
            return None;
        }
        Some(core)
    }

    /// Locks the worker for one [change](Core::change).
    #[inline(always)]
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        Ok(self.enter()?.change(change))
    }

    /// Whether threads may call it at the same time.
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// The context that it was made from.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// What peers need in order to reach it.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// A pending request from the pool, to be started or [discarded](Request::discard).
    #[inline(always)]
    pub fn request(&self) -> Result<Request> {
        // SAFETY: the pool's requests are clean, and last until the worker ends.
        Ok(unsafe { Request::begin(self.requests.take()?, self, true, self.is_shared) })
    }

    /// A pending request in the caller's storage.
    ///
    /// # Safety
    /// The [`Request::SIZE`] bytes before `handle` must be the library's until it is complete.
    #[inline(always)]
    pub unsafe fn external_request(&self, handle: NonNull<u8>) -> Request {
        // SAFETY: the caller's promise.
        unsafe { Request::begin(handle, self, false, self.is_shared) }
    }

    /// Creates an endpoint, without any I/O. It may be one that active messages have come from.
    pub fn connect(&self, address: &Address) -> Result<Id> {
        self.enter()?.engine.state.create(address, Opening::default())
    }

    /// The same, in another way.
    pub fn connect_as(&self, address: &Address, opening: Opening) -> Result<Id> {
        self.change(|engine| engine.state.create(address, opening))?
    }

    /// Starts to connect an endpoint that has not been used yet.
    pub fn activate(&self, endpoint: Id) -> Result<()> {
        self.change(|engine| engine.state.activate(endpoint).map(drop))?
    }

    /// Asks for [`Handler::endpoint_failed`], even if the endpoint has failed already.
    pub fn watch(&self, endpoint: Id) -> Result<()> {
        self.change(|engine| engine.state.watch(endpoint))
    }

    /// What an endpoint is doing, unless it is gone.
    pub fn endpoint_info(&self, endpoint: Id) -> Option<EndpointInfo> {
        self.enter().ok()?.engine.endpoint_info(endpoint)
    }

    /// Opens a listener, and returns it with the address that it is bound to.
    pub fn listen(&self, address: SocketAddr) -> Result<(Id, SocketAddr)> {
        self.enter()?.engine.listen(address)
    }

    /// Closes a listener. Requests that the handler has been given stay open.
    pub fn close_listener(&self, listener: Id) {
        let _ = self.change(|engine| engine.listeners.close(listener));
    }

    /// Whether a listener is yet to be closed.
    pub fn is_listening(&self, listener: Id) -> bool {
        self.enter().is_ok_and(|core| core.engine.listeners.is_open(listener))
    }

    /// Creates an endpoint to a listener. A failure to connect fails the endpoint.
    pub fn call(
        &self,
        listener: SocketAddr,
        from: Option<SocketAddr>,
        client_id: u64,
    ) -> Result<Id> {
        self.change(|engine| engine.call(listener, from, client_id))?
    }

    /// Accepts a request that a listener of `recipient`, which may be this worker, was given.
    /// The recipient's own thread may be using it meanwhile.
    pub fn accept(&self, recipient: &Self, request: &ConnectionRequest) -> Result<Id> {
        if !recipient.generation.is_current() {
            return Err(forked());
        }
        let knock = recipient.core.lock().engine.listeners.decide(request.id)?;
        self.change(|engine| engine.accept(knock, &self.address))?
    }

    /// Turns a request down.
    pub fn reject(&self, request: &ConnectionRequest) {
        let _ =
            self.change(|engine| engine.listeners.decide(request.id).map(|knock| knock.refuse()));
    }

    /// Its transports, best first.
    pub fn transports(&self) -> Vec<TransportInfo> {
        self.enter().map(|core| core.engine.transports().collect()).unwrap_or_default()
    }

    /// How many messages each transport has carried.
    pub fn traffic(&self) -> Vec<Traffic> {
        self.enter().map(|core| core.engine.traffic()).unwrap_or_default()
    }

    /// Describes one endpoint, or the whole worker.
    pub fn dump(&self, only: Option<Id>) -> String {
        self.deputy.clock.advance(std::time::Instant::now());
        self.enter().map_or_else(|error| format!("{error}\n"), |core| core.engine.dump(only))
    }

    /// Forgets a region, which also waits out any access to it. Any thread may call this.
    pub(crate) fn evict(&self, region: u64) {
        self.core.lock().engine.state.hub.regions.evict(region);
    }
}

/// One that fails to open is left out, unless the user has listed the transports or a limit is the cause.
fn open_transports(
    context: &Context,
    services: &Arc<Services>,
) -> Result<Vec<(&'static uct::registry::Kind, Box<dyn uct::Transport>)>> {
    let is_forced =
        matches!(context.settings().values().transports, ucs::settings::NameList::Only(_));
    let mut transports = Vec::new();
    for (kind, domain) in context.domains() {
        match domain.open(services) {
            Ok(transport) => transports.push((kind, transport)),
            Err(why) if is_forced || why.kind() == ucs::ErrorKind::LimitExceeded => {
                return Err(Error::new(
                    why.kind(),
                    format_args!("transport {}: {why}", kind.name()),
                ));
            }
            Err(why) => log!(Warn, "a worker goes without transport {}: {why}", kind.name()),
        }
    }
    Ok(transports)
}
