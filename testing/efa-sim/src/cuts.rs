//! Paths that die (point 14).

use std::ops::Range;
use std::str::FromStr;

use multirail_core::sim::faults::Loss;

use crate::wire::Header;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    In,
    Out,
}

/// What a dead path does with a packet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fate {
    pub(crate) loss: Loss,
    /// Its initiator learns nothing for as long as the path is dead.
    pub(crate) is_silent: bool,
}

/// The paths through one NIC, which are dead for some of the packets that take them.
#[derive(Clone, Debug)]
pub(crate) struct Cut {
    pub(crate) text: String,
    nic: usize,
    ways: &'static [Way],
    includes_loopback: bool,
    /// Which packets, counting from zero.
    packets: Range<u64>,
    pub(crate) fate: Fate,
    packets_so_far: u64,
}

impl Cut {
    pub(crate) fn covers(&self, packet: &Header, way: Way) -> bool {
        let end = match way {
            Way::In => packet.to,
            Way::Out => packet.from,
        };
        end.nic == self.nic as u64
            && self.ways.contains(&way)
            && (self.includes_loopback || !packet.is_loopback())
    }

    /// Whether it would lose its next packet.
    pub(crate) fn is_dead(&self) -> bool {
        self.packets.contains(&self.packets_so_far)
    }

    /// Whether that depends on the packets so far.
    pub(crate) fn is_counted(&self) -> bool {
        self.packets != (0..u64::MAX)
    }

    /// Its NIC, if that cannot even reach itself.
    pub(crate) fn dead_nic(&self) -> Option<usize> {
        (self.includes_loopback && self.is_dead()).then_some(self.nic)
    }

    /// Counts a packet, if it goes this way, and says how it is lost, if it is.
    pub(crate) fn cross(&mut self, packet: &Header, way: Way) -> Option<Fate> {
        if !self.covers(packet, way) {
            return None;
        }
        let fate = self.is_dead().then_some(self.fate);
        self.packets_so_far += 1;
        fate
    }
}

impl FromStr for Cut {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let [nic, packets, loss, ref words @ ..] = text.split(':').collect::<Vec<_>>()[..] else {
            return Err(());
        };
        let (mut ways, mut includes_loopback, mut is_silent) = (None, false, false);
        for &word in words {
            match (word, ways) {
                ("in", None) => ways = Some(&[Way::In][..]),
                ("out", None) => ways = Some(&[Way::Out]),
                ("both", None) => ways = Some(&[Way::In, Way::Out]),
                ("self", _) => includes_loopback = true,
                ("silent", _) => is_silent = true,
                _ => return Err(()),
            }
        }
        let loss = match loss {
            "requests" => Loss::Requests,
            "replies" => Loss::Replies,
            "late" => Loss::Late,
            _ => return Err(()),
        };
        let number = |text: &str| text.parse().map_err(drop);
        Ok(Self {
            text: text.into(),
            nic: nic.parse().map_err(drop)?,
            ways: ways.unwrap_or(&[Way::In]),
            includes_loopback,
            packets: match packets.split_once('-') {
                Some((dies, heals)) => number(dies)?..number(heals)?,
                None => number(packets)?..u64::MAX,
            },
            fate: Fate { loss, is_silent },
            packets_so_far: 0,
        })
    }
}
