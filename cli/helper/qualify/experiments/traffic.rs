//! What a healthy job costs: a receiver that is late, advertisements under load, and closing.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{NOT_DIRECT, is_direct, not_testable};
use crate::qualify::channel::Request;
use crate::qualify::host::{Counters, RETRANSMISSIONS};
use crate::qualify::lab::{Lab, Round, Verdict};
use crate::qualify::memory::Area;
use crate::qualify::raw::{Op, Port, Tally};
use crate::qualify::report::raised;

const LATE_MESSAGES: u8 = 128;
/// EFA's error for a message that found no receive.
const RECEIVER_NOT_READY: i32 = 10;
const TIMINGS_PER_ROUND: u8 = 4;
/// How many large writes are kept in flight as a load.
const LOAD: usize = 4;
/// The low-latency class counts as harmful if it takes this many times as long.
const HARMFUL_RATIO: u32 = 2;

pub(super) fn late_receiver(lab: &mut Lab) -> Result<Verdict> {
    if !is_direct(lab) {
        return not_testable(NOT_DIRECT);
    }
    let (mut port, _) = lab.pair()?;
    lab.repeat("messages waited for their receives", |lab| {
        lab.peer
            .ask::<()>(&Request::Post(Op::Send, LATE_MESSAGES))?;
        lab.watch(&mut port)?;
        let waiting = lab.peer.ask::<Tally>(&Request::Tally)?.pending;
        port.post(Op::Receive, LATE_MESSAGES)?;
        if lab.await_peer(&mut port)?.provider_code == RECEIVER_NOT_READY {
            return Ok(Round::Broke(
                "a message failed because its receive was late".into(),
            ));
        }
        lab.expect_peer(&mut port)?;
        let tally = lab.await_ours(&mut port)?;
        ensure!(tally.failed == 0, "a receive failed: {}", tally.error);
        Ok(Round::met_if(waiting > 0))
    })
}

struct Timing {
    lower_quartile: Duration,
    median: Duration,
}

impl Timing {
    /// Nearly every sample must be slow, since a busy CPU makes some so.
    fn is_far_slower_than(&self, other: &Self) -> bool {
        self.lower_quartile > HARMFUL_RATIO * other.median
    }
}

/// The time from posting `op` to its completion, while another rail keeps the NIC busy.
fn time_under_load(lab: &mut Lab, [port, load]: [&mut Port; 2], op: Op) -> Result<Timing> {
    let mut times = Vec::new();
    for _ in 0..lab.rounds {
        lab.keep_alive()?;
        if let Op::Send = op {
            lab.peer
                .ask::<()>(&Request::Post(Op::Receive, TIMINGS_PER_ROUND))?;
        }
        for _ in 0..TIMINGS_PER_ROUND {
            load.poll()?;
            let tally = load.tally();
            ensure!(tally.failed == 0, "the load failed: {}", tally.error);
            load.post(Op::Write(Area::Large), (LOAD - tally.pending) as u8)?;
            let start = Instant::now();
            lab.by_us(port, op)?;
            times.push(start.elapsed());
        }
    }
    times.sort_unstable();
    let last = times.len() - 1;
    Ok(Timing {
        lower_quartile: times[last / 4],
        median: times[last / 2],
    })
}

pub(super) fn low_latency(lab: &mut Lab) -> Result<Verdict> {
    if !lab.host.facts.can_fence {
        return not_testable("only rails that can fence use the low-latency class");
    }
    let mut measure = |one_traffic_class| {
        let nic = lab.host.nic.with_writes(one_traffic_class)?;
        let (mut port, theirs) =
            lab.pair_on(&nic.context("libfabric no longer offers the NIC")?)?;
        let mut load = Port::open(&lab.host.nic, lab.host.memory)?;
        load.aim(&theirs)?;
        // This has the peer insert the load's address. The peer itself posts only receives.
        lab.peer.ask::<()>(&Request::Aim(load.card()?))?;
        let write = time_under_load(lab, [&mut port, &mut load], Op::ControlWrite)?;
        anyhow::Ok([
            write,
            time_under_load(lab, [&mut port, &mut load], Op::Send)?,
        ])
    };
    let ([write, send], [plain_write, plain_send]) = (measure(false)?, measure(true)?);
    let is_harmful = write.is_far_slower_than(&plain_write) || send.is_far_slower_than(&plain_send);
    let [write, send, plain_write, plain_send] =
        [write, send, plain_write, plain_send].map(|it| it.median);
    let evidence = format!(
        "under load, 64-byte writes took {write:.1?} and sends {send:.1?}, against {plain_write:.1?} and {plain_send:.1?} in the default class"
    );
    Ok(match is_harmful {
        true => Verdict::Broken(evidence),
        false => Verdict::Held(evidence),
    })
}

pub(super) fn teardown(lab: &mut Lab) -> Result<Verdict> {
    if lab.counters()?.iter().any(Counters::is_empty) {
        return not_testable("a host does not show its NIC's counters");
    }
    lab.repeat(
        "both ends closed with a receive posted, and no error was counted",
        |lab| {
            let (mut port, _) = lab.pair()?;
            port.post(Op::Receive, 1)?;
            lab.peer.ask::<()>(&Request::Post(Op::Receive, 1))?;
            let before = lab.counters()?;
            drop(port);
            lab.peer.ask::<()>(&Request::Close)?;
            let after = lab.counters()?;
            let mut risen = (0..2).flat_map(|side| raised(&before[side], &after[side]).into_keys());
            Ok(match risen.any(|name| name != RETRANSMISSIONS) {
                true => Round::Broke("closing idle endpoints raised an error counter".into()),
                false => Round::Met,
            })
        },
    )
}
