//! The built plugin, loaded through its C ABI, over libfabric's `tcp` on loopback and over a
//! simulated EFA.
//!
//! The protocol's own cases run on a simulated network in `multirail-core`. These are what only a
//! real library, provider and process can show.

#![allow(unsafe_code)]

mod job;
mod rank;
mod raw;
mod traffic;

mod abort;
mod bad_calls;
mod bad_setup;
mod collectives;
mod efa;
mod environment;
mod life_cycle;
mod memory;
mod versions;
