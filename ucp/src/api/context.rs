//! The context.

use crate::{Multi, RemoteKey, Result, Settings, Worker, raw};
use std::sync::Arc;

/// The devices and settings that workers and memory regions share. Cheap to clone.
#[derive(Clone)]
pub struct Context(pub(super) Arc<raw::Context>);

super::opaque_debug!(Context);

impl Context {
    /// Opens every transport that the environment's settings allow.
    pub fn new() -> Result<Self> {
        Self::with_settings(&Settings::from_env()?)
    }

    /// Opens every transport that `settings` allow.
    pub fn with_settings(settings: &Settings) -> Result<Self> {
        raw::Context::new(settings).map(Self)
    }

    /// What it was opened with.
    pub fn settings(&self) -> &Settings {
        self.0.settings()
    }

    /// For `ferrule info`: every transport, with its devices or the reason for its absence.
    #[doc(hidden)]
    pub fn transports(&self) -> &[uct::registry::Opened] {
        self.0.transports()
    }

    /// A worker for this thread alone, which is the fastest kind.
    pub fn worker(&self) -> Result<Worker> {
        Worker::new(self)
    }

    /// A worker that threads can share.
    pub fn shared_worker(&self) -> Result<Worker<Multi>> {
        Worker::new(self)
    }

    /// Checks bytes that came from a peer's [`Memory::pack_key`](crate::Memory::pack_key).
    pub fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        self.0.unpack_key(packed)
    }
}
