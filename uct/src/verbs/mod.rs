//! RDMA: the transports `ud`, `rc` and `dc`.
//!
//! They are written against `device`, which `ibverbs` implements on libibverbs (feature `verbs`)
//! and `simulated` in memory, so all but the calls into the library is tested on any machine.

mod buffers;
mod connected;
mod contact;
mod device;
mod handles;
#[cfg(feature = "verbs")]
mod ibverbs;
mod inbox;
mod jobs;
mod memory;
mod record;
#[cfg(any(test, feature = "conformance"))]
pub mod simulated;
#[cfg(all(test, not(ferrule_loom)))]
mod tests;
mod ud;

use crate::coalescing::Coalescing;
use crate::pin::Pinner;
use crate::{Access, Domain, Registration, Services, Transport};
use connected::Connected;
use device::{Device, MAX_PATHS, Region, Rights};
use memory::Memory;
use std::sync::Arc;
use std::time::Duration;
use ucs::settings::Values;
use ucs::{Result, SpanMut, log};
use ud::{Datagrams, Purpose};

/// Reading this much takes about as long as making a peer's paths.
const WORTH_PATHS: usize = 64 << 20;

/// One of the RDMA transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// Unreliable datagrams, with reliability of our own.
    Ud,
    /// A reliable connection to each peer.
    Rc,
    /// Dynamic connections, from a pool of initiators.
    Dc,
}

/// Opens `service` on the best port that the settings allow.
#[cfg(feature = "verbs")]
pub fn open(service: Service, settings: &Values) -> Result<Arc<dyn Domain>> {
    let device = ibverbs::open(settings, service == Service::Dc)?;
    domain(device, service, settings, ucs::rcache::hears_of_unmaps)
}

fn domain(
    device: Arc<dyn Device>,
    service: Service,
    settings: &Values,
    hears_of_unmaps: fn() -> bool,
) -> Result<Arc<dyn Domain>> {
    let paths = settings.ib_paths.0.unwrap_or(device.port().paths.into());
    let options = Options {
        paths: if service == Service::Rc { paths.clamp(1, MAX_PATHS as u32) as u8 } else { 1 },
        bytes_before_paths: if settings.ib_paths.0.is_some() { 0 } else { WORTH_PATHS },
        keepalive: settings.keepalive().0,
        loss_percent: settings.ud_loss_percent.0,
        is_caching: service != Service::Ud && settings.max_cached() > 0 && hears_of_unmaps(),
        expected_peers: settings.expected_peers.0.map_or(4, |count| count.0 as usize),
        coalescing: Coalescing::new(settings),
        stats: settings.stats,
    };
    let initiators = if service == Service::Dc { settings.dc_initiators.0 as usize } else { 0 };
    let memory = Memory::new(device.clone(), settings.max_cached());
    Ok(Arc::new(Rdma { service, initiators, options, memory, device }))
}

#[derive(Clone, Copy)]
struct Options {
    keepalive: Duration,
    loss_percent: u32,
    /// Whether a buffer is likely to be registered already.
    is_caching: bool,
    expected_peers: usize,
    /// How many queue pairs may share a peer's long reads, once so much has been read from it.
    paths: u8,
    bytes_before_paths: usize,
    coalescing: Coalescing,
    stats: bool,
}

impl Options {
    /// The length of a receive queue that has room for each peer's `window`. It cannot change, and
    /// takes memory even while the worker is idle.
    fn receive_queue(&self, window: usize, [least, most]: [usize; 2]) -> usize {
        self.expected_peers.saturating_mul(window).clamp(least, most)
    }
}

struct Rdma {
    service: Service,
    initiators: usize,
    options: Options,
    memory: Arc<Memory>,
    device: Arc<dyn Device>,
}

impl Domain for Rdma {
    fn devices(&self) -> Vec<String> {
        vec![self.device.port().name.clone()]
    }

    fn details(&self) -> Vec<String> {
        let (mut lines, paths) = (self.device.port().details(), self.options.paths);
        lines.extend((paths > 1).then(|| format!("long messages over {paths} queue pairs")));
        lines
    }

    fn open(&self, services: &Arc<Services>) -> Result<Box<dyn Transport>> {
        let Self { device, memory, options, initiators, .. } = self;
        Ok(match self.service {
            Service::Ud => Box::new(Datagrams::open(device, services, *options, Purpose::Data)?),
            _ => Box::new(Connected::open(device, memory, services, *options, *initiators)?),
        })
    }

    unsafe fn register(
        &self,
        region: SpanMut<'static>,
        access: Access,
    ) -> Result<Option<Box<dyn Registration>>> {
        if self.service == Service::Ud || region.is_empty() {
            return Ok(None);
        }
        let start = region.as_ptr() as usize;
        let rights = if access == Access::Read { Rights::Source } else { Rights::Shared };
        match self.memory.register(start..start + region.len(), rights) {
            Ok(region) => Ok(Some(Box::new(Registered {
                key: region.remote_key.to_le_bytes(),
                _region: region,
            }))),
            Err(why) => {
                log!(Warn, "access to a region will go by message: {why}");
                Ok(None)
            }
        }
    }
}

struct Registered {
    key: [u8; 4],
    _region: Region,
}

impl Registration for Registered {
    fn key(&self) -> &[u8] {
        &self.key
    }
}
