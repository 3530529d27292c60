//! The flags of `multirail qualify`. The experiments are in the helper.

use std::net::TcpStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueHint;

use crate::bench::peer;
use crate::units::parse_duration;

const EXAMPLES: &str = "\
Examples:
  multirail qualify --listen 0.0.0.0:7471                    on one host, and then
  multirail qualify --connect host1:7471                     on another, or
  multirail qualify --connect host1:7471 --only write-order  for one experiment";

/// Test what multirail assumes of EFA and the GPU, between two idle hosts
///
/// Each experiment says held, broken or not testable here, and what to switch off if it is broken.
/// Some make writes fail on purpose, which raises the NICs' error counters.
///
/// The exit status is 1 if an assumption is broken, or an experiment could not be carried out.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("role").required(true))]
pub struct Args {
    /// Serve one run to a `--connect` from another host, which has the results
    #[arg(long, value_name = "ADDR:PORT", group = "role", conflicts_with_all = ["only", "rounds", "output"])]
    pub listen: Option<String>,

    /// Test this host's NIC and GPU, against a `--listen` on another host
    #[arg(long, value_name = "HOST:PORT", group = "role")]
    connect: Option<String>,

    /// Run only the experiments with these names
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub only: Vec<String>,

    /// How often each experiment tries to meet its race
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..))]
    pub rounds: u16,

    /// The file to write, for a bug report
    #[arg(long, short, value_name = "FILE", default_value = "multirail-qualify.json", value_hint = ValueHint::FilePath)]
    pub output: PathBuf,

    /// Give up after this long without progress
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    pub timeout: Duration,
}

impl Args {
    /// Connects to the listener, as `multirail bench` does.
    pub fn connect(&self) -> Result<TcpStream> {
        let address = self.connect.as_ref().context("there is no --connect")?;
        Ok(peer::connect(address, self.timeout)?.into())
    }
}
