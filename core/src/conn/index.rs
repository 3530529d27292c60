//! A connection's index, which is unique on its device.

use crate::base::{ConnectionId, Error, MAX_CONNECTIONS, Result};
use crate::idpool::IdPool;
use crate::sync::Arc;

/// Owns the index in a [`ConnectionId`], and gives it back on drop.
pub(crate) struct ConnectionIndex {
    indices: Arc<IdPool>,
    id: ConnectionId,
}

impl ConnectionIndex {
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

impl Drop for ConnectionIndex {
    fn drop(&mut self) {
        let freed = self.indices.free(self.id.index().into());
        debug_assert!(freed.is_ok(), "an index has one owner");
    }
}
