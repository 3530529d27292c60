//! Contexts and listeners by id. NCCL may still name one that has ended, so no id is given out twice.

use std::collections::BTreeMap;

use super::failure::{Failure, Result};

/// NCCL holds an id in place of a pointer. Each table starts at another odd number below this step,
/// so that no id passes for one of another table, or for an object's pointer.
const ID_STEP: usize = 8;

pub(super) struct IdTable<T> {
    /// Drop what is removed only after unlocking the table, since that may close an engine.
    pub(super) live: BTreeMap<usize, T>,
    next_id: usize,
    /// What to call an entry in an error.
    name: &'static str,
}

impl<T> IdTable<T> {
    pub(super) const fn contexts() -> Self {
        Self::new("the context", 1)
    }

    pub(super) const fn listeners() -> Self {
        Self::new("the listener", 3)
    }

    pub(super) const fn rma_instances() -> Self {
        Self::new("the context", 5)
    }

    pub(super) const fn rma_listeners() -> Self {
        Self::new("the listener", 7)
    }

    const fn new(name: &'static str, first_id: usize) -> Self {
        Self {
            live: BTreeMap::new(),
            next_id: first_id,
            name,
        }
    }

    /// Keeps `value`, and returns its id.
    pub(super) fn insert(&mut self, value: T) -> usize {
        let id = self.next_id;
        self.next_id += ID_STEP;
        self.live.insert(id, value);
        id
    }

    /// The entry with `id`, or `None` if it has ended. An id that was never given out is an error.
    pub(super) fn get(&mut self, id: usize) -> Result<Option<&mut T>> {
        if id == 0 {
            return Err(Failure::null(self.name));
        }
        if id >= self.next_id || id % ID_STEP != self.next_id % ID_STEP {
            return Err(Failure::foreign(self.name));
        }
        Ok(self.live.get_mut(&id))
    }

    /// As [`get`](Self::get), and takes the entry out.
    pub(super) fn remove(&mut self, id: usize) -> Result<Option<T>> {
        self.get(id)?;
        Ok(self.live.remove(&id))
    }
}
