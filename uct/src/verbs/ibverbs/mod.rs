//! Real devices, through libibverbs.

mod discovery;
mod gids;
mod late_binding;
mod mlx5;
mod ports;
mod preference;
pub mod queue_pair;
pub mod station;

use super::device::{Address, Device, Port, Region, Rights, Route};
use super::handles::StationHandle;
pub use discovery::open;
use parking_lot::Mutex;
use rdma_sys::*;
use rustix::process::{Resource, getrlimit};
use std::ffi::c_int;
use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use ucs::fork::Generation;
use ucs::{ErrorKind, OsContext, Result, bail};

/// The bytes that this process has registered, which count against `ulimit -l`.
static LOCKED: AtomicUsize = AtomicUsize::new(0);

/// An object of the library's, with the call that destroys it.
struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    generation: Generation,
}

// SAFETY: every call in libibverbs is thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `object` must have just been made, or be null with `errno` set; `destroy` must suit it.
    unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        action: impl Display,
    ) -> Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error).context(action)?;
        Ok(Self { object, destroy, generation: Generation::current() })
    }

    #[inline]
    fn raw(&self) -> *mut T {
        self.object.as_ptr()
    }

    /// For the fields that never change.
    #[inline]
    fn read<F>(&self, field: impl FnOnce(&T) -> F) -> F {
        // SAFETY: the object is alive until `self` is dropped.
        field(unsafe { self.object.as_ref() })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // A forked child would be destroying its parent's.
        if self.generation.is_current() {
            // SAFETY: destroyed once, and by the order of fields before what it depends on.
            unsafe { (self.destroy)(self.raw()) };
        }
    }
}

/// The library's structures, which are all valid when zeroed.
trait Plain: Sized {
    #[inline]
    fn zeroed() -> Self {
        // SAFETY: implemented only for structures of integers and raw pointers.
        unsafe { std::mem::zeroed() }
    }
}

impl Plain for ibv_ah_attr {}
impl Plain for ibv_device_attr {}
impl Plain for ibv_port_attr {}
impl Plain for ibv_qp_attr {}
impl Plain for ibv_qp_init_attr {}
impl Plain for ibv_qp_init_attr_ex {}
impl Plain for ibv_send_wr {}

/// For calls that return an error number.
#[inline(always)]
fn check(status: c_int, action: &str) -> Result<()> {
    if status == 0 { Ok(()) } else { failure(status, action) }
}

#[cold]
#[inline(never)]
fn failure(status: c_int, action: &str) -> Result<()> {
    match status {
        -1 => Err(io::Error::last_os_error()).context(action),
        _ => Err(io::Error::from_raw_os_error(status.abs())).context(action),
    }
}

/// An open device, and the port that is in use.
struct Nic {
    domain: Owned<ibv_pd>,
    context: Owned<ibv_context>,
    port: Port,
    number: u8,
    /// Where the port's own GID stands, if it uses one.
    source: Option<gids::Source>,
    /// The exponent of how long to wait for an acknowledgement.
    ack_timeout: u8,
    partition_index: u16,
    service_level: u8,
    traffic_class: u8,
    is_relaxed: bool,
    /// How many segments to ask room for in each send.
    send_segments: u32,
    mlx5: Option<&'static mlx5::Library>,
    /// Whichever station reads an asynchronous error tells them all.
    mailboxes: Mutex<Vec<Weak<station::Mailbox>>>,
}

impl Nic {
    /// Slow, since it asks the kernel.
    fn path_to(&self, address: Address) -> Result<ibv_ah_attr> {
        let mut path = ibv_ah_attr::zeroed();
        (path.dlid, path.sl, path.port_num) = (address.lid, self.service_level, self.number);
        if let Some(raw) = address.gid {
            path.is_global = 1;
            path.grh.dgid = ibv_gid { raw };
            path.grh.sgid_index =
                self.source.as_ref().map_or(Ok(0), |it| it.index(&self.context))?;
            (path.grh.hop_limit, path.grh.traffic_class) = (u8::MAX, self.traffic_class);
        }
        Ok(path)
    }
}

struct Locked(usize);

impl Drop for Locked {
    fn drop(&mut self) {
        LOCKED.fetch_sub(self.0, Relaxed);
    }
}

/// Names the limit on locked memory, if that may be why `wanted` more bytes were refused.
fn blame_memlock<T>(result: Result<T>, wanted: usize) -> Result<T> {
    // Queues are locked too, and the device does not say how large they are.
    const QUEUES: usize = 2 << 20;
    // The buffers of `rc` and `ud`. A limit that only made room for `wanted` would fail on the next.
    const ONE_WORKER: usize = 7 << 20;
    let buffers = LOCKED.load(Relaxed) + wanted;
    match (result, getrlimit(Resource::Memlock).current) {
        (Err(why), Some(limit)) if limit < (buffers + QUEUES) as u64 => bail!(
            LimitExceeded,
            "{why}; `ulimit -l` is {} KiB and {} KiB are needed: set it to unlimited",
            limit / 1024,
            (buffers.max(ONE_WORKER) + QUEUES).div_ceil(1024),
        ),
        // Those of mlx5 take 64 KiB for each peer.
        (Err(why), Some(limit)) if why.kind() == ErrorKind::OutOfMemory => bail!(
            OutOfMemory,
            "{why}; if the device's queues have used up `ulimit -l` of {} KiB, set that to unlimited",
            limit / 1024,
        ),
        (result, _) => result,
    }
}

impl Device for Arc<Nic> {
    fn port(&self) -> &Port {
        &self.port
    }

    fn register(&self, bytes: Range<usize>, rights: Rights) -> Result<Region> {
        use ibv_access_flags as Flags;
        let flags = match rights {
            Rights::Source => Flags::IBV_ACCESS_REMOTE_READ.0,
            Rights::Local => Flags::IBV_ACCESS_LOCAL_WRITE.0,
            Rights::Shared => Flags::IBV_ACCESS_LOCAL_WRITE.0 | self.remote_access(),
        };
        let (start, len) = (bytes.start as *mut _, bytes.len());
        let action = format_args!("register {len} bytes with {}", self.port.name);
        // SAFETY: the kernel checks the range, and pins its pages.
        let register = |flags: u32| unsafe {
            let region = ibv_reg_mr(self.domain.raw(), start, len, flags as c_int);
            Owned::new(region, ibv_dereg_mr, action)
        };
        // Peers' writes keep their order, since a program may poll for them. The rest is read only
        // after a completion. An old library refuses the flag.
        let region = match self.is_relaxed && rights != Rights::Shared {
            true => {
                register(flags | Flags::IBV_ACCESS_RELAXED_ORDERING.0).or_else(|_| register(flags))
            }
            false => register(flags),
        };
        let region = blame_memlock(region, len)?;
        LOCKED.fetch_add(len, Relaxed);
        let (local_key, remote_key) = region.read(|region| (region.lkey, region.rkey));
        Ok(Region { local_key, remote_key, _owner: Box::new((region, Locked(len), self.clone())) })
    }

    fn route(&self, address: Address) -> Result<Route> {
        let handle = self.handle_for(address)?;
        Ok(Route {
            address,
            handle: handle.raw() as usize,
            _owner: Box::new((handle, self.clone())),
        })
    }

    fn station(&self, completions: usize, shared_receives: usize) -> Result<StationHandle> {
        let queues = blame_memlock(station::Queues::new(self, completions, shared_receives), 0)?;
        Ok(StationHandle(Arc::new(queues)))
    }
}

impl Nic {
    /// On Ethernet it waits for the neighbour to answer, up to a second.
    fn handle_for(&self, address: Address) -> Result<Owned<ibv_ah>> {
        let to = address.gid.map_or(format!("LID {}", address.lid), |gid| {
            std::net::Ipv6Addr::from(gid).to_canonical().to_string()
        });
        let action = format_args!("find a route from {} to {to}", self.port.name);
        let mut path = self.path_to(address)?;
        // SAFETY: the path is read only during the call, and `errno` is this thread's.
        unsafe {
            // A device that has no datagrams may leave it as it was.
            *libc::__errno_location() = 0;
            let handle = ibv_create_ah(self.domain.raw(), &mut path);
            let is_unsupported = matches!(*libc::__errno_location(), 0 | libc::EOPNOTSUPP);
            if handle.is_null() && is_unsupported && address == self.port.address {
                bail!(Unsupported, "{} has no datagrams, which rc needs too", self.port.name);
            }
            Owned::new(handle, ibv_destroy_ah, action)
        }
    }

    fn remote_access(&self) -> u32 {
        use ibv_access_flags as Flags;
        let atomics = if self.port.atomics { Flags::IBV_ACCESS_REMOTE_ATOMIC.0 } else { 0 };
        Flags::IBV_ACCESS_REMOTE_READ.0 | Flags::IBV_ACCESS_REMOTE_WRITE.0 | atomics
    }
}
