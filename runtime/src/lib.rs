//! Multi-rail RDMA over libfabric and EFA.
//!
//! [`config`] reads the settings, and [`discovery`] finds this host's devices. A device is the NICs
//! beside one GPU, and each NIC is one of its rails.

pub mod config;
pub mod discovery;
mod topology;
