//! Whether closing an endpoint or a registration stops the transfers that are under way.

use anyhow::Result;

use super::{NO_WRITES, not_testable};
use crate::qualify::channel::Request;
use crate::qualify::lab::{Lab, Round, Verdict};
use crate::qualify::memory::{Area, Memory, Stamp};
use crate::qualify::raw::{Op, Port};

/// With the last, these make a burst of 1 GiB, which outlasts the commands that close a queue pair.
const LARGE_TRANSFERS: u8 = 63;
/// A rail that can fence opens up to nine queue pairs before it closes its initiator, so its own burst is 4 GiB.
const LARGE_TRANSFERS_TO_CANCEL: u8 = 255;
const AREAS: [Area; 2] = [Area::Large, Area::Last];
const RACE: &str = "the close cut a burst short";

/// Waits until the rail has taken it all, since a cancel drops the rest, which would pass for cutting it short.
fn post_burst(lab: &mut Lab, port: &mut Port, op: fn(Area) -> Op) -> Result<()> {
    let count = match lab.host.facts.can_fence {
        true => LARGE_TRANSFERS_TO_CANCEL,
        false => LARGE_TRANSFERS,
    };
    port.post(op(Area::Large), count)?;
    port.post(op(Area::Last), 1)?;
    lab.wait(port, "a burst to be posted", |_, port| {
        Ok(port.has_posted_all())
    })
}

fn has_any(memory: Memory, stamp: Stamp) -> bool {
    AREAS.iter().any(|&area| memory.target(area).has_any(stamp))
}

/// Calls `stop` once a burst with `stamp` has begun to land here. Then wipes it, and watches for more.
fn interrupt(
    lab: &mut Lab,
    port: &mut Port,
    stamp: Stamp,
    stop: fn(&mut Port) -> Result<()>,
) -> Result<Round> {
    let memory = lab.host.memory;
    lab.wait(port, "a burst to begin", |_, _| Ok(has_any(memory, stamp)))?;
    stop(port)?;
    memory.target(Area::Large).fill(Stamp::WIPED);
    let was_cut_short = !memory.target(Area::Last).is_all(stamp);
    memory.target(Area::Last).fill(Stamp::WIPED);
    lab.watch(port)?;
    Ok(match has_any(memory, stamp) {
        true => Round::Broke("bytes landed after the close had returned".into()),
        false => Round::met_if(was_cut_short),
    })
}

fn under_write(lab: &mut Lab, stop: fn(&mut Port) -> Result<()>) -> Result<Verdict> {
    if lab.host.facts.emulates_writes {
        return not_testable(NO_WRITES);
    }
    lab.repeat(RACE, |lab| {
        let ((mut port, _), stamp) = (lab.pair()?, lab.stamp_peer(&AREAS)?);
        for (area, count) in [(Area::Large, LARGE_TRANSFERS), (Area::Last, 1)] {
            lab.peer.tell(&Request::Post(Op::Write(area), count))?;
        }
        interrupt(lab, &mut port, stamp, stop)
    })
}

pub(super) fn close_under_write(lab: &mut Lab) -> Result<Verdict> {
    under_write(lab, Port::close_target)
}

pub(super) fn deregister_under_write(lab: &mut Lab) -> Result<Verdict> {
    under_write(lab, Port::deregister)
}

pub(super) fn cancel_read(lab: &mut Lab) -> Result<Verdict> {
    if lab.host.facts.emulates_reads || lab.peer_facts.emulates_reads {
        return not_testable("a NIC has no RDMA read");
    }
    lab.repeat(RACE, |lab| {
        let ((mut port, _), stamp) = (lab.pair()?, lab.stamp_peer(&AREAS)?);
        post_burst(lab, &mut port, Op::Read)?;
        interrupt(lab, &mut port, stamp, Port::cancel)
    })
}

pub(super) fn cancel_self_write(lab: &mut Lab) -> Result<Verdict> {
    if lab.host.facts.emulates_writes {
        return not_testable(NO_WRITES);
    }
    lab.repeat(RACE, |lab| {
        let mut port = Port::open(&lab.host.nic, lab.host.memory)?;
        let stamp = lab.stamp_ours(&AREAS);
        port.aim_at_itself()?;
        post_burst(lab, &mut port, Op::Write)?;
        interrupt(lab, &mut port, stamp, Port::cancel)
    })
}

fn count_at_peer(lab: &mut Lab, area: Area, stamp: Stamp) -> Result<usize> {
    lab.peer.ask(&Request::Count(area, stamp))
}

/// Cancels a burst of writes to the peer once it has begun to land, and lets `judge` look for a fault.
fn cancel_burst(
    lab: &mut Lab,
    judge: fn(&mut Lab, &mut Port) -> Result<Option<&'static str>>,
) -> Result<Verdict> {
    lab.repeat(RACE, |lab| {
        let ((mut port, _), stamp) = (lab.pair()?, lab.stamp_ours(&AREAS));
        let whole = lab.host.memory.source(Area::Last).count(stamp);
        post_burst(lab, &mut port, Op::Write)?;
        lab.wait(&mut port, "a burst to begin", |lab, _| {
            Ok(count_at_peer(lab, Area::Large, stamp)? > 0)
        })?;
        port.cancel()?;
        Ok(match judge(lab, &mut port)? {
            Some(fault) => Round::Broke(fault.into()),
            None => Round::met_if(count_at_peer(lab, Area::Last, stamp)? < whole),
        })
    })
}

pub(super) fn cancel_write(lab: &mut Lab) -> Result<Verdict> {
    if lab.host.facts.emulates_writes {
        return not_testable(NO_WRITES);
    }
    cancel_burst(lab, |lab, port| {
        let later = lab.stamp_ours(&AREAS);
        lab.watch(port)?;
        let leaked = count_at_peer(lab, Area::Large, later)? > 0
            || count_at_peer(lab, Area::Last, later)? > 0;
        Ok(leaked.then_some("the peer got bytes that were stored after the close had returned"))
    })
}

pub(super) fn cancel_completions(lab: &mut Lab) -> Result<Verdict> {
    if !lab.host.facts.can_fence {
        return not_testable("these rails close their queue along with their endpoint");
    }
    cancel_burst(lab, |lab, port| {
        port.forget_cancelled()?;
        lab.watch(port)?;
        Ok((port.tally().stale > 0)
            .then_some("a closed endpoint's completion came after the queue was emptied"))
    })
}
