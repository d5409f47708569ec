//! Ferrule's transports, behind one trait.
//!
//! A context opens a [`Domain`] for each transport in the [`registry`]. Each worker opens a
//! [`Transport`] from each domain, and hears from it through a [`Sink`].
//!
//! **This crate is internal to Ferrule, and may change in any release.** Programs use
//! `ferrule-ucp`.

mod coalescing;
#[cfg(any(test, feature = "conformance"))]
pub mod conformance;
mod domain;
#[cfg(feature = "efa")]
mod efa;
pub mod handshake;
mod loopback;
#[cfg(any(test, feature = "efa", feature = "verbs", feature = "conformance"))]
mod neighbours;
#[cfg(any(test, feature = "efa", feature = "verbs", feature = "conformance"))]
mod pin;
#[cfg(any(test, feature = "efa", feature = "verbs", feature = "conformance"))]
mod pledge;
pub mod registry;
mod services;
mod shm;
#[cfg(any(test, feature = "sim"))]
pub mod sim;
mod spelling;
mod tcp;
mod transport;
#[cfg(any(test, feature = "verbs", feature = "conformance"))]
pub mod verbs;

/// The checks that the targets in `fuzz/` run.
#[cfg(all(fuzzing, feature = "conformance"))]
pub mod fuzz {
    pub use crate::{handshake::fuzz::*, shm::fuzz::*, tcp::fuzz::*};
}

pub use domain::{Access, Domain, MAX_DEVICE_KEY, Registration, SharedMemory};
pub use services::{Identity, Services};
pub use shm::{Lendable, LineSent, Loan, Run, Sighting};
pub use transport::{
    Arrival, AtomicOp, Attachment, Caller, Capabilities, Conn, Cost, Ending, Exposure,
    MAX_EXPOSURE_KEY, MAX_HEADER, MIN_MESSAGE, Message, Put, Remote, Sent, Sink, Target, Transport,
    Witness,
};

/// Changes whenever two builds could not understand each other.
pub const WIRE_VERSION: u8 = 12;
