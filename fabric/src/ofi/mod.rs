//! libfabric's objects, one owning type each. Every call into the library is made here, and
//! nothing here depends on the provider.
//!
//! # Invariants
//!
//! 1. A [`Fid`](fid::Fid) is the only owner of an open object, and closes it once.
//! 2. Each type holds its `Fid`s in its first fields, and an `Arc` of every object that must outlive
//!    them in later ones. Fields drop in order, so children close before their parents.
//! 3. A domain is `FI_THREAD_SAFE` or `FI_THREAD_COMPLETION`. A completion queue and its endpoints belong
//!    to one rail, and are called only while that is borrowed exclusively. Any thread may call the other
//!    objects at any time, but for two races in old EFA providers, which `provider` works around.
//!
//! # Trusted
//!
//! - libfabric does what its manual says, and the bindings match the headers that they were built from.
//! - `fi_close` of an endpoint succeeds once nothing depends on it. A failure is only logged.
//!
//! # Evidence
//!
//! - Invariants 1 and 2: every test drops its domains first, and
//!   `addresses::peers_and_the_address_table_outlive_their_rail`.
//! - Invariant 3: `addresses::on_tcp_other_threads_resolve_and_register_beside_traffic`.
#![allow(unsafe_code)]

mod contexts;
mod description;
mod domain;
mod endpoint;
mod fid;
mod info;
mod queues;
mod registration;
#[cfg(test)]
mod tests;

pub(crate) use contexts::Contexts;
pub use description::{AddressFamily, Description, PciAddress, Version};
pub(crate) use domain::Domain;
pub(crate) use endpoint::{ConfirmsDelivery, DEFAULT_CLASS, Descriptor, Endpoint, Op, Request};
pub use info::Query;
pub(crate) use info::{Info, Offer};
pub(crate) use queues::{Entry, ErrorEntry, FiAddr, Queues, Read};
pub(crate) use registration::Registration;
