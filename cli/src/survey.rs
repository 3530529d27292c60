//! What the helper finds out about this host, and reports to the command.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use crate::loader::Libfabric;
use crate::{child, helper};

/// The findings. They are published after each step, so that a crash or a hang loses only later
/// ones.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    /// The library that was asked.
    pub libfabric: Option<Libfabric>,
    /// Each setting whose value stops the plugin from starting, in words.
    pub bad_values: Vec<String>,
    /// Each variable whose name is nearly a setting's, in words.
    pub misspellings: Vec<String>,
    /// The variables that look like settings, and that nothing reads.
    pub unread: BTreeSet<String>,
    /// The instance type, and how many EFA NICs it takes, if that is known.
    pub expected_nics: Option<(String, usize)>,
    /// The instance type, if its hardware has no GPUDirect RDMA.
    pub instance_without_gpudirect: Option<String>,
    /// Each IP interface, and why it cannot carry traffic, if it cannot.
    pub interfaces: BTreeMap<String, Option<Fault>>,
    /// The interfaces that the devices go without.
    pub shortfalls: Vec<Fault>,
    /// The providers that offer what either protocol needs.
    pub providers: BTreeSet<String>,
    /// The PCI addresses of the EFA NICs that they offer.
    pub efa_nics: BTreeSet<String>,
    /// The devices, or why there are none.
    pub devices: Option<Result<Vec<Device>, String>>,
    /// Whether there are no devices because GPUDirect is missing, which this instance type
    /// requires.
    pub lacks_gpudirect: bool,
    /// Why the devices have no one-sided operations, if they have none.
    pub no_one_sided: Option<NoOneSided>,
    /// The tuning that a job would get, or why its table cannot be used.
    pub tuning: Option<Result<Forecast, String>>,
    /// What was logged during the search for devices.
    pub log: Vec<String>,
    /// The result of the loopback transfer, for each NIC that has been tried.
    pub loopbacks: BTreeMap<String, Result<(), String>>,
}

/// Something that is wrong, in words.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fault {
    /// What it is.
    pub cause: String,
    /// What would mend it.
    pub fix: String,
}

/// A job's tuning, in words.
#[derive(Debug, Serialize, Deserialize)]
pub struct Forecast {
    /// Where its choices come from, in their order.
    pub sources: String,
    /// What is done about `NCCL_PROTO`.
    pub protocols: String,
    /// What the plugin would warn of.
    pub fault: Option<String>,
}

/// Why NCCL would get neither RMA nor GIN.
#[derive(Debug, Serialize, Deserialize)]
pub struct NoOneSided {
    /// The reason, in words.
    pub reason: String,
    /// Whether all that is lacking is a GDRCopy that works.
    pub is_gdrcopy: bool,
}

/// One of the plugin's devices.
#[derive(Debug, Serialize, Deserialize)]
pub struct Device {
    /// The name of each rail's NIC, as `MULTIRAIL_INTERFACES` takes it. A dead interface keeps its place.
    pub rails: Vec<String>,
    /// The PCI address of the GPU that it serves.
    pub nearest_gpu: Option<String>,
    /// The libfabric provider.
    pub provider: String,
    /// Its fabric.
    pub fabric: String,
    /// `RDMA` or `SENDRECV`.
    pub protocol: String,
    /// Whether it reaches GPU memory.
    pub gpudirect: bool,
    /// Whether it may do so through a dmabuf.
    pub dmabuf: bool,
    /// Whether its rails fail over, or why not.
    pub failover: Result<(), String>,
    /// Whether failover is off only because the rails cannot fence.
    pub lacks_fence: bool,
}

impl Survey {
    /// A command that runs the helper's survey with these variables.
    pub(crate) fn command(value_of: impl Fn(&str) -> Option<OsString>) -> Result<Command> {
        let mut command = child::task(&helper::path()?, "survey");
        helper::trim_for_libfabric(&mut command, value_of);
        Ok(command)
    }

    /// The devices, if any were found.
    pub fn devices(&self) -> &[Device] {
        match &self.devices {
            Some(Ok(devices)) => devices,
            _ => &[],
        }
    }

    /// The NICs of all devices, each once.
    pub fn nics(&self) -> BTreeSet<&String> {
        self.devices()
            .iter()
            .flat_map(|device| &device.rails)
            .collect()
    }
}
