//! The RDMA protocol over an embedder's own rail, with no libfabric.
//!
//! - `host.rs` supplies pages, time and entropy: a `Platform`.
//! - `loopback.rs` supplies the NIC: a `Domain`, its `Region`s, and a `Rail` with its `Directory`.
//! - `transfer.rs` uses the protocol, and would work on any platform.
//!
//! Run it with `cargo run -p multirail-core --example own_rail`.
#![allow(unsafe_code)]

extern crate alloc;

mod host;
mod loopback;
mod transfer;

use multirail_core::rdma::{Device, Error, Options};

use self::host::Host;
use self::loopback::Nic;

fn main() -> Result<(), Error> {
    let device = Device::new(Host::new(), vec![Nic, Nic], Options::default())?;
    let engine = device.open_engine()?;
    let bytes = transfer::send_to_self(&engine)?;
    println!("{bytes} bytes arrived intact over {} rails", engine.rails());
    Ok(())
}
