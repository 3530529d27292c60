//! All that one session has given to NCCL, which never closes half-made connections.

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
        let place = table.all.vacant_entry();
        let object = make(place.key());
        place.insert(object);
    }

    /// Gives up the object with `key`. Each holds its session, so the spares go with the last in use.
    pub(crate) fn release(&self, key: usize) -> Released {
        let mut table = self.0.lock();
        let object = table.all.try_remove(key);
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
        let Table { all, spares } = &mut *table;
        let released: ArrayVec<_, SPARES_MAX> =
            (spares.drain(..).map(|spare| all.remove(spare.key()))).collect();
        drop(table);
        drop(released);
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
