//! A process's devices, and the engines that are open on them.

use std::sync::{Arc, Mutex, Weak};

use multirail_core::rdma::{Device, Options, ProtocolId};
use multirail_fabric::{Domain, Nic};

use crate::config::{Config, Protocol};
use crate::discovery::{DeviceSpec, Survey};
use crate::gpu::{self, Flush};
use crate::monitor::{Monitor, Subject};
use crate::raw::{Context, Engine, System};
use crate::topology::HostHash;
use crate::upkeep::{Ticket, Upkeep};
use crate::{Endpoint, Error, TransferError, headroom, lock, system, tracing};

/// This host's devices, and the thread that keeps their engines going. A process needs only one.
///
/// This is a handle: clones, and all that is opened through it, keep the runtime alive.
#[derive(Clone, Debug)]
pub struct Runtime(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// Declared first, so that the thread ends before any device closes.
    upkeep: Upkeep,
    config: Config,
    survey: Survey,
    /// By device.
    open: Vec<Mutex<OpenDevice>>,
}

#[derive(Debug, Default)]
struct OpenDevice {
    /// `None` until it is first used, and always if its NICs cannot share registrations.
    device: Option<Device<System>>,
    engines: Vec<Weak<Tenancy>>,
}

/// An engine, for as long as any endpoint or context uses it.
#[derive(Debug)]
pub(crate) struct Tenancy {
    pub(crate) engine: Engine,
    ticket: Ticket,
    runtime: Runtime,
}

impl Tenancy {
    pub(crate) fn runtime(&self) -> &Runtime {
        &self.runtime
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        self.engine.close();
        self.runtime.0.upkeep.remove(self.ticket);
    }
}

impl Runtime {
    /// Finds the devices. None is opened yet.
    pub fn new(config: Config) -> Result<Self, Error> {
        if !config.limit_warnings {
            multirail_telemetry::warnings::lift_limit();
        }
        let survey = Survey::take(&config)?;
        let upkeep =
            Upkeep::start(Monitor::new(config.trace_folder.clone())).map_err(Error::Thread)?;
        let open = survey.devices.iter().map(|_| Mutex::default()).collect();
        Ok(Self(Arc::new(Shared {
            upkeep,
            config,
            survey,
            open,
        })))
    }

    /// The settings that it was made with.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// The devices, by number.
    pub fn devices(&self) -> &[DeviceSpec] {
        &self.0.survey.devices
    }

    /// What to give NCCL in `NCCL_TOPO_FILE`, if it would otherwise misjudge the devices.
    pub(crate) fn nccl_topology(&self, hash: HostHash) -> Option<String> {
        self.0.survey.nccl_topology(self.config(), hash)
    }

    /// The device with this number.
    pub fn device(&self, device: usize) -> Result<&DeviceSpec, Error> {
        self.devices().get(device).ok_or(Error::NoSuchDevice {
            device,
            count: self.devices().len(),
        })
    }

    /// Opens an endpoint on the device with this number.
    pub fn open(&self, device: usize) -> Result<Endpoint, Error> {
        self.lease_engine(device).map(Endpoint)
    }

    /// A new context for the [`raw`](crate::raw) layer, with no engines yet.
    pub fn context(&self) -> Context {
        Context::new(self.clone())
    }

    /// Has the upkeep thread call `chore` about once a millisecond, for as long as it returns true.
    /// No engine has its upkeep meanwhile, so a chore must be brief.
    pub fn repeat(&self, chore: impl FnMut() -> bool + Send + 'static) {
        self.0.upkeep.repeat(Box::new(chore));
    }

    /// Opens an engine on `device`. A NIC has few endpoints for all processes together, so if that
    /// fails, the engine that the fewest contexts use is shared instead. That is done only where
    /// rails can fence: elsewhere one context's abort would close the engine under the others.
    pub(crate) fn lease_engine(&self, device: usize) -> Result<Arc<Tenancy>, Error> {
        let spec = self.device(device)?;
        let mut open = lock(&self.0.open[device]);
        open.engines.retain(|tenancy| tenancy.strong_count() > 0);
        match gpu::beside_captures(|| self.open_engine(spec, &mut open.device)) {
            Ok(engine) => {
                let ticket = self.0.upkeep.add(Subject {
                    engine: engine.clone(),
                    device,
                    nics: spec.rail_names().map(String::from).collect(),
                });
                let tenancy = Arc::new(Tenancy {
                    engine,
                    ticket,
                    runtime: self.clone(),
                });
                open.engines.push(Arc::downgrade(&tenancy));
                Ok(tenancy)
            }
            Err(cause) => {
                let can_fence = spec.rails.iter().all(Nic::can_fence);
                let working = open
                    .engines
                    .iter()
                    .filter_map(Weak::upgrade)
                    .filter(|tenancy| can_fence && !tenancy.engine.is_closed());
                let shared = working.min_by_key(Arc::strong_count);
                let shared = shared.ok_or_else(|| Error::Open {
                    name: spec.name.clone(),
                    cause,
                })?;
                log::info!(
                    "Sharing endpoints on device {}, as no more can be opened: {cause}",
                    spec.name
                );
                Ok(shared)
            }
        }
    }

    fn open_engine(
        &self,
        spec: &DeviceSpec,
        kept: &mut Option<Device<System>>,
    ) -> Result<Engine, TransferError> {
        headroom::check(headroom::to_open(spec.rails.len()))?;
        if let Some(device) = kept {
            return device.open_engine();
        }
        let device = self.open_device(spec)?;
        let engine = device.open_engine();
        *kept = spec.shares_registrations().then_some(device);
        engine
    }

    fn open_device(&self, spec: &DeviceSpec) -> Result<Device<System>, TransferError> {
        let config = self.config();
        let open = |(rail, nic)| {
            Domain::open(nic, config.queue_depth)
                .map_err(|cause| TransferError::Rail { rail, cause })
        };
        let domains = spec
            .rails
            .iter()
            .enumerate()
            .map(open)
            .collect::<Result<_, _>>()?;
        let mut options = Options::default();
        options.protocol = spec.protocol;
        (options.failover, options.host) = (config.failover, system::host_name());
        options.flush_by_read = match spec.gpu {
            Some(gpu) => gpu.flush == Flush::Read,
            // SENDRECV has reads only for the sake of GPU memory.
            None => spec.protocol == Protocol::Rdma && !config.gdr_flush_disabled,
        };
        options.tags_are_ranks = config.tags_are_ranks;
        options.closes_together = config.closes_together;
        options.mismatch_advice = mismatch_advice;
        options.stall_after = config.stall_after;
        options.tracer = config.nvtx.then(tracing::tracer).flatten();
        options.eager_bytes_max = config.eager_bytes_max;
        options.stripe_bytes_min = config.stripe_bytes_min.try_into().unwrap_or(u32::MAX);
        options.cache_registrations = !config.mr_cache_disabled;
        log::info!("Created device with {} rails", spec.rails.len());
        Device::new(System, domains, options)
    }
}

fn mismatch_advice(ours: &ProtocolId, theirs: &ProtocolId) -> &'static str {
    if ours.differs_only_in_immediates(theirs) {
        "give all hosts the same EFA driver, rdma-core and FI_EFA_USE_UNSOLICITED_WRITE_RECV, \
         or set that to 0 on all"
    } else {
        "all ranks need the same multirail, OFI_NCCL_PROTOCOL and kind of NIC"
    }
}
