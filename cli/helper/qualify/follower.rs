//! The host that listens: it does what the leader asks, and polls meanwhile.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use multirail_cli::terminal;
use serde_json::{Value, json};

use super::channel::{self, Channel, Request};
use super::host::Host;
use super::raw::Port;

const POLL_INTERVAL: Duration = Duration::from_micros(100);
/// What a leader may pile up on one port. No experiment comes near these.
const PENDING_MAX: usize = 1024;
const ROUTES_MAX: usize = 16;

pub(super) fn serve(host: &Host, mut channel: Channel) -> Result<()> {
    let replies = channel.sender()?;
    let (deliver, requests) = mpsc::sync_channel(1);
    thread::Builder::new().spawn(move || while deliver.send(channel.receive()).is_ok() {})?;
    let (mut port, mut failure) = (None::<Port>, None);
    loop {
        if let Some(Err(error)) = port.as_mut().map(Port::poll) {
            (port, failure) = (None, Some(error));
        }
        let request: Request = match requests.recv_timeout(POLL_INTERVAL) {
            Ok(request) => request?,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => bail!("lost the peer"),
        };
        let reply = match failure.take() {
            Some(error) if !matches!(request, Request::Close) => Err(error),
            _ => carry_out(&request, host, &mut port),
        };
        channel::send(&replies, &reply.map_err(|error| format!("{error:#}")))?;
        if let Request::Goodbye = request {
            terminal::note("finished: the other side has the results");
            return Ok(());
        }
    }
}

fn carry_out(request: &Request, host: &Host, port: &mut Option<Port>) -> Result<Value> {
    fn open(port: &mut Option<Port>) -> Result<&mut Port> {
        port.as_mut().context("no port is open")
    }
    match request {
        Request::Facts => return Ok(json!(host.facts)),
        Request::Counters => return Ok(json!(host.counters())),
        Request::Count(area, stamp) => return Ok(json!(host.memory.target(*area).count(*stamp))),
        Request::Tally => {
            // The leader takes "pending" to be true of some time after it asked.
            let port = open(port)?;
            port.poll()?;
            return Ok(json!(port.tally()));
        }
        Request::Open(card) => {
            *port = None;
            let port = port.insert(Port::open(&host.nic, host.memory)?);
            port.aim(card)?;
            return Ok(json!(port.card()?));
        }
        Request::Aim(card) => {
            let port = open(port)?;
            ensure!(port.route_count() < ROUTES_MAX, "too many addresses");
            port.aim(card)?;
        }
        Request::Fill(area, stamp) => host.memory.source(*area).fill(*stamp),
        Request::Post(op, count) => {
            let port = open(port)?;
            ensure!(port.tally().pending < PENDING_MAX, "too many operations");
            port.post(*op, *count)?;
        }
        Request::ReplaceInitiator => {
            let port = open(port)?;
            port.cancel()?;
            port.reopen_if_closed()?;
        }
        Request::Close | Request::Goodbye => *port = None,
    }
    Ok(Value::Null)
}
