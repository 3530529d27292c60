//! The command line, which the command and its helper both read.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand, ValueHint};
use clap_complete::Shell;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::units::parse_duration;
use crate::{bench, check, child, doctor, live, terminal, tune, why};

const EXAMPLES: &str = "\
Examples:
  multirail doctor         check this host, and say how to fix what is wrong
  srun multirail check     check every host and rail of a job
  multirail topo           see which NICs serve which GPU
  multirail bench          measure the plugin between two processes
  multirail top            watch the jobs that are running
  multirail bench --help   more about one command";

const CONFIG_EXAMPLES: &str = "\
Examples:
  multirail config                             every setting
  OFI_NCCL_PROTOCOL=sendrecv multirail config  see how a value is read";

const TOPO_EXAMPLES: &str = "\
Examples:
  multirail topo                 this host
  lstopo --whole-io host.xml     on another host, and then
  multirail topo host.xml        anywhere";

const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  source <(multirail completions bash)  for this session of bash
  multirail completions fish | source   for this session of fish";

/// Why this process was started.
#[derive(Debug)]
pub enum Role {
    /// A user started it.
    Command(Command),
    /// One of our programs started it as a child.
    Task(Task),
}

impl Role {
    /// Reads the arguments, or exits with help or a usage error.
    pub(crate) fn of_this_process() -> Self {
        if env::args_os()
            .next()
            .is_some_and(|name| name == child::NAME)
        {
            // A child that hangs must not outlive a parent that was killed.
            let _ = set_parent_process_death_signal(Some(Signal::KILL));
            Self::Task(Task::parse())
        } else {
            Self::Command(Cli::parse().command)
        }
    }
}

/// Tools for multirail, the NCCL network plugin for libfabric and EFA
#[derive(Debug, Parser)]
#[command(name = "multirail", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// What a user can ask for.
#[derive(Debug, Subcommand)]
#[allow(missing_docs, reason = "each one's help is on its arguments")]
pub enum Command {
    Doctor(doctor::Args),
    Check(check::Args),
    Topo(TopoArgs),
    Config(ConfigArgs),
    Bench(bench::Args),
    Qualify(crate::qualify::Args),
    Tune(tune::Args),
    Why(why::Args),
    Top(live::top::Args),
    Metrics(live::metrics::Args),
    Trace(live::trace::Args),
    Completions(CompletionsArgs),
}

/// What a child can be asked for. None of it is promised to users.
#[derive(Debug, Parser)]
pub enum Task {
    /// Leads one rail's run.
    Bench(bench::Args),
    /// Leads a run whose side channel is standard input.
    Lead(bench::LeaderArgs),
    /// Lists the PCI addresses of the GPUs that CUDA shows.
    Gpus,
    /// Follows a run whose side channel is standard input.
    Follow(bench::FollowerArgs),
    /// Loads a plugin and starts it.
    Plugin {
        /// The newest ABI to call it through, unless it has only newer ones.
        abi_max: u8,
        /// What to give the dynamic loader.
        name: OsString,
    },
    /// Finds a library as the dynamic loader does.
    Locate {
        /// What to give it.
        name: OsString,
    },
    /// Makes a [`Survey`](crate::survey::Survey). Only the helper can.
    Survey {
        /// Also tries a transfer on each rail, for up to this long.
        #[arg(long, value_parser = parse_duration)]
        loopback: Option<Duration>,
    },
}

/// Draw the NUMA nodes, PCIe switches and GPUs, and the NICs of each device
///
/// A device is what NCCL sees as one NIC: those beside one GPU, each of which is a rail.
#[derive(Debug, clap::Args)]
#[command(after_help = TOPO_EXAMPLES)]
pub struct TopoArgs {
    /// An hwloc XML file to draw instead of this host
    #[arg(value_hint = ValueHint::FilePath)]
    pub file: Option<PathBuf>,

    /// Print one JSON object instead of a tree
    #[arg(long)]
    pub json: bool,
}

/// Show each setting, its value in this environment, and where that came from
///
/// The exit status is 1 if a value would stop the plugin from starting.
#[derive(Debug, clap::Args)]
#[command(after_help = CONFIG_EXAMPLES)]
pub struct ConfigArgs {
    /// Also say what each setting means, and which values it takes
    #[arg(long, short)]
    pub verbose: bool,

    /// Print one JSON object instead of a table
    #[arg(long)]
    pub json: bool,
}

/// Print a shell's completions for this command
///
/// `make install` and the packages install those for bash, zsh and fish.
#[derive(Debug, clap::Args)]
#[command(after_help = COMPLETIONS_EXAMPLES)]
pub struct CompletionsArgs {
    /// The shell that will read them
    shell: Shell,
}

impl CompletionsArgs {
    /// Prints the script.
    pub fn run(self) -> Result<()> {
        // Writing straight to a closed pipe would panic.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "multirail", &mut script);
        terminal::print(String::from_utf8(script)?.trim_end())
    }
}
