//! Clocks, and times over batches.

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

const BATCH_SECONDS_MIN: f64 = 0.01;
const BATCHES: usize = 15;
const SEARCH_SECONDS: f64 = 0.5;

/// A clock, which is read in seconds.
pub(crate) trait Clock: Fn() -> f64 + Copy {}

impl<T: Fn() -> f64 + Copy> Clock for T {}

pub(crate) fn wall() -> f64 {
    read(ClockId::Monotonic)
}

/// The CPU time of all threads, so a plugin cannot hide work in one of its own.
pub(crate) fn cpu() -> f64 {
    read(ClockId::ProcessCPUTime)
}

fn read(clock: ClockId) -> f64 {
    let time = clock_gettime(clock);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

pub(crate) fn seconds(clock: impl Clock, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = clock();
    work()?;
    Ok(clock() - start)
}

/// The time of one operation, where `repeat(n)` does `n` of them.
pub(crate) fn seconds_each(
    clock: impl Clock,
    mut repeat: impl FnMut(usize) -> Result<()>,
) -> Result<f64> {
    let mut count = 16;
    // Finding the batch size doubles as the warm-up. Each size is tried twice, as a first try is
    // slow.
    while seconds(clock, || repeat(count))? < BATCH_SECONDS_MIN
        || seconds(clock, || repeat(count))? < BATCH_SECONDS_MIN
    {
        count *= 2;
    }
    Ok(median_of(BATCHES, || seconds(clock, || repeat(count)))? / count as f64)
}

/// As [`seconds_each`], from the best of many short batches of `count`. A plugin with two busy threads
/// is slow whenever either lacks a core, which on a shared machine is in most long batches.
pub(crate) fn least_seconds_each(
    clock: impl Clock,
    count: usize,
    mut repeat: impl FnMut(usize) -> Result<()>,
) -> Result<f64> {
    let (end, mut least) = (wall() + SEARCH_SECONDS, f64::INFINITY);
    while least.is_infinite() || wall() < end {
        least = least.min(seconds(clock, || repeat(count))?);
    }
    Ok(least / count as f64)
}

pub(crate) fn median_of(tries: usize, mut take: impl FnMut() -> Result<f64>) -> Result<f64> {
    Ok(median((0..tries).map(|_| take()).collect::<Result<_>>()?))
}

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
