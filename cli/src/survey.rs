//! What multirail makes of this host, as the helper tells the command.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use crate::loader::Libfabric;
use crate::{child, helper};

/// Filled in step by step, so that a crash or a hang loses only the rest.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    /// The library that was asked.
    pub libfabric: Option<Libfabric>,
    /// Each setting whose value stops the plugin from starting, in words.
    pub bad_values: Vec<String>,
    /// Each variable whose name is nearly a setting's, in words.
    pub misspellings: Vec<String>,
    /// The instance type, and how many EFA NICs it takes, if that is known.
    pub expected_nics: Option<(String, usize)>,
    /// The providers that offer what either protocol needs.
    pub providers: BTreeSet<String>,
    /// The PCI addresses of the EFA NICs that they offer.
    pub efa_nics: BTreeSet<String>,
    /// The devices, or why there are none.
    pub devices: Option<Result<Vec<Device>, String>>,
    /// Whether there are none for want of GPUDirect, which this instance type must have.
    pub lacks_gpudirect: bool,
    /// What was logged while they were sought.
    pub log: Vec<String>,
    /// How the transfer went, for each NIC whose turn is over.
    pub loopbacks: BTreeMap<String, Result<(), String>>,
}

/// One of the plugin's devices.
#[derive(Debug, Serialize, Deserialize)]
pub struct Device {
    /// The name of each rail's NIC, as `MULTIRAIL_INTERFACES` takes it.
    pub rails: Vec<String>,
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
    /// Whether they would, if they could fence.
    pub lacks_fence: bool,
}

impl Survey {
    /// The helper, set to make one under these variables.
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
