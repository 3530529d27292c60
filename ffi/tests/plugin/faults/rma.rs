//! Rails die under one-sided operations. No signal may come early, twice or never.

use multirail_nccl_abi::client::Result;
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::rma::Signal;
use multirail_nccl_abi::rma::Version;

use super::outage::{Outage, set_cuts};
use super::{hosts, veth};
use crate::job::Job;
use crate::rank::Rank;
use crate::rma::experts::{CONTEXTS, Experts};
use crate::rma::member::{Member, P5_GPU, SIGNALS, span};
use crate::setup::Setup;
use crate::traffic::MIB;

/// Dispatches and combines, with `afflict` called after the first round, until some rank has warned
/// of each of `rails`, and for two rounds more.
fn outlast(rank: &Rank, rails: &[usize], afflict: impl FnOnce()) -> Result<()> {
    let log = Capture::all_threads();
    let mut member = Member::join_as(rank, Version::V16, CONTEXTS)?;
    let mut experts = Experts::new(rank, &member)?;
    experts.round(&mut member)?;
    afflict();
    let topic = |rail| format!("rail-{rail}-is-down");
    for round in 0.. {
        experts.round(&mut member)?;
        for &rail in rails {
            let words = [&format!("rail {rail} to "), " is down"];
            if (log.warnings().iter()).any(|line| words.iter().all(|it| line.contains(it))) {
                std::fs::write(rank.folder.join(topic(rail)), []).unwrap();
            }
        }
        let verdict = format!("verdict-{round}");
        if rank.number == 0 {
            let is_over = rails.iter().all(|&rail| rank.has_heard(&topic(rail)));
            rank.tell(&verdict, &[is_over.into()]);
        }
        member.until(|| rank.has_heard(&verdict))?;
        if rank.hear(&verdict) == [1] {
            break;
        }
    }
    (0..2).try_for_each(|_| experts.round(&mut member))?;
    assert!(!member.set.has_error()?);
    experts.finish();
    Ok(())
}

#[test]
fn eight_ranks_dispatch_and_combine_while_rails_die() {
    Job::of(8).on(P5_GPU).run(|rank| {
        // Each cut begins some packets into a round.
        let cuts = match rank.number {
            1 => "0:9:requests:both:self",
            4 => "1:5:replies:both",
            6 => "2:7:late:both",
            _ => "",
        };
        outlast(rank, &[0, 1, 2], || set_cuts(rank, cuts))
    });
}

#[test]
fn a_rail_falls_silent_under_signals() {
    Job::of(3).on(Setup::P5_SOLICITED).run(|rank| {
        let cuts = ["", "0:6:requests:both:silent", ""][rank.number];
        outlast(rank, &[0], || set_cuts(rank, cuts))
    });
}

/// Without failover, a stripe on a silent rail holds up its own context for good.
#[test]
fn a_context_that_is_held_up_holds_up_no_other() {
    let job = Job::of(2).on(Setup::P5).set("MULTIRAIL_FAILOVER", "off");
    job.run(|rank| {
        let mut member = Member::join_as(rank, Version::V16, 2)?;
        let (other_set, window) = (
            member.comm.create_context(1)?,
            member.comm.register(2 * MIB, SIGNALS)?,
        );
        if rank.number == 1 {
            set_cuts(rank, "3:0:requests:in:silent");
        }
        rank.barrier("cut");
        if rank.number == 0 {
            let stripes = Some(span(&window, MIB, MIB, MIB));
            let (set, signal) = (&member.set, |offset| Signal::increment(window.at(offset)));
            _ = member.proxy.iput_signal(set.to(0, 1), stripes, signal(0))?;
            _ = member.proxy.iput_signal(set.to(1, 1), None, signal(8))?;
            _ = member
                .proxy
                .iput_signal(other_set.to(0, 1), None, signal(8))?;
            return member.until(|| rank.has_heard("checked"));
        }
        member.until(|| window.counter(8) == 2)?;
        assert_eq!(window.counter(0), 0);
        rank.tell("checked", &[]);
        Ok(())
    });
}

#[test]
fn a_tcp_link_goes_down_under_signals() {
    if !veth::are_possible() {
        return;
    }
    Job::of(2).on(Setup::VETH).run(|rank| {
        let _net = hosts::boot(rank)?;
        outlast(rank, &[0], || {
            if rank.number == 1 {
                Outage::LinkDown.afflict(rank, &[0]);
            }
        })
    });
}
