//! A network in memory, with a virtual clock, that behaves as badly as a rail is allowed to.
//!
//! From one seed it delays and reorders everything, reads sources late, lands writes in parts and
//! twice, refuses posts, and loses unread immediates at a fence. It panics when its user breaks a
//! rule: a queue overrun, a token in use, or memory deregistered under an operation.
//!
//! ```
//! use multirail_core::rdma::{Device, Options};
//! use multirail_core::sim::{Conditions, Network};
//!
//! let network = Network::new(7, Conditions::hostile());
//! let engine = Device::new(network.clone(), network.nics(4), Options::default())?.open_engine()?;
//! let mut listener = engine.listen()?;
//! let mut connecting = engine.connect(&listener.handle())?;
//! let (mut sender, mut receiver) = (None, None);
//! while sender.is_none() || receiver.is_none() {
//!     if sender.is_none() {
//!         sender = connecting.poll()?;
//!     }
//!     receiver = receiver.or(listener.accept()?);
//!     network.advance(core::time::Duration::from_micros(10));
//! }
//! assert_eq!(sender.unwrap().rails(), 4);
//! # Ok::<(), multirail_core::rdma::Error>(())
//! ```
//!
//! # Access rules
//!
//! It is for tests only. It copies only between bytes that a posted operation has lent it and bytes
//! in a region that is open to peers, all under one lock. So every operation is blocking, and it is
//! as sound as its callers' `unsafe` promises.
//!
//! Tests pin seeds, so a change here must keep the order in which random numbers are drawn.

mod arrival;
mod conditions;
pub mod faults;
mod network;
mod nic;
mod posting;
mod rail;
mod world;

pub use self::conditions::{Conditions, Fate, Kind, Outage, Posting};
pub use self::network::{Network, Usage};
pub use self::nic::Nic;
pub use self::rail::{SimDirectory, SimPeer, SimRail, SimRegion};
pub use self::world::NicId;
