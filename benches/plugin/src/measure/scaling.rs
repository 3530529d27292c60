//! A stream's speed among other connections and threads, relative to its speed alone.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::cores::Core;
use super::setup::connections;
use super::timing::{cpu, median_of, seconds_each, wall};
use crate::calls::{LoadedPlugin, Ranks, Regions};
use crate::stream::{Shape, Stream};
use crate::workload::shuffled;

/// Each round has a phase alone and one under load, so that a drift in speed affects both.
const ROUNDS: usize = 5;
const PHASE_SECONDS: f64 = 0.04;
/// Connections stay open, as NCCL closes none during traffic. Plugins run out at about 16,000.
const CONNECTS_PER_PHASE_MAX: usize = 3000;
const MESSAGES_PER_CLOCK_READ: usize = 256;

/// CPU per message with `open` connections of which `active` carry traffic, divided by that with
/// one.
pub(crate) fn cost_among_connections(
    plugin: LoadedPlugin,
    open: usize,
    active: usize,
) -> Result<f64> {
    let cost = |links: &[_]| {
        let mut stream = Stream::over(plugin, links, Shape::SMALL)?;
        anyhow::Ok(seconds_each(cpu, |count| stream.run(count))? / links.len() as f64)
    };
    let ranks = plugin.ranks()?;
    let mut links = connections(ranks, 1)?;
    let alone = cost(&links)?;
    links.extend(connections(ranks, open - 1)?);
    let chosen: Vec<_> = (shuffled(open)[..active].iter().map(|&it| links[it])).collect();
    Ok(cost(&chosen)? / alone)
}

/// Messages per second, measured until `is_over` is true of the elapsed seconds.
fn rate_until(stream: &mut Stream, is_over: impl Fn(f64) -> bool) -> Result<f64> {
    let (start, mut messages) = (wall(), 0);
    loop {
        stream.run(MESSAGES_PER_CLOCK_READ)?;
        messages += MESSAGES_PER_CLOCK_READ;
        let elapsed = wall() - start;
        if is_over(elapsed) {
            return Ok(messages as f64 / elapsed);
        }
    }
}

fn rate(stream: &mut Stream) -> Result<f64> {
    rate_until(stream, |elapsed| elapsed >= PHASE_SECONDS)
}

/// The rate while this thread, as NCCL's service thread, connects and registers on the same
/// contexts. It is a percentage of the rate alone.
pub(crate) fn churn_percent(plugin: LoadedPlugin) -> Result<f64> {
    let ranks = plugin.ranks()?;
    let link = ranks.connect()?;
    let mut stream = Stream::over(plugin, &[link], Shape::WINDOW)?;
    let regions = Regions::new(plugin, &link.0, ROUNDS * CONNECTS_PER_PHASE_MAX)?;
    let mut unused_regions = 0..;
    let mut churn = || {
        let start = wall();
        for region in unused_regions.by_ref().take(CONNECTS_PER_PHASE_MAX) {
            ranks.connect()?;
            regions.register_and_deregister(region)?;
            if wall() - start >= PHASE_SECONDS {
                break;
            }
        }
        Ok(())
    };
    let [ours, theirs] = Core::pair()?;
    ours.pin()?;
    let rest = || {
        thread::sleep(Duration::from_secs_f64(PHASE_SECONDS));
        Ok(())
    };
    rate(&mut stream)?;
    median_of(ROUNDS, || {
        let alone = rate_during(&mut stream, theirs, rest)?;
        Ok(rate_during(&mut stream, theirs, &mut churn)? / alone * 100.0)
    })
}

fn rate_during(stream: &mut Stream, core: Core, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let (start, is_over) = (Barrier::new(2), AtomicBool::new(false));
    thread::scope(|scope| {
        let streaming = scope.spawn(|| {
            let moved = core.pin();
            start.wait();
            moved.and_then(|()| rate_until(stream, |_| is_over.load(Relaxed)))
        });
        start.wait();
        let outcome = work();
        is_over.store(true, Relaxed);
        outcome.and(streaming.join().expect("the stream has panicked"))
    })
}

/// The rate of two threads, each with a context that is connected to itself, over that of one.
pub(crate) fn two_threads(plugin: LoadedPlugin) -> Result<f64> {
    // Some plugins give endpoints to threads, so each thread connects for itself.
    let open = move |core: Core| {
        let rank = plugin.rank()?;
        core.pin()?;
        let (sender, receiver) = (rank, rank);
        Stream::over(
            plugin,
            &[Ranks { sender, receiver }.connect()?],
            Shape::WINDOW,
        )
    };
    let [ours, theirs] = Core::pair()?;
    let mut stream = open(ours)?;
    let ((order, orders), (report, reports)) = (mpsc::channel(), mpsc::channel());
    thread::spawn(move || match open(theirs) {
        Ok(mut stream) => (orders.iter()).try_for_each(|()| report.send(rate(&mut stream))),
        Err(error) => report.send(Err(error)),
    });
    let mut round = || {
        let alone = rate(&mut stream)?;
        // If the other thread has gone, its report says why.
        _ = order.send(());
        Ok((rate(&mut stream)? + reports.recv()??) / alone)
    };
    round()?;
    median_of(ROUNDS, round)
}
