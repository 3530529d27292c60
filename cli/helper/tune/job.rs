//! The job that the flags and this host describe.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use multirail::config::Report;
use multirail::discovery::{DeviceSpec, discover};
use multirail::tuning::{Collective, Shape, UnknownName};
use multirail_cli::environment::Environment;
use multirail_cli::tune::JobShape;
use multirail_cli::units::counted;

pub(super) struct Job {
    pub(super) shape: Shape,
    pub(super) min_bytes: usize,
    pub(super) max_bytes: usize,
    pub(super) environment: Environment,
}

impl Job {
    pub(super) fn new(flags: &JobShape) -> Result<Self> {
        let nodes = flags.nodes.context("--nodes is missing")?;
        let ranks = nodes * flags.ranks_per_node;
        ensure!(ranks > 1, "a single rank has nothing to tune");
        ensure!(
            (1..=flags.max_bytes).contains(&flags.min_bytes),
            "--min-bytes must be at least 1, and at most --max-bytes"
        );
        Ok(Self {
            shape: Shape { nodes, ranks },
            min_bytes: flags.min_bytes,
            max_bytes: flags.max_bytes,
            environment: Environment::of_a_job("/".as_ref()),
        })
    }

    pub(super) fn report(&self) -> Report {
        Report::new(self.environment.variables())
    }

    /// Those of this host, which stands for the job's.
    pub(super) fn devices(&self) -> Result<Vec<DeviceSpec>> {
        Ok(discover(&self.report().config()?)?)
    }
}

/// Reads the name of a collective or a protocol.
pub(super) fn parse_name<T: FromStr<Err = UnknownName>>(name: &str) -> Result<T> {
    (name.parse()).with_context(|| format!("{name:?} is not valid"))
}

/// Such as `allreduce on 4 nodes with 32 ranks`.
pub(super) fn title(collective: Collective, shape: Shape) -> String {
    let nodes = counted(shape.nodes as usize, "node");
    format!("{collective} on {nodes} with {} ranks", shape.ranks)
}
