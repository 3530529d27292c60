//! The copy of an engine's figures that other threads read.

use arrayvec::ArrayVec;

use super::journal::{ConnectionName, Ring};
use super::metrics::{Counts, RailCounts};
use crate::base::{HostName, RailSet};
use crate::rail::MAX_RAILS;

/// The most connections of a journal whose peers are named.
const HOSTS_MAX: usize = 64;

#[derive(Clone, Copy, Default)]
pub(crate) struct ConnectionCounts {
    pub(crate) open: u64,
    pub(crate) stalled: u64,
}

/// An engine's figures at its last tick.
#[derive(Default)]
pub(crate) struct Snapshot {
    pub(crate) counts: Counts,
    pub(crate) rails: [RailCounts; MAX_RAILS],
    pub(crate) without_rma_target: RailSet,
    pub(crate) connections: ConnectionCounts,
    pub(crate) ring: Ring,
    pub(crate) hosts: ArrayVec<(ConnectionName, HostName), HOSTS_MAX>,
}

impl Snapshot {
    /// Copies `ring`, and names the peers of its newest connections.
    pub(super) fn copy_ring(
        &mut self,
        ring: &Ring,
        host_of: impl Fn(ConnectionName) -> Option<HostName>,
    ) {
        if !self.ring.copy_from(ring) {
            return;
        }
        self.hosts.clear();
        for name in ring.iter().rev().map(|record| record.connection) {
            if !self.hosts.iter().any(|&(known, _)| known == name)
                && let Some(host) = host_of(name)
                && self.hosts.try_push((name, host)).is_err()
            {
                break;
            }
        }
    }
}
