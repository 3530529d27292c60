//! Real traffic over real providers. None of it leaves this host.
#![allow(unsafe_code)]

mod addresses;
mod fencing;
mod harness;
mod memory;
mod traffic;

static_assertions::assert_impl_all!(multirail_fabric::Nic: Send, Sync);
static_assertions::assert_impl_all!(multirail_fabric::Peer: Send, Sync);
