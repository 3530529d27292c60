//! RDMA: sends and grouped receives, as writes striped over several rails.
//!
//! The [`Receiver`] advertises each receive, and the [`Sender`] writes into it. A small message that
//! finds no advertisement goes at once, eagerly, to a pooled buffer. The n-th send with some tag meets
//! the n-th receive buffer with that tag.

mod receiver;
mod sender;
mod shared;
mod slots;

pub(crate) use self::receiver::Receiver;
#[cfg(loom)]
pub use self::receiver::ring::RingWindow;
pub(crate) use self::sender::{NewSend, Offer, Sender};
pub(crate) use self::shared::{Pools, Shared};
