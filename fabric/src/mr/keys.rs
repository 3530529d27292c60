//! Memory keys, for providers that leave them to us.
//!
//! # Evidence
//!
//! `keys::tests`, and `memory::on_tcp_a_write_needs_a_live_key_the_right_and_room`.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use libfabric_sys::bindgen as sys;
use multirail_core::idpool::IdPool;

use crate::error::{RailError, Result};

/// As many registrations as an EFA device allows.
const MAX_ID_BITS: u32 = 18;
/// A key of all ones would be `FI_KEY_NOTAVAIL`.
const MAX_KEY_BITS: u32 = 63;

/// Makes keys from an id, unique among live keys, and a generation in whatever bits are left.
///
/// The generation keeps a late write from matching a later registration. It starts at random, so
/// that a write which strays to another domain or process does not match there either.
#[derive(Debug)]
pub(super) struct Keys {
    ids: IdPool,
    id_bits: u32,
    key_mask: u64,
    generation: AtomicU64,
}

impl Keys {
    pub(super) fn new(key_bytes: usize) -> Arc<Self> {
        let key_bits = (key_bytes.clamp(1, 8) as u32 * 8).min(MAX_KEY_BITS);
        let id_bits = key_bits.min(MAX_ID_BITS);
        Arc::new(Self {
            ids: IdPool::new(1 << id_bits),
            id_bits,
            key_mask: (1 << key_bits) - 1,
            generation: AtomicU64::new(RandomState::new().hash_one(())),
        })
    }

    pub(super) fn take(self: &Arc<Self>) -> Result<Key> {
        let reason = "every memory key is in use";
        let exhausted = RailError::new("register", sys::FI_ENOKEY as i32, reason);
        let id = self.ids.take().map_err(|_| exhausted)?;
        // Relaxed: it only has to differ each time.
        let generation = self.generation.fetch_add(1, Ordering::Relaxed);
        Ok(Key {
            value: (generation << self.id_bits | u64::from(id)) & self.key_mask,
            id,
            keys: Arc::clone(self),
        })
    }
}

/// A key that is in use until this is dropped.
#[derive(Debug)]
pub(super) struct Key {
    pub(super) value: u64,
    id: u32,
    keys: Arc<Keys>,
}

impl Drop for Key {
    fn drop(&mut self) {
        let freed = self.keys.ids.free(self.id);
        debug_assert!(freed.is_ok(), "a key owns its id");
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn narrow_keys_run_out_and_come_back() {
        let keys = Keys::new(1);
        let mut taken: Vec<_> = (0..256).map(|_| keys.take().unwrap()).collect();
        let values: HashSet<_> = taken.iter().map(|key| key.value).collect();
        assert_eq!(values, (0..256).collect());
        assert_eq!(keys.take().unwrap_err().code, sys::FI_ENOKEY as i32);

        let freed = taken.swap_remove(7).value;
        assert_eq!(keys.take().unwrap().value, freed);
    }

    #[test]
    fn wide_keys_fit_and_do_not_repeat_soon() {
        for (key_bytes, largest) in [(4, u32::MAX.into()), (8, u64::MAX - 1)] {
            let keys = Keys::new(key_bytes);
            let values: HashSet<_> = (0..10_000).map(|_| keys.take().unwrap().value).collect();
            assert_eq!(values.len(), 10_000);
            assert!(values.iter().all(|&value| value <= largest));
        }
    }
}
