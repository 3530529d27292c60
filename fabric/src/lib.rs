//! Safe libfabric, 1.22 to 2.7, as the rails of [`multirail_core`].
//!
//! This crate serves multirail's other crates. It promises users only [`Nic`] and [`PciAddress`],
//! which show through `multirail`'s `DeviceSpec`.
//!
//! `find_nics` lists the NICs that offer a protocol, `try_open` tries them, and `Domain::open`
//! opens one. From there on, everything goes through the traits in [`multirail_core::rail`].
//!
//! ```no_run
//! use multirail_core::rail::{Domain as _, Rail as _};
//! use multirail_fabric::{Domain, Query, find_nics};
//!
//! let nics = find_nics(&Query::default())?;
//! let loopback = nics.iter().find(|nic| nic.description().domain == "lo").unwrap();
//! let rail = Domain::open(loopback, Domain::DEFAULT_QUEUE_DEPTH)?.open_rail()?;
//! assert_ne!(rail.address(), rail.landing_address());
//! # Ok::<(), multirail_core::rail::RailError>(())
//! ```
//!
//! # Modules
//!
//! Each imports only those above it.
//!
//! | Module | Job |
//! | --- | --- |
//! | `error`, `sync` | libfabric's error numbers, and locking |
//! | `ofi` | One owning type for each libfabric object. It makes every call into the library. |
//! | `provider` | All that differs between EFA, `tcp` and other providers |
//! | `nic` | Finding NICs |
//! | `mr` | Registered memory |
//! | `av` | The addresses of peers |
//! | `rail` | One engine's endpoints on one NIC: posting, polling and fencing |
//! | `domain` | An open NIC |
//!
//! Outside `ofi`, unsafe code only passes on or discharges the contracts of `ofi`'s types, except
//! that `provider::tcp` makes system calls on the provider's sockets.
//!
//! # Evidence
//!
//! Each module names the tests of its invariants. `traffic::`, `fencing::`, `addresses::` and
//! `memory::` are in `fabric/tests/rails/`, or in `testing/efa-sim/tests/rails/` where they are said
//! to be on simulated EFA. The plugin's are in `ffi/tests/plugin/`. `ofi::tests` run over `tcp` with
//! its operation tables replaced, so that it demands what cxi and EFA do.

// So that unit tests can share the integration tests' harness.
#[cfg(test)]
extern crate self as multirail_fabric;

mod av;
mod domain;
mod error;
#[cfg(test)]
#[path = "../tests/rails/harness.rs"]
mod harness;
mod mr;
mod nic;
mod ofi;
mod provider;
mod rail;
mod sync;

pub use nic::Nic;
pub use ofi::PciAddress;
#[doc(hidden)]
pub use {
    av::{AddressTable, Peer},
    domain::Domain,
    mr::Region,
    nic::{find_nics, try_open},
    ofi::{AddressFamily, Description, Query, Version},
    rail::Rail,
};
