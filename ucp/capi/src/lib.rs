//! Ferrule behind the C ABI of UCX 1.22. `make` installs this library as `libucp.so.0`.
//!
//! It translates types and calls callbacks; the protocols are in `ferrule-ucp`.
//!
//! # Safety
//! Every exported function has the contract of its namesake in UCX: handles are live, pointers
//! are valid for what the call describes, and a buffer stays valid until its operation completes.

#![allow(non_camel_case_types, non_upper_case_globals, reason = "the names are UCX's")]

#[macro_use]
mod fields;

mod abi;
mod active;
mod any_source;
mod atomic;
mod companions;
mod config;
mod context;
mod datatype;
mod descriptor;
mod endpoint;
mod endpoint_table;
mod events;
mod generic;
mod handle;
mod listener;
mod memory;
mod old_params;
mod operation;
mod request;
mod rma;
mod sockaddr;
mod status;
mod stream;
mod tag;
mod text;
mod wakeup;
mod worker;

#[cfg(feature = "hwloc")]
ucs::bind_hwloc_late!();
#[cfg(feature = "verbs")]
uct::bind_verbs_late!();
