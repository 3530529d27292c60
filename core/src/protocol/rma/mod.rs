//! One-sided transfers: lists of puts or gets, with a signal or a notification behind them.
//!
//! A *link* is a connection from an [`Initiator`] to a [`Target`]. The initiator numbers its writes, and puts
//! each number in the write's immediate data. A signal or a notification travels at once, in a numbered
//! *notice* that lists the numbers which must arrive first. So the target knows nothing of streams, and
//! applies a notice when that set is complete.
//!
//! A get has no number, and nor has a write for which the target's completion queue has no room. A notice
//! waits at the initiator until those are done.
//!
//! # Evidence
//!
//! The tests are in `core/tests/rdma/`: `links.rs`, `signals.rs` and `regions.rs`, and the seeded `mayhem.rs`.

mod completions;
mod immediates;
mod inbox;
mod initiator;
mod regions;
mod shared;
mod step;
mod table;
mod target;
mod transfer;
mod window;

pub(crate) use self::completions::QueueId;
pub(crate) use self::inbox::notifications;
pub(crate) use self::initiator::{Initiator, Operation};
pub use self::regions::Counters;
pub(crate) use self::shared::Shared;
pub(crate) use self::table::Table;
pub(crate) use self::target::Target;
pub use self::transfer::{Segment, Signal, Transfer};
