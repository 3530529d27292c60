//! The communicators and memory handles that one session has given to NCCL.

use std::mem;

use arrayvec::ArrayVec;
use slab::Slab;
use spin::mutex::SpinMutex;
use spin::relax::Yield;

use crate::pointers::{Owned, Spare};

const SPARES_MAX: usize = 16;

/// No object is made or dropped under its lock, which costs a cache hit half as much as a `Mutex`.
#[derive(Default)]
pub(crate) struct Objects(SpinMutex<Table, Yield>);

#[derive(Default)]
struct Table {
    all: Slab<Owned>,
    /// How many of them are communicators.
    comms: usize,
    /// Those that are closed memory handles, kept so that the next `regMr` need not allocate.
    spares: ArrayVec<Spare, SPARES_MAX>,
}

/// Objects that have been given up. Dropping them may be an abort, and may end their session.
#[must_use]
pub(crate) struct Released {
    _object: Option<Owned>,
    _spares: Slab<Owned>,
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

    /// Gives up the object with `key`. Each holds its session, so the spares go with the last in use.
    pub(crate) fn release(&self, key: usize) -> Released {
        let mut table = self.0.lock();
        let object = table.all.try_remove(key);
        table.comms -= usize::from(object.as_ref().is_some_and(|it| it.is_comm));
        let spares = match table.in_use() {
            0 => mem::take(&mut *table).all,
            _ => Slab::new(),
        };
        Released {
            _object: object,
            _spares: spares,
        }
    }

    /// Keeps a closed memory handle for reuse, and returns whether it did.
    #[inline]
    pub(crate) fn keep_spare(&self, spare: Spare) -> bool {
        let mut table = self.0.lock();
        table.in_use() > 1 && table.spares.try_push(spare).is_ok()
    }

    #[inline]
    pub(crate) fn take_spare(&self) -> Option<Spare> {
        self.0.lock().spares.pop()
    }

    /// Drops the spares, which may be all that keeps an engine that has closed.
    pub(crate) fn release_spares(&self) {
        let mut table = self.0.lock();
        let Table { all, spares, .. } = &mut *table;
        let released: ArrayVec<_, SPARES_MAX> =
            (spares.drain(..).map(|spare| all.remove(spare.key()))).collect();
        drop(table);
        drop(released);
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
    fn in_use(&self) -> usize {
        self.all.len() - self.spares.len()
    }
}
