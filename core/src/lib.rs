//! The part of multirail that decides everything and touches nothing: no libfabric, clock,
//! threads or operating system.
#![no_std]

extern crate alloc;
#[cfg(any(test, loom))]
extern crate std;

pub mod freelist;
#[cfg(not(loom))]
mod handoff;
#[cfg(loom)]
#[doc(hidden)]
pub mod handoff;
pub mod idpool;
pub mod memory;
pub mod mr_cache;
pub mod msgbuff;
pub mod platform;
pub mod rail;
pub mod rdma;
pub mod scheduler;
#[cfg(feature = "sim")]
pub mod sim;
mod sync;
#[cfg(test)]
mod testing;
pub mod time;
pub mod try_lock;

/// What the loom models can steer and observe.
#[cfg(loom)]
#[doc(hidden)]
pub mod loom_controls {
    pub use crate::sync::queue_waits;
    pub use crate::sync::spurious::fail_weak_swaps;
}
