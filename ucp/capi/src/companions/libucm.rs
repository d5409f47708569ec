//! The memory events of libucm, through which Open MPI reports what it unmaps.

use crate::abi::{UCS_OK, ucs_status_t};
use std::ffi::{c_int, c_void};
use ucs::rcache;

const UCM_EVENT_VM_UNMAPPED: c_int = 1 << 17;

/// The caller promises to report these events.
#[unsafe(no_mangle)]
extern "C" fn ucm_set_external_event(events: c_int) {
    if events & UCM_EVENT_VM_UNMAPPED != 0 {
        rcache::set_external_reports(Some(rcache::munmap_is_reported));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucm_unset_external_event(events: c_int) {
    if events & UCM_EVENT_VM_UNMAPPED != 0 {
        rcache::set_external_reports(None);
    }
}

/// Runs inside the caller's hooks on `munmap` and `free`, so it neither allocates nor locks.
#[unsafe(no_mangle)]
extern "C" fn ucm_vm_munmap(address: *mut c_void, length: usize) {
    rcache::report_unmap(address.addr(), length);
}

/// Asks whether registrations are safe from unmaps. They are: none is cached unless they are seen.
#[unsafe(no_mangle)]
extern "C" fn ucm_test_events(_events: c_int) -> ucs_status_t {
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucm_test_external_events(_events: c_int) -> ucs_status_t {
    UCS_OK
}
