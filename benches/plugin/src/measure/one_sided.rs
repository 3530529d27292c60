//! Puts and signals.

use anyhow::Result;

use super::percent_of_uneven_links;
use super::threads::Threads;
use super::timing::{median_of, seconds, seconds_each, wall};
use crate::calls::LoadedPlugin;
use crate::puts::{Pattern, Puts};

const SIGNALS: usize = 501;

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

/// The CPU time for each put of all threads but those that spin.
pub(crate) fn cpu_ns(plugin: LoadedPlugin, pattern: Pattern) -> Result<f64> {
    cpu_ns_of(plugin, pattern, Threads::without_spinning)
}

pub(crate) fn cpu_with_spinning_ns(plugin: LoadedPlugin, pattern: Pattern) -> Result<f64> {
    cpu_ns_of(plugin, pattern, |all| all)
}

fn cpu_ns_of(
    plugin: LoadedPlugin,
    pattern: Pattern,
    choose: fn(Threads) -> Threads,
) -> Result<f64> {
    let (mut puts, threads) = start(plugin, pattern)?;
    let threads = choose(threads);
    Ok(seconds_each(|| threads.cpu_seconds(), |count| puts.run(count))? * 1e9)
}

/// The share of the rails' summed bandwidth that a stream of large puts gets.
pub(crate) fn uneven_percent(plugin: LoadedPlugin) -> Result<f64> {
    let (mut puts, _) = start(plugin, Pattern::LARGE)?;
    percent_of_uneven_links(Pattern::LARGE.bytes, |count| puts.run(count))
}
