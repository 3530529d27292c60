//! The runs so far, sorted by NIC and partner.

use std::collections::BTreeMap;

use super::inventory::Slot;
use crate::bench::{Rates, SLOW_SHARE};

/// Two hosts' NICs in one slot. The first leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Pair {
    pub(super) slot: Slot,
    pub(super) ranks: [usize; 2],
}

#[derive(Debug)]
pub(super) struct Run {
    pub(super) pair: Pair,
    pub(super) outcome: Result<Rates, String>,
}

/// A NIC's runs with one partner.
#[derive(Debug, Default)]
pub(super) struct Path {
    pub(super) runs: usize,
    /// The best in each direction, where `out` is from this NIC. Load only ever lowers a rate.
    pub(super) rates: Option<Rates>,
    pub(super) error: Option<String>,
    /// Whether no run failed, and each direction reached the limit.
    pub(super) is_good: bool,
}

/// A NIC's runs.
#[derive(Debug, Default)]
pub(super) struct Record {
    /// By the partner's rank.
    pub(super) paths: BTreeMap<usize, Path>,
    /// One good path shows that the NIC works.
    pub(super) is_proven: bool,
}

impl Record {
    pub(super) fn runs(&self) -> usize {
        self.paths.values().map(|path| path.runs).sum()
    }

    pub(super) fn rates(&self) -> Option<Rates> {
        self.paths
            .values()
            .filter_map(|path| path.rates)
            .reduce(best)
    }
}

fn best(a: Rates, b: Rates) -> Rates {
    Rates {
        out: a.out.max(b.out),
        back: a.back.max(b.back),
    }
}

/// The records of one slot, by rank.
pub(super) type Records = BTreeMap<usize, Record>;

#[derive(Debug)]
pub(super) struct Evidence {
    pub(super) slots: BTreeMap<Slot, Records>,
    /// The median of the NICs' best rates, in bytes per second.
    pub(super) median: Option<f64>,
    /// A lower rate is slow.
    pub(super) limit: f64,
}

impl Evidence {
    /// A run counts only if both of its NICs are among `nics`: a host that was lost fails its runs.
    pub(super) fn new(nics: &[(Slot, usize)], runs: &[Run], limit: Option<f64>) -> Self {
        let mut slots = BTreeMap::<Slot, Records>::new();
        for &(slot, rank) in nics {
            slots
                .entry(slot)
                .or_default()
                .insert(rank, Record::default());
        }
        for Run { pair, outcome } in runs {
            let has_both =
                |records: &&mut Records| pair.ranks.iter().all(|it| records.contains_key(it));
            let Some(records) = slots.get_mut(&pair.slot).filter(has_both) else {
                continue;
            };
            let [leader, follower] = pair.ranks;
            let reversed = outcome.clone().map(|Rates { out, back }| Rates {
                out: back,
                back: out,
            });
            for (rank, partner, outcome) in [
                (leader, follower, outcome.clone()),
                (follower, leader, reversed),
            ] {
                let path = records
                    .entry(rank)
                    .or_default()
                    .paths
                    .entry(partner)
                    .or_default();
                path.runs += 1;
                match outcome {
                    Ok(rates) => path.rates = Some(best(path.rates.unwrap_or(rates), rates)),
                    Err(error) => path.error = Some(error),
                }
            }
        }

        // Each NIC counts once, however often it was measured.
        let rates = slots
            .values()
            .flat_map(Records::values)
            .filter_map(Record::rates);
        let mut rates = Vec::from_iter(rates.flat_map(|it| [it.out, it.back]));
        rates.sort_by(f64::total_cmp);
        let median = rates.get(rates.len() / 2).copied();
        let limit = limit.unwrap_or(SLOW_SHARE * median.unwrap_or(0.0));

        for record in slots.values_mut().flat_map(Records::values_mut) {
            for path in record.paths.values_mut() {
                let is_fast = path.rates.is_some_and(|it| it.out.min(it.back) >= limit);
                path.is_good = is_fast && path.error.is_none();
                record.is_proven |= path.is_good;
            }
        }
        Self {
            slots,
            median,
            limit,
        }
    }
}
