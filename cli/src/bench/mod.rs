//! `multirail bench`: two processes drive a plugin through its C ABI, and check every byte.

mod args;
mod batch;
mod channel;
mod link;
mod pattern;
mod peer;
mod report;
mod session;
mod watchdog;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use socket2::Socket;

pub(crate) use args::Args;
use channel::Channel;
use peer::LocalPeer;
use report::Report;
use watchdog::{Pulse, Watchdog};

use crate::plugin::Device;
use crate::terminal::{self, Silent};

/// How long to wait, after a failure, to learn whether the local peer crashed.
const POST_MORTEM_TIME: Duration = Duration::from_secs(1);

pub(crate) fn run(args: Args) -> Result<()> {
    let _log = args
        .plugin
        .show_log(if args.local_peer { "peer: " } else { "" });
    if args.local_peer {
        // The leader reports for both.
        return supervise(peer::inherit()?, args.timeout, move |channel, pulse| {
            pulse.begin("starting the plugin");
            session::follow(args.plugin.open()?, channel, pulse)
        })
        .context(Silent("the local peer failed"));
    }

    let plugin = args.plugin.clone();
    let device = Watchdog::new(args.timeout).run(move |pulse| {
        pulse.begin("starting the plugin");
        plugin.open()
    })?;
    if let Some(address) = &args.listen {
        supervise(peer::accept(address)?, args.timeout, |channel, pulse| {
            session::follow(device, channel, pulse)
        })?;
        terminal::note("finished: every byte arrived intact");
        Ok(())
    } else if let Some(address) = &args.connect {
        lead(device, peer::connect(address, args.timeout)?, &args)?.finish()
    } else {
        lead_local_peer(device, &args)?.finish()
    }
}

fn lead_local_peer(device: Device, args: &Args) -> Result<Report> {
    let (peer, socket) = LocalPeer::spawn(&args.plugin, args.timeout)?;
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
        Err(error) => match peer.wait(POST_MORTEM_TIME) {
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
    supervise(socket, args.timeout, move |channel, pulse| {
        session::lead(device, channel, &workload, report, pulse)
    })
}

/// Runs one side until it ends or stalls or the peer fails, and tells the peer of a failure.
fn supervise<T: Send + 'static>(
    socket: Socket,
    timeout: Duration,
    side: impl FnOnce(&Channel, &Pulse) -> Result<T> + Send + 'static,
) -> Result<T> {
    let watchdog = Watchdog::new(timeout);
    let (channel, abort) = Channel::open(socket, timeout, watchdog.alarm())?;
    watchdog
        .run(move |pulse| side(&channel, pulse))
        .inspect_err(|error| abort.because(error))
}
