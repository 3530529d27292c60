//! What this process's endpoints on one NIC share, whichever domains they are in.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError};
use std::thread;
use std::time::Duration;

use crate::lock;
use crate::nic::Description;
use crate::retired::Retired;

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    pub(crate) retired: Retired,
    /// Before libfabric 2.5, closing an EFA endpoint frees its queue pair number and only then clears
    /// its entry in a table, which may by then be that of a new one. So opening excludes closing.
    queue_pairs: RwLock<()>,
}

impl Ledger {
    pub(crate) fn of(nic: &Description) -> &'static Self {
        static LEDGERS: Mutex<BTreeMap<(String, String), &Ledger>> = Mutex::new(BTreeMap::new());
        lock(&LEDGERS)
            .entry((nic.provider.clone(), nic.domain.clone()))
            .or_insert_with(|| Box::leak(Box::default()))
    }

    /// It polls, as a queued writer would make every close wait behind the slowest one.
    pub(crate) fn opening(&self) -> RwLockWriteGuard<'_, ()> {
        loop {
            match self.queue_pairs.try_write() {
                Ok(guard) => return guard,
                Err(TryLockError::Poisoned(poisoned)) => return poisoned.into_inner(),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_micros(50)),
            }
        }
    }

    /// Shared, as a close on the `efa` fabric waits for its sends.
    pub(crate) fn closing(&self) -> RwLockReadGuard<'_, ()> {
        (self.queue_pairs.read()).unwrap_or_else(PoisonError::into_inner)
    }
}
