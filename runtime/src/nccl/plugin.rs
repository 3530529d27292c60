//! What the whole process shares: the runtime, and what NCCL is told of its devices.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::{mem, process};

use multirail_core::rdma::{MAX_CONNECTIONS, MAX_GROUP};

use super::failure::{Cause, Result};
use super::protocols::Protocols;
use super::version::Version;
use super::{logging, variables};
use crate::config::{Note, Protocol, Report};
use crate::environment;
use crate::gpu::GpuDirect;
use crate::lock::lock;
use crate::runtime::Runtime;

static STATE: Mutex<State> = Mutex::new(State {
    current: Weak::new(),
    permanent: None,
});

struct State {
    /// Only sessions keep the plugin alive, so that the last `finalize` leaves nothing behind.
    current: Weak<Plugin>,
    /// Set once an NCCL that never calls `finalize` has started the plugin.
    permanent: Option<Arc<Plugin>>,
}

/// The plugin, from the first `init` until its last session has ended.
#[derive(Debug)]
pub struct Plugin {
    pub(super) runtime: Runtime,
    /// What NCCL's variables allowed at the first `init`.
    pub(super) protocols: Protocols,
    process_id: u32,
}

/// What NCCL is told of a device.
#[derive(Debug)]
pub struct DeviceProperties {
    /// Its key in NCCL's topology.
    pub name: String,
    /// Its folder under `/sys/devices`, if it has one.
    pub pci_path: Option<PathBuf>,
    /// Devices with the same `guid` and `port` share their bandwidth.
    pub guid: u64,
    /// Its port number.
    pub port: u16,
    /// How it reaches GPU memory, if it does.
    pub gpu: Option<GpuDirect>,
    /// Whether NCCL may use one registration on every connection.
    pub global_registrations: bool,
    /// Its bandwidth.
    pub speed_mbps: u32,
    /// The network's latency.
    pub latency_us: f32,
    /// The most connections.
    pub max_comms: u32,
    /// The most buffers in one receive.
    pub max_recvs: usize,
}

impl Plugin {
    /// Starts the plugin, unless it is running. Each `init` calls this.
    pub fn start(nccl: Version) -> Result<Arc<Self>> {
        let mut state = lock(&STATE);
        let plugin = match state.current.upgrade() {
            Some(plugin) if !plugin.is_inherited() => plugin,
            inherited => {
                mem::forget((inherited, state.permanent.take()));
                Arc::new(Self::new(nccl).inspect_err(|_| variables::set_topology_file(None))?)
            }
        };
        // NCCL reads the file for each communicator, and a cleaner of /tmp may have removed it since.
        variables::set_topology_file(plugin.runtime.nccl_topology(nccl.host_hash()).as_deref());
        state.current = Arc::downgrade(&plugin);
        if !nccl.finalizes() {
            state.permanent = Some(Arc::clone(&plugin));
        }
        Ok(plugin)
    }

    fn new(nccl: Version) -> Result<Self> {
        log::info!(
            "Initializing multirail {}, a replacement for aws-ofi-nccl",
            env!("CARGO_PKG_VERSION")
        );
        logging::read_abort_setting()?;
        let report = Report::from_env();
        log_report(&report);
        let mut config = report.config()?;
        config.closes_together = true;
        // If NCCL's bootstrap goes through the plugin, its tags are not ranks.
        config.tags_are_ranks = environment::get("NCCL_OOB_NET_ENABLE").is_none_or(|it| it == "0");
        variables::prepare_libfabric();
        let runtime = Runtime::new(config)?;
        variables::tune_nccl(nccl, &report, &runtime);
        Ok(Self {
            runtime,
            protocols: Protocols::from_env(),
            process_id: process::id(),
        })
    }

    /// The plugin, if it is running.
    pub fn current() -> Result<Arc<Self>> {
        let current = lock(&STATE).current.upgrade();
        Ok(current.ok_or(Cause::NotInitialised)?)
    }

    /// Whether this is a forked child's copy. That has no upkeep thread, and its endpoints are the
    /// parent's, so it must be neither used nor closed.
    pub(super) fn is_inherited(&self) -> bool {
        self.process_id != process::id()
    }

    /// The number of devices.
    pub fn device_count(&self) -> usize {
        self.runtime.devices().len()
    }

    /// What NCCL is to know of the device with this number.
    pub fn properties(&self, device: usize) -> Result<DeviceProperties> {
        let spec = self.runtime.device(device)?;
        let is_rdma = spec.protocol == Protocol::Rdma;
        Ok(DeviceProperties {
            name: spec.name.clone(),
            pci_path: spec.pci_path.clone(),
            guid: spec.guid,
            port: spec.port,
            gpu: spec.gpu,
            // NCCL 2.20 to 2.23 would send whole user buffers, and count on a shorter receive to
            // truncate them. A tagged receive fails instead.
            global_registrations: spec.global_registrations && is_rdma,
            speed_mbps: spec.speed_mbps,
            latency_us: self.runtime.config().net_latency_us.unwrap_or(0.0),
            max_comms: MAX_CONNECTIONS,
            max_recvs: if is_rdma { MAX_GROUP } else { 1 },
        })
    }
}

fn log_report(report: &Report) {
    for note in &report.notes {
        match note {
            Note::Misspelt { .. } => multirail_telemetry::warn!("{note}"),
            _ => log::info!("{note}"),
        }
    }
    if let Some(instance) = &report.instance {
        let name = instance.instance_type.as_deref();
        log::info!("Running on {} platform", name.unwrap_or("an unnamed EC2"));
    }
}
