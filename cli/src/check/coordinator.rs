//! What rank 0 does besides being a member: it gathers the hosts, gives out runs step by step, and
//! reports.

use std::io::{self, IsTerminal};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use humantime::format_duration;

use super::admission::Admission;
use super::args::Args;
use super::evidence::{Evidence, Pair, Run};
use super::fleet::{self, Host, Layout};
use super::inventory::{INVENTORY_TIMEOUTS, tidy};
use super::job::{Job, SECRET_VARIABLE};
use super::message::{self, Connection, Message, Order, Place, Workload};
use super::report::Report;
use super::{partners, text};
use crate::terminal::{self, note};
use crate::units::counted;

/// How many events may wait. Beyond that, members' messages stay in their sockets.
const EVENTS_MAX: usize = 64;

enum Event {
    /// The connection and its first message.
    Joined(TcpStream, Message),
    Heard(usize, Result<Message>),
}

/// The coordinator's line to a member.
struct Line {
    connection: Arc<Connection>,
    place: Place,
    port: u16,
    /// The runs that it is leading.
    awaited: Vec<Pair>,
}

pub(super) struct Coordinator<'a> {
    args: &'a Args,
    hosts: Vec<Host>,
    /// By rank. A host has one from when it joins until it is lost.
    lines: Vec<Option<Line>>,
    events: (SyncSender<Event>, Receiver<Event>),
    runs: Vec<Run>,
}

impl<'a> Coordinator<'a> {
    pub(super) fn new(
        args: &'a Args,
        job: &Job,
        admission: &Admission,
        listener: TcpListener,
    ) -> Self {
        let events = mpsc::sync_channel(EVENTS_MAX);
        let joined = events.0.clone();
        admission.serve(listener, move |stream| {
            if let Ok(first) = message::read(&stream) {
                let _ = joined.send(Event::Joined(stream, first));
            }
        });
        let host = |rank| Host {
            name: (job.hosts.get(rank))
                .map_or_else(|| format!("rank {rank}"), |it: &String| tidy(it)),
            ..Host::default()
        };
        Self {
            args,
            hosts: (0..job.size).map(host).collect(),
            lines: (0..job.size).map(|_| None).collect(),
            events,
            runs: Vec::new(),
        }
    }

    /// Checks the fleet and prints the report. Returns whether all is well.
    pub(super) fn run(mut self) -> Result<bool> {
        self.gather()?;
        let layout = Layout::of(&self.hosts);
        let evidence = self.measure(&layout);
        terminal::end_progress();
        let report = Report::new(&self.hosts, &layout, &evidence, &self.args.may_differ);
        // The report comes first, since a launcher may end the job when a member exits with 1.
        let printed = terminal::print(match self.args.json {
            true => serde_json::to_string_pretty(&report)?,
            false => text::render(&report),
        });
        let ok = report.ok;
        for line in self.lines.iter().flatten() {
            let _ = line.connection.send(&Message::Verdict { ok });
        }
        printed.map(|()| ok)
    }

    fn gather(&mut self) -> Result<()> {
        let (size, wait) = (self.hosts.len(), self.args.wait);
        announce(0.0, format!("waiting for {size} hosts"));
        let why = format!("it did not join within {}", format_duration(wait));
        self.wait_for(wait, &why, |_, line| line.is_none());
        let joined = self.lines.iter().flatten().count();
        // Otherwise a coordinator that is cut off would have all the others replaced.
        ensure!(
            joined >= 2,
            "no other host joined on port {} within {}. If they were started, this one is cut off, \
             started too late, or has another {SECRET_VARIABLE}",
            self.args.port,
            format_duration(wait)
        );
        if let Some(standby) = self.lines[1].as_ref().map(|line| line.place) {
            (0..size).for_each(|rank| self.send(rank, &Message::Standby(standby)));
        }
        announce(
            0.05,
            format!("running doctor on {}", counted(joined, "host")),
        );
        let time = INVENTORY_TIMEOUTS * self.args.timeout;
        self.wait_for(time, "it hangs in doctor", |host, _| {
            host.inventory.is_none()
        });
        fleet::fail_shared_names(&mut self.hosts);
        Ok(())
    }

    fn measure(&mut self, layout: &Layout) -> Evidence {
        let Args {
            size,
            time,
            timeout,
            ..
        } = *self.args;
        let workload = Workload { size, time };
        loop {
            let nics = layout.live_nics(&self.hosts);
            let evidence = Evidence::new(&nics, &self.runs, self.args.min_bandwidth);
            let step = partners::next_step(&evidence);
            if step.is_empty() {
                return evidence;
            }
            let records = evidence.slots.values().flat_map(|it| it.values());
            let (proven, all) = (records.filter(|it| it.is_proven).count(), nics.len());
            announce(
                0.2 + 0.8 * proven as f64 / all as f64,
                format!(
                    "{proven} of {all} NICs are good; measuring {}",
                    counted(step.len(), "pair")
                ),
            );
            for rank in 0..self.hosts.len() {
                let pairs = step.iter().filter(|pair| pair.ranks[0] == rank);
                let (pairs, orders): (_, Vec<_>) = pairs
                    .filter_map(|&pair| Some((pair, self.order(pair, layout)?)))
                    .unzip();
                if let Some(line) = self.lines[rank].as_mut().filter(|_| !orders.is_empty()) {
                    line.awaited = pairs;
                    self.send(rank, &Message::Measure(workload, orders));
                }
            }
            // A leader also needs time to reach its follower, and to kill a run that hangs.
            let time = workload.time_max(timeout) + 3 * timeout;
            self.wait_for(time, "it hangs in a run", |_, line| {
                line.is_some_and(|it| !it.awaited.is_empty())
            });
        }
    }

    fn order(&self, pair: Pair, layout: &Layout) -> Option<Order> {
        let [nic, peer_nic] = pair.ranks.map(|rank| layout.slots[&pair.slot][&rank]);
        let follower = self.lines[pair.ranks[1]].as_ref()?;
        Some(Order {
            nic,
            peer: follower.place,
            peer_port: follower.port,
            peer_nic,
        })
    }

    /// Handles events until no host `is_late`. Those that still are after `time` are lost.
    fn wait_for(&mut self, time: Duration, why: &str, is_late: fn(&Host, Option<&Line>) -> bool) {
        let start = Instant::now();
        loop {
            let late = Vec::from_iter((0..self.hosts.len()).filter(|&rank| {
                let host = &self.hosts[rank];
                host.lost.is_none() && is_late(host, self.lines[rank].as_ref())
            }));
            if late.is_empty() {
                return;
            }
            let left = time.checked_sub(start.elapsed());
            match left.and_then(|left| self.events.1.recv_timeout(left).ok()) {
                Some(Event::Joined(stream, first)) => drop(self.welcome(stream, first)),
                Some(Event::Heard(rank, message)) => {
                    if let Err(error) = message.and_then(|message| self.take(rank, message)) {
                        self.lose(rank, &format!("{error:#}"));
                    }
                }
                None => late.into_iter().for_each(|rank| self.lose(rank, why)),
            }
        }
    }

    fn welcome(&mut self, stream: TcpStream, first: Message) -> Result<()> {
        let Message::Hello { rank, name, port } = first else {
            bail!("it sent a message out of turn");
        };
        let refusal = match self.hosts.get(rank) {
            None => Some("the job has fewer hosts"),
            Some(host) if host.lost.is_some() => Some("the check has begun without that rank"),
            Some(_) => self.lines[rank]
                .as_ref()
                .map(|_| "another host has that rank"),
        };
        if let Some(refusal) = refusal {
            note(format_args!(
                "refused {} as rank {rank}: {refusal}",
                tidy(&name)
            ));
            return message::write(&stream, &Message::Refused(refusal.into()));
        }
        // A member cannot name an address, so it cannot send the others to a third party.
        let [address, own] =
            [stream.peer_addr()?, stream.local_addr()?].map(|it| it.ip().to_canonical());
        let place = (!address.is_loopback() && address != own).then_some(address);
        let connection = Connection::new(stream, self.args.timeout)?;
        let (reader, heard) = (Arc::clone(&connection), self.events.0.clone());
        thread::Builder::new().spawn(move || {
            loop {
                let message = reader.receive();
                let is_last = message.is_err();
                if heard.send(Event::Heard(rank, message)).is_err() || is_last {
                    break;
                }
            }
        })?;
        self.hosts[rank].name = tidy(&name);
        self.lines[rank] = Some(Line {
            connection,
            place,
            port,
            awaited: Vec::new(),
        });
        Ok(())
    }

    fn take(&mut self, rank: usize, message: Message) -> Result<()> {
        let (host, Some(line)) = (&mut self.hosts[rank], &mut self.lines[rank]) else {
            return Ok(());
        };
        match message {
            Message::Inventory(it) if host.inventory.is_none() => {
                host.inventory = Some(it.tidied())
            }
            Message::Measured(outcomes) if outcomes.len() == line.awaited.len() => {
                let outcomes = outcomes
                    .into_iter()
                    .map(|it| it.map_err(|error| tidy(&error)));
                let runs = line.awaited.drain(..).zip(outcomes);
                self.runs
                    .extend(runs.map(|(pair, outcome)| Run { pair, outcome }));
            }
            _ => bail!("it sent a message out of turn"),
        }
        Ok(())
    }

    fn send(&mut self, rank: usize, message: &Message) {
        if let Some(Err(error)) = self.lines[rank]
            .as_ref()
            .map(|it| it.connection.send(message))
        {
            self.lose(rank, &format!("{error:#}"));
        }
    }

    /// The check goes on without this host. The first reason stands.
    pub(super) fn lose(&mut self, rank: usize, why: &str) {
        if let Some(line) = self.lines[rank].take() {
            // Otherwise a host that wakes would take the coordinator for lost.
            let _ = line
                .connection
                .send(&Message::Refused(format!("it gave up on this host: {why}")));
            line.connection.close();
        }
        let host = &mut self.hosts[rank];
        if host.lost.is_none() {
            note(format_args!("going on without {}: {why}", host.name));
            host.lost = Some(tidy(why));
        }
    }
}

/// A launcher gives its job no terminal, and so no bar.
fn announce(share: f64, activity: String) {
    match io::stderr().is_terminal() {
        true => terminal::show_progress(share, activity),
        false => note(activity),
    }
}
