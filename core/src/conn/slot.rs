//! A connection's index, which is unique on its device.

use crate::base::{ConnectionId, Error, MAX_CONNECTIONS, Result};
use crate::idpool::IdPool;
use crate::sync::Arc;

/// Owns the index in a [`ConnectionId`], and gives it back on drop.
pub(crate) struct ConnectionSlot {
    indices: Arc<IdPool>,
    id: ConnectionId,
}

impl ConnectionSlot {
    pub(crate) fn take(indices: &Arc<IdPool>, serial: u64) -> Result<Self> {
        let index = indices
            .take()
            .map_err(|_| Error::TooManyConnections(MAX_CONNECTIONS))?;
        Ok(Self {
            indices: Arc::clone(indices),
            id: ConnectionId::new(index as u16, serial),
        })
    }

    pub(super) fn id(&self) -> ConnectionId {
        self.id
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        let freed = self.indices.free(self.id.index().into());
        debug_assert!(freed.is_ok(), "a slot is its index's only owner");
    }
}
