//! Memory that peers may access, and the keys that let them.

pub mod atomic;
mod device_keys;
mod key;
mod region;

pub use key::RemoteKey;
pub use region::{Region, RegionCache, Regions};

use ucs::{Error, Result, error};
use uct::Access;

/// A region as both ends check it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Bounds {
    address: u64,
    len: u64,
    access: Access,
}

impl Bounds {
    /// The offset of an access that lies within the region and is allowed.
    #[inline(always)]
    fn admit(&self, address: u64, len: usize, needed: Access) -> Option<usize> {
        let offset = address.wrapping_sub(self.address);
        let is_inside = offset <= self.len && len as u64 <= self.len - offset;
        (is_inside && (needed == Access::Read || self.access == Access::ReadWrite))
            .then_some(offset as usize)
    }

    #[inline(always)]
    fn check(&self, address: u64, len: usize, needed: Access) -> Result<usize> {
        self.admit(address, len, needed).ok_or_else(|| self.refusal(address, len))
    }

    #[cold]
    fn refusal(&self, address: u64, len: usize) -> Error {
        let (asked, region) = (range(address, len as u64), range(self.address, self.len));
        match self.admit(address, len, Access::Read).is_some() {
            true => error!(AccessDenied, "cannot write {asked}: the region {region} is read-only"),
            false => error!(OutOfRange, "the access to {asked} is outside the region {region}"),
        }
    }
}

fn range(address: u64, len: u64) -> String {
    format!("{address:#x}..{:#x} ({len} bytes)", u128::from(address) + u128::from(len))
}
