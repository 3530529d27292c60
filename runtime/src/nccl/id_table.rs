//! Contexts and listeners by id. NCCL may still name one that has ended, so no id is given out twice.

use std::collections::BTreeMap;

use super::failure::{Failure, Result};

pub(super) struct IdTable<T> {
    /// Drop what is removed only after unlocking the table, since that may close an engine.
    pub(super) live: BTreeMap<usize, T>,
    next_id: usize,
    /// What to call an entry in an error.
    name: &'static str,
}

impl<T> IdTable<T> {
    pub(super) const fn new(name: &'static str) -> Self {
        Self {
            live: BTreeMap::new(),
            next_id: 0,
            name,
        }
    }

    /// Keeps `value`, and returns its id.
    pub(super) fn insert(&mut self, value: T) -> usize {
        let id = self.next_id;
        self.next_id += 1;
        self.live.insert(id, value);
        id
    }

    /// The entry with `id`, or `None` if it has ended. An id that was never given out is an error.
    pub(super) fn get(&mut self, id: usize) -> Result<Option<&mut T>> {
        if id >= self.next_id {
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
