//! The part of multirail that decides everything and touches nothing: no libfabric, clock,
//! threads or operating system.
//!
//! Users start at [`rdma`]. Each group of modules below imports only from the groups above it.
#![no_std]

extern crate alloc;
#[cfg(any(test, loom))]
extern crate std;

mod sync;

// What an embedder supplies.
pub mod memory;
pub mod platform;
pub mod rail;
pub mod time;

mod base;

pub mod freelist;
pub mod idpool;
pub mod mr_cache;
pub mod msgbuff;
#[doc(hidden)]
pub mod scheduler;

mod stats;
mod wire;

mod options;

mod mr;

mod path;

mod transport;

mod conn;

mod protocol;

mod engine;

pub mod rdma;

#[cfg(feature = "sim")]
pub mod sim;
#[cfg(test)]
mod testing;

/// What the loom models check, steer and observe beyond the public API.
#[cfg(loom)]
#[doc(hidden)]
pub mod internals {
    pub use crate::conn::RequestStatus;
    pub use crate::protocol::write::RingWindow;
    pub use crate::sync::handoff::Handoff;
    pub use crate::sync::spurious::fail_weak_swaps;
    pub use crate::sync::try_lock::TryLock;
    pub use crate::wire::RingEntry;
}
