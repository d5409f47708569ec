//! The arguments of the deprecated calls, as parameters for their successors.
//!
//! An old callback takes no user data. So it travels as the user data of a new one that calls it.

use crate::abi::*;
use std::ffi::c_void;
use std::mem::transmute;

impl ucp_request_param_t {
    // SAFETY: every field may be zero.
    pub(crate) const NONE: Self = unsafe { std::mem::zeroed() };

    #[inline(always)]
    pub(crate) fn with(self, bits: u32) -> Self {
        Self { op_attr_mask: self.op_attr_mask | bits, ..self }
    }

    #[inline(always)]
    pub(crate) fn with_flags(self, flags: u32) -> Self {
        Self { flags, ..self }.with(UCP_OP_ATTR_FIELD_FLAGS)
    }

    #[inline(always)]
    pub(crate) fn with_datatype(self, datatype: ucp_datatype_t) -> Self {
        Self { datatype, ..self }.with(UCP_OP_ATTR_FIELD_DATATYPE)
    }

    #[inline(always)]
    pub(crate) fn with_request(self, request: *mut c_void) -> Self {
        Self { request, ..self }.with(UCP_OP_ATTR_FIELD_REQUEST)
    }

    #[inline(always)]
    fn calling(cb: ucp_request_callback_t, user_data: *mut c_void) -> Self {
        Self { cb, user_data, ..Self::NONE }
            .with(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA)
    }

    #[inline(always)]
    pub(crate) fn for_send(old: ucp_send_callback_t) -> Self {
        unsafe extern "C" fn relay(request: *mut c_void, status: ucs_status_t, old: *mut c_void) {
            // SAFETY: the user data is the caller's callback.
            unsafe {
                if let Some(old) = transmute::<*mut c_void, ucp_send_callback_t>(old) {
                    old(request, status);
                }
            }
        }
        let new = ucp_request_callback_t { send: Some(relay) };
        old.map_or(Self::NONE, |old| Self::calling(new, old as _))
    }

    /// These receives always return a request.
    #[inline(always)]
    pub(crate) fn for_tag_receive(old: ucp_tag_recv_callback_t) -> Self {
        unsafe extern "C" fn relay(
            request: *mut c_void,
            status: ucs_status_t,
            info: *const ucp_tag_recv_info_t,
            old: *mut c_void,
        ) {
            // SAFETY: the user data is the caller's callback, and the info is a copy of its own.
            unsafe {
                if let Some(old) = transmute::<*mut c_void, ucp_tag_recv_callback_t>(old) {
                    old(request, status, info.cast_mut());
                }
            }
        }
        let new = ucp_request_callback_t { recv: Some(relay) };
        old.map_or(Self::NONE, |old| Self::calling(new, old as _))
            .with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
    }

    pub(crate) fn for_stream_receive(old: ucp_stream_recv_callback_t) -> Self {
        unsafe extern "C" fn relay(
            request: *mut c_void,
            status: ucs_status_t,
            length: usize,
            old: *mut c_void,
        ) {
            // SAFETY: the user data is the caller's callback.
            unsafe {
                if let Some(old) = transmute::<*mut c_void, ucp_stream_recv_callback_t>(old) {
                    old(request, status, length);
                }
            }
        }
        let new = ucp_request_callback_t { recv_stream: Some(relay) };
        old.map_or(Self::NONE, |old| Self::calling(new, old as _))
    }
}
