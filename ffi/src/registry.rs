//! Objects that NCCL may still name after we have ended them, so that a pointer could dangle.
//!
//! NCCL gets a number in the guise of a pointer instead, and no number is given out twice.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Mutex, MutexGuard};

use crate::fault::{Cause, Result};
use crate::lock;

/// The low bits of a number. Each is odd, so that no number passes for an object's pointer.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Context = 1,
    Listener = 3,
}

const KIND_BITS: u32 = 2;

pub(crate) struct Registry<T> {
    kind: Kind,
    table: Mutex<Table<T>>,
}

pub(crate) struct Table<T> {
    /// Nothing is dropped under the lock, as that may close an engine.
    pub(crate) live: BTreeMap<usize, T>,
    given: usize,
}

impl<T> Registry<T> {
    pub(crate) const fn new(kind: Kind) -> Self {
        let table = Mutex::new(Table {
            live: BTreeMap::new(),
            given: 0,
        });
        Self { kind, table }
    }

    /// Keeps `value`, and returns what NCCL will name it by.
    pub(crate) fn insert(&self, value: T) -> *mut c_void {
        let mut table = self.lock();
        let key = table.given;
        table.given += 1;
        table.live.insert(key, value);
        ptr::without_provenance_mut(key << KIND_BITS | self.kind as usize)
    }

    /// The table, and the key that `pointer` has or once had there.
    pub(crate) fn find(&self, pointer: *mut c_void) -> Result<(MutexGuard<'_, Table<T>>, usize)> {
        let name = match self.kind {
            Kind::Context => "the context",
            Kind::Listener => "the listener",
        };
        if pointer.is_null() {
            return Err(Cause::Null(name).into());
        }
        let (table, key) = (self.lock(), pointer.addr() >> KIND_BITS);
        if pointer.addr() % (1 << KIND_BITS) != self.kind as usize || key >= table.given {
            return Err(Cause::Foreign(name).into());
        }
        Ok((table, key))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Table<T>> {
        lock(&self.table)
    }
}
