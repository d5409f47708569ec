//! What clients import from libucs, libuct and libucm.
//!
//! The symbols are defined here, in libucp, so that the process has one copy of Ferrule's state.
//! The three libraries are empty: each depends on libucp, and its soname keeps UCX's out.

mod libucm;
mod libucs;
mod load_only;
mod logging;
