//! Tells whose NIC is at fault when a rail is down.

use multirail_core::rdma::RailMetrics;
use serde::{Deserialize, Serialize};

/// Whose NIC keeps a rail down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fault {
    /// Ours does not reach itself, or carries nothing and is down to several hosts.
    Ours,
    /// Ours has sent and received since, so it is the peer's or the path between.
    Peer,
    /// Nothing tells the two ends apart.
    #[serde(other)]
    Unknown,
}

impl Fault {
    /// As labels and [tags](crate::tag) give it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ours => "ours",
            Self::Peer => "peer",
            Self::Unknown => "unknown",
        }
    }

    /// Judges a rail by two looks at it, given the `last` verdict and how many `peers` there are. Gives
    /// `None` if it is up.
    pub fn of([before, now]: [&RailMetrics; 2], last: Option<Self>, peers: u64) -> Option<Self> {
        if before.loopbacks_down > 0 && now.loopbacks_down > 0 {
            return Some(Self::Ours);
        }
        if now.peers_down == 0 {
            return None;
        }
        let (old, new) = (before.counts, now.counts);
        // Traffic proves something only if the rail was down in the same way all along.
        let is_steady = before.hosts_down == now.hosts_down && old.failovers == new.failovers;
        let has_moved = [new.sent != old.sent, new.received != old.received];
        Some(match (is_steady, has_moved, last) {
            (false, _, Some(Self::Ours)) => Self::Ours,
            (false, ..) => Self::Unknown,
            (_, [true, true], _) if now.peers_down < peers => Self::Peer,
            // A job that has come to rest proves nothing new.
            (_, _, Some(Self::Peer)) => Self::Peer,
            (_, [false, false], _) if now.hosts_down.len() > 1 => Self::Ours,
            _ => last.unwrap_or(Self::Unknown),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Fault::*;
    use super::*;

    fn rail(hosts: &str, sent: u64, received: u64) -> RailMetrics {
        let mut rail = RailMetrics::default();
        rail.hosts_down = hosts.chars().map(String::from).collect();
        rail.peers_down = hosts.len() as u64;
        (rail.counts.sent.bytes, rail.counts.received.bytes) = (sent, received);
        rail
    }

    #[test]
    fn an_end_is_blamed_only_on_evidence() {
        for (before, now, last, peers, expected) in [
            ("a", rail("", 1, 1), Some(Peer), 2, None),
            ("", rail("a", 1, 1), None, 2, Some(Unknown)),
            ("a", rail("a", 0, 0), Some(Unknown), 2, Some(Unknown)),
            ("a", rail("a", 1, 0), Some(Unknown), 2, Some(Unknown)),
            ("a", rail("a", 1, 1), Some(Unknown), 1, Some(Unknown)),
            ("a", rail("a", 1, 1), Some(Unknown), 2, Some(Peer)),
            ("ab", rail("ab", 0, 0), Some(Peer), 3, Some(Peer)),
            ("a", rail("ab", 0, 0), Some(Peer), 3, Some(Unknown)),
            ("ab", rail("ab", 0, 0), Some(Unknown), 3, Some(Ours)),
        ] {
            let found = Fault::of([&rail(before, 0, 0), &now], last, peers);
            assert_eq!(found, expected, "from {before:?} to {now:?}");
        }
        let mut broken = rail("a", 0, 0);
        broken.loopbacks_down = 1;
        assert_eq!(Fault::of([&broken; 2], None, 1), Some(Ours));
        let sound = rail("a", 0, 0);
        assert_eq!(Fault::of([&sound, &broken], None, 1), Some(Unknown));
    }
}
