//! What this process's endpoints on one NIC share, whichever domains they are in.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError};
use std::thread;
use std::time::Duration;

use crate::lock;
use crate::nic::Description;
use crate::quota::Quota;
use crate::retired::Retired;

#[derive(Debug)]
pub(crate) struct Ledger {
    pub(crate) retired: Retired,
    /// Set on EFA. Other providers state a count that is only advice.
    pub(crate) quota: Option<Quota>,
    /// Before libfabric 2.5, closing an EFA endpoint frees its queue pair number and only then clears
    /// its entry in a table, which may by then be that of a new one. So opening excludes closing.
    queue_pairs: RwLock<()>,
}

impl Ledger {
    /// That of `nic`, which says that it has that many `endpoints`.
    pub(crate) fn of(nic: &Description, endpoints: usize) -> &'static Self {
        static LEDGERS: Mutex<BTreeMap<(String, String), &Ledger>> = Mutex::new(BTreeMap::new());
        lock(&LEDGERS)
            .entry((nic.provider.clone(), nic.domain.clone()))
            .or_insert_with(|| {
                Box::leak(Box::new(Self {
                    retired: Retired::default(),
                    quota: nic.is_efa().then(|| Quota::new(endpoints)),
                    queue_pairs: RwLock::new(()),
                }))
            })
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
