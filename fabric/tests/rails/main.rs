//! Real traffic over real providers. None of it leaves this host.
#![allow(unsafe_code)]

mod addresses;
mod fencing;
mod harness;
mod memory;
mod traffic;
