//! Decides which advertisements may be written into the sender's ring. The others go as messages.
//!
//! An entry is written again only once the sender has read it, and its last write is known to have ended.
//! A write that fails may still land, so its entry is never used again.
//!
//! # Evidence
//!
//! The models in `loom-tests/tests/ring.rs`, and the tests in `core/tests/rdma/ring.rs`.
#![cfg_attr(not(loom), allow(unreachable_pub, reason = "the loom models use it"))]

use static_assertions::const_assert;

use crate::wire::RING_ENTRIES;

const_assert!(RING_ENTRIES <= u16::BITS as usize);

/// What a receiver knows of its sender's ring.
#[derive(Debug, Default)]
pub struct RingWindow {
    /// The sender has read every advertisement before this one.
    read_before: u64,
    /// A bit for each entry whose last write may still place bytes.
    unsettled: u16,
}

impl RingWindow {
    /// The entry for receive `number`, if that is free.
    pub fn free_entry(&self, number: u64) -> Option<u8> {
        let entry = (number % RING_ENTRIES as u64) as u8;
        let is_read = number.saturating_sub(self.read_before) < RING_ENTRIES as u64;
        (is_read && self.unsettled >> entry & 1 == 0).then_some(entry)
    }

    /// A rail has taken a write to `entry`.
    pub fn on_write_posted(&mut self, entry: u8) {
        self.unsettled |= 1 << entry;
    }

    /// That write has succeeded.
    pub fn on_write_done(&mut self, entry: u8) {
        self.unsettled &= !(1 << entry);
    }

    /// The sender has shown that it has read the advertisements before `number`.
    pub fn note_read_before(&mut self, number: u64) {
        self.read_before = self.read_before.max(number);
    }
}
