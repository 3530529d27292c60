//! Whose packets a NIC takes, and what it does with those for a queue pair that is not there.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{NO_WRITES, NOT_DIRECT, is_direct, not_testable};
use crate::qualify::channel::Request;
use crate::qualify::lab::{Lab, Round, Verdict};
use crate::qualify::memory::Area;
use crate::qualify::raw::{Op, Port, Tally};

/// Where an EFA address has its queue pair number.
const QUEUE_PAIR: Range<usize> = 16..18;
/// How long one round opens endpoints, in the hope of a number that it has had.
const REUSE_TIME: Duration = Duration::from_secs(2);
/// EFA's errors for a queue pair that does not exist, and for an initiator without an address handle.
const NO_SUCH_QUEUE_PAIR: i32 = 9;
const UNKNOWN_PEER: i32 = 14;
const WRITE: Op = Op::Write(Area::Small);

/// Has the peer write. Returns its tally, and whether any of the write landed.
fn try_write(lab: &mut Lab, port: &mut Port) -> Result<(Tally, bool)> {
    let stamp = lab.stamp_peer(&[Area::Small])?;
    lab.peer.tell(&Request::Post(WRITE, 1))?;
    let tally = lab.await_peer(port)?;
    lab.watch(port)?;
    Ok((tally, lab.host.memory.target(Area::Small).has_any(stamp)))
}

/// The memory's key stays valid throughout, so that only the Q_Key can stop the write.
pub(super) fn reused_queue_pair(lab: &mut Lab) -> Result<Verdict> {
    if lab.host.facts.emulates_writes {
        return not_testable(NO_WRITES);
    }
    lab.repeat(
        "a write went to a closed endpoint whose number was in use again",
        |lab| {
            let (mut port, _) = lab.pair()?;
            let (old, start) = (port.card()?.target, Instant::now());
            loop {
                port.fence()?;
                port.reopen_if_closed()?;
                if port.card()?.target.get(QUEUE_PAIR) == old.get(QUEUE_PAIR) {
                    break;
                }
                if start.elapsed() > REUSE_TIME {
                    return Ok(Round::Missed);
                }
            }
            let (tally, has_landed) = try_write(lab, &mut port)?;
            if has_landed {
                return Ok(Round::Broke(
                    "a new endpoint took a write that was meant for a closed one".into(),
                ));
            }
            if tally.failed == 0 {
                return Ok(Round::Broke(
                    "a write to a closed endpoint placed nothing, and yet succeeded".into(),
                ));
            }
            lab.peer.tell(&Request::Aim(port.card()?))?;
            let (tally, has_landed) = try_write(lab, &mut port)?;
            ensure!(
                has_landed,
                "the new endpoint refuses its own writes too: {}",
                tally.error
            );
            Ok(Round::Met)
        },
    )
}

/// Judges a write that only an address handle of the target's domain can let in.
fn by_address_handle(lab: &mut Lab, port: &mut Port, write: &str) -> Result<Verdict> {
    let (tally, has_landed) = try_write(lab, port)?;
    if tally.provider_code == UNKNOWN_PEER {
        return Ok(Verdict::Broken(format!(
            "{write} was refused: {}",
            tally.error
        )));
    }
    ensure!(
        tally.failed == 0 && has_landed,
        "{write} did not land: {}",
        tally.error
    );
    Ok(Verdict::Held(format!("{write} landed")))
}

pub(super) fn address_handle(lab: &mut Lab) -> Result<Verdict> {
    if !is_direct(lab) {
        return not_testable(NOT_DIRECT);
    }
    let (mut port, _) = lab.pair()?;
    lab.peer.ask::<()>(&Request::ReplaceInitiator)?;
    by_address_handle(
        lab,
        &mut port,
        "a write from an endpoint that we had never inserted",
    )
}

pub(super) fn empty_address_vector(lab: &mut Lab) -> Result<Verdict> {
    if !is_direct(lab) {
        return not_testable(NOT_DIRECT);
    }
    let (mut port, _) = lab.pair()?;
    let (_rail, card) = port.open_bare_rail()?;
    lab.peer.ask::<()>(&Request::Aim(card))?;
    by_address_handle(
        lab,
        &mut port,
        "a write to an endpoint with an empty address vector",
    )
}

pub(super) fn missing_queue_pair(lab: &mut Lab) -> Result<Verdict> {
    if !is_direct(lab) {
        return not_testable(NOT_DIRECT);
    }
    let (mut port, theirs) = lab.pair()?;
    let mut missing = theirs.clone();
    let number = missing.message.get_mut(QUEUE_PAIR);
    number.context("the peer's address is garbled")?.fill(0xff);
    port.aim(&missing)?;
    port.post(Op::Send, 1)?;
    let refusal = lab.await_ours(&mut port)?;
    lab.peer.ask::<()>(&Request::Post(Op::Receive, 1))?;
    port.aim(&theirs)?;
    port.post(Op::Send, 1)?;
    let next = lab.await_ours(&mut port)?;
    let (verdict, outcome): (fn(String) -> Verdict, _) =
        match (refusal.failed, refusal.provider_code) {
            (0, _) => (Verdict::Broken, "succeeded".into()),
            _ if next.failed > 1 => (Verdict::Broken, format!("spoiled the next: {}", next.error)),
            (_, NO_SUCH_QUEUE_PAIR) => (
                Verdict::Held,
                "failed with provider error 9, and the next succeeded".into(),
            ),
            _ => (
                Verdict::Broken,
                format!("failed, but not with provider error 9: {}", refusal.error),
            ),
        };
    Ok(verdict(format!("a send to queue pair 0xffff {outcome}")))
}
