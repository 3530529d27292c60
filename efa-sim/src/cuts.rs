//! Paths that die (point 14).

use std::ops::Range;
use std::str::FromStr;

use multirail_core::sim::faults::Loss;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    In,
    Out,
}

/// The paths through one NIC, which are dead for some of the packets that take them.
#[derive(Clone, Debug)]
pub(crate) struct Cut {
    nic: usize,
    ways: &'static [Way],
    /// Which packets, counting from zero.
    packets: Range<u64>,
    loss: Loss,
    packets_so_far: u64,
}

impl Cut {
    /// Counts a packet, if it goes this way, and says how it is lost, if it is.
    pub(crate) fn cross(&mut self, nic: usize, way: Way) -> Option<Loss> {
        if nic != self.nic || !self.ways.contains(&way) {
            return None;
        }
        self.packets_so_far += 1;
        (self.packets.contains(&(self.packets_so_far - 1))).then_some(self.loss)
    }
}

impl FromStr for Cut {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let [nic, packets, loss, ref way @ ..] = text.split(':').collect::<Vec<_>>()[..] else {
            return Err(());
        };
        let number = |text: &str| text.parse().map_err(drop);
        Ok(Self {
            nic: nic.parse().map_err(drop)?,
            ways: match way {
                [] | ["in"] => &[Way::In],
                ["out"] => &[Way::Out],
                ["both"] => &[Way::In, Way::Out],
                _ => return Err(()),
            },
            packets: match packets.split_once('-') {
                Some((dies, heals)) => number(dies)?..number(heals)?,
                None => number(packets)?..u64::MAX,
            },
            loss: match loss {
                "requests" => Loss::Requests,
                "replies" => Loss::Replies,
                "late" => Loss::Late,
                _ => return Err(()),
            },
            packets_so_far: 0,
        })
    }
}
