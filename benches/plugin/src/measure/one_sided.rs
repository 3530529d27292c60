//! Puts and signals.

use anyhow::Result;

use super::percent_of_links;
use super::threads::Threads;
use super::timing::{least_seconds_each, median_of, seconds, wall};
use crate::calls::LoadedPlugin;
use crate::fabric::UNEVEN_MBPS;
use crate::puts::{Pattern, Puts};

const SIGNALS: usize = 501;
/// The puts in a batch, which takes a millisecond or two.
const BATCH: usize = 1024;
const LARGE_BATCH: usize = 256;

fn start(plugin: LoadedPlugin, pattern: Pattern) -> Result<(Puts, Threads)> {
    let mut puts = Puts::new(plugin, pattern)?;
    // A plugin may start a thread with its first put.
    puts.run(1)?;
    let threads = Threads::all()?;
    threads.separate()?;
    Ok((puts, threads))
}

/// From `iputSignal` until the GPU sees the signal, with nothing else in flight.
pub(crate) fn latency_ns(plugin: LoadedPlugin) -> Result<f64> {
    let (mut puts, _) = start(plugin, Pattern::SIGNAL_SMALL)?;
    let one = || {
        puts.run(0)?;
        seconds(wall, || puts.signal())
    };
    Ok(median_of(SIGNALS, one)? * 1e9)
}

/// The CPU time for each put, of all threads.
pub(crate) fn cpu_ns(plugin: LoadedPlugin, pattern: Pattern) -> Result<f64> {
    let (puts, threads) = start(plugin, pattern)?;
    ns_each(puts, &threads)
}

/// The same without the threads that spin, and so without any work that a plugin gives to those.
pub(crate) fn cpu_without_spinning_ns(plugin: LoadedPlugin, pattern: Pattern) -> Result<f64> {
    let (puts, threads) = start(plugin, pattern)?;
    ns_each(puts, &threads.without_spinning())
}

fn ns_each(mut puts: Puts, threads: &Threads) -> Result<f64> {
    Ok(least_seconds_each(|| threads.cpu_seconds(), BATCH, |count| puts.run(count))? * 1e9)
}

/// The share of the rails' summed bandwidth that a stream of large puts gets.
pub(crate) fn uneven_percent(plugin: LoadedPlugin) -> Result<f64> {
    let (mut puts, _) = start(plugin, Pattern::LARGE)?;
    let time = least_seconds_each(wall, LARGE_BATCH, |count| puts.run(count))?;
    Ok(percent_of_links(UNEVEN_MBPS, Pattern::LARGE.bytes, time))
}
