//! A run for each rail by itself.
//!
//! Each is an ordinary run between two new processes, whose only device is that rail's NIC, so one
//! that fails leaves the others to be measured. Between hosts, each has a side channel of its own,
//! and the first channel keeps the two hosts in step.

use std::process::Stdio;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::args::Args;
use super::channel::{Channel, DeviceRails, Message};
use super::comparison::{Comparison, Outcome, Pair};
use super::peer::{self, RailListener};
use super::rail_run::{ERROR_PREFIX, outcome_of, restrict_to_nic};
use super::watchdog::Heartbeat;
use crate::child::{Child, Output, POLL_INTERVAL};
use crate::plugin::Device;
use crate::survey::Survey;
use crate::terminal;

/// How long a follower may take to close, once its leader has ended.
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// This host's rails, and how to run on them.
#[derive(Debug)]
pub(super) struct Rails {
    devices: Vec<DeviceRails>,
    args: Args,
}

impl Rails {
    /// The rails of `--device`, or else of every device.
    pub(super) fn find(device: &Device, mut args: Args) -> Result<Self> {
        ensure!(
            device.is_multirail,
            "only multirail's plugin can be run rail by rail"
        );
        let output = Output::of(
            &mut Survey::command(|name| env::var_os(name))?,
            args.timeout,
        )?;
        let devices = match output
            .findings::<Survey>()
            .and_then(|survey| survey.devices)
        {
            Some(devices) => devices.map_err(|error| anyhow!(error))?,
            None => bail!("listing the rails {}", output.describe_ending()),
        };
        // In each run, the rail is device 0.
        let chosen = args.plugin.device.take();
        let devices = (devices.into_iter().enumerate())
            .filter(|&(number, _)| chosen.is_none_or(|chosen| chosen as usize == number))
            .map(|(number, device)| DeviceRails {
                number,
                nics: device.rails,
            });
        Ok(Self {
            devices: devices.collect(),
            args,
        })
    }

    /// Measures each rail against its counterpart on the peer at `channel`, or else against itself.
    pub(super) fn lead(
        &self,
        channel: Option<&Channel>,
        heartbeat: &Heartbeat,
    ) -> Result<Comparison> {
        let pairs = pair_up(&self.devices, &self.theirs(channel, heartbeat)?)?;
        let mut comparison = Comparison::new(&self.args.workload.sizes, self.args.json);
        for (done, pair) in pairs.iter().enumerate() {
            terminal::show_progress(
                done as f64 / pairs.len() as f64,
                format_args!("measuring {pair}"),
            );
            comparison.add(pair.clone(), self.measure(pair, channel, heartbeat)?)?;
        }
        comparison.remeasure_suspects(|pair| {
            terminal::show_progress(1.0, format_args!("measuring {pair} again"));
            self.measure(pair, channel, heartbeat)
        })?;
        if let Some(channel) = channel {
            channel.send(&Message::Goodbye)?;
            channel.expect(&Message::Goodbye)?;
        }
        Ok(comparison)
    }

    fn theirs(&self, channel: Option<&Channel>, heartbeat: &Heartbeat) -> Result<Vec<DeviceRails>> {
        let Some(channel) = channel else {
            return Ok(self.devices.clone());
        };
        heartbeat.begin("waiting for the peer's list of rails");
        channel.send(&Message::EachRail)?;
        match channel.receive()? {
            Message::Rails(devices) => Ok(devices),
            other => Err(other.out_of_turn()),
        }
    }

    /// The inner error is the rail's, and the outer one ends the whole run.
    fn measure(
        &self,
        pair: &Pair,
        channel: Option<&Channel>,
        heartbeat: &Heartbeat,
    ) -> Result<Outcome> {
        let args = &self.args;
        heartbeat.begin(format!("measuring {pair}"));
        let mut command = peer::side("bench", &args.plugin, args.timeout)?;
        command.arg("--json").args(args.workload.to_flags());
        command.args(
            args.connect
                .iter()
                .map(|address| format!("--connect={address}")),
        );
        restrict_to_nic(&mut command, &pair.nic);

        if let Some(channel) = channel {
            channel.send(&Message::RailBegins(pair.peer_nic.clone()))?;
        }
        let output = Output::watching(command.stdin(Stdio::null()), |leader| {
            loop {
                // The child has its own watchdog, so waiting for it counts as progress.
                heartbeat.beat();
                if let Some(status) = leader.wait(POLL_INTERVAL) {
                    break status.into();
                }
            }
        })?;
        if let Some(channel) = channel {
            channel.send(&Message::RailEnds)?;
            channel.expect(&Message::RailEnds)?;
        }

        let log = output.stderr.lines();
        for line in log.filter(|line| !line.starts_with(ERROR_PREFIX)) {
            terminal::note(format_args!("{}: {line}", pair.nic));
        }
        Ok(outcome_of(&output))
    }

    /// Follows a run on each rail that the leader names.
    pub(super) fn serve(
        &self,
        rail_listener: &RailListener,
        channel: &Channel,
        heartbeat: &Heartbeat,
    ) -> Result<()> {
        channel.send(&Message::Rails(self.devices.clone()))?;
        let is_ours = |nic: &String| self.devices.iter().any(|device| device.nics.contains(nic));
        loop {
            heartbeat.begin("waiting for the peer to choose a rail");
            match channel.receive()? {
                Message::RailBegins(nic) if is_ours(&nic) => {
                    self.follow(&nic, rail_listener, channel, heartbeat)?
                }
                Message::Goodbye => return channel.send(&Message::Goodbye),
                other => return Err(other.out_of_turn()),
            }
        }
    }

    fn follow(
        &self,
        nic: &str,
        rail_listener: &RailListener,
        channel: &Channel,
        heartbeat: &Heartbeat,
    ) -> Result<()> {
        heartbeat.begin(format!("waiting for the peer's run on {nic}"));
        let mut follower = None;
        // If the leader's own rail does not open, it never connects.
        while !channel.has_come(&Message::RailEnds)? {
            match &mut follower {
                None => {
                    follower = rail_listener
                        .try_accept()?
                        .map(|socket| self.start_follower(nic, socket))
                        .transpose()?
                }
                Some(running) => {
                    if running.wait(Duration::ZERO).is_none() {
                        heartbeat.beat();
                    }
                }
            }
            thread::sleep(POLL_INTERVAL);
        }
        if let Some(mut follower) = follower {
            follower.wait(CLOSING_TIME);
        }
        // Discard any connection that was never accepted, so that it is not taken for the next
        // rail's.
        rail_listener.try_accept()?;
        channel.send(&Message::RailEnds)
    }

    fn start_follower(&self, nic: &str, socket: socket2::Socket) -> Result<Child> {
        terminal::note(format_args!("running on {nic}"));
        let mut command = peer::follower(&self.args.plugin, self.args.timeout, socket, nic)?;
        restrict_to_nic(&mut command, nic);
        Child::spawn(&mut command).context("cannot follow the run")
    }
}

/// As in a job, a rail talks to the rail of the same index on the other host.
fn pair_up(ours: &[DeviceRails], theirs: &[DeviceRails]) -> Result<Vec<Pair>> {
    let mut pairs = Vec::new();
    for (ours, theirs) in ours.iter().zip(theirs) {
        let nics = ours.nics.iter().zip(&theirs.nics).enumerate();
        pairs.extend(nics.map(|(rail, (nic, peer_nic))| Pair {
            device: ours.number,
            rail,
            nic: nic.clone(),
            peer_nic: peer_nic.clone(),
        }));
    }
    ensure!(!pairs.is_empty(), "the two sides have no rail in common");
    let [here, there] = [ours, theirs].map(|devices| {
        devices
            .iter()
            .map(|device| device.nics.len())
            .sum::<usize>()
    });
    if here.max(there) > pairs.len() {
        let count = pairs.len();
        terminal::note(format_args!(
            "this side has {here} rails and the peer has {there}: measuring the {count} that pair up"
        ));
    }
    Ok(pairs)
}
