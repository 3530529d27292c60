//! The connects that NCCL has started, and that have given it neither a communicator nor an error.
//!
//! Under PXN, NCCL 2.18 to 2.26 poll up to 8 handles for one shared communicator. They keep the
//! first that connects, and never poll the others again. So every connect is tentative, which makes
//! the peer keep the same one, and the others are dropped once their listeners have refused them.
//!
//! # Evidence
//!
//! The tests in `shared_comms`.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex, Weak};

use multirail_core::rdma::Handle;

use super::failure::{Failure, Result};
use crate::lock::lock;
use crate::raw::{Connecting, Context, Sender};

/// A device and a listener's handle. NCCL polls with the same pair until it has a connection.
type Key = (usize, [u8; Handle::LEN]);

#[derive(Default)]
pub(super) struct Connects(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    /// Each connect, with the value that `successes` had when NCCL last polled it.
    pending: BTreeMap<Key, (Connecting, u64)>,
    successes: u64,
    /// Alive while the upkeep thread is calling [`drop_superseded`]. The call goes with its engine.
    upkeep_task: Weak<()>,
}

impl Connects {
    /// Polls the connect with `key`, which `start` makes if it is not under way.
    pub(super) fn poll(
        &self,
        context: &Context,
        key: Key,
        start: impl FnOnce() -> Result<Connecting>,
    ) -> Result<Option<Sender>> {
        let under_way = lock(&self.0).pending.remove(&key);
        let mut connecting = under_way.map_or_else(start, |(connecting, _)| Ok(connecting))?;
        let sender = connecting
            .poll()
            .map_err(|error| Failure::of_connection(error, connecting.peer()))?;
        let mut table = lock(&self.0);
        if sender.is_none() {
            let successes = table.successes;
            table.pending.insert(key, (connecting, successes));
            return Ok(None);
        }
        table.successes += 1;
        if !table.pending.is_empty() && table.upkeep_task.strong_count() == 0 {
            let task = Arc::new(());
            table.upkeep_task = Arc::downgrade(&task);
            drop(table);
            let table = Arc::downgrade(&self.0);
            context.on_upkeep(key.0, move || {
                let _alive = &task;
                table.upgrade().is_some_and(|it| drop_superseded(&it))
            });
        }
        Ok(sender)
    }

    pub(super) fn clear(&self) {
        let pending = mem::take(&mut lock(&self.0).pending);
        drop(pending);
    }
}

/// Drops each connect that has failed, and that NCCL has not polled since another succeeded. Returns
/// whether any such unpolled connects remain, as those may yet fail.
///
/// If NCCL polls a dropped connect after all, it starts anew, and so meets its error again.
fn drop_superseded(table: &Mutex<Table>) -> bool {
    let mut table = lock(table);
    let successes = table.successes;
    let superseded: Vec<_> = (table.pending)
        .extract_if(.., |_, (connecting, seen)| {
            *seen < successes && connecting.has_failed()
        })
        .collect();
    let has_more = table.pending.values().any(|&(_, seen)| seen < successes);
    if !has_more {
        table.upkeep_task = Weak::new();
    }
    drop(table);
    drop(superseded);
    has_more
}
