//! The tag of a message: `serial:40 | number:8`.
//!
//! It holds the message's number, so the rail need keep no order. It holds the receiver's serial
//! number too, so a message for a closed connection meets no receive of its successor.
//!
//! The simulated network panics if a tag is in use twice: see the test `random_tagged_traffic_arrives_intact`.

use crate::base::{ConnectionId, MAX_RECEIVES};
use crate::rail::TAG_BITS;

/// The most messages that may be sent ahead of their receives, so that no tag is in use twice.
pub(super) const UNEXPECTED_MAX: usize = (1 << u8::BITS) - MAX_RECEIVES;

pub(super) fn tag(receiver: ConnectionId, number: u64) -> u64 {
    (receiver.serial() << u8::BITS | u64::from(number as u8)) % (1 << TAG_BITS)
}
