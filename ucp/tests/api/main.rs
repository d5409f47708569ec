//! The safe API, between workers of one process, over shm and TCP or whatever `UCX_TLS` names.

mod active;
mod deaths;
mod errors;
mod futures;
mod listeners;
mod matching;
mod remapping;
mod rig;
mod rma;
mod sleeping;
mod streams;
mod tags;
mod threads;
mod wireup;
