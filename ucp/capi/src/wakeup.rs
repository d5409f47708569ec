//! Sleeping until a worker has something to do.

use crate::status::{guard, report, status};
use crate::{abi::*, handle::ucp_worker_h};
use std::ffi::{c_int, c_void};
use std::{io, os::fd::AsRawFd};
use ucp::raw;
use ucs::{Result, bail};

/// A worker's place in an epoll set of the caller's.
pub struct Subscription(c_int);

impl Subscription {
    /// Joins the set that `params` names, if it names one.
    pub unsafe fn new(
        worker: &raw::Worker,
        params: *const ucp_worker_params_t,
    ) -> Result<Option<Self>> {
        // SAFETY: the mask names the fields that exist, and the kernel checks the descriptor.
        unsafe {
            let Some(set) = get!(params.event_fd if UCP_WORKER_PARAM_FIELD_EVENT_FD) else {
                return Ok(None);
            };
            let wanted = get!(params.events if UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0);
            let edge = if wanted & UCP_WAKEUP_EDGE != 0 { libc::EPOLLET } else { 0 };
            let token = get!(params.user_data if UCP_WORKER_PARAM_FIELD_USER_DATA);
            let mut event = libc::epoll_event {
                events: (libc::EPOLLIN | edge) as u32,
                u64: token.unwrap_or_default() as u64,
            };
            let descriptor = worker.descriptor().as_raw_fd();
            if libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, descriptor, &mut event) != 0 {
                let cause = io::Error::last_os_error();
                bail!(InvalidInput, "event_fd must be an epoll set, and {set} is not: {cause}");
            }
            Ok(Some(Self(set)))
        }
    }

    pub fn cancel(&self, worker: &raw::Worker) {
        let descriptor = worker.descriptor().as_raw_fd();
        // SAFETY: the kernel checks both descriptors.
        unsafe { libc::epoll_ctl(self.0, libc::EPOLL_CTL_DEL, descriptor, std::ptr::null_mut()) };
    }
}

/// Gives a descriptor that turns readable, after `ucp_worker_arm`, when there is something to do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_get_efd(worker: ucp_worker_h, fd: *mut c_int) -> ucs_status_t {
    // SAFETY: the caller passes a place to write.
    unsafe { *fd = worker.raw.descriptor().as_raw_fd() };
    UCS_OK
}

/// Prepares to sleep on the descriptor. `UCS_ERR_BUSY` means: call progress, and try again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_arm(worker: ucp_worker_h) -> ucs_status_t {
    guard(UCS_ERR_IO_ERROR, || match worker.raw.arm() {
        Ok(true) => UCS_OK,
        Ok(false) => UCS_ERR_BUSY,
        Err(error) => report(&error),
    })
}

/// Sleeps until progress has something to do, or the worker is signalled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_wait(worker: ucp_worker_h) -> ucs_status_t {
    status(|| worker.raw.wait(None).map(drop))
}

/// Pauses in a loop that waits for `address` to change. It may return before it has.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_worker_wait_mem(_worker: ucp_worker_h, _address: *mut c_void) {
    std::hint::spin_loop();
}

/// Ends the current or the next sleep. Any thread may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_signal(worker: ucp_worker_h) -> ucs_status_t {
    guard(UCS_ERR_IO_ERROR, || {
        worker.raw.signal();
        UCS_OK
    })
}
