//! Rails that cannot fence. A loss there is an error that names the rail, and never a hang.

use std::thread;

use multirail_nccl_abi::client::log::Capture;

use super::flows::{Ends, Flows, Load, NAP};
use super::outage::set_cuts;
use super::{PLAIN, hosts, opposite};
use crate::job::{Job, Started, finish_all};
use crate::rank::{RECEIVER, SENDER};
use crate::setup::Setup;
use crate::traffic::{KIB, Plan, Stream, assert_usable, stream};

/// Streams until both ends fail, once `victim` has its `cuts`. It must log all of `words`.
fn fail_through(setup: Setup, victim: usize, cuts: &str, words: &[&str]) -> Started {
    // The first packet on a rail is a handshake's.
    let is_from_start = words.contains(&"handshake");
    Job::of(2).on(setup).case((victim, cuts)).start(|rank| {
        let (context, log) = (hosts::boot(rank)?, Capture::all_threads());
        let cut_if = |is_time| {
            if is_time && rank.number == victim {
                set_cuts(rank, cuts);
            }
        };
        cut_if(is_from_start);
        let ends = Ends::connect(rank, &context, &[(SENDER, RECEIVER)])?;
        let mut flows = Flows::start(rank, "only", &ends, Load::MIXED)?;
        if !is_from_start {
            flows.meet("flowing")?;
        }
        cut_if(!is_from_start);
        while flows.step().is_ok() {}
        if rank.number == victim {
            let (peer, warnings) = (hosts::name_of(rank, opposite(victim)), log.warnings());
            let says_all =
                |line: &String| line.contains(&peer) && words.iter().all(|it| line.contains(it));
            assert!(warnings.iter().any(says_all), "{warnings:#?}");
            set_cuts(rank, "");
        }
        // Close as an abort does, since that may be all that the other end hears.
        flows.deregister()?;
        drop(ends);
        context.finalize()?;
        rank.barrier("aborted");
        assert_usable(&rank.init()?)
    })
}

fn fail_at_either_end(setups: &[Setup], cuts: &str, words: &[&str]) {
    let cases = (setups.iter()).flat_map(|&setup| [SENDER, RECEIVER].map(|victim| (setup, victim)));
    finish_all(cases.map(|(setup, victim)| fail_through(setup, victim, cuts, words)));
}

/// Rail 2 carries only writes. With a later libfabric they need no handshake.
#[test]
fn a_lost_handshake_fails_both_ends() {
    fail_at_either_end(
        &[Setup::P5_OLD],
        "2:0-1:requests:out",
        &["handshake", "rail 2: "],
    );
}

/// After a lost message, the provider would acknowledge all later messages and deliver none.
#[test]
fn one_lost_message_fails_both_ends() {
    fail_at_either_end(&PLAIN, "0:0-1:requests:out", &["rail 0: "]);
}

#[test]
fn a_dead_rail_fails_both_ends() {
    let setups = PLAIN.into_iter().chain([Setup::P5_2_1]);
    let cases = setups.map(|setup| fail_through(setup, SENDER, "1:0:requests:both", &["rail 1: "]));
    finish_all(cases);
}

/// The receiver's first packet answers the sender's, and is the provider's own.
#[test]
fn under_sendrecv_a_lost_handshake_is_done_without() {
    finish_all([Setup::P4D, Setup::P4D_OLD].map(|setup| {
        let job = Job::of(2).on(setup).set("EFA_SIM_SILENCE_MS", 1);
        // With jitter, our acceptance could overtake the handshake and be lost in its place.
        job.set("EFA_SIM_JITTER_US", 0).start(|rank| {
            let (context, plan) = (rank.init()?, Plan::once(&[256 * KIB]));
            if rank.number == RECEIVER {
                set_cuts(rank, "0:0-1:requests:out");
                let comm = rank.accept(&context, SENDER)?;
                let mut receiving = Stream::new(&comm, plan)?;
                thread::sleep(NAP);
                // The provider's error is in a queue that is seldom read.
                (0..10_000).try_for_each(|_| receiving.step().map(drop))?;
                rank.tell("waited", &[]);
                receiving.run_to(1)?;
                rank.barrier("done");
            } else {
                let comm = rank.connect(&context, RECEIVER)?;
                rank.hear("waited");
                stream(&comm, plan)?;
                rank.barrier("done");
            }
            context.finalize()
        })
    }));
}

#[test]
fn a_network_on_which_everything_takes_over_a_second_is_no_error() {
    finish_all(PLAIN.map(|setup| {
        let job = Job::of(2).on(setup).set("EFA_SIM_DELAY_US", 1_200_000);
        job.start(|rank| {
            let (context, log) = (rank.init()?, Capture::all_threads());
            let plan = Plan::once(&[1024 * KIB]);
            if rank.number == SENDER {
                stream(&rank.connect(&context, RECEIVER)?, plan)?;
            } else {
                stream(&rank.accept(&context, SENDER)?, plan)?;
            }
            rank.barrier("done");
            assert_eq!(log.warnings(), [""; 0]);
            context.finalize()
        })
    }));
}

/// Immediates would then take the receives of the rail's only endpoint.
#[test]
fn efa_direct_gives_way_on_libfabric_2_1_if_unsolicited_writes_are_switched_off() {
    let job = Job::of(1).on(Setup::P5_2_1);
    job.set("FI_EFA_USE_UNSOLICITED_WRITE_RECV", "0")
        .run(|rank| {
            let log = Capture::all_threads();
            assert_usable(&rank.init()?)?;
            for words in ["fabric is efa (", "Rails do not fail over: that needs"] {
                assert!(
                    log.lines().iter().any(|line| line.text.contains(words)),
                    "{words}"
                );
            }
            Ok(())
        });
}
