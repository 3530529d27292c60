//! How a multirail process shows its figures and traces to the tools on its host, and limits its [`warnings`].
//!
//! It keeps a [`Report`] in an anonymous file, which tools find through `/proc`. So only its owner
//! and root can read it, and nothing is left when the process ends, however that happens.

mod allowance;
mod exchange;
mod parse;
pub mod perfetto;
mod size_limit;
pub mod spans;
pub mod warnings;

pub use multirail_core::rdma::{Journal, Latencies, Metrics, RailMetrics};
use serde::{Deserialize, Serialize};

pub use self::exchange::{Publisher, Sighting, survey};
pub use self::size_limit::without_sigxfsz;

/// What one process shows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// Those that it has used.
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
    /// Their sum, with the counts of those that have closed.
    pub metrics: Metrics,
    /// One for each engine that is open.
    pub journals: Vec<Journal>,
}

impl Report {
    /// The entry for that device, made if there is none.
    pub fn device(&mut self, number: usize, nics: &[String]) -> &mut DeviceReport {
        let place = self.devices.partition_point(|it| it.number < number);
        if self.devices.get(place).is_none_or(|it| it.number != number) {
            let device = DeviceReport {
                number,
                nics: nics.to_vec(),
                ..DeviceReport::default()
            };
            self.devices.insert(place, device);
        }
        &mut self.devices[place]
    }
}
