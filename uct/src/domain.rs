//! The part of a transport that a context's workers share: devices and memory.

use crate::{Services, Transport};
use std::sync::Arc;
use ucs::{Result, SpanMut};

/// The longest key of a region that a device has [registered](Domain::register).
pub const MAX_DEVICE_KEY: usize = 16;

/// What peers may do to a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Get.
    Read,
    /// Get, put and atomics.
    ReadWrite,
}

/// A transport's devices. Its methods may be slow, and are called with no worker locked.
pub trait Domain: Send + Sync {
    /// The devices in use, named as `UCX_NET_DEVICES` names them.
    fn devices(&self) -> Vec<String>;

    /// What an operator would ask about those devices, a line for each fact.
    fn details(&self) -> Vec<String> {
        Vec::new()
    }

    /// Opens the transport for one worker.
    fn open(&self, services: &Arc<Services>) -> Result<Box<dyn Transport>>;

    /// Lets peers reach `region` with [`Transport::put`], `get` and `atomic`, through any worker
    /// of this domain. `None` if the transport has no such access; RMA then goes by message.
    ///
    /// # Safety
    /// `region` must stay mapped until the registration is dropped.
    unsafe fn register(
        &self,
        _region: SpanMut<'static>,
        _access: Access,
    ) -> Result<Option<Box<dyn Registration>>> {
        Ok(None)
    }

    /// Says that the [`Witness`](crate::Witness) with this value has been spoilt. Once it returns,
    /// no peer writes to the region.
    fn note_unmap(&self, _witness: u64) {}

    /// Allocates zeroed memory that peers can [`attach`](Self::attach), if this transport can.
    ///
    /// # Safety
    /// With `at`, whatever is mapped there is replaced.
    unsafe fn allocate(
        &self,
        _len: usize,
        _at: Option<*mut u8>,
    ) -> Result<Option<Box<dyn SharedMemory>>> {
        Ok(None)
    }

    /// Maps what a peer on this host allocated, if it can be reached.
    fn attach(&self, _key: &[u8]) -> Option<Box<dyn SharedMemory>> {
        None
    }
}

/// Registered memory. Once this is dropped, no peer's access touches it.
pub trait Registration: Send + Sync {
    /// What a peer passes as [`Remote::key`](crate::Remote::key), of at most
    /// [`MAX_DEVICE_KEY`] bytes, or to [`Domain::attach`], of at most 255.
    fn key(&self) -> &[u8];
}

/// Memory that several processes map.
pub trait SharedMemory: Registration {
    /// This process's mapping.
    fn bytes(&self) -> SpanMut<'_>;

    /// A word that turns non-zero when the allocating process drops the memory.
    fn retired(&self) -> &std::sync::atomic::AtomicU64;
}
