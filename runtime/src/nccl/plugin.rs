//! What the whole process shares: the runtime, and what NCCL is told of its devices.

use std::sync::{Arc, Mutex, Weak};
use std::{mem, process};

use multirail_core::rdma::MAX_GROUP;

use super::failure::{Cause, Result};
use super::protocols::Protocols;
use super::tuner_lookup::Lookup;
use super::tuning::Tuning;
use super::version::Version;
use super::{logging, variables};
use crate::config::{Note, Protocol, Report};
use crate::discovery::DeviceSpec;
use crate::environment;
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
pub struct Plugin {
    pub(super) runtime: Runtime,
    /// What NCCL's variables allowed at the first `init`.
    pub(super) protocols: Protocols,
    pub(super) tuning: Tuning,
    process_id: u32,
}

/// What NCCL is told of a device.
pub struct DeviceProperties<'a> {
    /// Its name, path, GUID, speed and GPUDirect, which NCCL gets as they are.
    pub spec: &'a DeviceSpec,
    /// Whether NCCL may use one registration on every connection.
    pub global_registrations: bool,
    /// The network's latency.
    pub latency_us: f32,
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
        (config.closes_together, config.confirms_sends) = (true, false);
        // If NCCL's bootstrap goes through the plugin, its tags are not ranks.
        config.tags_are_ranks = environment::get("NCCL_OOB_NET_ENABLE").is_none_or(|it| it == "0");
        variables::prepare_libfabric();
        let runtime = Runtime::new(config)?;
        let lookup = Lookup::new(&report, Some(nccl));
        let doubt = lookup.doubt(&report, nccl);
        let tuning = Tuning::new(&report, runtime.devices(), lookup, doubt)?;
        log::info!("Tuning: {tuning}");
        log::info!("Tuning: {}", tuning.low_latency);
        if let Some(fault) = tuning.fault(&report) {
            multirail_telemetry::warn!("{fault}");
        }
        variables::tune_nccl(nccl, &report, &tuning);
        Ok(Self {
            runtime,
            tuning,
            protocols: Protocols::from_env(),
            process_id: process::id(),
        })
    }

    /// The plugin, if it is running.
    pub fn current() -> Result<Arc<Self>> {
        let current = lock(&STATE).current.upgrade();
        current.ok_or_else(|| Cause::Usage("the plugin has not been initialised".into()).into())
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
    pub fn properties(&self, device: usize) -> Result<DeviceProperties<'_>> {
        let spec = self.runtime.device(device)?;
        let is_rdma = spec.protocol == Protocol::Rdma;
        Ok(DeviceProperties {
            spec,
            // NCCL 2.20 to 2.23 would send whole user buffers, and count on a shorter receive to
            // truncate them. A tagged receive fails instead.
            global_registrations: spec.global_registrations && is_rdma,
            latency_us: self.runtime.config().net_latency_us.unwrap_or(0.0),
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
