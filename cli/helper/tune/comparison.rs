//! Compares each forced cell with the job's default, size by size.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use multirail::tuning::{Choice, Collective, Row, Shape};
use multirail_cli::tune::REPEATS_MIN;

use super::cell::Cell;
use super::logs::Run;

/// The noise, in standard errors of the difference between two means. With three runs of each,
/// chance passes that in under 1% of comparisons.
const STANDARD_ERRORS: f64 = 4.0;
/// The least noise, as a share of the default's time. A few runs can agree better by luck.
const NOISE_MIN: f64 = 0.02;

/// The runs of one collective on one shape.
pub(super) struct Comparison<'a> {
    pub(super) collective: Collective,
    pub(super) shape: Shape,
    /// The type and operation whose times are compared, if there are several.
    pub(super) data: Option<&'a str>,
    /// How many runs each cell has, and the default.
    pub(super) runs: BTreeMap<Option<Cell>, usize>,
    /// Those that gave wrong results in any run, each with such a log. They are not compared.
    pub(super) wrong: BTreeMap<Option<Cell>, &'a Path>,
    /// In ascending order.
    pub(super) sizes: Vec<Size>,
}

pub(super) struct Size {
    pub(super) bytes: u64,
    pub(super) default_us: f64,
    /// The fastest cell that beats the default, or else the fastest of all.
    pub(super) best: Option<Candidate>,
}

#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub(super) cell: Cell,
    pub(super) time_us: f64,
    /// The share of the default's time that it saves.
    pub(super) gain: f64,
    /// The gain that chance could give.
    pub(super) noise: f64,
}

impl Candidate {
    fn new(cell: Cell, times: &[f64], default: &[f64]) -> Option<Self> {
        let error = (variance_of_mean(times)? + variance_of_mean(default)?).sqrt();
        Some(Self {
            cell,
            time_us: mean(times),
            gain: 1.0 - mean(times) / mean(default),
            noise: NOISE_MIN.max(STANDARD_ERRORS * error / mean(default)),
        })
    }

    pub(super) fn wins(self) -> bool {
        self.gain > self.noise
    }
}

impl<'a> Comparison<'a> {
    pub(super) fn of(runs: &'a [Run]) -> Vec<Self> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for run in runs {
            groups
                .entry((run.shape, run.collective))
                .or_default()
                .push(run);
        }
        let compare =
            |((shape, collective), runs): (_, Vec<_>)| Self::new(collective, shape, &runs);
        groups.into_iter().map(compare).collect()
    }

    fn new(collective: Collective, shape: Shape, runs: &[&'a Run]) -> Self {
        let wrong = runs.iter().filter(|run| run.is_wrong);
        let wrong = BTreeMap::from_iter(wrong.map(|run| (run.forced, &*run.path)));
        let runs = Vec::from_iter(runs.iter().filter(|run| !wrong.contains_key(&run.forced)));

        // A table has no column for the type, so take the one that most runs have.
        let kinds = BTreeSet::from_iter(runs.iter().flat_map(|run| run.times.keys()));
        let count = |data: &String| runs.iter().filter(|it| it.times.contains_key(data)).count();
        let data = (kinds.iter().copied()).max_by_key(|data| (count(data), *data == "float sum"));

        // Times within a run share its placement and its neighbours, so they are one sample.
        let mut samples = BTreeMap::<u64, BTreeMap<Option<Cell>, Vec<f64>>>::new();
        let mut counts = BTreeMap::new();
        for run in &runs {
            let Some(by_size) = data.and_then(|data| run.times.get(data)) else {
                continue;
            };
            *counts.entry(run.forced).or_default() += 1;
            for (&bytes, times) in by_size {
                let of_size = samples.entry(bytes).or_default();
                of_size.entry(run.forced).or_default().push(mean(times));
            }
        }
        let sizes = samples.iter().filter_map(|(&bytes, by_cell)| {
            let default = by_cell.get(&None)?;
            let candidates =
                (by_cell.iter()).filter_map(|(&cell, times)| Candidate::new(cell?, times, default));
            Some(Size {
                bytes,
                default_us: mean(default),
                best: candidates
                    .max_by(|a, b| a.wins().cmp(&b.wins()).then(a.gain.total_cmp(&b.gain))),
            })
        });
        Self {
            collective,
            shape,
            data: data.filter(|_| kinds.len() > 1).map(String::as_str),
            runs: counts,
            wrong,
            sizes: sizes.collect(),
        }
    }

    pub(super) fn has_a_verdict(&self) -> bool {
        self.sizes.iter().any(|size| size.best.is_some())
    }

    /// A size's winner also gets the sizes that are nearer to it than to the next, by ratio. That
    /// goes neither beyond a factor of two, nor beyond the first and last that were measured.
    pub(super) fn rows(&self) -> Vec<Row> {
        let middle = |low: u64, high: u64| (u128::from(low) * u128::from(high)).isqrt() as u64;
        let mut rows = Vec::<Row>::new();
        for (at, &Size { bytes, best, .. }) in self.sizes.iter().enumerate() {
            let Some(Candidate { cell, .. }) = best.filter(|it| it.wins()) else {
                continue;
            };
            let (below, above) = (self.sizes[..at].last(), self.sizes.get(at + 1));
            let least = below.map_or(bytes, |it| middle(it.bytes, bytes).max(bytes / 2) + 1);
            let most = above.map_or(bytes, |it| {
                middle(bytes, it.bytes).min(bytes.saturating_mul(2))
            });
            let choice = Choice {
                algorithm: cell.algorithm,
                protocol: cell.protocol,
                channels: None,
            };
            match rows.last_mut() {
                Some(last) if last.choice == choice && last.bytes.end() + 1 == least => {
                    last.bytes = *last.bytes.start()..=most;
                }
                _ => rows.push(Row {
                    collective: self.collective,
                    bytes: least..=most,
                    choice,
                    nodes: Some(self.shape.nodes),
                    ranks: Some(self.shape.ranks),
                    pipe_ops: None,
                    registered: None,
                }),
            }
        }
        rows
    }
}

fn mean(times: &[f64]) -> f64 {
    times.iter().sum::<f64>() / times.len() as f64
}

/// `None` if there are too few runs to tell.
fn variance_of_mean(times: &[f64]) -> Option<f64> {
    let (mean, count) = (mean(times), times.len() as f64);
    let squares: f64 = times.iter().map(|time| (time - mean).powi(2)).sum();
    (count >= f64::from(REPEATS_MIN)).then(|| squares / (count - 1.0) / count)
}
