//! More peers fall silent than a rail has probes for.

use std::thread;
use std::time::{Duration, Instant};

use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::{Context, Receiving, RecvComm, Result, SendComm};

use super::flows::NAP;
use super::outage::{ALL_RAILS, Outage};
use crate::job::{Job, Started, finish_all};
use crate::rank::Rank;
use crate::setup::Setup;
use crate::signals::{await_stop, signal, stop_here};
use crate::traffic::{Plan, Stream, poll};

const HUB: usize = 0;
const CROWD: usize = 1;
const LONER: usize = 2;

/// Each of the crowd's contexts is a peer.
const PEERS: usize = 12;

/// A queue this small gives a rail fewer probes than there are peers.
const QUEUE_DEPTH: usize = 128;

/// Long enough for the crowd's peers to occupy every probe.
const HEAD_START: Duration = Duration::from_secs(6);

/// The hub's wait for a message that never comes, on each of some connections.
struct Waits<'a> {
    open: Vec<Stream<'a, Receiving>>,
    /// Kept, since deregistering a receive's buffer closes the engine on plain rails.
    lost: Vec<Stream<'a, Receiving>>,
}

impl<'a> Waits<'a> {
    fn on(comms: &'a [RecvComm]) -> Result<Self> {
        let plan = Plan::once(&[64]);
        let streams = comms.iter().map(|comm| Stream::new(comm, plan));
        let (open, lost) = (streams.collect::<Result<_>>()?, Vec::new());
        Ok(Self { open, lost })
    }

    /// Returns how many have not ended with the loss of their peer.
    fn left(&mut self) -> usize {
        thread::sleep(NAP);
        self.lost.extend(self.open.extract_if(.., |stream| {
            let code = stream.step().err().map(|error| error.code());
            assert!(code.is_none_or(|it| it == Some(ResultCode::REMOTE_ERROR)));
            code.is_some()
        }));
        self.open.len()
    }

    fn stay(&mut self, time: Duration) {
        let (count, start) = (self.open.len(), Instant::now());
        while start.elapsed() < time {
            assert_eq!(self.left(), count);
        }
    }
}

fn peers_at(rank: usize) -> usize {
    if rank == CROWD { PEERS } else { 1 }
}

fn join_the_hub(rank: &Rank) -> Result<Vec<(SendComm, Context)>> {
    let join = |peer| {
        let context = rank.init()?;
        rank.hear(&format!("turn-{}-{peer}", rank.number));
        Ok((rank.connect(&context, HUB)?, context))
    };
    (0..peers_at(rank.number)).map(join).collect()
}

fn admit(hub: &Rank, context: &Context, from: usize) -> Result<Vec<RecvComm>> {
    let admit = |peer| {
        let mut listener = hub.listen(context, from)?;
        hub.tell(&format!("turn-{from}-{peer}"), &[]);
        poll(|| listener.accept())
    };
    (0..peers_at(from)).map(admit).collect()
}

/// All connect to the hub, and then `strike`. The hub goes on to `wait` for the crowd and the loner.
fn start(
    job: Job,
    strike: fn(&Rank),
    wait: fn(&Rank, Waits<'_>, &[RecvComm]) -> Result<()>,
) -> Started {
    job.set("OFI_NCCL_CQ_SIZE", QUEUE_DEPTH).start(|rank| {
        if rank.number != HUB {
            let _peers = join_the_hub(rank)?;
            rank.barrier("admitted");
            strike(rank);
            rank.hear("done");
            return Ok(());
        }
        let context = rank.init()?;
        let (crowd, loner) = (admit(rank, &context, CROWD)?, admit(rank, &context, LONER)?);
        rank.barrier("admitted");
        strike(rank);
        wait(rank, Waits::on(&crowd)?, &loner)?;
        rank.tell("done", &[]);
        Ok(())
    })
}

/// The hub returns once `victim` has the `outage`.
fn cut_off(rank: &Rank, victim: usize, outage: Outage) {
    if rank.number == victim {
        outage.afflict(rank, ALL_RAILS);
        rank.tell("struck", &[]);
    } else if rank.number == HUB {
        rank.hear("struck");
    }
}

fn await_every_loss(_: &Rank, mut crowd: Waits<'_>, _: &[RecvComm]) -> Result<()> {
    while crowd.left() > 0 {}
    Ok(())
}

/// Silent peers keep their probes, so those beyond the first few are lost only by the NIC's errors.
fn lose_a_crowd() -> Started {
    let strike = |rank: &Rank| cut_off(rank, CROWD, Outage::ERRORS);
    let job = Job::of(3).on(Setup::P5).case("cut off");
    start(job, strike, await_every_loss)
}

/// On this fabric, the hub can tell a silent peer from a pause only by probing its own NIC.
fn lose_a_crowd_to_dead_nics() -> Started {
    let strike = |rank: &Rank| cut_off(rank, HUB, Outage::Cut("requests:both:self:silent"));
    let job = Job::of(3).on(Setup::P5_EFA).case("dead NICs");
    start(job, strike, await_every_loss)
}

fn lose_one_beside_a_stopped_crowd() -> Started {
    let strike = |rank: &Rank| match rank.number {
        CROWD => stop_here(rank),
        _ => cut_off(rank, LONER, Outage::SILENCE),
    };
    let job = Job::of(3).on(Setup::P5).case("stopped");
    start(job, strike, |rank, mut crowd, loner| {
        let stopped = await_stop(rank);
        crowd.stay(HEAD_START);
        let mut loner = Waits::on(loner)?;
        while loner.left() > 0 {
            assert_eq!(crowd.left(), PEERS);
        }
        signal(stopped, libc::SIGCONT);
        Ok(())
    })
}

#[test]
fn in_a_crowd_the_silent_are_lost_and_no_others() {
    finish_all([
        lose_a_crowd(),
        lose_a_crowd_to_dead_nics(),
        lose_one_beside_a_stopped_crowd(),
    ]);
}
