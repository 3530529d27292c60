//! The NIC that the experiments use, and what a bug report should say of its host.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use multirail::config::{Protocol, Report};
use multirail::discovery::{DeviceSpec, discover};
use multirail_fabric::{Nic, Version};
use serde::{Deserialize, Serialize};

use super::memory::Memory;
use super::raw::{self, Port};

/// The counters of EFA's driver that tell of trouble. Older drivers lack some.
const ERROR_COUNTERS: [&str; 7] = [
    "rx_drops",
    "rdma_write_wr_err",
    "rdma_read_wr_err",
    RETRANSMISSIONS,
    "retrans_timeout_events",
    "unresponsive_remote_events",
    "impaired_remote_conn_events",
];
pub(super) const RETRANSMISSIONS: &str = "retrans_pkts";
const VARIABLE_PREFIXES: [&str; 4] = ["FI_", "OFI_NCCL_", "MULTIRAIL_", "EFA_SIM_"];
/// Variables go to the peer and into bug reports, so that of `multirail check`'s secret is left out.
const SECRET_VARIABLE: &str = "MULTIRAIL_CHECK_SECRET";

pub(super) type Counters = BTreeMap<String, u64>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Facts {
    pub(super) name: String,
    multirail: String,
    instance_type: Option<String>,
    kernel: String,
    efa_driver: String,
    pub(super) libfabric: String,
    pub(super) nic: String,
    pub(super) fabric: String,
    pub(super) is_simulated: bool,
    pub(super) can_fence: bool,
    pub(super) emulates_writes: bool,
    pub(super) emulates_reads: bool,
    variables: BTreeMap<String, String>,
}

pub(super) struct Host {
    /// The plugin's first device.
    pub(super) device: DeviceSpec,
    /// Its first NIC, with writes even if the provider must emulate them.
    pub(super) nic: Nic,
    pub(super) memory: Memory,
    pub(super) facts: Facts,
    counters: PathBuf,
}

impl Host {
    pub(super) fn find() -> Result<Self> {
        let report = Report::from_env();
        let config = report.config()?;
        let device = discover(&config)?.swap_remove(0);
        let first = &device.rails[0];
        ensure!(
            first.description().is_efa(),
            "traffic here would go over {}, and only EFA can be qualified: multirail doctor says why",
            first.description().provider
        );
        let nic = match device.protocol {
            Protocol::Rdma => first.clone(),
            _ => (first.with_writes(false)?).context("libfabric offers no writes on this NIC")?,
        };
        let memory = Memory::new(raw::allocate(Memory::WORDS));
        let (emulates_writes, emulates_reads) = Port::open(&nic, memory)?.emulates_rma();
        let description = nic.description();
        let name = description.device.as_ref().unwrap_or(&description.domain);
        let text = |path: PathBuf| fs::read_to_string(path).unwrap_or_default().trim().into();
        let facts = Facts {
            name: text("/proc/sys/kernel/hostname".into()),
            multirail: env!("CARGO_PKG_VERSION").into(),
            instance_type: report.instance.clone().and_then(|it| it.instance_type),
            kernel: text("/proc/sys/kernel/osrelease".into()),
            efa_driver: text(config.sysfs.join("module/efa/version")),
            libfabric: Version::loaded().to_string(),
            nic: name.clone(),
            fabric: description.fabric.clone(),
            is_simulated: env::var_os("EFA_SIM_DIR").is_some(),
            can_fence: nic.can_fence(),
            emulates_writes,
            emulates_reads,
            variables: (env::vars_os())
                .map(|(name, value)| (name.display().to_string(), value.display().to_string()))
                .filter(|(name, _)| VARIABLE_PREFIXES.iter().any(|it| name.starts_with(it)))
                .filter(|(name, _)| name != SECRET_VARIABLE)
                .collect(),
        };
        Ok(Self {
            counters: (config.sysfs).join(format!("class/infiniband/{name}/ports/1/hw_counters")),
            device,
            nic,
            memory,
            facts,
        })
    }

    /// Those of the NIC's error counters that can be read.
    pub(super) fn counters(&self) -> Counters {
        let read = |name: &str| {
            let text = fs::read_to_string(self.counters.join(name)).ok()?;
            Some((name.into(), text.trim().parse().ok()?))
        };
        ERROR_COUNTERS.into_iter().filter_map(read).collect()
    }
}
