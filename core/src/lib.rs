//! The part of multirail that decides everything and touches nothing: no libfabric, clock,
//! threads or operating system.
#![no_std]

extern crate alloc;
#[cfg(any(test, loom))]
extern crate std;

pub mod memory;
pub mod rail;
