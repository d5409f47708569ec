//! Ferrule.
mod address;
mod checksum;
mod engine;
mod memory;
#[doc(hidden)]
pub mod raw;
pub use address::Address;
pub use engine::Traffic;
pub use memory::RemoteKey;
