//! Engines over libfabric's `tcp` on loopback: who gets which, and what their data calls allocate.

#![allow(unsafe_code)]

mod allocation;
mod contexts;
mod rig;
