//! Reads an engine's figures, without getting in the way of its data calls.

use alloc::string::ToString;
use alloc::vec::Vec;

use arrayvec::ArrayVec;

use super::driver::Bulletin;
use super::journal::RECORDS;
use super::{Engine, HostName, Journal, Metrics, Protocol, RailMetrics, bits};
use crate::platform::Platform;
use crate::rail::MAX_RAILS;
use crate::sync::Ordering;
use crate::try_lock::Guard;

/// The peers for which one rail is out of use.
#[derive(Default)]
struct Down {
    count: u64,
    hosts: ArrayVec<HostName, { Metrics::HOSTS_MAX }>,
}

impl<P: Platform> Engine<P> {
    /// What it has counted until about 50 ms ago, or until it closed.
    pub fn metrics(&self) -> Metrics {
        let Bulletin {
            mut counts,
            rails,
            sealed,
            heads,
            ..
        } = *self.bulletin();
        let service = &self.0.service;
        counts.dropped = self.dropped() as u64;
        counts.cache_hits = service.cache_hits.load(Ordering::Relaxed);
        counts.cache_misses = service.cache_misses.load(Ordering::Relaxed);

        let (mut peers, mut down) = (0, <[Down; MAX_RAILS]>::default());
        let sealed = if self.protocol() == Protocol::Rdma {
            sealed
        } else {
            0
        };
        service.router.neighbours.for_each(|neighbour| {
            peers += 1;
            for rail in bits(neighbour.shunned() | sealed) {
                down[rail].count += 1;
                if !down[rail].hosts.contains(&neighbour.host) {
                    _ = down[rail].hosts.try_push(neighbour.host);
                }
            }
        });
        let rail = |(counts, down): (_, Down)| RailMetrics {
            counts,
            peers_down: down.count,
            hosts_down: down.hosts.iter().map(ToString::to_string).collect(),
        };
        let rails = rails.into_iter().zip(down).take(self.rails());
        let metrics = Metrics {
            counts,
            connections: heads.open,
            stalled: heads.stalled,
            peers,
            rails: rails.map(rail).collect(),
        };
        if self.is_closed() {
            metrics.totals()
        } else {
            metrics
        }
    }

    /// Its last 512 steps, as of the same time.
    pub fn journal(&self) -> Journal {
        let mut records = Vec::with_capacity(RECORDS);
        let hosts = {
            let bulletin = self.bulletin();
            records.extend(bulletin.ring.iter());
            bulletin.hosts.clone()
        };
        let hosts = hosts.iter().map(|(name, host)| (*name, host.to_string()));
        Journal {
            records,
            hosts: hosts.collect(),
        }
    }

    fn bulletin(&self) -> Guard<'_, Bulletin> {
        loop {
            match self.0.mailbox.bulletin.try_lock() {
                Some(bulletin) => return bulletin,
                None => self.device().platform.pause(),
            }
        }
    }
}
