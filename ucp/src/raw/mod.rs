//! The layer under the safe API and the C ABI: requests, delivery, sleeping and shutdown.
//!
//! It serves Ferrule's own front ends and tests, and may change in any release.

mod access;
mod alternation;
mod chain;
mod company;
mod context;
mod delivery;
mod deputy;
mod ending;
mod flushing;
mod hooks;
mod lingering;
mod operations;
mod outer;
mod packing;
mod request;
mod request_pool;
mod short;
mod sleep;
mod sleepers;
mod task_yields;
mod tasks;
mod turns;
mod worker;

pub use crate::engine::{
    Action, ActiveMessage, Buffer, Claimed, Class, ConnectionRequest, Delivery, EndpointInfo,
    Envelope, Fill, Label, MAX_ACTIVE_HEADER, MAX_BUFFERED, Opening, Outcome, Packer, Parts,
    Passer, Protocol, Short, TransportInfo, would_wait,
};
pub use crate::memory::Region;
pub(crate) use chain::Chain;
pub use context::Context;
pub use delivery::{FrontEnd, Handler};
pub use ending::Parting;
pub use hooks::{Hooks, Notify, Settle, Settling};
pub use operations::{ActiveSend, Prepare, Started};
pub use request::{Request, Status};
pub use request_pool::ClientArea;
pub use sleepers::Interest;
pub use tasks::Reactor;
pub use ucs::slab::Id;
pub use worker::{Worker, WorkerOptions};
