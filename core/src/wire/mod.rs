//! Every byte that a peer sees. `docs/protocol.md` tells what the messages mean.
//!
//! All numbers are little-endian, and nothing is padded. Any change here raises
//! [`VERSION`](crate::base::VERSION).
//!
//! # Evidence
//!
//! A peer's bytes are decoded by safe code and checked before use: see the tests
//! `replayed_and_truncated_messages_are_dropped_and_counted`,
//! `garbled_messages_harm_no_other_connection` and
//! `an_old_connections_advertisement_never_reaches_its_successor`, and the fuzz targets.

mod codec;
mod envelope;
mod handle;
mod immediate;
mod messages;
mod remote_buffer;
mod remote_region;
mod ring;

pub(crate) use self::codec::*;
pub use self::handle::Handle;
pub(crate) use self::immediate::{Immediate, PutImmediate, SlotId};
pub(crate) use self::messages::*;
pub use self::remote_buffer::RemoteBuffer;
pub use self::remote_region::RemoteRegion;
#[cfg_attr(not(loom), allow(unreachable_pub, reason = "the loom models use it"))]
pub use self::ring::RingEntry;
pub(crate) use self::ring::{RING_ENTRIES, RING_STRIDE, RING_WORDS};
