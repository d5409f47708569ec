//! Messages and remote memory access between processes, by the fastest path that they share.
//!
//! ```
//! # fn main() -> ucp::Result<()> {
//! # let mut settings = ucp::Settings::from_env()?;
//! # settings.set("NET_DEVICES", "lo")?;
//! let context = ucp::Context::with_settings(&settings)?;
//! let (alice, bob) = (context.worker()?, context.worker()?);
//!
//! // An address is 112 bytes, to hand to another process by any means.
//! let to_bob = alice.connect(bob.address())?;
//! let sending = to_bob.start_send(7, b"hello".to_vec());
//!
//! let mut buffer = [0; 64];
//! let received = bob.recv(7, &mut buffer)?;
//! assert_eq!(&buffer[..received.len], b"hello");
//! sending.wait()?;
//! # Ok(()) }
//! ```
//!
//! A [`Context`] holds the devices. A [`Worker`] has an [`Address`], matches messages, and owns
//! [`Endpoint`]s to its peers. Each operation comes in up to three forms:
//!
//! | Form | Buffer | Ends |
//! |---|---|---|
//! | `send`, `recv`, `put`, ... | borrowed | before the call returns |
//! | `start_send`, `start_recv`, ... | [owned](Buf), and handed back | with its [`Request`], which is also a future |
//! | [`Worker::scope`] | borrowed | before the scope returns |
//!
//! # Features
//! - `tokio`: futures sleep in tokio's event loop, and [`Stream`] has tokio's I/O traits.
//! - `futures-io`: [`Stream`] has the I/O traits of the `futures` crates.
//! - `verbs`, `efa`, `hwloc`: the RDMA transports and the choice of the nearest NIC.

mod address;
mod api;
mod checksum;
mod engine;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod job;
mod memory;
#[doc(hidden)]
pub mod raw;
#[cfg(test)]
mod simulation;

pub use address::Address;
pub use api::active::ActiveMessage;
pub use api::batch::{Batch, Transfer};
pub use api::buffers::{Buf, BufMut, Datatype, Growing, Packed, RecvBuf};
pub use api::context::Context;
pub use api::endpoint::Endpoint;
pub use api::io::Stream;
pub use api::listener::{Caller, Listener};
pub use api::memory::{Memory, Slice};
pub use api::next::Next;
pub use api::request::{Failed, Receiving, Request, Sending};
pub use api::rma::{Atomic, Word};
pub use api::scope::{Scope, Ticket};
pub use api::tags::{Filter, Message, Received};
pub use api::threading::{Multi, Serialized, Single, Threading};
pub use api::worker::{Signaller, Worker};
pub use engine::Traffic;
pub use job::Job;
pub use memory::RemoteKey;
pub use ucs::settings::{Setting, Source as SettingSource};
pub use ucs::{Error, ErrorKind, Result, Settings};
pub use uct::Access;
