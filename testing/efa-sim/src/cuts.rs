//! Paths that die (point 14).

use std::ops::Range;
use std::str::FromStr;

use multirail_core::sim::faults::Loss;

use crate::wire::Header;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    In,
    Out,
}

/// What a dead path does with a packet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outage {
    pub(crate) loss: Loss,
    /// Its initiator learns nothing for as long as the path is dead.
    pub(crate) is_silent: bool,
}

/// The paths through one NIC, which are dead for some of the packets that take them.
#[derive(Clone, Debug)]
pub(crate) struct Cut {
    pub(crate) text: String,
    nic: usize,
    directions: &'static [Direction],
    includes_loopback: bool,
    /// The packets that it loses, counting from zero.
    packets: Range<u64>,
    pub(crate) outage: Outage,
    packets_so_far: u64,
}

impl Cut {
    pub(crate) fn covers(&self, packet: &Header, direction: Direction) -> bool {
        let end = match direction {
            Direction::In => packet.to,
            Direction::Out => packet.from,
        };
        end.nic == self.nic as u64
            && self.directions.contains(&direction)
            && (self.includes_loopback || !packet.is_loopback())
    }

    /// Whether it would lose its next packet.
    pub(crate) fn is_dead(&self) -> bool {
        self.packets.contains(&self.packets_so_far)
    }

    /// Whether being dead depends on how many packets have crossed it.
    pub(crate) fn is_counted(&self) -> bool {
        self.packets != (0..u64::MAX)
    }

    /// Its NIC, if the cut is dead and includes that NIC's loopback.
    pub(crate) fn dead_nic(&self) -> Option<usize> {
        (self.includes_loopback && self.is_dead()).then_some(self.nic)
    }

    /// Counts a packet, if it goes this way, and says how it is lost, if it is.
    pub(crate) fn cross(&mut self, packet: &Header, direction: Direction) -> Option<Outage> {
        if !self.covers(packet, direction) {
            return None;
        }
        let outage = self.is_dead().then_some(self.outage);
        self.packets_so_far += 1;
        outage
    }
}

impl FromStr for Cut {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let [nic, packets, loss, ref words @ ..] = text.split(':').collect::<Vec<_>>()[..] else {
            return Err(());
        };
        let (mut directions, mut includes_loopback, mut is_silent) = (None, false, false);
        for &word in words {
            match (word, directions) {
                ("in", None) => directions = Some(&[Direction::In][..]),
                ("out", None) => directions = Some(&[Direction::Out]),
                ("both", None) => directions = Some(&[Direction::In, Direction::Out]),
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
            directions: directions.unwrap_or(&[Direction::In]),
            includes_loopback,
            packets: match packets.split_once('-') {
                Some((dies, heals)) => number(dies)?..number(heals)?,
                None => number(packets)?..u64::MAX,
            },
            outage: Outage { loss, is_silent },
            packets_so_far: 0,
        })
    }
}
