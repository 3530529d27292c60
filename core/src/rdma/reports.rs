//! Reads an engine's figures, without getting in the way of its data calls.

use alloc::string::ToString;
use alloc::vec::Vec;

use arrayvec::ArrayVec;

use super::engine::Engine;
use crate::base::HostName;
use crate::platform::Platform;
use crate::rail::MAX_RAILS;
use crate::stats::{Journal, Metrics, RECORDS, RailMetrics, Snapshot};
use crate::sync::Ordering;
use crate::sync::try_lock::Guard;

/// The peers for which one rail is out of use.
#[derive(Default)]
struct Down {
    count: u64,
    hosts: ArrayVec<HostName, { Metrics::HOSTS_MAX }>,
}

impl<P: Platform> Engine<P> {
    /// What it has counted until about 50 ms ago, or until it closed.
    pub fn metrics(&self) -> Metrics {
        let Snapshot {
            mut counts,
            rails,
            without_rma_target,
            loopbacks_down,
            connections,
            ..
        } = *self.snapshot();
        let control = &self.0.control;
        counts.dropped = self.dropped() as u64;
        counts.cache_hits = control.cache_hits.load(Ordering::Relaxed);
        counts.cache_misses = control.cache_misses.load(Ordering::Relaxed);

        let (mut peers, mut down) = (0, <[Down; MAX_RAILS]>::default());
        control.routes.for_each_peer(|peer| {
            peers += 1;
            for rail in (peer.disabled() | without_rma_target).iter() {
                down[rail].count += 1;
                if !down[rail].hosts.contains(&peer.host()) {
                    _ = down[rail].hosts.try_push(peer.host());
                }
            }
        });
        let rail = |(rail, (counts, down)): (_, (_, Down))| RailMetrics {
            counts,
            peers_down: down.count,
            loopbacks_down: (loopbacks_down | without_rma_target).contains(rail).into(),
            hosts_down: down.hosts.iter().map(ToString::to_string).collect(),
        };
        let rails = rails.into_iter().zip(down).take(self.rails());
        let metrics = Metrics {
            counts,
            connections: connections.open,
            stalled: connections.stalled,
            peers,
            rails: rails.enumerate().map(rail).collect(),
        };
        match self.is_closed() {
            true => metrics.totals(),
            false => metrics,
        }
    }

    /// Its last 512 steps, as of the same time.
    pub fn journal(&self) -> Journal {
        let mut records = Vec::with_capacity(RECORDS);
        let hosts = {
            let snapshot = self.snapshot();
            records.extend(snapshot.ring.iter());
            snapshot.hosts.clone()
        };
        let hosts = hosts.iter().map(|(name, host)| (*name, host.to_string()));
        Journal {
            records,
            hosts: hosts.collect(),
        }
    }

    fn snapshot(&self) -> Guard<'_, Snapshot> {
        self.0.wait_for(|| self.0.mailbox.snapshot.try_lock())
    }
}
