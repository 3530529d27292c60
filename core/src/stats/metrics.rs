//! What an engine counts.

use alloc::string::String;
use alloc::vec::Vec;
use core::ops::AddAssign;
use core::time::Duration;

/// Adds up the `counters` and the `parts` of a type. It saturates, since tools add up figures that any user wrote.
macro_rules! sum {
    ($type:ty, counters: [$($counter:ident),*], parts: [$($part:ident),*]) => {
        impl AddAssign for $type {
            fn add_assign(&mut self, Self { $($counter,)* $($part,)* }: Self) {
                $(self.$counter = self.$counter.saturating_add($counter);)*
                $(self.$part += $part;)*
            }
        }
    };
}

sum!(Tally, counters: [messages, bytes], parts: []);
sum!(RailCounts, counters: [errors, retries, failovers], parts: [sent, received]);
sum!(
    Counts,
    counters: [sends, receives, one_sided, signals, failures, stalls, dropped, cache_hits, cache_misses],
    parts: [send_latencies, receive_latencies]
);

/// Messages, or stripes of them, and their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Tally {
    /// How many. A striped message counts once on each of its rails.
    pub messages: u64,
    /// The user's bytes in them.
    pub bytes: u64,
}

impl Tally {
    pub(crate) fn count(&mut self, bytes: u32) {
        self.messages += 1;
        self.bytes += u64::from(bytes);
    }

    /// Adds what a peer has reported. Its word can never take a count near overflow.
    pub(crate) fn add_reported(&mut self, messages: u32, bytes: u64) {
        const MAX: u64 = u64::MAX / 2;
        self.messages = (self.messages + u64::from(messages)).min(MAX);
        self.bytes = self.bytes.saturating_add(bytes).min(MAX);
    }
}

/// How long a sample of requests took, from their posting until they were done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Latencies {
    /// Bucket `n` is for up to 2^n microseconds. The last has no limit.
    counts: [u64; 26],
    sum_ns: u64,
}

impl Latencies {
    pub(crate) fn add(&mut self, time: Duration) {
        let nanos = time.as_nanos() as u64;
        let bucket = nanos.div_ceil(1000).next_power_of_two().ilog2() as usize;
        self.counts[bucket.min(self.counts.len() - 1)] += 1;
        self.sum_ns += nanos;
    }

    /// Each bucket's upper limit, which the last lacks, and how many samples are in it alone.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> {
        let limits = (0..self.counts.len() - 1).map(|n| Some(Duration::from_micros(1 << n)));
        limits.chain([None]).zip(self.counts)
    }

    /// The sum of the samples.
    pub fn sum(&self) -> Duration {
        Duration::from_nanos(self.sum_ns)
    }
}

impl AddAssign for Latencies {
    fn add_assign(&mut self, other: Self) {
        for (count, more) in self.counts.iter_mut().zip(other.counts) {
            *count = count.saturating_add(more);
        }
        self.sum_ns = self.sum_ns.saturating_add(other.sum_ns);
    }
}

/// What has happened on one rail.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default))]
#[non_exhaustive]
pub struct RailCounts {
    /// Data that has been acknowledged.
    pub sent: Tally,
    /// Data that has arrived.
    pub received: Tally,
    /// Operations that the rail has failed, apart from probes.
    pub errors: u64,
    /// Operations that were given up here, to be done again.
    pub retries: u64,
    /// How often it has been taken out of use for some peer.
    pub failovers: u64,
}

/// What has happened on all rails together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default))]
#[non_exhaustive]
pub struct Counts {
    /// Sends, writes and reads that are done.
    pub sends: u64,
    /// Receives that are done. One of several buffers counts once.
    pub receives: u64,
    /// Those of the `sends` that were one-sided. A list counts once.
    pub one_sided: u64,
    /// Peers' signals and notifications that have been applied here.
    pub signals: u64,
    /// Of one send in 251, and of the first in each 50 ms.
    pub send_latencies: Latencies,
    /// Of receives, sampled in the same way.
    pub receive_latencies: Latencies,
    /// Connections that have failed or been aborted.
    pub failures: u64,
    /// [Stalls](crate::rdma::Stall), of each connection.
    pub stalls: u64,
    /// As [`Engine::dropped`](crate::rdma::Engine::dropped).
    pub dropped: u64,
    /// Registrations that were found in the cache.
    pub cache_hits: u64,
    /// Registrations that were not.
    pub cache_misses: u64,
}

/// One rail's counts and state.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default))]
#[non_exhaustive]
pub struct RailMetrics {
    /// These only grow.
    pub counts: RailCounts,
    /// For how many peers it is out of use just now.
    pub peers_down: u64,
    /// The hosts of the first few of them, escaped.
    pub hosts_down: Vec<String>,
    /// For how many engines its NIC does not reach itself, or cannot open an endpoint.
    pub loopbacks_down: u64,
}

/// An engine's counts and state, or the sum of several engines'.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default))]
#[non_exhaustive]
pub struct Metrics {
    /// These only grow.
    pub counts: Counts,
    /// Connection ends that are open.
    pub connections: u64,
    /// Those of them that are in a [stall](crate::rdma::Stall).
    pub stalled: u64,
    /// The engines that they lead to.
    pub peers: u64,
    /// By rail.
    pub rails: Vec<RailMetrics>,
}

impl Metrics {
    /// The most hosts that are named for one rail.
    pub(crate) const HOSTS_MAX: usize = 8;

    /// The counts alone, which outlive their engine.
    #[must_use]
    pub fn totals(&self) -> Self {
        let totals = |rail: &RailMetrics| RailMetrics {
            counts: rail.counts,
            ..RailMetrics::default()
        };
        Self {
            counts: self.counts,
            rails: self.rails.iter().map(totals).collect(),
            ..Self::default()
        }
    }
}

impl AddAssign<&Self> for Metrics {
    fn add_assign(&mut self, other: &Self) {
        self.counts += other.counts;
        self.connections = self.connections.saturating_add(other.connections);
        self.stalled = self.stalled.saturating_add(other.stalled);
        self.peers = self.peers.saturating_add(other.peers);
        let rails = self.rails.len().max(other.rails.len());
        self.rails.resize_with(rails, RailMetrics::default);
        for (rail, more) in self.rails.iter_mut().zip(&other.rails) {
            rail.counts += more.counts;
            rail.peers_down = rail.peers_down.saturating_add(more.peers_down);
            rail.loopbacks_down = rail.loopbacks_down.saturating_add(more.loopbacks_down);
            let hosts = more.hosts_down.iter().take(Self::HOSTS_MAX);
            rail.hosts_down.extend(hosts.cloned());
            rail.hosts_down.sort_unstable();
            rail.hosts_down.dedup();
            rail.hosts_down.truncate(Self::HOSTS_MAX);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_is_in_the_first_bucket_whose_limit_it_does_not_pass() {
        let micros = |count| Some(Duration::from_micros(count));
        for (nanos, limit) in [
            (0, micros(1)),
            (1000, micros(1)),
            (1001, micros(2)),
            (64_000, micros(64)),
            (64_001, micros(128)),
            (17_000_000_000, None),
            (u64::MAX, None),
        ] {
            let mut latencies = Latencies::default();
            latencies.add(Duration::from_nanos(nanos));
            let filled = latencies.buckets().filter(|&(_, count)| count > 0);
            assert_eq!(filled.collect::<Vec<_>>(), [(limit, 1)], "{nanos} ns");
        }
    }
}
