//! The opaque handles, which C sees as pointers to incomplete structs.

use std::ops::Deref;

pub type ucp_config_t = ucs::Settings;
pub type ucp_address_t = u8;
pub type ucp_context_h = Handle<crate::context::Context>;
pub type ucp_worker_h = Handle<crate::worker::Worker>;
pub type ucp_ep_h = Handle<crate::endpoint_table::Endpoint>;
pub type ucp_listener_h = Handle<crate::listener::Listener>;
pub type ucp_conn_request_h = Handle<crate::listener::Caller>;
pub type ucp_mem_h = Handle<ucp::raw::Region>;
pub type ucp_rkey_h = Handle<ucp::RemoteKey>;
pub type ucp_tag_message_h = Handle<ucp::raw::Claimed>;

/// An object that the library made and the caller owns.
///
/// It dereferences without `unsafe` because a caller may only pass handles that are live.
#[repr(transparent)]
pub struct Handle<T>(*mut T);

impl<T> Handle<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());
    /// Not null, and good for nothing else.
    pub const TOKEN: Self = Self(std::ptr::dangling_mut());

    pub fn new(object: T) -> Self {
        Box::new(object).into()
    }

    pub fn as_ptr(self) -> *mut T {
        self.0
    }

    /// Takes the object back from the caller, unless the handle is null.
    pub unsafe fn take(self) -> Option<Box<T>> {
        // SAFETY: it came from `new`, and the caller gives it up.
        (!self.0.is_null()).then(|| unsafe { Box::from_raw(self.0) })
    }
}

impl<T> From<Box<T>> for Handle<T> {
    fn from(object: Box<T>) -> Self {
        Self(Box::into_raw(object))
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the handle is live.
        unsafe { &*self.0 }
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}
