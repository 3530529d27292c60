//! Safe libfabric, 1.22 to 2.7, as the rails of [`multirail_core`].
//!
//! [`find_nics`] lists the NICs that offer a protocol, [`probe`] tries them, and [`Domain::open`]
//! opens one. From there on, everything goes through the traits in [`multirail_core::rail`].
//!
//! ```no_run
//! use multirail_core::rail::{Domain as _, Rail as _};
//! use multirail_fabric::{Domain, Query, find_nics};
//!
//! let nics = find_nics(&Query::default().provider("tcp"))?;
//! let loopback = nics.iter().find(|nic| nic.description().domain == "lo").unwrap();
//! let rail = Domain::open(loopback, Domain::DEFAULT_QUEUE_DEPTH)?.open_rail()?;
//! assert_ne!(rail.address(), rail.landing_address());
//! # Ok::<(), multirail_core::rail::RailError>(())
//! ```

// So that unit tests can share the integration tests' harness.
#[cfg(test)]
extern crate self as multirail_fabric;

mod contexts;
mod directory;
mod domain;
mod endpoints;
mod error;
mod gaps;
mod handshakes;
#[cfg(test)]
#[path = "../tests/rails/harness.rs"]
mod harness;
mod immediates;
mod keys;
mod ledger;
mod lookout;
mod nic;
mod ofi;
mod open;
mod poller;
mod probe;
mod profile;
mod quota;
mod rail;
mod region;
mod retired;

pub use directory::{Directory, Peer};
pub use domain::Domain;
pub use nic::{AddressFamily, Description, Nic, PciAddress, Query, Version, find_nics};
pub use probe::probe;
pub use rail::Rail;
pub use region::Region;

static_assertions::assert_impl_all!(Nic: Send, Sync);
static_assertions::assert_impl_all!(Peer: Send, Sync);

/// Locks `mutex`, even after a panic: dropping things must not fail, and no update here is left
/// half done by one.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
