//! Rails die while others live, and come back. NCCL must notice nothing.

use std::time::Instant;

use multirail_nccl_abi::client::Result;
use multirail_nccl_abi::client::log::Capture;

use super::flows::{Ends, Flows, Load, bystanders_edge};
use super::outage::{ALL_RAILS, Outage};
use super::{BYSTANDER, FAILING_OVER, figures, hosts, is_exhaustive, job_on, opposite, veth};
use crate::buffers::Memory;
use crate::job::finish_all;
use crate::rank::{RECEIVER, Rank, SENDER};
use crate::setup::Setup;

/// The rail that carries the small messages of a process's first connection.
const HOME: usize = 0;

/// What follows once the rails have died, one by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Story {
    Mended,
    /// All buffers are deregistered and replaced before the mending.
    NewBuffers,
    /// After the mending all other rails die, so the mended ones must carry everything.
    ThenTheOthers,
    NeverMended,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    outage: Outage,
    /// The rank whose NICs or links it is.
    victim: usize,
    rails: &'static [usize],
    dies_before_connect: bool,
    story: Story,
    load: Load,
    /// The receiver's.
    memory: Memory,
}

impl Case {
    const fn new(outage: Outage, victim: usize) -> Self {
        Self {
            outage,
            victim,
            rails: &[1],
            dies_before_connect: false,
            story: Story::Mended,
            load: Load::MIXED,
            memory: Memory::Host,
        }
    }

    fn at_either_end(outages: &[Outage]) -> impl Iterator<Item = Self> {
        (outages.iter()).flat_map(|&outage| [SENDER, RECEIVER].map(|end| Self::new(outage, end)))
    }
}

/// What one rank's log says of its rails.
struct News {
    log: Capture,
    peer: String,
}

impl News {
    fn count(&self, rail: usize, words: &str) -> usize {
        let parts = [&format!("rail {rail} to "), &self.peer, words];
        let lines = self.log.lines().into_iter();
        lines
            .filter(|line| parts.iter().all(|part| line.text.contains(part)))
            .count()
    }

    fn is_down(&self, rail: usize) -> bool {
        self.count(rail, " is down") > self.count(rail, " is back in use")
    }

    fn assert_one_warning_at_most_for_each(&self, rails: &[usize]) {
        let mut warnings = self.log.warnings();
        // Whose NIC it is may follow.
        warnings.retain(|line| !line.contains("Our NIC "));
        let counts = rails.iter().map(|&rail| self.count(rail, " is down"));
        assert!(counts.clone().all(|count| count <= 1), "{warnings:#?}");
        assert_eq!(warnings.len(), counts.sum::<usize>(), "{warnings:#?}");
    }
}

/// A rail that is dead one way may look sound from one end, so either end's warning will do.
fn await_warning(rank: &Rank, flows: &mut Flows, news: &News, rail: usize) -> Result<()> {
    let topic = |end| format!("warned-{end}-of-{rail}");
    flows.until(|_| {
        if news.is_down(rail) {
            rank.tell(&topic(rank.number), &[]);
        }
        rank.has_heard(&topic(SENDER)) || rank.has_heard(&topic(RECEIVER))
    })?;
    flows.meet(&format!("without-{rail}"))
}

fn await_return(rank: &Rank, flows: &mut Flows, news: &News, case: Case) -> Result<()> {
    let mended_at = Instant::now();
    flows.until(|_| !case.rails.iter().any(|&rail| news.is_down(rail)))?;
    figures::record(rank, "mending to use", mended_at.elapsed());
    flows.meet("mended")
}

fn take_part(rank: &Rank, case: Case) -> Result<()> {
    let context = hosts::boot(rank)?;
    let news = News {
        log: Capture::all_threads(),
        peer: hosts::name_of(rank, opposite(rank.number % 2)),
    };
    let afflict = |rails| {
        if rank.number == case.victim {
            case.outage.afflict(rank, rails);
        }
    };
    if case.dies_before_connect {
        afflict(case.rails);
    }
    rank.barrier("booted");
    let ends = Ends::connect(
        rank,
        &context,
        &[(SENDER, RECEIVER), bystanders_edge(case.victim)],
    )?;
    let mut flows = Flows::start(rank, "first", &ends, case.load)?;
    flows.meet("flowing")?;
    figures::record(rank, "gap at the start", flows.take_longest_gap());

    for (earlier, &rail) in case.rails.iter().enumerate() {
        if !case.dies_before_connect {
            afflict(&case.rails[..=earlier]);
        }
        await_warning(rank, &mut flows, &news, rail)?;
    }
    figures::record(rank, "gap in the outage", flows.take_longest_gap());
    if case.story == Story::NewBuffers {
        flows.finish()?;
        flows = Flows::start(rank, "second", &ends, case.load)?;
        flows.meet("replaced")?;
    }

    if case.story != Story::NeverMended {
        afflict(&[]);
        await_return(rank, &mut flows, &news, case)?;
    }
    flows.finish()?;
    news.assert_one_warning_at_most_for_each(match rank.number {
        BYSTANDER => &[],
        _ => case.rails,
    });
    rank.barrier("checked");
    if case.story == Story::ThenTheOthers {
        let mut flows = Flows::start(rank, "last", &ends, case.load)?;
        if rank.number == case.victim {
            let others = ALL_RAILS.iter().filter(|rail| !case.rails.contains(rail));
            case.outage.afflict(rank, &Vec::from_iter(others.copied()));
        }
        rank.barrier("swapped");
        flows.meet("on-the-mended")?;
        flows.finish()?;
        rank.barrier("ended");
    }
    drop(ends);
    context.finalize()
}

/// Unless all are asked for, the setups take turns at the cases.
fn survive(setups: &[Setup], cases: impl Iterator<Item = Case>) {
    let mut jobs = Vec::new();
    for (turn, case) in cases.enumerate() {
        for (place, &setup) in setups.iter().enumerate() {
            if is_exhaustive() || place == (turn + turn / setups.len()) % setups.len() {
                let job = job_on(setup).with_rank_on(RECEIVER, setup.with(case.memory));
                jobs.push((job.case(case), case));
            }
        }
    }
    let at_once = if figures::are_wanted() { 1 } else { 4 };
    while !jobs.is_empty() {
        let batch = jobs.drain(..at_once.min(jobs.len()));
        finish_all(batch.map(|(job, case)| job.start(|rank| take_part(rank, case))));
    }
}

const BOTH_WAYS: &[Outage] = &[Outage::ERRORS, Outage::SILENCE];
const WHOLE_NIC: &[Outage] = &[
    Outage::Cut("requests:both:self"),
    Outage::Cut("requests:both:self:silent"),
];
const ALL_BUT_ONE: [&[usize]; 4] = [&[0, 1, 2], &[3, 0, 1], &[2, 3, 0], &[1, 2, 3]];

#[test]
fn a_rail_dies_in_any_way_under_data() {
    let mut outages = Vec::new();
    for loss in ["requests", "replies", "late"] {
        for way in ["in", "out", "both"] {
            for manner in ["", ":silent"] {
                outages.push(Outage::Cut(format!("{loss}:{way}{manner}").leak()));
            }
        }
    }
    // Data leaves the sender and comes to the receiver. The other way there may be no traffic.
    let meets_data = |case: &Case| !case.outage.has(["in", "out"][case.victim]);
    survive(
        &FAILING_OVER,
        Case::at_either_end(&outages).filter(meets_data),
    );
}

#[test]
fn rails_die_down_to_the_last_and_then_stand_in_for_it() {
    let story = Story::ThenTheOthers;
    let cases = Case::at_either_end(BOTH_WAYS).zip(ALL_BUT_ONE);
    survive(
        &FAILING_OVER,
        cases.map(|(case, rails)| Case {
            rails,
            story,
            ..case
        }),
    );
}

#[test]
fn rails_die_under_eager_messages() {
    let cases =
        [(Memory::Host, BOTH_WAYS), (Memory::GpuPointer, WHOLE_NIC)].map(|(memory, outages)| {
            Case::at_either_end(outages).map(move |case| Case {
                memory,
                load: Load::EAGER,
                rails: &[HOME],
                ..case
            })
        });
    survive(&FAILING_OVER, cases.into_iter().flatten());
}

#[test]
fn a_whole_nic_dies_under_flushes() {
    let cases = [Memory::GpuPointer, Memory::GpuDmabuf].map(|memory| {
        (WHOLE_NIC.iter()).map(move |&outage| Case {
            memory,
            ..Case::new(outage, RECEIVER)
        })
    });
    survive(&FAILING_OVER, cases.into_iter().flatten());
}

#[test]
fn a_connection_is_made_over_the_last_rail() {
    let cases = Case::at_either_end(BOTH_WAYS).zip(ALL_BUT_ONE);
    survive(
        &FAILING_OVER,
        cases.map(|(case, rails)| Case {
            rails,
            dies_before_connect: true,
            ..case
        }),
    );
}

#[test]
fn buffers_are_replaced_while_a_rail_is_dead() {
    let story = Story::NewBuffers;
    let cases = Case::at_either_end(&[Outage::Cut("late:both"), Outage::Cut("late:both:silent")]);
    survive(&FAILING_OVER, cases.map(|case| Case { story, ..case }));
}

#[test]
fn a_veth_link_goes_down_and_comes_back() {
    if veth::are_possible() {
        let stories = [
            (Story::Mended, &[HOME][..]),
            (Story::NewBuffers, &[1]),
            (Story::ThenTheOthers, &[3, 1, 0]),
        ];
        let cases = stories.map(|(story, rails)| {
            Case::at_either_end(&[Outage::LinkDown]).map(move |case| Case {
                story,
                rails,
                ..case
            })
        });
        survive(&[Setup::VETH], cases.into_iter().flatten());
    }
}

#[test]
fn a_veth_link_vanishes() {
    if veth::are_possible() {
        let case = Case {
            story: Story::NeverMended,
            ..Case::new(Outage::LinkDeleted, RECEIVER)
        };
        let cases = [&[HOME][..], &[2]].map(|rails| Case { rails, ..case });
        survive(&[Setup::VETH], cases.into_iter());
    }
}

#[test]
fn nothing_is_lost_when_every_rail_reports_errors_for_a_second() {
    let job = job_on(Setup::P5).set("EFA_SIM_SILENCE_MS", 10);
    job.run(|rank| {
        let context = hosts::boot(rank)?;
        let ends = Ends::connect(rank, &context, &[(SENDER, RECEIVER), (RECEIVER, SENDER)])?;
        let mut flows = Flows::start(rank, "both", &ends, Load::MIXED)?;
        flows.meet("flowing")?;
        if rank.number == RECEIVER {
            let cut_at = Instant::now();
            Outage::Cut("replies:both").afflict(rank, ALL_RAILS);
            flows.until(|_| cut_at.elapsed().as_secs() >= 1)?;
            Outage::ERRORS.afflict(rank, &[]);
        }
        flows.meet("mended")?;
        flows.finish()
    });
}
