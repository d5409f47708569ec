//! Memory that peers may access, and the keys that let them.

pub mod atomic;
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
    fn check(&self, address: u64, len: usize, needed: Access) -> Result<usize> {
        let offset = address.wrapping_sub(self.address);
        let is_inside = offset <= self.len && len as u64 <= self.len - offset;
        if is_inside && (needed == Access::Read || self.access == Access::ReadWrite) {
            return Ok(offset as usize);
        }
        Err(self.refusal(address, len, is_inside))
    }

    #[cold]
    fn refusal(&self, address: u64, len: usize, is_inside: bool) -> Error {
        let (asked, region) = (range(address, len as u64), range(self.address, self.len));
        match is_inside {
            true => error!(AccessDenied, "cannot write {asked}: the region {region} is read-only"),
            false => error!(OutOfRange, "the access to {asked} is outside the region {region}"),
        }
    }
}

fn range(address: u64, len: u64) -> String {
    format!("{address:#x}..{:#x} ({len} bytes)", u128::from(address) + u128::from(len))
}
