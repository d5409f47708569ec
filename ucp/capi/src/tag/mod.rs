//! Tagged messages.

mod probe;
mod receive;
mod send;

pub use send::send;
