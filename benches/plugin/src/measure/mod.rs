//! How each figure is taken, inside a worker.

mod cores;
pub(crate) mod one_sided;
pub(crate) mod pages;
pub(crate) mod scaling;
pub(crate) mod setup;
pub(crate) mod tcp;
mod threads;
pub(crate) mod timing;

use anyhow::Result;

use crate::calls::LoadedPlugin;
use crate::fabric::UNEVEN_MBPS;
use crate::stream::{Shape, Stream};
use crate::workload::Workload;

pub(crate) fn cpu_ns(plugin: LoadedPlugin, workload: Workload) -> Result<f64> {
    Ok(timing::seconds_each(timing::cpu, workload.prepare(plugin)?)? * 1e9)
}

/// The share of the rails' summed bandwidth that a stream of large messages gets.
pub(crate) fn uneven_percent(plugin: LoadedPlugin) -> Result<f64> {
    let mut stream = Stream::over(plugin, &[plugin.ranks()?.connect()?], Shape::LARGE)?;
    let time = timing::seconds_each(timing::wall, |count| stream.run(count))?;
    Ok(percent_of_links(UNEVEN_MBPS, Shape::LARGE.bytes, time))
}

fn percent_of_links(mbps: [u32; 4], bytes: usize, seconds: f64) -> f64 {
    let megabits = (bytes * 8) as f64 / 1e6;
    megabits / seconds / f64::from(mbps.iter().sum::<u32>()) * 100.0
}
