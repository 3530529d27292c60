//! What it costs to register, to connect, and to stay connected.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};

use super::timing::{cpu, seconds, wall};
use crate::calls::{Connection, LoadedPlugin, Ranks, Regions};
use crate::stream::{Shape, Stream};
use crate::workload::{MANY_REGIONS, shuffled};

const CONNECTIONS: usize = 2000;
const COMMUNICATOR_PAIRS: usize = 16;

/// The mean time of a registration that misses, while the cache fills.
pub(crate) fn miss_ns(plugin: LoadedPlugin) -> Result<f64> {
    let regions = Regions::new(plugin, &plugin.ranks()?.connect()?.0, MANY_REGIONS)?;
    let order = shuffled(MANY_REGIONS);
    let time = seconds(cpu, || {
        order
            .iter()
            .try_for_each(|&it| regions.register_and_keep(it))
    })?;
    Ok(time / MANY_REGIONS as f64 * 1e9)
}

pub(crate) fn connect_ns(plugin: LoadedPlugin) -> Result<f64> {
    Ok(growth_per_connection(plugin, || Ok(wall()))? * 1e9)
}

pub(crate) fn connection_kib(plugin: LoadedPlugin) -> Result<f64> {
    Ok(growth_per_connection(plugin, resident_bytes)? / 1024.0)
}

/// What a context adds once a message has passed over its one connection.
pub(crate) fn communicator_kib(plugin: LoadedPlugin) -> Result<f64> {
    let open_pair = || Stream::over(plugin, &[plugin.ranks()?.connect()?], Shape::SMALL)?.run(1);
    // The first pair opens the device, so it is not counted.
    open_pair()?;
    let before = resident_bytes()?;
    (0..COMMUNICATOR_PAIRS).try_for_each(|_| open_pair())?;
    Ok((resident_bytes()? - before) / (2 * COMMUNICATOR_PAIRS) as f64 / 1024.0)
}

fn growth_per_connection(plugin: LoadedPlugin, read: fn() -> Result<f64>) -> Result<f64> {
    let ranks = plugin.ranks()?;
    // The first connection opens the endpoints, so it is not counted.
    ranks.connect()?;
    let before = read()?;
    connections(ranks, CONNECTIONS)?;
    Ok((read()? - before) / CONNECTIONS as f64)
}

pub(super) fn connections(ranks: Ranks, count: usize) -> Result<Vec<Connection>> {
    (0..count).map(|_| ranks.connect()).collect()
}

fn resident_bytes() -> Result<f64> {
    let sizes = fs::read_to_string("/proc/self/statm")?;
    let pages = sizes.split(' ').nth(1).context("statm is too short")?;
    Ok(pages.parse::<f64>()? * rustix::param::page_size() as f64)
}

/// The share of a core that the process uses once its 64 connections are idle.
pub(crate) fn idle_percent(plugin: LoadedPlugin) -> Result<f64> {
    Stream::over(plugin, &connections(plugin.ranks()?, 64)?, Shape::SMALL)?.run(10)?;
    thread::sleep(Duration::from_millis(200));
    let start = wall();
    let used = seconds(cpu, || {
        thread::sleep(Duration::from_secs(1));
        Ok(())
    })?;
    Ok(used / (wall() - start) * 100.0)
}
