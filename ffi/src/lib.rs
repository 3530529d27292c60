//! multirail as an NCCL net plugin: `libnccl_net_multirail.so`.
//!
//! It exports `ncclNetPlugin_v6` to `ncclNetPlugin_v12` and nothing else. This crate only
//! translates. `tables` adapts each version to the calls in `setup` and `transfer`, which check
//! their arguments through `pointers` and run under the one panic guard in `fault`.

mod comm;
mod connects;
mod contexts;
mod environment;
mod fault;
mod listeners;
mod logger;
mod name;
mod nccl_version;
mod objects;
mod plugin;
mod pointers;
mod protocols;
mod registry;
mod session;
mod setup;
mod steering;
mod tables;
mod topology_file;
mod transfer;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`, even after a panic: no update here is left half done by one.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
