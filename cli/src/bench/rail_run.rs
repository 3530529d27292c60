//! One end of a run on a single rail, in a process whose only device is that rail's NIC.

use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use super::comparison::Outcome;
use super::report::Report;
use crate::child::{self, Ending, Output};
use crate::environment::Environment;
use crate::helper;
use crate::plugin::PluginArgs;

/// How a child's reason for failing starts.
pub(super) const ERROR_PREFIX: &str = "error: ";

/// A dead rail holds up a run while it connects, so that gets only part of the timeout.
const CONNECTS_PER_TIMEOUT: f64 = 4.0;

/// A rail's bytes per second, in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rates {
    /// From the leader to the follower.
    pub(crate) out: f64,
    pub(crate) back: f64,
}

/// A NIC of this host, and how to run on it.
#[derive(Debug)]
pub(crate) struct RailEnd<'a> {
    pub(crate) nic: &'a str,
    /// The PCI address of the GPU whose memory to use.
    pub(crate) gpu: Option<&'a str>,
    pub(crate) environment: &'a Environment,
    /// How long it may go without progress, and how long it may take in all.
    pub(crate) timeout: Duration,
    pub(crate) time_max: Duration,
}

impl RailEnd<'_> {
    /// Streams messages of `size` each way for about `time`, with the follower at `side_channel`.
    pub(crate) fn lead(
        &self,
        side_channel: TcpStream,
        size: usize,
        time: Duration,
    ) -> Result<Rates> {
        let mut command = self.command("lead")?;
        command.arg(format!("--size={size}"));
        command.arg(format!("--time={}", humantime::format_duration(time)));
        let rows = outcome_of(&self.run(command, side_channel)?).map_err(|why| anyhow!(why))?;
        let row = rows.first().context("its run gave no figures")?;
        Ok(Rates {
            out: row.bytes_per_second,
            back: row.reverse_bytes_per_second.unwrap_or(0.0),
        })
    }

    /// The leader hears how it went.
    pub(crate) fn follow(&self, side_channel: TcpStream) -> Result<()> {
        self.run(self.command("follow")?, side_channel).map(drop)
    }

    fn command(&self, task: &str) -> Result<Command> {
        let plugin = PluginArgs::default();
        let program = match plugin.library()? {
            Some(_) => helper::this_program()?,
            None => helper::path()?,
        };
        let mut command = child::task(&program, task);
        command.envs(self.environment.variables());
        restrict_to_nic(&mut command, self.nic);
        // Ends that differ in these refuse to connect, which would look like a dead rail.
        command
            .env("NCCL_PROTO", "simple")
            .env("NCCL_P2P_LL_THRESHOLD", "0");
        command
            .env("OFI_NCCL_TUNER_TYPE", "INTERNAL")
            .env_remove("MULTIRAIL_TUNING");
        command.arg(format!("--label={}", self.nic));
        command.arg(format!(
            "--timeout={}",
            humantime::format_duration(self.timeout)
        ));
        let connect_timeout = self.timeout.div_f64(CONNECTS_PER_TIMEOUT);
        command.arg(format!(
            "--connect-timeout={}",
            connect_timeout.as_secs_f64()
        ));
        command.args(self.gpu.map(|gpu| format!("--gpu={gpu}")));
        Ok(command)
    }

    fn run(&self, mut command: Command, side_channel: TcpStream) -> Result<Output> {
        side_channel.set_read_timeout(None)?;
        Output::reading(
            &mut command,
            OwnedFd::from(side_channel).into(),
            self.time_max,
        )
    }
}

pub(super) fn restrict_to_nic(command: &mut Command, nic: &str) {
    command.env("MULTIRAIL_INTERFACES", nic);
    command.env("OFI_NCCL_FORCE_NUM_RAILS", "1");
}

/// What a leader that prints JSON has found.
pub(super) fn outcome_of(output: &Output) -> Outcome {
    if output.ending == Ending::Finished {
        return Report::read_rows(&output.stdout)
            .map_err(|error| format!("its report is garbled: {error}"));
    }
    let mut lines = output.stderr.lines().rev();
    Err(
        match lines.find_map(|line| line.strip_prefix(ERROR_PREFIX)) {
            Some(reason) => reason.into(),
            None => format!("its run {}", output.describe_ending()),
        },
    )
}
