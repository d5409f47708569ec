//! Counted references to a device's queues.
//!
//! A build that has no simulated device knows their types, so its posts and polls are inlined.

use super::device::{Device, QueuePair, Role, Station};
use crate::pin::making_room;
use std::ops::Deref;
use std::sync::Arc;
use ucs::Result;

#[cfg(any(test, feature = "conformance"))]
type AnyPair = dyn QueuePair;
#[cfg(any(test, feature = "conformance"))]
type AnyStation = dyn Station;
#[cfg(not(any(test, feature = "conformance")))]
use super::ibverbs::{queue_pair::Pair as AnyPair, station::Queues as AnyStation};

#[derive(Clone)]
pub struct PairHandle(pub Arc<AnyPair>);

#[derive(Clone)]
pub struct StationHandle(pub Arc<AnyStation>);

impl StationHandle {
    /// See [`Device::station`].
    pub fn new(device: &dyn Device, completions: usize, shared_receives: usize) -> Result<Self> {
        making_room(|| device.station(completions, shared_receives))
    }

    /// See [`Station::queue_pair`].
    pub fn queue_pair(&self, role: Role, sends: usize, receives: usize) -> Result<PairHandle> {
        making_room(|| self.0.clone().queue_pair(role, sends, receives))
    }
}

impl Deref for PairHandle {
    type Target = dyn QueuePair;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl Deref for StationHandle {
    type Target = dyn Station;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}
