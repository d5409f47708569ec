//! Symbols that clients need in order to load, for parts of UCX that Ferrule does
//! not have. A C caller cleans up its own arguments, so each function here can leave them out.

use super::libucs::Names;
use crate::abi::{UCS_ERR_UNSUPPORTED, UCS_OK, ucs_status_t};
use crate::status::guard;
use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

/// Open MPI always asks, and shows an error to the user. With no components it asks no more.
#[unsafe(no_mangle)]
unsafe extern "C" fn uct_query_components(
    components: *mut *mut c_void,
    count: *mut c_uint,
) -> ucs_status_t {
    // SAFETY: the caller passes two places to write.
    unsafe { (*components, *count) = (null_mut(), 0) };
    UCS_OK
}

/// Functions that log their name and return `$failure`.
macro_rules! refuse {
    ($failure:expr, $type:ty: $($name:ident)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            complain(stringify!($name));
            $failure
        }
    )+};
}

fn complain(function: &str) {
    guard((), || {
        ucs::log!(
            Error,
            "{function} is not supported: Ferrule has only UCX's ucp API for host memory"
        )
    });
}

refuse! { UCS_ERR_UNSUPPORTED, ucs_status_t:
    uct_component_query uct_ep_connect_to_ep uct_ep_create uct_ep_get_address
    uct_iface_get_address uct_iface_get_device_address uct_iface_open uct_iface_query
    uct_iface_set_am_handler uct_md_config_read uct_md_iface_config_read uct_md_mem_dereg
    uct_md_mem_reg uct_md_mkey_pack uct_md_open uct_md_query uct_md_query_tl_resources
    uct_rkey_release uct_rkey_unpack uct_worker_create
    ucs_async_context_create ucs_mpool_hugetlb_malloc ucs_mpool_init ucs_profile_init
    ucs_config_clone_allow_list ucs_config_clone_array ucs_config_clone_int
    ucs_config_clone_log_comp ucs_config_clone_string ucs_config_clone_table
    ucs_config_clone_uint ucs_config_clone_ulong
    ucs_config_parser_fill_opts ucs_config_parser_set_value
    ucp_device_counter_init ucp_device_local_mem_list_create ucp_device_remote_mem_list_create
}

// These fail by returning zero or null.
refuse! { 0, usize:
    ucs_config_sprintf_allow_list ucs_config_sprintf_array ucs_config_sprintf_bitmap
    ucs_config_sprintf_bool ucs_config_sprintf_enum ucs_config_sprintf_memunits
    ucs_config_sprintf_string ucs_config_sprintf_uint ucs_config_sprintf_ulong
    ucs_config_sprintf_ulunits
    ucs_config_sscanf_allow_list ucs_config_sscanf_array ucs_config_sscanf_bitmap
    ucs_config_sscanf_bool ucs_config_sscanf_enum ucs_config_sscanf_memunits
    ucs_config_sscanf_string ucs_config_sscanf_table ucs_config_sscanf_uint
    ucs_config_sscanf_ulong ucs_config_sscanf_ulunits
    ucs_get_system_id ucs_memunits_range_str ucs_memunits_to_str ucs_mpool_get ucs_strncpy_safe
    ucp_device_counter_read ucp_device_get_mem_list_length
}

// These have no way to fail.
refuse! { (), ():
    ucs_config_doc_nop ucs_config_help_allow_list ucs_config_help_array ucs_config_help_bitmap
    ucs_config_help_enum ucs_config_help_generic ucs_config_help_table
    ucs_config_parser_print_opts ucs_mpool_params_reset
}

/// Functions that free what nothing here can make, and so have nothing to do.
macro_rules! free_nothing {
    ($($name:ident)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {}
    )+};
}

free_nothing! {
    uct_config_release uct_ep_destroy uct_iface_close uct_md_close uct_release_component_list
    uct_release_tl_resource_list uct_worker_destroy
    ucs_async_context_destroy ucs_config_parser_release_opts ucs_config_release_allow_list
    ucs_config_release_array ucs_config_release_nop ucs_config_release_string
    ucs_config_release_table ucs_mpool_cleanup ucs_mpool_hugetlb_free ucs_mpool_put
    ucs_profile_cleanup ucs_recursive_spinlock_destroy ucs_spinlock_destroy
    ucp_device_mem_list_release
}

// Tables with the sizes of UCX's, and nothing in them.
#[unsafe(no_mangle)]
static void_class: [usize; 5] = [0; 5];
#[unsafe(no_mangle)]
static ucs_config_array_string: [usize; 8] = [0; 8];
#[unsafe(no_mangle)]
static ucs_log_level_names: Names<14> = Names([std::ptr::null(); 14]);
#[unsafe(no_mangle)]
static ucs_profile_mode_names: Names<3> = Names([std::ptr::null(); 3]);
