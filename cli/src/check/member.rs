//! What every host does: it reports to the coordinator, leads the runs that it is given, and follows
//! those of others.

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::admission::{Admission, Stranger};
use super::args::Args;
use super::inventory::{Inventory, NICS_MAX, tidy};
use super::message::{self, Connection, Message, Order, Workload};
use crate::bench::{RailEnd, Rates};
use crate::environment::Environment;

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// How a member's work for one coordinator ends.
#[derive(Debug)]
pub(super) enum Ending {
    Verdict {
        ok: bool,
    },
    /// The coordinator is there, and will not have this host.
    Refused(anyhow::Error),
    /// It never answered, or stopped. With the address of rank 1, if it gave that.
    Lost(anyhow::Error, Option<IpAddr>),
}

pub(super) struct Member {
    args: Args,
    admission: Admission,
    rank: usize,
    name: String,
    port: u16,
    environment: Environment,
    inventory: OnceLock<Inventory>,
}

impl Member {
    /// It follows runs from now on.
    pub(super) fn start(
        args: &Args,
        admission: &Admission,
        rank: usize,
        name: String,
    ) -> Result<Arc<Self>> {
        let listener = TcpListener::bind((args.bind, 0))
            .with_context(|| format!("cannot listen on {}", args.bind))?;
        let member = Arc::new(Self {
            args: args.clone(),
            admission: admission.clone(),
            rank,
            name,
            port: listener.local_addr()?.port(),
            environment: Environment::of_a_job(Path::new("/")),
            inventory: OnceLock::new(),
        });
        let follower = Arc::clone(&member);
        // The leader reports a failure, as it finds the connection closed.
        admission.serve(listener, move |stream| drop(follower.follow(stream)));
        Ok(member)
    }

    /// Works for the coordinator on `host`.
    pub(super) fn work_for(&self, host: &str) -> Ending {
        let mut standby = None;
        match self
            .join(host)
            .and_then(|stream| self.obey(stream, &mut standby))
        {
            Ok(ending) => ending,
            Err(error) if error.is::<Stranger>() => Ending::Refused(error),
            Err(error) => Ending::Lost(error, standby),
        }
    }

    /// Any error may pass: the coordinator may start late, and a pod's name resolves only then.
    fn join(&self, host: &str) -> Result<TcpStream> {
        let start = Instant::now();
        let mut failure = anyhow!("it has no address");
        loop {
            match (host, self.args.port).to_socket_addrs() {
                Err(error) => failure = error.into(),
                Ok(addresses) => {
                    for address in addresses {
                        match self.admission.connect(address) {
                            Err(error) if !error.is::<Stranger>() => failure = error,
                            outcome => return outcome,
                        }
                    }
                }
            }
            if start.elapsed() >= self.args.wait {
                return Err(failure.context(format!("cannot reach its port {}", self.args.port)));
            }
            thread::sleep(RETRY_INTERVAL);
        }
    }

    fn obey(&self, stream: TcpStream, standby: &mut Option<IpAddr>) -> Result<Ending> {
        let coordinator = stream.peer_addr()?.ip();
        let connection = Connection::new(stream, self.args.timeout)?;
        let (rank, name, port) = (self.rank, self.name.clone(), self.port);
        connection.send(&Message::Hello { rank, name, port })?;
        let inspect = || Inventory::of_this_host(&self.args, &self.environment);
        let inventory = self.inventory.get_or_init(inspect).clone().tidied();
        // If a send fails, what the coordinator has sent may say why.
        let _ = connection.send(&Message::Inventory(inventory));
        loop {
            match connection.receive()? {
                Message::Standby(place) => *standby = Some(place.unwrap_or(coordinator)),
                Message::Measure(workload, orders) => {
                    ensure!(orders.len() <= NICS_MAX, "it asks for too many runs");
                    let outcomes = self.lead_all(workload, &orders, coordinator);
                    let _ = connection.send(&Message::Measured(outcomes));
                }
                Message::Verdict { ok } => return Ok(Ending::Verdict { ok }),
                Message::Refused(reason) => return Ok(Ending::Refused(anyhow!(tidy(&reason)))),
                _ => bail!("it sent a message out of turn"),
            }
        }
    }

    fn lead_all(
        &self,
        workload: Workload,
        orders: &[Order],
        coordinator: IpAddr,
    ) -> Vec<Result<Rates, String>> {
        thread::scope(|scope| {
            let start = |order| scope.spawn(move || self.lead(workload, order, coordinator));
            let runs = Vec::from_iter(orders.iter().map(start)).into_iter();
            let outcomes = runs.map(|run| run.join().expect("leading does not panic"));
            outcomes
                .map(|it| it.map_err(|error| tidy(&format!("{error:#}"))))
                .collect()
        })
    }

    fn lead(&self, workload: Workload, order: &Order, coordinator: IpAddr) -> Result<Rates> {
        let end = self.rail_end(order.nic, workload)?;
        let address = SocketAddr::new(order.peer.unwrap_or(coordinator), order.peer_port);
        let stream = (self.admission.connect(address))
            .with_context(|| format!("the rail was not tried, as TCP does not reach {address}"))?;
        let nic = order.peer_nic;
        message::write(&stream, &Message::Follow { nic, workload })?;
        end.lead(stream, workload.size, workload.time)
    }

    fn follow(&self, stream: TcpStream) -> Result<()> {
        match message::read(&stream)? {
            Message::Follow { nic, workload } => self.rail_end(nic, workload)?.follow(stream),
            _ => bail!("it sent a message out of turn"),
        }
    }

    fn rail_end(&self, nic: usize, workload: Workload) -> Result<RailEnd<'_>> {
        let nic = self.inventory.get().and_then(|it| it.nics.get(nic));
        let nic = nic.context("this host has no such NIC")?;
        Ok(RailEnd {
            nic: &nic.name,
            gpu: nic.gpu.as_deref(),
            environment: &self.environment,
            timeout: self.args.timeout,
            time_max: workload.time_max(self.args.timeout),
        })
    }
}
