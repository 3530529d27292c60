//! `multirail bench`: two processes drive a plugin through its C ABI, and check every byte.

mod args;
mod batch;
mod channel;
mod comparison;
mod gpu;
mod link;
mod memory;
pub(crate) mod peer;
mod rail_run;
mod rails;
mod report;
mod session;
mod watchdog;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use socket2::{Domain, Socket, Type};

pub(crate) use args::parse_message_bytes;
pub use args::{Args, FollowerArgs, LeaderArgs};
use channel::{Channel, Message};
pub use gpu::list_gpus;
use link::Setup;
pub(crate) use rail_run::{RailEnd, Rates};
use rails::Rails;
use report::Report;
use watchdog::{Heartbeat, Watchdog};

use crate::child::Child;
use crate::helper;
use crate::plugin::{BuiltIn, Device};
use crate::terminal::{self, Silent};

/// How long to wait, after a failure, to learn whether the local peer crashed.
const EXIT_WAIT: Duration = Duration::from_secs(1);

/// A rail is slow below this share of the median rail's rate.
pub(crate) const SLOW_SHARE: f64 = 0.7;

/// Runs the benchmark, here or in the helper, whichever has the plugin.
pub fn run(args: Args, built_in: Option<BuiltIn>) -> Result<()> {
    if built_in.is_none() && args.plugin.library()?.is_none() {
        return helper::exec();
    }
    let _log = args.plugin.show_log(String::new());
    let plugin = args.plugin.clone();
    let device = Watchdog::new(args.timeout).run(move |heartbeat| {
        heartbeat.begin("starting the plugin");
        plugin.open(built_in)
    })?;
    if let Some(address) = args.listen.clone() {
        serve(device, &address, args)
    } else if args.each_rail {
        lead_each_rail(&device, args)
    } else if let Some(address) = &args.connect {
        lead(device, peer::connect(address, args.timeout)?, &args)?.finish()
    } else {
        lead_local_peer(device, &args)?.finish()
    }
}

/// Leads the run whose side channel is standard input, and prints its report as JSON.
pub fn lead_inherited(args: LeaderArgs, built_in: Option<BuiltIn>) -> Result<()> {
    let (workload, side) = (args.workload(), args.side);
    let _log = side.plugin.show_log(format!("{}: ", side.label));
    supervise(peer::inherit()?, side.timeout, move |channel, heartbeat| {
        heartbeat.begin("starting the plugin");
        let device = side.plugin.open(built_in)?;
        let setup = Setup::new(&side)?;
        let report = Report::new(device.identity.clone(), true);
        session::lead(device, setup, channel, &workload, report, heartbeat)
    })?
    .finish()
}

/// Follows the run whose side channel is standard input. The leader reports for both.
pub fn follow(args: FollowerArgs, built_in: Option<BuiltIn>) -> Result<()> {
    let _log = args.plugin.show_log(format!("{}: ", args.label));
    supervise(peer::inherit()?, args.timeout, move |channel, heartbeat| {
        heartbeat.begin("starting the plugin");
        let device = args.plugin.open(built_in)?;
        session::follow(
            device,
            Setup::new(&args)?,
            session::await_plan(channel, heartbeat)?,
            channel,
            heartbeat,
        )
    })
    .context(Silent("the follower failed"))
}

fn serve(device: Device, address: &str, args: Args) -> Result<()> {
    let (socket, rail_listener) = peer::accept(address)?;
    let outcome =
        supervise(
            socket,
            args.timeout,
            move |channel, heartbeat| match session::await_plan(channel, heartbeat)? {
                Message::EachRail => {
                    Rails::find(&device, args)?.serve(&rail_listener, channel, heartbeat)?;
                    Ok("the other side has each rail's results")
                }
                plan => {
                    drop(rail_listener);
                    session::follow(device, Setup::default(), plan, channel, heartbeat)?;
                    Ok("every byte arrived intact")
                }
            },
        )?;
    terminal::note(format_args!("finished: {outcome}"));
    Ok(())
}

fn lead_each_rail(device: &Device, args: Args) -> Result<()> {
    let (address, timeout) = (args.connect.clone(), args.timeout);
    let rails = Rails::find(device, args)?;
    let comparison = match address {
        Some(address) => supervise(
            peer::connect(&address, timeout)?,
            timeout,
            move |channel, heartbeat| rails.lead(Some(channel), heartbeat),
        ),
        None => rails.lead(None, &Heartbeat::default()),
    };
    comparison?.finish()
}

fn lead_local_peer(device: Device, args: &Args) -> Result<Report> {
    let (socket, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
    let mut peer = Child::spawn(&mut peer::follower(
        &args.plugin,
        args.timeout,
        theirs,
        "peer",
    )?)?;
    match lead(device, socket, args) {
        Ok(report) => {
            let status = peer
                .wait(args.timeout)
                .context("the peer hangs while closing")?;
            ensure!(
                status.success(),
                "the peer failed while closing, with {status}"
            );
            Ok(report)
        }
        Err(error) => match peer.wait(EXIT_WAIT) {
            // Status 1 is an orderly failure, whose reason came over the side channel.
            Some(status) if !matches!(status.code(), Some(0 | 1)) => {
                Err(error.context(format!("the peer died with {status}")))
            }
            _ => Err(error),
        },
    }
}

fn lead(device: Device, socket: Socket, args: &Args) -> Result<Report> {
    let (workload, report) = (
        args.workload.clone(),
        Report::new(device.identity.clone(), args.json),
    );
    supervise(socket, args.timeout, move |channel, heartbeat| {
        session::lead(
            device,
            Setup::default(),
            channel,
            &workload,
            report,
            heartbeat,
        )
    })
}

/// Runs one side of the benchmark until it ends or stalls or the peer fails, and tells the peer of
/// a failure.
fn supervise<T: Send + 'static>(
    socket: Socket,
    timeout: Duration,
    side: impl FnOnce(&Channel, &Heartbeat) -> Result<T> + Send + 'static,
) -> Result<T> {
    let watchdog = Watchdog::new(timeout);
    let (channel, abort) = Channel::open(socket, timeout, watchdog.alarm())?;
    watchdog
        .run(move |heartbeat| side(&channel, heartbeat))
        .inspect_err(|error| abort.send_error(error))
}
