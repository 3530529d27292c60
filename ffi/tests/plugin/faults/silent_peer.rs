//! A peer that falls silent is lost if it is dead or cut off, and waited for if it is only stopped.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::{Context, Error, Handle, Result};

use super::flows::{Ends, Flows, Load, NAP, bystanders_edge};
use super::outage::{ALL_RAILS, Outage};
use super::{
    BYSTANDER, FAILING_OVER, PLAIN, figures, hosts, is_exhaustive, job_on, opposite, veth,
};
use crate::job::{Job, Started, finish_all};
use crate::rank::{RECEIVER, Rank, SENDER};
use crate::setup::Setup;
use crate::signals::{await_stop, die_here, signal, stop_here};
use crate::traffic::{assert_usable, poll};

/// Longer than any of the plugin's timeouts for a silent peer.
const STOPPED_FOR: Duration = Duration::from_secs(26);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Killed,
    CutOff(Outage),
}

impl Fate {
    fn befall(self, rank: &Rank) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
        if let Self::CutOff(outage) = self {
            outage.afflict(rank, ALL_RAILS);
        }
        rank.tell("struck", &now.as_nanos().to_ne_bytes());
        if self == Self::Killed {
            die_here();
        }
    }

    fn job(self, setup: Setup, victim: usize) -> Job {
        match self {
            Self::Killed => job_on(setup).victim(victim),
            Self::CutOff(_) => job_on(setup),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Moment {
    MidStream,
    /// The other end has requests posted, and nothing on the wire that could fail.
    Waiting,
}

fn assert_blames_peer(rank: &Rank, error: &Error, log: &Capture, words: &str) {
    assert!(rank.has_heard("struck"), "too soon: {error}");
    let struck_at = u128::from_ne_bytes(rank.hear("struck").try_into().unwrap());
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    figures::record(
        rank,
        "fault to error",
        now.saturating_sub(Duration::from_nanos_u128(struck_at)),
    );

    assert_eq!(error.code(), Some(ResultCode::REMOTE_ERROR), "{error}");
    let (host, warnings) = (hosts::name_of(rank, opposite(rank.number)), log.warnings());
    let blames = |line: &&String| line.contains(&host) && line.contains(words);
    assert_eq!(warnings.iter().filter(blames).count(), 1, "{warnings:#?}");
}

/// Ranks that are cut off wait too, as their exit would give the others an error to go by.
fn leave_together(rank: &Rank, context: Context, fate: Fate, victim: usize) -> Result<()> {
    rank.tell(&format!("done-{}", rank.number), &[]);
    for other in (0..rank.count).filter(|&other| other != victim || fate != Fate::Killed) {
        while !rank.has_heard(&format!("done-{other}")) {
            thread::sleep(NAP);
        }
    }
    context.finalize()
}

fn lose(setup: Setup, victim: usize, fate: Fate, moment: Moment) -> Started {
    let job = fate.job(setup, victim).case((fate, moment, victim));
    job.start(|rank| {
        let (context, log) = (hosts::boot(rank)?, Capture::all_threads());
        let doomed_ends = Ends::connect(rank, &context, &[(SENDER, RECEIVER)])?;
        // On a plain rail, an abort closes its context's endpoints.
        let apart = (!setup.fences()).then(|| rank.init()).transpose()?;
        let sound_ends = Ends::connect(
            rank,
            apart.as_ref().unwrap_or(&context),
            &[bystanders_edge(victim)],
        )?;
        let mut doomed = Flows::start(rank, "doomed", &doomed_ends, Load::MIXED)?;
        let mut sound = Flows::start(rank, "sound", &sound_ends, Load::EAGER)?;
        if rank.number == victim {
            doomed.advance()?;
            if moment == Moment::Waiting {
                thread::sleep(Duration::from_secs(1));
            }
            fate.befall(rank);
        }
        if rank.number == BYSTANDER {
            sound.idle_until(|| rank.has_heard(&format!("aborted-{}", opposite(victim))))?;
            assert_eq!(log.warnings(), [""; 0]);
        } else {
            let error = loop {
                if rank.has_heard("struck") {
                    thread::sleep(NAP);
                }
                sound.step()?;
                if let Err(error) = doomed.step() {
                    break error;
                }
            };
            assert_blames_peer(rank, &error, &log, " was lost");
            let again = doomed.step().unwrap_err();
            assert_eq!(again.code(), error.code());
            // Only the oldest request is tested. A sender that awaits receives may have none.
            let is_on_oldest = matches!(again, Error::Call { call: "test", .. });
            assert!(is_on_oldest || rank.number == SENDER, "{again}");
        }
        doomed.deregister()?;
        drop(doomed_ends);
        rank.tell(&format!("aborted-{}", rank.number), &[]);
        sound.finish()?;
        if rank.number != victim {
            assert_usable(&context)?;
        }
        drop(sound_ends);
        apart.map_or(Ok(()), Context::finalize)?;
        leave_together(rank, context, fate, victim)
    })
}

fn never_reach(setup: Setup, fate: Fate) -> Started {
    fate.job(setup, RECEIVER)
        .case((fate, "connect"))
        .start(|rank| {
            let (context, log) = (hosts::boot(rank)?, Capture::all_threads());
            let mut listener = None;
            if rank.number == RECEIVER {
                listener = Some(rank.listen(&context, SENDER)?);
                rank.hear("booted");
                fate.befall(rank);
            } else if rank.number == SENDER {
                rank.tell("booted", &[]);
                rank.hear("struck");
                // Lets a killed listener's sockets close.
                thread::sleep(Duration::from_secs(1));
                let handle = rank.hear(&format!("handle-{SENDER}-{RECEIVER}"));
                let mut connector =
                    context.connector(setup.device, Handle(handle.try_into().unwrap()));
                let error = loop {
                    match connector.connect() {
                        Ok(comm) => assert!(comm.is_none(), "it connected"),
                        Err(error) => break error,
                    }
                    thread::sleep(NAP);
                };
                assert_blames_peer(rank, &error, &log, " was never reached");
                assert_usable(&context)?;
            }
            drop(listener);
            leave_together(rank, context, fate, RECEIVER)
        })
}

/// The stopped rank both sends and receives.
fn wait_out_a_stop(setup: Setup) -> Started {
    Job::of(2).on(setup).case("stopped").start(|rank| {
        let (context, log) = (hosts::boot(rank)?, Capture::all_threads());
        let ends = Ends::connect(rank, &context, &[(0, 1), (1, 0)])?;
        let mut flows = Flows::start(rank, "both", &ends, Load::MIXED)?;
        flows.meet("flowing")?;
        if rank.number == 1 {
            stop_here(rank);
        } else {
            let (victim, since) = (await_stop(rank), Instant::now());
            flows.idle_until(|| since.elapsed() > STOPPED_FOR)?;
            signal(victim, libc::SIGCONT);
        }
        flows.meet("continued")?;
        flows.finish()?;
        assert_eq!(log.warnings(), [""; 0]);
        rank.barrier("checked");
        drop(ends);
        context.finalize()
    })
}

fn wait_out_a_stopped_listener(setup: Setup) -> Started {
    let job = Job::of(2).on(setup).case("stopped listener");
    job.start(|rank| {
        let (context, log) = (hosts::boot(rank)?, Capture::all_threads());
        if rank.number == RECEIVER {
            let mut listener = rank.listen(&context, SENDER)?;
            stop_here(rank);
            let _comm = poll(|| listener.accept())?;
            rank.barrier("connected");
        } else {
            let (victim, since) = (await_stop(rank), Instant::now());
            let handle = rank.hear(&format!("handle-{SENDER}-{RECEIVER}"));
            let mut connector = context.connector(setup.device, Handle(handle.try_into().unwrap()));
            while since.elapsed() < STOPPED_FOR {
                assert!(connector.connect()?.is_none(), "it connected");
                thread::sleep(NAP);
            }
            signal(victim, libc::SIGCONT);
            let _comm = poll(|| connector.connect())?;
            rank.barrier("connected");
        }
        assert_eq!(log.warnings(), [""; 0]);
        rank.barrier("checked");
        context.finalize()
    })
}

fn start_all(setup: Setup, fates: &[Fate]) -> Vec<Started> {
    let mut jobs = vec![wait_out_a_stop(setup), wait_out_a_stopped_listener(setup)];
    let mut cases = vec![(RECEIVER, Moment::MidStream), (SENDER, Moment::Waiting)];
    if is_exhaustive() || setup == Setup::VETH {
        cases.extend([(SENDER, Moment::MidStream), (RECEIVER, Moment::Waiting)]);
    }
    for &fate in fates {
        for &(victim, moment) in &cases {
            jobs.push(lose(setup, victim, fate, moment));
        }
        // Until the peer has accepted, only the NIC's error tells a silent path from a pause.
        if fate != Fate::CutOff(Outage::SILENCE) {
            jobs.push(never_reach(setup, fate));
        }
    }
    jobs
}

#[test]
fn on_the_simulated_efa_only_a_stopped_peer_is_waited_for() {
    let [errors, silence] = [Outage::ERRORS, Outage::SILENCE].map(Fate::CutOff);
    let fates = [Fate::Killed, errors, silence];
    let setups = FAILING_OVER.into_iter().chain(PLAIN);
    if is_exhaustive() {
        let shares = setups.zip([&fates[..], &fates, &fates[..2], &fates[..2]]);
        shares.for_each(|(setup, fates)| finish_all(start_all(setup, fates)));
    } else {
        let shares = setups.zip([&fates[..], &[], &fates[1..2], &fates[..1]]);
        finish_all(shares.flat_map(|(setup, fates)| start_all(setup, fates)));
    }
}

#[test]
fn on_veth_links_only_a_stopped_peer_is_waited_for() {
    if veth::are_possible() {
        let fates = [Fate::Killed, Fate::CutOff(Outage::LinkDown)];
        finish_all(start_all(Setup::VETH, &fates));
    }
}
