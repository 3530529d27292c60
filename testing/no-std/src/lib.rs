//! Runs the core's structures and its RDMA protocol with no `std`, for `main.c` to call.
//!
//! Built with `panic = "abort"`, it has its own panic handler and allocator. If the core or any of
//! its dependencies brought in `std`, there would be two panic handlers, and it would not compile.
#![no_std]
#![allow(unsafe_code)]

extern crate alloc;

#[path = "../../../core/examples/own_rail/loopback.rs"]
mod loopback;
mod machine;
#[cfg(panic = "abort")]
mod runtime;
mod structures;
#[path = "../../../core/examples/own_rail/transfer.rs"]
mod transfer;

use alloc::vec;

use multirail_core::rdma::{Device, Options};

use self::loopback::Nic;
use self::machine::Machine;

/// Returns how many bytes the protocol moved. Any failure panics.
#[unsafe(no_mangle)]
pub extern "C" fn multirail_exercise() -> usize {
    structures::exercise();
    Device::new(Machine, vec![Nic, Nic], Options::default())
        .and_then(|device| transfer::send_to_self(&device.open_engine()?))
        .expect("the transfer succeeds")
}
