//! Workers and their addresses.

use crate::events::{Audience, Dispatcher};
use crate::handle::{Handle, ucp_address_t, ucp_context_h, ucp_worker_h};
use crate::status::{guard, status};
use crate::wakeup::Subscription;
use crate::{abi::*, active, descriptor::Descriptors, request, text};
use libc::FILE;
use std::ffi::{CString, c_uint};
use std::sync::{Arc, atomic::AtomicBool};
use ucp::Address;
use ucp::raw::{self, MAX_ACTIVE_HEADER, Parting, WorkerOptions};
use ucs::lock::{AdaptiveLock, Guard};
use ucs::{Result, bail};

/// MPICH 5 reads this many bytes from an address, whatever its length.
const ADDRESS_ROOM: usize = 4096;

pub struct Worker {
    pub raw: Arc<raw::Worker>,
    pub descriptors: Descriptors,
    pub am_alignment: usize,
    audience: AdaptiveLock<Audience>,
    pub client_id: u64,
    /// Whether any of its endpoints has been given an error mode.
    pub handles_errors: AtomicBool,
    /// Each transport's name, and for `ucp_ep_query` to point at, UCX's for it and its first device.
    pub transport_names: Vec<(&'static str, CString, CString)>,
    thread_mode: ucs_thread_mode_t,
    name: text::Name,
    subscription: Option<Subscription>,
}

impl Worker {
    /// What `pick` takes from the handler of an active message's id.
    #[inline(always)]
    pub fn handler<T>(
        &self,
        id: u16,
        pick: impl FnOnce(&active::Handler) -> Option<T>,
    ) -> Option<T> {
        // SAFETY: as in `audience`.
        match unsafe { self.audience.glance() } {
            Some(audience) => pick(audience.handlers.get(usize::from(id))?),
            None => pick(&self.handler_when_shared(id)?),
        }
    }

    #[inline(never)]
    fn handler_when_shared(&self, id: u16) -> Option<active::Handler> {
        self.audience().handlers.get(usize::from(id)).copied()
    }

    /// Locks the handlers. The guard must be gone before any of them is called.
    #[inline(always)]
    pub fn audience(&self) -> Guard<'_, Audience> {
        // SAFETY: the lock is biased only if calls on the worker do not overlap.
        unsafe { self.audience.lock_as_owner() }
    }
}

fn transport_names(context: &raw::Context) -> Vec<(&'static str, CString, CString)> {
    let c = |text: &str| CString::new(text).unwrap_or_default();
    let domains = context.domains();
    domains
        .map(|(kind, it)| {
            (kind.name(), c(kind.ucx_name), c(it.devices().first().map_or("", |it| it)))
        })
        .collect()
}

/// Creates a worker, which is single-threaded unless `params` says otherwise.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_create(
    context: ucp_context_h,
    params: *const ucp_worker_params_t,
    worker_p: *mut ucp_worker_h,
) -> ucs_status_t {
    // SAFETY: the mask names the fields that exist, and the caller keeps to its thread mode.
    status(|| unsafe {
        let thread_mode = get!(params.thread_mode if UCP_WORKER_PARAM_FIELD_THREAD_MODE)
            .unwrap_or(UCS_THREAD_MODE_SINGLE);
        if thread_mode >= UCS_THREAD_MODE_LAST {
            bail!(InvalidInput, "thread mode {thread_mode} is not single, serialized or multi");
        }
        let is_shared = thread_mode == UCS_THREAD_MODE_MULTI;
        let alignment = get!(params.am_alignment if UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT);
        let am_alignment = alignment.unwrap_or(1);
        if !am_alignment.is_power_of_two() {
            bail!(InvalidInput, "am_alignment must be a power of two, not {am_alignment}");
        }
        let options = WorkerOptions {
            is_shared,
            client_area: context.client_area,
            logs_failures: true,
            is_fickle: Some(crate::any_source::is_mask),
            ..WorkerOptions::default()
        };
        let dispatcher = Arc::new(Dispatcher::default());
        let raw = raw::Worker::new(&context.raw, options, dispatcher.clone())?;
        let subscription =
            Subscription::new(&raw, params).inspect_err(|_| raw.end(Parting::Abrupt))?;
        let id = format!("{:016x}", raw.address().worker_id());
        let lock = if is_shared { AdaptiveLock::new } else { AdaptiveLock::biased };
        let worker = Handle::new(Worker {
            raw,
            descriptors: Descriptors::default(),
            am_alignment,
            audience: lock(Audience::default()),
            client_id: get!(params.client_id if UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0),
            handles_errors: AtomicBool::new(false),
            transport_names: transport_names(&context.raw),
            thread_mode,
            name: text::name(get!(params.name if UCP_WORKER_PARAM_FIELD_NAME), &id),
            subscription,
        });
        dispatcher.serve(worker);
        *worker_p = worker;
        Ok(())
    })
}

/// Destroys a worker with its endpoints and requests, once its completed sends have left.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_destroy(worker: ucp_worker_h) {
    // SAFETY: the caller gives up the worker and all that was made from it.
    guard((), || unsafe {
        let Some(worker) = worker.take() else { return };
        worker.subscription.iter().for_each(|subscription| subscription.cancel(&worker.raw));
        worker.raw.end(Parting::Abrupt);
    });
}

// Left to the linker, its place in a cache line moves the latency between near cores by a quarter.
// This is the best of the four on Zen 5; measure them again after changing what it inlines.
#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".pushsection .text.ucp_worker_progress, \"ax\"",
    ".balign 64",
    ".skip 16, 0xcc",
    ".popsection"
);

/// Moves data and runs callbacks. Returns zero if it did nothing. Amid a run of puts or gets it
/// may not look for arrivals, so only `ucp_worker_arm` tells that there are none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_progress(worker: ucp_worker_h) -> c_uint {
    // Each poll does a bounded amount of work, so the count fits.
    guard(0, || worker.raw.progress_for(worker) as c_uint)
}

/// Reports a worker's attributes. An address must go to `ucp_worker_release_address`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_query(
    worker: ucp_worker_h,
    attr: *mut ucp_worker_attr_t,
) -> ucs_status_t {
    // SAFETY: the mask names the fields that exist.
    status(|| unsafe {
        set!(attr.thread_mode if UCP_WORKER_ATTR_FIELD_THREAD_MODE => worker.thread_mode);
        set!(attr.max_am_header if UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER => MAX_ACTIVE_HEADER);
        set!(attr.name if UCP_WORKER_ATTR_FIELD_NAME => worker.name);
        set!(attr.max_debug_string if UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING => request::MAX_INFO);
        set!(attr.address_length if UCP_WORKER_ATTR_FIELD_ADDRESS => Address::LEN);
        set!(attr.address if UCP_WORKER_ATTR_FIELD_ADDRESS => copy_address(&worker)?);
        Ok(())
    })
}

fn copy_address(worker: &Worker) -> Result<*mut ucp_address_t> {
    text::duplicate(worker.raw.address().as_bytes(), ADDRESS_ROOM)
}

/// Checks the address at `bytes`, which need not be aligned.
pub unsafe fn read_address(bytes: *const ucp_address_t) -> Result<Address> {
    if bytes.is_null() {
        bail!(InvalidInput, "the worker address is null");
    }
    // SAFETY: the caller passes an address, and all have one length.
    Address::from_bytes(unsafe { std::slice::from_raw_parts(bytes, Address::LEN) })
}

/// Gives what peers need in order to reach the worker. Every address has the same length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_get_address(
    worker: ucp_worker_h,
    address_p: *mut *mut ucp_address_t,
    address_length_p: *mut usize,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller passes two places to write.
        unsafe { (*address_p, *address_length_p) = (copy_address(&worker)?, Address::LEN) };
        Ok(())
    })
}

/// Frees an address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_release_address(
    _worker: ucp_worker_h,
    address: *mut ucp_address_t,
) {
    // SAFETY: it came from `copy_address`.
    unsafe { libc::free(address.cast()) }
}

/// Reports which worker an address belongs to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_address_query(
    address: *mut ucp_address_t,
    attr: *mut ucp_worker_address_attr_t,
) -> ucs_status_t {
    // SAFETY: the caller passes an address, and the mask names the fields that exist.
    status(|| unsafe {
        let id = read_address(address)?.worker_id();
        set!(attr.worker_uid if UCP_WORKER_ADDRESS_ATTR_FIELD_UID => id);
        Ok(())
    })
}

/// Describes a worker's transports and endpoints, and all that it is waiting for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_print_info(worker: ucp_worker_h, stream: *mut FILE) {
    // SAFETY: the caller passes an open stream.
    guard((), || unsafe { text::print_as_comment(stream, &worker.raw.dump(None)) });
}
