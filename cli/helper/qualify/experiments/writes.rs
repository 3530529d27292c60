//! When a write's bytes land, and in which order.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{NO_WRITES, not_testable};
use crate::qualify::channel::Request;
use crate::qualify::host::RETRANSMISSIONS;
use crate::qualify::lab::{Lab, PROMPT, Round, Verdict};
use crate::qualify::memory::{Area, Stamp, WORD_BYTES};
use crate::qualify::raw::{Op, Tally};
use crate::qualify::report::raised;

const WRITES_PER_ROUND: u8 = 16;
const WRITE: Op = Op::Write(Area::Small);
const BLOCK_WORDS: usize = 128 / WORD_BYTES;
/// How often a flag is read between polls.
const SPINS: usize = 1000;
const UNPOLLED_TIME: Duration = Duration::from_millis(50);
const NATIVE: &str = "this NIC has RDMA write, so nothing is emulated";

pub(super) fn after_immediate(lab: &mut Lab) -> Result<Verdict> {
    if lab.host.facts.emulates_writes {
        return not_testable(NO_WRITES);
    }
    let (mut port, _) = lab.pair()?;
    let target = lab.host.memory.target(Area::Small);
    lab.repeat("an immediate was read as it came", |lab| {
        let mut is_met = false;
        for write in 1..=WRITES_PER_ROUND {
            let stamp = lab.stamp_peer(&[Area::Small])?;
            is_met |= lab.await_immediate(&mut port, Op::WriteWithImmediate)?;
            if !target.is_all(stamp) {
                return Ok(Round::Broke(
                    "the data was not all in place at its immediate".into(),
                ));
            }
            target.fill(Stamp::WIPED);
            lab.expect_peer(&mut port)?;
            if write == WRITES_PER_ROUND {
                lab.watch(&mut port)?;
            }
            if !target.is_all(Stamp::WIPED) {
                return Ok(Round::Broke(
                    "bytes landed again after their immediate".into(),
                ));
            }
        }
        Ok(Round::met_if(is_met))
    })
}

/// Only a packet that was sent twice can land after its write's success.
pub(super) fn after_success(lab: &mut Lab) -> Result<Verdict> {
    if lab.host.facts.emulates_writes {
        return not_testable(NO_WRITES);
    }
    let (mut port, _) = lab.pair()?;
    let target = lab.host.memory.target(Area::Small);
    lab.repeat("the peer's NIC counted a retransmission", |lab| {
        let (stamp, [_, before]) = (lab.stamp_peer(&[Area::Small])?, lab.counters()?);
        lab.by_peer(&mut port, WRITE, WRITES_PER_ROUND)?;
        target.fill(Stamp::WIPED);
        lab.watch(&mut port)?;
        if target.has_any(stamp) {
            return Ok(Round::Broke(
                "bytes landed after their write had succeeded".into(),
            ));
        }
        let [_, after] = lab.counters()?;
        Ok(Round::met_if(
            raised(&before, &after).contains_key(RETRANSMISSIONS),
        ))
    })
}

pub(super) fn placed(lab: &mut Lab) -> Result<Verdict> {
    if lab.host.facts.emulates_writes {
        return not_testable(NO_WRITES);
    }
    let (mut port, _) = lab.pair()?;
    let target = lab.host.memory.target(Area::Small);
    lab.repeat(
        "a write was checked within a millisecond of its success",
        |lab| {
            let mut is_met = false;
            for _ in 0..WRITES_PER_ROUND {
                let stamp = lab.stamp_peer(&[Area::Small])?;
                // The success comes after the last question that found the write pending.
                let mut last_pending = Instant::now();
                lab.peer.tell(&Request::Post(WRITE, 1))?;
                lab.wait(&mut port, "a write to end", |lab, _| {
                    let asked = Instant::now();
                    let has_ended = lab.peer.ask::<Tally>(&Request::Tally)?.pending == 0;
                    last_pending = if has_ended { last_pending } else { asked };
                    Ok(has_ended)
                })?;
                is_met |= last_pending.elapsed() < PROMPT;
                let is_placed = target.is_all(stamp);
                lab.expect_peer(&mut port)?;
                if !is_placed {
                    return Ok(Round::Broke(
                        "a write succeeded before its bytes were in place".into(),
                    ));
                }
            }
            Ok(Round::met_if(is_met))
        },
    )
}

/// Reads each block as LL128 does: its last word until that changes, and then the rest.
pub(super) fn order(lab: &mut Lab) -> Result<Verdict> {
    if !lab.host.device.carries_ll || lab.host.facts.emulates_writes {
        return not_testable("the plugin relies on no order of this NIC's writes");
    }
    let (mut port, _) = lab.pair()?;
    let target = lab.host.memory.target(Area::Small);
    lab.repeat(
        "a block of host memory was read as its last word changed",
        |lab| {
            let mut is_met = false;
            for _ in 0..WRITES_PER_ROUND {
                let stamp = lab.stamp_peer(&[Area::Small])?;
                let is_new = |word: &AtomicU64| word.load(Ordering::Acquire) == stamp.0;
                lab.peer.tell(&Request::Post(WRITE, 1))?;
                for [data @ .., flag] in target.0.as_chunks::<BLOCK_WORDS>().0 {
                    if !is_new(flag) {
                        lab.wait(&mut port, "a write to land", |_, _| {
                            let spins = (0..SPINS).position(|_| is_new(flag));
                            is_met |= spins > Some(0);
                            Ok(spins.is_some())
                        })?;
                    }
                    if !data.iter().all(is_new) {
                        return Ok(Round::Broke(
                            "the end of a 128-byte block landed before its start".into(),
                        ));
                    }
                }
                lab.expect_peer(&mut port)?;
            }
            Ok(Round::met_if(is_met))
        },
    )
}

/// The provider places an emulated write only while we poll, so we keep it waiting.
pub(super) fn emulated(lab: &mut Lab) -> Result<Verdict> {
    if !lab.host.facts.emulates_writes {
        return not_testable(NATIVE);
    }
    let (mut port, _) = lab.pair()?;
    let target = lab.host.memory.target(Area::Small);
    lab.repeat("a write had to wait for our poll", |lab| {
        let stamp = lab.stamp_peer(&[Area::Small])?;
        lab.peer.tell(&Request::Post(WRITE, 1))?;
        thread::sleep(UNPOLLED_TIME);
        let early: Tally = lab.peer.ask(&Request::Tally)?;
        let was_placed = target.is_all(stamp);
        lab.expect_peer(&mut port)?;
        if (early.pending == 0 && !was_placed) || !target.is_all(stamp) {
            return Ok(Round::Broke(
                "a write succeeded before the provider had placed it".into(),
            ));
        }
        Ok(Round::met_if(!was_placed))
    })
}

pub(super) fn emulated_read(lab: &mut Lab) -> Result<Verdict> {
    let ours = &lab.host.facts;
    if !ours.emulates_writes {
        return not_testable(NATIVE);
    }
    Ok(match (ours.emulates_reads, lab.peer_facts.emulates_reads) {
        (true, _) => return not_testable("this NIC does not read by itself"),
        (false, true) => {
            Verdict::Broken("this NIC reads by itself, and the peer's does not".into())
        }
        (false, false) => {
            Verdict::Held("both hosts' providers say that their NICs read by themselves".into())
        }
    })
}
