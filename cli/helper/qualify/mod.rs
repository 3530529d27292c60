//! `multirail qualify`: experiments on what SAFETY.md assumes of the hardware.
//!
//! The host that connects leads. Whatever must be timed closely happens there, and the follower
//! only posts what it is asked to.

mod channel;
mod experiments;
mod follower;
mod host;
mod lab;
mod memory;
mod raw;
mod report;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use anyhow::{Result, bail, ensure};
use multirail_cli::qualify::Args;

use self::channel::{Channel, Request};
use self::experiments::Experiment;
use self::host::{Facts, Host};
use self::lab::{Event, Lab, Verdict};
use self::report::Report;

pub(crate) fn run(args: &Args) -> Result<()> {
    let chosen = experiments::choose(&args.only)?;
    let host = Host::find()?;
    if let Some(address) = &args.listen {
        // The leader is silent while it waits, and must be the first to give up.
        let timeout = args.timeout.saturating_mul(3);
        return follower::serve(&host, Channel::accept(address, timeout)?);
    }
    let mut report = Report::create(&args.output, args.rounds)?;
    let mut peer = Channel::open(args.connect()?, args.timeout)?;
    let theirs: Facts = peer.ask(&Request::Facts)?;
    report.begin([host.facts.clone(), theirs.clone()])?;
    let ours = &host.facts;
    ensure!(
        (&ours.fabric, ours.emulates_writes) == (&theirs.fabric, theirs.emulates_writes),
        "the hosts differ in their fabric or in RDMA write: use two of one kind, with the same libfabric"
    );

    // A call into a driver may never return, so this thread only watches and reports.
    let (events, inbox) = mpsc::sync_channel(0);
    let (rounds, timeout) = (args.rounds, args.timeout);
    let worker = thread::Builder::new().spawn(move || {
        let lab = Lab::new(host, peer, theirs, rounds, timeout, events);
        lead(lab, &chosen)
    })?;
    loop {
        // A wait that gives up by itself has a better error, so it gets the time to.
        match inbox.recv_timeout(timeout.saturating_mul(2)) {
            Ok(event) => report.note(event)?,
            Err(RecvTimeoutError::Timeout) => return report.end(Some("a call never returned")),
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    match worker.join() {
        Ok(Ok(())) => report.end(None),
        Ok(Err(error)) => report.end(Some(&format!("{error:#}"))),
        Err(_) => bail!("an experiment panicked"),
    }
}

/// Fails only if the peer is lost.
fn lead(mut lab: Lab, chosen: &[&'static Experiment]) -> Result<()> {
    let before = lab.counters()?;
    lab.announce(Event::Counted(before));
    for &experiment in chosen {
        lab.announce(Event::Began(experiment));
        // This waits until the file names the experiment, which may crash at once.
        lab.announce(Event::Progressed);
        let outcome = (experiment.run)(&mut lab);
        // This also brings the errors of requests that the experiment did not wait for.
        let verdict = match (outcome, lab.peer.ask::<()>(&Request::Close)) {
            (Ok(Verdict::Held(_)), Err(error)) => Err(error),
            (outcome, _) => outcome,
        };
        match lab.counters() {
            Ok(after) => lab.announce(Event::Ended(experiment, verdict, Some(after))),
            Err(error) => {
                // The fault may be why the peer was lost.
                if let Ok(Verdict::Broken(_)) = verdict {
                    lab.announce(Event::Ended(experiment, verdict, None));
                }
                return Err(error);
            }
        }
    }
    lab.peer.ask(&Request::Goodbye)
}
