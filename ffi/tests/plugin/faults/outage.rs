//! How a rank kills its own rails, and mends them.

use std::process;

use super::veth;
use crate::rank::Rank;

pub(super) const ALL_RAILS: &[usize] = &[0, 1, 2, 3];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outage {
    /// A cut of the simulator's, from its loss on.
    Cut(&'static str),
    LinkDown,
    LinkDeleted,
}

impl Outage {
    pub(super) const ERRORS: Self = Self::Cut("requests:both");
    pub(super) const SILENCE: Self = Self::Cut("requests:both:silent");

    pub(super) fn has(self, word: &str) -> bool {
        matches!(self, Self::Cut(how) if how.split(':').any(|part| part == word))
    }

    /// Leaves just these `rails` dead.
    pub(super) fn afflict(self, rank: &Rank, rails: &[usize]) {
        match self {
            Self::Cut(how) => {
                let cuts: String = rails.iter().map(|nic| format!("{nic}:0:{how}\n")).collect();
                set_cuts(rank, &cuts);
            }
            Self::LinkDeleted => rails.iter().copied().for_each(veth::delete),
            Self::LinkDown => {
                for link in ALL_RAILS {
                    veth::set(*link, if rails.contains(link) { "down" } else { "up" });
                }
            }
        }
    }
}

/// Replaces the simulator's cuts for this process.
pub(super) fn set_cuts(rank: &Rank, cuts: &str) {
    rank.tell(&format!("cuts-{}", process::id()), cuts.as_bytes());
}
