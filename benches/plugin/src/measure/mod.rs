//! How each figure is taken, inside a worker.

mod cores;
pub(crate) mod scaling;
pub(crate) mod setup;
pub(crate) mod tcp;
pub(crate) mod timing;

use anyhow::Result;

use crate::calls::LoadedPlugin;
use crate::workload::Workload;

pub(crate) fn cpu_ns(plugin: LoadedPlugin, workload: Workload) -> Result<f64> {
    Ok(timing::seconds_each(timing::cpu, workload.prepare(plugin)?)? * 1e9)
}
