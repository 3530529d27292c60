//! The communicators and memory handles that one session has given to NCCL.

use std::mem;

use slab::Slab;
use spin::mutex::SpinMutex;
use spin::relax::Yield;

use crate::pointers::{Owned, Spare};

/// No object is made or dropped under its lock, which costs a cache hit half as much as a `Mutex`.
#[derive(Default)]
pub(crate) struct Objects(SpinMutex<Table, Yield>);

#[derive(Default)]
struct Table {
    all: Slab<Owned>,
    /// How many of them are communicators.
    comms: usize,
    /// One that is a closed memory handle, kept so that the next `regMr` need not allocate.
    spare: Option<Spare>,
}

/// Objects that have been given up. Dropping them may be an abort, and may end their session.
#[must_use]
pub(crate) struct Released {
    _object: Option<Owned>,
    _spare: Option<Owned>,
}

impl Objects {
    /// Keeps the object that `make` builds around the key that it is given.
    pub(crate) fn keep(&self, make: impl FnOnce(usize) -> Owned) {
        let mut table = self.0.lock();
        let object = make(table.all.vacant_key());
        table.comms += usize::from(object.is_comm);
        table.all.insert(object);
    }

    pub(crate) fn has_comms(&self) -> bool {
        self.0.lock().comms > 0
    }

    /// Gives up the object with `key`. Each holds its session, so the spare goes with the last in use.
    pub(crate) fn release(&self, key: usize) -> Released {
        let mut table = self.0.lock();
        let object = table.all.try_remove(key);
        table.comms -= usize::from(object.as_ref().is_some_and(|it| it.is_comm));
        let spare = match table.all.len() {
            1 => table.remove_spare(),
            _ => None,
        };
        Released {
            _object: object,
            _spare: spare,
        }
    }

    /// Keeps a closed memory handle for reuse, and returns whether it did.
    #[inline]
    pub(crate) fn keep_spare(&self, spare: Spare) -> bool {
        let mut table = self.0.lock();
        let has_room = table.spare.is_none() && table.all.len() > 1;
        if has_room {
            table.spare = Some(spare);
        }
        has_room
    }

    #[inline]
    pub(crate) fn take_spare(&self) -> Option<Spare> {
        self.0.lock().spare.take()
    }

    /// Drops the spare, which may be all that keeps an engine that has closed.
    pub(crate) fn release_spare(&self) {
        let spare = self.0.lock().remove_spare();
        drop(spare);
    }

    /// Drops the memory handles, unless a communicator is open. An abort leaves those of user buffers.
    pub(crate) fn release_orphans(&self) {
        let mut table = self.0.lock();
        let orphans = (table.comms == 0).then(|| mem::take(&mut *table));
        drop(table);
        drop(orphans);
    }

    /// Drops every object. Each holds its session, which could not end otherwise.
    pub(crate) fn release_all(&self) {
        let table = mem::take(&mut *self.0.lock());
        drop(table);
    }
}

impl Table {
    fn remove_spare(&mut self) -> Option<Owned> {
        self.spare.take().map(|spare| self.all.remove(spare.key()))
    }
}
