//! What one run of nccl-tests has printed, whether as text or as JSON.

use std::collections::{BTreeMap, BTreeSet};

use multirail::tuning::Shape;

#[derive(Debug, Default)]
pub(super) struct Output {
    /// Such as `all_reduce_perf`. Text has it only from release 2.16.7.
    pub(super) program: Option<String>,
    /// The variables that it is known to have had.
    pub(super) variables: BTreeMap<String, String>,
    pub(super) ranks: BTreeMap<u32, Rank>,
    /// The shape in NCCL's own log, where an NVLink domain that spans hosts is one node.
    pub(super) logged_shape: Option<Shape>,
    pub(super) timings: Vec<Timing>,
    /// Whether nccl-tests is known to have checked the results.
    pub(super) is_checked: bool,
    pub(super) is_wrong: bool,
    /// Whether the plugin has logged that it follows a table.
    pub(super) has_table: bool,
    /// Whether the plugin has warned that LL and LL128 are unsafe on its NICs.
    pub(super) lacks_order: bool,
    /// Whether it launched its collectives in groups, with `-m`.
    pub(super) is_aggregated: bool,
    /// Whether its times are only those of the launches, with `-C`.
    pub(super) has_cpu_times: bool,
    /// Whether NCCL has said that it lacks the algorithm or protocol that was forced.
    pub(super) lacks_algorithm: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Rank {
    /// Its communicator, under `NCCL_TESTS_SPLIT`.
    pub(super) group: i32,
    pub(super) pid: Option<u32>,
    pub(super) host: String,
}

/// One size's time, either out of place or in place.
#[derive(Clone, Debug)]
pub(super) struct Timing {
    /// The type and the operation, such as `float sum`.
    pub(super) data: String,
    /// The larger of the two buffers, which is also what NCCL tells its tuner.
    pub(super) bytes: u64,
    pub(super) time_us: f64,
}

impl Output {
    /// That of the communicator whose times were printed, which is rank 0's.
    pub(super) fn shape(&self) -> Option<Shape> {
        self.logged_shape.or_else(|| {
            let (first, (&last, _)) = (self.ranks.get(&0)?, self.ranks.last_key_value()?);
            let ranks = self.ranks.values().filter(|rank| rank.group == first.group);
            let hosts = Vec::from_iter(ranks.map(|rank| &rank.host));
            (last as usize + 1 == self.ranks.len()).then(|| Shape {
                nodes: BTreeSet::from_iter(&hosts).len() as u32,
                ranks: hosts.len() as u32,
            })
        })
    }

    /// Whether the two are one run's: a copy, or its text and its JSON. Either may be cut short.
    pub(super) fn is_same_run(&self, other: &Self) -> bool {
        let mut pairs = self.timings.iter().zip(&other.timings);
        self.ranks.get(&0) == other.ranks.get(&0)
            && self.is_wrong == other.is_wrong
            && pairs.len() > 0
            && pairs.all(|(one, other)| one.is_same_but_for_rounding(other))
    }
}

impl Timing {
    fn is_same_but_for_rounding(&self, other: &Self) -> bool {
        // Text has two decimals or four digits, but from ten seconds on it may have only two digits.
        let share = if self.time_us < 1e7 { 0.00051 } else { 0.051 };
        self.bytes == other.bytes
            && (self.time_us - other.time_us).abs() <= f64::max(0.0051, self.time_us * share)
    }
}
