//! The types and constants of UCX 1.22's ABI, under UCX's names.
//!
//! A caller built against older headers passes shorter structs, and leaves the fields that its
//! mask does not name uninitialised. So no struct of the caller's is ever borrowed, copied or
//! cleared whole: `get!` and `set!` touch one field, if the mask names it.

#![allow(dead_code, reason = "the C header is generated from this module")]

mod callbacks;
mod constants;
mod structs;

pub use {callbacks::*, constants::*, structs::*};
