//! A table of shared values, from which a sweep removes those that nothing else refers to.

use core::hash::Hash;

use hashbrown::HashTable;
use siphasher::sip128::{Hasher128, SipHasher13};

use crate::base::{Result, heap};
use crate::sync::{FallibleArc, Mutex};

/// How many buckets each insertion sweeps. That bounds the unused values, however rare upkeep is.
const BUCKETS_PER_INSERT: usize = 4;

struct Buckets<T> {
    /// Each value with the keyed hash of its key, which stands for the key.
    values: HashTable<(u128, FallibleArc<T>)>,
    next_to_sweep: usize,
}

/// No value is made or dropped under its spin lock, since either may block.
pub(super) struct SweptTable<T> {
    buckets: Mutex<Buckets<T>>,
    hash_key: u64,
}

impl<T> SweptTable<T> {
    pub(super) fn new(hash_key: u64) -> Self {
        let buckets = Mutex::new(Buckets {
            values: HashTable::new(),
            next_to_sweep: 0,
        });
        Self { buckets, hash_key }
    }

    /// The value for `key`, or else a new one. Threads that race may each make their own.
    pub(super) fn get_or_insert(
        &self,
        key: &impl Hash,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<FallibleArc<T>> {
        let mut hasher = SipHasher13::new_with_keys(self.hash_key, 0);
        key.hash(&mut hasher);
        let hash = hasher.finish128().as_u128();
        if let Some((_, value)) = self
            .buckets
            .lock()
            .values
            .find(hash as u64, |it| it.0 == hash)
        {
            return Ok(value.clone());
        }
        self.sweep(BUCKETS_PER_INSERT, BUCKETS_PER_INSERT);
        let value = heap::share(make()?)?;
        let values = &mut self.buckets.lock().values;
        values
            .try_reserve(1, |it| it.0 as u64)
            .map_err(heap::exhausted)?;
        values.insert_unique(hash as u64, (hash, value.clone()), |it| it.0 as u64);
        Ok(value)
    }

    pub(super) fn len(&self) -> usize {
        self.buckets.lock().values.len()
    }

    pub(super) fn buckets(&self) -> usize {
        self.buckets.lock().values.num_buckets()
    }

    /// Shows each value that is in use to `look`, which runs under the lock.
    pub(super) fn for_each_used(&self, look: impl FnMut(&T)) {
        let buckets = self.buckets.lock();
        let values = buckets.values.iter().map(|(_, value)| value);
        values
            .filter(|it| is_used(it))
            .map(|it| &**it)
            .for_each(look);
    }

    /// Drops the unused values in the next `buckets`. It stops early at the `used_max`-th that is in use.
    pub(super) fn sweep(&self, buckets: usize, mut used_max: usize) {
        let mut buckets = buckets.min(self.buckets());
        while let Some(unused) = self.take_unused(&mut buckets, &mut used_max) {
            drop(unused);
        }
    }

    fn take_unused(
        &self,
        buckets_left: &mut usize,
        used_left: &mut usize,
    ) -> Option<FallibleArc<T>> {
        let Buckets {
            values,
            next_to_sweep,
        } = &mut *self.buckets.lock();
        while *buckets_left > 0 && *used_left > 0 {
            *buckets_left -= 1;
            *next_to_sweep = (*next_to_sweep + 1) % values.num_buckets();
            match values.get_bucket_entry(*next_to_sweep) {
                Ok(entry) if is_used(&entry.get().1) => *used_left -= 1,
                Ok(entry) => return Some(entry.remove().0.1),
                Err(_) => {}
            }
        }
        None
    }
}

fn is_used<T>(value: &FallibleArc<T>) -> bool {
    FallibleArc::strong_count(value) > 1
}
