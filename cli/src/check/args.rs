//! The flags of `multirail check`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueHint;

use crate::bench::parse_message_bytes;
use crate::units::parse_duration;

const EXAMPLES: &str = "\
Examples:
  srun -N 64 --kill-on-bad-exit=0 multirail check      under Slurm
  torchrun ... --no-python multirail check --json      under torchrun, for a script
  mpirun -N 1 -x MULTIRAIL_CHECK_SECRET multirail check --hosts node1
                                                       mpirun does not say where rank 0 is
  multirail check --hosts node[1-4] --rank 2           by hand, with MULTIRAIL_CHECK_SECRET set";

/// Check every host and rail of a job, and name those to replace
///
/// Start it once on each host, with srun, torchrun, mpirun or a Kubernetes job. It runs doctor
/// everywhere, compares the hosts, and measures each rail in both directions with every byte checked.
/// Rank 0 prints the report. The exit status is 1 on every host if anything is wrong.
///
/// Set MULTIRAIL_CHECK_SECRET to the same random text on all hosts, to keep out all who lack it.
#[derive(Clone, Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Print one JSON object instead of the report
    #[arg(long)]
    pub(super) json: bool,

    /// A rail is slow below this many GB/s [default: 70% of the median rail's]
    #[arg(long, value_name = "GB/S", value_parser = parse_bandwidth)]
    pub(super) min_bandwidth: Option<f64>,

    /// Let hosts differ in these, by their names in the report
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub(super) may_differ: Vec<String>,

    /// The size of the messages
    #[arg(long, default_value = "1M", value_parser = parse_size)]
    pub(super) size: usize,

    /// Time to spend on each run of a rail
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_time)]
    pub(super) time: Duration,

    /// Give up on a silent host, or on a run without progress, after this long
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = parse_time)]
    pub(super) timeout: Duration,

    /// The NCCL library for doctor to check [default: the system's, and that of python3's PyTorch]
    #[arg(long, value_name = "PATH", value_hint = ValueHint::FilePath)]
    pub(super) nccl: Option<PathBuf>,

    /// The hosts in order of rank, such as node[01-64]. Under mpirun the first is enough
    #[arg(long, value_name = "LIST", help_heading = "Finding the hosts")]
    pub(super) hosts: Option<String>,

    /// This host's place in --hosts, from 0, if no launcher gives it
    #[arg(
        long,
        value_name = "N",
        requires = "hosts",
        help_heading = "Finding the hosts"
    )]
    pub(super) rank: Option<usize>,

    /// What the report calls this host [default: Slurm's name for it, or its host name]
    #[arg(long, help_heading = "Finding the hosts")]
    pub(super) name: Option<String>,

    /// How long to wait for hosts that have not started
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_time, help_heading = "Finding the hosts")]
    pub(super) wait: Duration,

    /// The TCP port on which rank 0 listens
    #[arg(long, default_value_t = 7472, value_parser = clap::value_parser!(u16).range(1..), help_heading = "Finding the hosts")]
    pub(super) port: u16,

    /// The address on which each host listens. :: adds IPv6
    #[arg(
        long,
        value_name = "ADDR",
        default_value = "0.0.0.0",
        help_heading = "Finding the hosts"
    )]
    pub(super) bind: IpAddr,
}

/// The longest `--time`, `--timeout` or `--wait`, so that sums of them cannot overflow.
pub(super) const TIME_MAX: Duration = Duration::from_secs(24 * 3600);

fn parse_time(text: &str) -> Result<Duration> {
    let time = parse_duration(text)?;
    ensure!(time <= TIME_MAX, "expected at most a day");
    Ok(time)
}

fn parse_size(text: &str) -> Result<usize> {
    let size = parse_message_bytes(text)?;
    ensure!(size > 0, "empty messages have no bandwidth");
    Ok(size)
}

/// Gives bytes per second.
fn parse_bandwidth(text: &str) -> Result<f64> {
    let bytes = text.trim().parse().map(|gigabytes: f64| gigabytes * 1e9);
    (bytes.ok().filter(|it| it.is_finite() && *it > 0.0)).context("expected GB/s, such as 10.5")
}
