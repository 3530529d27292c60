//! What a process publishes.

use multirail_core::rdma::{Journal, Metrics};
use serde::{Deserialize, Serialize};

use crate::fault::Fault;
use crate::identity::Identity;

/// What one process shows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// Which rank of which job it is.
    pub identity: Option<Identity>,
    /// The [tagged](crate::tag) lines of the stalls that last and the rails that are down, up to
    /// [`LINES_MAX`](Self::LINES_MAX).
    pub lines: Vec<String>,
    /// The devices that it has used.
    pub devices: Vec<DeviceReport>,
}

/// All of a process's engines on one device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DeviceReport {
    /// Its number, as NCCL knows it.
    pub number: usize,
    /// The NIC of each rail.
    pub nics: Vec<String>,
    /// The sum over the engines, including the counts of those that have closed.
    pub metrics: Metrics,
    /// By rail, whose NIC keeps it down, if it is.
    pub faults: Vec<Option<Fault>>,
    /// One for each engine that is open.
    pub journals: Vec<Journal>,
}

impl Report {
    /// The most lines in a report.
    pub const LINES_MAX: usize = 128;

    /// The entry for that device, made if there is none.
    pub fn device(&mut self, number: usize, nics: &[String]) -> &mut DeviceReport {
        let index = self.devices.partition_point(|it| it.number < number);
        if self.devices.get(index).is_none_or(|it| it.number != number) {
            let device = DeviceReport {
                number,
                nics: nics.to_vec(),
                ..DeviceReport::default()
            };
            self.devices.insert(index, device);
        }
        &mut self.devices[index]
    }
}
