//! Which end of a bad run is at fault.
//!
//! A NIC that has had a good run works. One that has had none is at fault once it has been bad with
//! two partners that work. If both ends of a bad run work, the fault lies between them.

use super::evidence::{Path, Record, Records};

/// One partner could be at the end of a bad path.
const PARTNERS_TO_BLAME: usize = 2;
/// Load can slow a run, so slowness counts after this many. A failure counts at once.
const SLOW_RUNS_TO_BLAME: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Unmeasured,
    Good,
    Faulty,
    /// It has had only bad runs, and its partners may be the cause.
    Suspect,
}

pub(super) fn verdict(records: &Records, record: &Record) -> Verdict {
    let paths = record
        .paths
        .iter()
        .filter(|(partner, _)| records[partner].is_proven);
    let paths = Vec::from_iter(paths.map(|(_, path)| path));
    if record.is_proven {
        Verdict::Good
    } else if record.paths.is_empty() {
        Verdict::Unmeasured
    } else if paths.len() >= PARTNERS_TO_BLAME && are_surely_bad(&paths) {
        Verdict::Faulty
    } else {
        Verdict::Suspect
    }
}

/// Whether more runs would tell nothing more of paths that are not good.
pub(super) fn are_surely_bad(paths: &[&Path]) -> bool {
    paths.iter().any(|path| path.error.is_some())
        || paths.iter().map(|path| path.runs).sum::<usize>() >= SLOW_RUNS_TO_BLAME
}

/// The bad paths between NICs that both work, each once, with their ranks.
pub(super) fn bad_paths(records: &Records) -> impl Iterator<Item = ([usize; 2], &Path)> {
    let paths = (records.iter()).flat_map(|(&rank, it)| {
        it.paths
            .iter()
            .map(move |(&partner, path)| ([rank, partner], path))
    });
    paths.filter(|(ranks, path)| {
        ranks[0] < ranks[1] && !path.is_good && ranks.iter().all(|it| records[it].is_proven)
    })
}
