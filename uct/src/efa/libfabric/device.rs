//! Choosing a device, and registering memory with it.

use super::library::{Attributes, Info, Library};
use super::{Object, call, sys};
use crate::efa::port::Place;
use crate::pin::making_room;
use crate::{Registration, Remote};
use std::cell::LazyCell;
use std::ffi::c_void;
use std::ops::Range;
use std::path::Path;
use std::ptr;
use std::sync::Arc;
use ucs::settings::NameList;
use ucs::topology::{Locality, Topology};
use ucs::{Result, Span, bail};
use zerocopy::{FromBytes, Immutable, IntoBytes, little_endian::U64};

/// libfabric's `OFI_MR_NOCACHE`. The verbs provider's own cache keeps a key valid after its region
/// is closed, and misses unmaps that bypass libc.
const UNCACHED: u64 = 1 << 60;
const SHARED_RECEIVES: &str = "FI_OFI_RXM_USE_SRX";

/// An open libfabric domain.
pub struct Device {
    // Closed in this order.
    pub(super) domain: Object<sys::fid_domain>,
    pub(super) fabric: Object<sys::fid_fabric>,
    pub(super) info: Info,
    pub(super) attributes: Attributes,
}

/// What a region is registered for.
#[derive(Clone, Copy, Debug)]
pub enum Usage {
    /// Receives, sends, reads and writes of our own.
    Local,
    /// Writes of our own. The memory may be read-only.
    LocalSource,
    /// Reads by peers. The memory may be read-only.
    RemoteRead,
    /// Reads and writes by peers.
    RemoteReadWrite,
}

impl Device {
    /// The best device of `provider` that `allowed` admits.
    pub fn find(provider: &str, allowed: &NameList) -> Result<Info> {
        let library = Library::get()?;
        let mut found = library.find(provider, sys::FI_MSG | sys::FI_RMA)?;
        found.extend(library.find(provider, sys::FI_MSG)?);
        let offers: Vec<_> = found.iter().map(Info::attributes).collect();
        let topology = LazyCell::new(Topology::of_this_thread);
        let distance = |device: &str| {
            let directory = Path::new("/sys/class/infiniband").join(device);
            let locality = Some(Locality::of_device(&directory)).filter(|it| !it.cpus.is_empty());
            locality.map_or(usize::MAX, |locality| topology.distance(&locality))
        };
        let best = choose(provider, &offers, allowed, distance)?;
        check_rxm(&offers[best].provider, std::env::var(SHARED_RECEIVES).ok().as_deref())?;
        Ok(found.swap_remove(best))
    }

    pub fn open(info: Info) -> Result<Arc<Self>> {
        let (library, attributes) = (Library::get()?, info.attributes());
        // SAFETY: each call opens an object from an `fi_info` that the library made.
        unsafe {
            let fabric = Object::open("open the fabric", |fabric| {
                (library.fabric)((*info.raw()).fabric_attr, fabric, ptr::null_mut()) as isize
            })?;
            let (parent, none) = (fabric.raw(), ptr::null_mut());
            let domain = Object::open(
                &format!("open {}", attributes.domain),
                |domain| call!(parent, ops => domain(parent, info.raw(), domain, none)),
            )?;
            Ok(Arc::new(Self { domain, fabric, info, attributes }))
        }
    }

    pub fn is_tcp(&self) -> bool {
        self.attributes.is_tcp()
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        self.attributes.device()
    }

    /// Equal for devices whose endpoints understand each other.
    pub fn dialect(&self) -> String {
        let Attributes { provider, protocol, address_format, .. } = &self.attributes;
        format!("{provider} {protocol} {address_format} {}", self.attributes.is_direct())
    }

    /// Registers `memory`, which must not be empty.
    ///
    /// # Safety
    /// While the key is known to a peer, or the region is in an operation, `memory` must be valid
    /// for `usage`.
    pub unsafe fn register(self: &Arc<Self>, memory: Span<'_>, usage: Usage) -> Result<Region> {
        let access = match usage {
            Usage::Local if self.attributes.rma => {
                sys::FI_SEND | sys::FI_RECV | sys::FI_READ | sys::FI_WRITE
            }
            Usage::Local => sys::FI_SEND | sys::FI_RECV,
            Usage::LocalSource => sys::FI_WRITE,
            Usage::RemoteRead => sys::FI_REMOTE_READ,
            Usage::RemoteReadWrite => sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE,
        };
        // Used only where the key is ours to choose.
        let wish = ucs::random()? >> (64 - 8 * self.attributes.key_size.clamp(1, 8));
        let flags = if self.attributes.provider.starts_with("verbs") { UNCACHED } else { 0 };
        let (start, len) = (memory.as_ptr(), memory.len());
        let (domain, none) = (&self.domain, ptr::null_mut());
        // SAFETY: the domain is open, and the caller vouches for the memory.
        unsafe {
            let object: Object<sys::fid_mr> = making_room(|| {
                Object::open("register memory", |region| {
                    call!(domain.raw(), mr => reg(
                        domain.fid(), start.cast(), len, access.into(), 0, wish, flags, region, none
                    ))
                })
            })?;
            let origin =
                if self.attributes.demands(sys::FI_MR_VIRT_ADDR) { 0 } else { start.addr() };
            let key = Key { value: (*object.raw()).key.into(), origin: (origin as u64).into() };
            let range = start.addr()..start.addr() + len;
            Ok(Region { object, key, range, _device: self.clone() })
        }
    }
}

/// What a peer needs to reach a region.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Key {
    value: U64,
    /// The address that the provider calls zero. A cached region begins before its user's buffer.
    origin: U64,
}

pub const KEY_LEN: usize = size_of::<Key>();

/// How the provider addresses `remote`.
pub fn locate(remote: Remote<'_>) -> Result<Place> {
    let Ok(Key { value, origin }) = Key::read_from_bytes(remote.key) else {
        bail!(InvalidKey, "the key is damaged");
    };
    Ok(Place { offset: remote.address.wrapping_sub(origin.get()), key: value.get() })
}

/// The index of the best offer: efa-direct if it is there, then the nearest EFA device, and
/// otherwise libfabric's first. Another provider's devices need not reach each other.
fn choose(
    provider: &str,
    offers: &[Attributes],
    allowed: &NameList,
    distance: impl Fn(&str) -> usize,
) -> Result<usize> {
    let usable = |offer: &Attributes| {
        // A context's workers share their regions, so those cannot be tied to one endpoint.
        let tied = offer.demands(sys::FI_MR_ENDPOINT) && offer.demands(sys::FI_MR_LOCAL);
        !tied && allowed.allows(&[&offer.domain, offer.device(), &format!("{}:1", offer.device())])
    };
    let candidates = offers.iter().enumerate().filter(|(_, offer)| usable(offer));
    let rank = |offer: &Attributes| {
        (!offer.is_direct(), (provider == "efa").then(|| distance(offer.device())))
    };
    if let Some((best, _)) = candidates.min_by_key(|(_, offer)| rank(offer)) {
        return Ok(best);
    } else if offers.is_empty() {
        bail!(
            NoDevice,
            "libfabric's provider '{provider}' has no device here; `fi_info -t FI_EP_RDM` lists \
             the providers that FERRULE_EFA_PROVIDER can name"
        );
    }
    let devices: std::collections::BTreeSet<_> = offers.iter().map(Attributes::device).collect();
    let devices = Vec::from_iter(devices).join(", ");
    bail!(NoDevice, "UCX_NET_DEVICES allows no usable device of '{provider}', which has {devices}")
}

/// When `ofi_rxm` closes a connection with a packet unread, it posts that packet's buffer to the
/// endpoint that it has just freed, unless its connections share their receives. Only a variable
/// can ask for that, and setting one is not safe in a program that has threads.
fn check_rxm(provider: &str, variable: Option<&str>) -> Result<()> {
    let is_shared = match variable {
        Some(value) => ["1", "true", "yes", "on"].contains(&&*value.to_ascii_lowercase()),
        None => provider.contains("tcp"),
    };
    if provider.contains("ofi_rxm") && !is_shared {
        bail!(
            NoDevice,
            "libfabric's '{provider}' may crash when a connection closes; set {SHARED_RECEIVES}=1"
        );
    }
    Ok(())
}

/// Registered memory.
pub struct Region {
    object: Object<sys::fid_mr>,
    key: Key,
    range: Range<usize>,
    _device: Arc<Device>,
}

impl Region {
    pub fn covers(&self, buffer: Span<'_>) -> bool {
        let start = buffer.as_ptr().addr();
        self.range.start <= start && start + buffer.len() <= self.range.end
    }

    pub(super) fn descriptor(&self) -> *mut c_void {
        // SAFETY: the region is open.
        unsafe { (*self.object.raw()).mem_desc }
    }
}

impl Registration for Region {
    fn key(&self) -> &[u8] {
        self.key.as_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ucs::settings::Value;

    fn offer(fabric: &str, domain: &str, rma: bool) -> Attributes {
        Attributes {
            provider: "efa".into(),
            fabric: fabric.into(),
            domain: domain.into(),
            rma,
            address_format: sys::FI_ADDR_EFA,
            protocol: sys::FI_PROTO_EFA,
            mr_mode: sys::FI_MR_LOCAL | sys::FI_MR_VIRT_ADDR | sys::FI_MR_PROV_KEY,
            key_size: 4,
            max_size: 8928,
            inject_size: 32,
            sends: 4096,
            receives: 8192,
        }
    }

    #[test]
    fn rxm_is_refused_unless_it_shares_its_receives() {
        for (provider, variable) in
            [("verbs;ofi_rxm", Some("Yes")), ("tcp;ofi_rxm", None), ("efa", Some("0"))]
        {
            assert_eq!(check_rxm(provider, variable), Ok(()));
        }
        for (provider, variable) in [("verbs;ofi_rxm", None), ("tcp;ofi_rxm", Some("0"))] {
            let refusal = check_rxm(provider, variable).unwrap_err().to_string();
            assert!(refusal.ends_with("set FI_OFI_RXM_USE_SRX=1"), "{refusal}");
        }
    }

    #[test]
    fn efa_direct_is_preferred_among_the_allowed_devices() {
        let offers = [
            offer("efa", "rdmap0s6-rdm", true),
            offer("efa", "rdmap0s7-rdm", true),
            offer("efa-direct", "rdmap0s7-rdm", true),
            offer("efa-direct", "rdmap0s7-rdm", false),
        ];
        let chosen = |devices| choose("efa", &offers, &NameList::parse(devices).unwrap(), |_| 0);
        assert_eq!(chosen("all"), Ok(2));
        assert_eq!(chosen("rdmap0s6:1"), Ok(0));
        assert_eq!(chosen("^rdmap0s7"), Ok(0));
        assert!(chosen("eth0").unwrap_err().to_string().ends_with("has rdmap0s6, rdmap0s7"));
    }

    #[test]
    fn the_nearest_of_several_efa_devices_is_chosen() {
        let offers = ["far-rdm", "near-rdm"].map(|domain| offer("efa-direct", domain, true));
        let distance = |device: &str| usize::from(device == "far");
        let chosen = |provider| choose(provider, &offers, &NameList::All, distance);
        assert_eq!(["efa", "verbs"].map(chosen), [Ok(1), Ok(0)]);
    }
}
