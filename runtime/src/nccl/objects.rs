//! The communicators and memory handles that one session has given to NCCL.
//!
//! NCCL leaves some open after an abort, so the session owns them all. Each in turn holds its
//! session, which therefore ends only once this table is empty.
//!
//! One closed memory handle is kept as a spare for the next `regMr`. Allocating and freeing a handle
//! would nearly double the cost of a hit in the registration cache.
//!
//! # Evidence
//!
//! | Invariant | Tests |
//! | --- | --- |
//! | An object is dropped once, by its close or by `finalize`, and before its engine. | `finalize_reclaims_what_was_never_closed`, `connections_made_and_closed_leave_nothing_behind` |
//! | The spare keeps alive neither its session nor an engine that was replaced. | `a_thread_that_has_ended_leaves_nothing_once_its_objects_are_closed`, `no_closed_memory_handle_keeps_an_engine_that_was_replaced` |

use std::mem;

use slab::Slab;
use spin::mutex::SpinMutex;
use spin::relax::Yield;

/// A session's objects. Nothing is dropped under the lock. It is a spin lock because `regMr` takes
/// it, and a `Mutex` costs twice as much.
#[derive(Default)]
pub struct Objects(SpinMutex<Table, Yield>);

/// What an object is to NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    /// A send or receive communicator, or a collComm.
    Comm,
    /// A memory handle.
    Memory,
    /// A set of contexts for one-sided operations.
    Contexts,
}

/// A closed memory handle that is still in the table.
pub struct Spare {
    /// Its key in the table.
    pub key: usize,
    /// The address by which NCCL knew it.
    pub address: usize,
}

#[derive(Default)]
struct Table {
    all: Slab<(ObjectKind, Box<dyn Send>)>,
    /// How many of the objects are communicators.
    comms: usize,
    spare: Option<Spare>,
}

impl Objects {
    /// Keeps `object`, and returns its key.
    pub fn insert(&self, kind: ObjectKind, object: Box<dyn Send>) -> usize {
        let mut table = self.0.lock();
        table.comms += usize::from(kind == ObjectKind::Comm);
        table.all.insert((kind, object))
    }

    /// Takes out the object with `key`, and the spare too if no other object is open.
    ///
    /// The caller drops the result, because that may free the session, and so this table.
    #[must_use]
    pub fn remove(&self, key: usize) -> impl Sized + use<> {
        let mut table = self.0.lock();
        let object = table.all.try_remove(key);
        table.comms -= usize::from(matches!(object, Some((ObjectKind::Comm, _))));
        let spare = if table.all.len() == 1 {
            table.remove_spare()
        } else {
            None
        };
        (object, spare)
    }

    /// Keeps a closed memory handle as the spare, and returns whether it did. The session's last
    /// object is not kept, as nothing would then end the session.
    #[inline]
    pub fn keep_spare(&self, spare: Spare) -> bool {
        let mut table = self.0.lock();
        let has_room = table.spare.is_none() && table.all.len() > 1;
        if has_room {
            table.spare = Some(spare);
        }
        has_room
    }

    /// Gives the spare to the caller to fill. It stays in the table, as an open memory handle.
    #[inline]
    pub fn take_spare(&self) -> Option<Spare> {
        self.0.lock().spare.take()
    }

    pub(super) fn has_comms(&self) -> bool {
        self.0.lock().comms > 0
    }

    pub(super) fn drop_spare(&self) {
        let spare = self.0.lock().remove_spare();
        drop(spare);
    }

    /// Drops the memory handles, unless a communicator is open. After an abort, NCCL never
    /// deregisters user buffers.
    pub(super) fn drop_unusable_memory(&self) {
        let mut table = self.0.lock();
        let handles = (table.comms == 0).then(|| mem::take(&mut *table));
        drop(table);
        drop(handles);
    }

    pub(super) fn drop_all(&self) {
        let table = mem::take(&mut *self.0.lock());
        drop(table);
    }
}

impl Table {
    fn remove_spare(&mut self) -> Option<Box<dyn Send>> {
        self.spare.take().map(|spare| self.all.remove(spare.key).1)
    }
}
