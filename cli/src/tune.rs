//! The flags of `multirail tune`. The helper does the work, since that needs the plugin's tuner.

use std::path::PathBuf;

use clap::{ArgGroup, ValueHint, value_parser};

use crate::units::parse_bytes;

const EXAMPLES: &str = "\
Examples:
  multirail tune --commands --nodes 4           print the runs to make, and after them
  multirail tune tune-logs                      read their logs, and write tuning.csv
  multirail tune --explain allreduce --nodes 4  see what a job would choose, and why";

/// Make a tuning table from runs of nccl-tests on your cluster
///
/// --commands prints a run for each algorithm and protocol. Given the logs of those, this writes a
/// row wherever one beats the job's default by more than the runs' noise. Jobs follow the table
/// once MULTIRAIL_TUNING names it.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES, group = ArgGroup::new("job").requires("nodes"))]
pub struct Args {
    /// Logs of nccl-tests, as text or JSON, or folders of them
    #[arg(value_name = "LOGS", required_unless_present = "job", conflicts_with_all = ["job", "nodes", "ranks_per_node", "min_bytes", "max_bytes", "Script"], value_hint = ValueHint::AnyPath)]
    pub logs: Vec<PathBuf>,

    /// Where to write the table
    #[arg(long, short, value_name = "FILE", default_value = "tuning.csv", conflicts_with = "job", value_hint = ValueHint::FilePath)]
    pub output: PathBuf,

    /// The collective of each log that names none, in its text or in its file's name
    #[arg(long, value_name = "COLLECTIVE", conflicts_with = "job")]
    pub assume: Option<String>,

    /// Print the shell commands that measure a job of this shape
    #[arg(long, group = "job")]
    pub commands: bool,

    /// Say what a job of this shape would choose for a collective, and from which source
    #[arg(
        long,
        value_name = "COLLECTIVE",
        group = "job",
        conflicts_with = "Script"
    )]
    pub explain: Option<String>,

    /// The job.
    #[command(flatten)]
    pub shape: JobShape,

    /// What `--commands` prints.
    #[command(flatten)]
    pub script: Script,
}

/// The communicator and the sizes that `--commands` and `--explain` are about.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Shape, for --commands and --explain")]
pub struct JobShape {
    /// The communicator's hosts
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 20))]
    pub nodes: Option<u32>,

    /// Its ranks on each of them
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u32).range(1..=1024))]
    pub ranks_per_node: u32,

    /// The first size, which is doubled from there on; K, M and G are powers of 1024
    #[arg(long, value_name = "SIZE", default_value = "1K", value_parser = parse_bytes)]
    pub min_bytes: usize,

    /// The limit of the sizes
    #[arg(long, value_name = "SIZE", default_value = "8G", value_parser = parse_bytes)]
    pub max_bytes: usize,
}

/// The runs that `--commands` prints.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Runs, for --commands")]
pub struct Script {
    /// What starts one process for each rank, in place of srun: such as 'mpirun -np 32 -N 8 -x LD_LIBRARY_PATH'
    #[arg(long, value_name = "COMMAND")]
    pub launcher: Option<String>,

    /// The folder of nccl-tests' programs, unless they are on the PATH
    #[arg(long, value_name = "FOLDER", value_hint = ValueHint::DirPath)]
    pub tests: Option<String>,

    /// The folder for the logs
    #[arg(long, value_name = "FOLDER", default_value = "tune-logs", value_hint = ValueHint::DirPath)]
    pub log_folder: String,

    /// The collectives to measure; broadcast and reduce are the others
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "allreduce,allgather,reducescatter"
    )]
    pub collectives: Vec<String>,

    /// The protocols to force. The default is ll,ll128,simple where this host's NICs keep their order, and otherwise simple
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub protocols: Vec<String>,

    /// How often to make each run
    #[arg(long, value_name = "N", default_value_t = REPEATS_MIN, value_parser = value_parser!(u32).range(i64::from(REPEATS_MIN)..=100))]
    pub repeats: u32,
}

/// Fewer runs than this say too little about their noise.
pub const REPEATS_MIN: u32 = 3;
