//! The flags of `multirail bench`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use multirail_nccl_abi::MESSAGE_BYTES_MAX;

use crate::plugin::PluginArgs;
use crate::units::{format_bytes, parse_bytes, parse_duration};

/// As many as NCCL keeps in flight on a connection.
const DEFAULT_WINDOW: usize = 8;

const EXAMPLES: &str = "\
Examples:
  multirail bench                                   two processes on this host
  multirail bench --sizes 0,8,4K,1MiB --time 200ms  other sizes, quickly
  multirail bench --plugin libnccl-net.so --json    another plugin, for a script
  multirail bench --listen 0.0.0.0:7471             on one host, and then
  multirail bench --connect host1:7471              on another, or
  multirail bench --connect host1:7471 --each-rail  to find a slow rail";

/// Measure a plugin's latency, message rate and bandwidth, and check every byte
///
/// Two processes drive the plugin through NCCL's C ABI, with host memory. Latency is half a round
/// trip. Message rate and bandwidth are of a one-way stream.
///
/// Messages move in batches, and no two have the same contents. Each batch is filled before the
/// clock starts and checked after it stops, so neither counts in the figures.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Serve one run to a `--connect` from another host, which chooses the workload
    #[arg(long, value_name = "ADDR:PORT", group = "role", conflicts_with_all = ["Workload", "json", "each_rail"])]
    pub(super) listen: Option<String>,

    /// Run against a `--listen` on another host
    #[arg(long, value_name = "HOST:PORT", group = "role")]
    pub(super) connect: Option<String>,

    /// Measure each rail by itself, and fail if one is slow or dead
    #[arg(long)]
    pub(super) each_rail: bool,

    /// Give up after this long without progress
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    pub(super) timeout: Duration,

    /// Print one JSON object instead of a table
    #[arg(long)]
    pub(super) json: bool,

    #[command(flatten)]
    pub(super) workload: Workload,

    #[command(flatten)]
    pub(super) plugin: PluginArgs,
}

/// What a follower is told by the process that starts it.
#[derive(Debug, clap::Args)]
pub struct FollowerArgs {
    #[arg(long)]
    pub(super) label: String,

    /// The PCI address of the GPU whose memory to use.
    #[arg(long)]
    pub(super) gpu: Option<String>,

    /// The longest that connecting through the plugin may take.
    #[arg(long, value_parser = parse_duration)]
    pub(super) connect_timeout: Option<Duration>,

    #[arg(long, value_parser = parse_duration)]
    pub(super) timeout: Duration,

    #[command(flatten)]
    pub(super) plugin: PluginArgs,
}

/// What a leader is told by the process that starts it.
#[derive(Debug, clap::Args)]
pub struct LeaderArgs {
    #[command(flatten)]
    pub(super) side: FollowerArgs,

    #[arg(long, value_parser = parse_message_bytes)]
    size: usize,

    #[arg(long, value_parser = parse_duration)]
    time: Duration,
}

impl LeaderArgs {
    /// A stream in each direction.
    pub(super) fn workload(&self) -> Workload {
        Workload {
            sizes: vec![self.size],
            window: DEFAULT_WINDOW,
            both_ways: true,
            streams_only: true,
            time: self.time,
            iterations: None,
        }
    }
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Workload")]
pub(super) struct Workload {
    /// Message sizes up to 1G; K, M and G are powers of 1024. Rail by rail, the default is 8,1M
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "8,512,4K,64K,256K,1M,4M", default_value_if("each_rail", "true", "8,1M"), value_parser = parse_message_bytes)]
    pub(super) sizes: Vec<usize>,

    /// Messages in flight in the stream, up to 32 (8 in ABI v6)
    #[arg(long, value_name = "N", default_value_t = DEFAULT_WINDOW, value_parser = RangedU64ValueParser::<usize>::new().range(1..=32))]
    pub(super) window: usize,

    /// Also stream from the peer to this side. Rail by rail, it always does
    #[arg(long, default_value_if("each_rail", "true", "true"))]
    pub(super) both_ways: bool,

    /// Whether to leave latency out.
    #[arg(skip)]
    pub(super) streams_only: bool,

    /// Time to spend on each size, filling and checking included
    #[arg(long, value_name = "DURATION", default_value = "800ms", value_parser = parse_duration)]
    pub(super) time: Duration,

    /// Measure this many round trips and streamed messages of each size, however long it takes
    #[arg(long, value_name = "N", conflicts_with = "time", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    pub(super) iterations: Option<usize>,
}

impl Workload {
    /// The flags that ask another process for the same.
    pub(super) fn to_flags(&self) -> Vec<String> {
        let mut flags: Vec<_> = self
            .sizes
            .iter()
            .map(|size| format!("--sizes={size}"))
            .collect();
        flags.push(format!("--window={}", self.window));
        flags.extend(self.both_ways.then(|| "--both-ways".into()));
        flags.push(match self.iterations {
            Some(iterations) => format!("--iterations={iterations}"),
            None => format!("--time={}", humantime::format_duration(self.time)),
        });
        flags
    }
}

pub(crate) fn parse_message_bytes(text: &str) -> Result<usize> {
    let bytes = parse_bytes(text)?;
    ensure!(
        bytes <= MESSAGE_BYTES_MAX,
        "NCCL's messages are at most {}",
        format_bytes(MESSAGE_BYTES_MAX)
    );
    Ok(bytes)
}
