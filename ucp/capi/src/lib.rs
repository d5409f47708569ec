//! Ferrule behind the C ABI of UCX 1.22. `make` installs this library as `libucp.so.0`.
//!
//! It translates types and calls callbacks; the protocols are in `ferrule-ucp`.
//!
//! # Safety
//! Every exported function has the contract of its namesake in UCX: handles are live, pointers
//! are valid for what the call describes, and a buffer stays valid until its operation completes.

#![allow(non_camel_case_types, non_upper_case_globals, reason = "the names are UCX's")]
#![allow(dead_code, unused_macros)]

#[macro_use]
mod fields;

mod abi;
mod companions;
mod config;
mod handle;
mod sockaddr;
mod status;
mod text;
