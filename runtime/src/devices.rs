//! A process's devices, and the engines that are open on them.

use std::sync::{Arc, Mutex, Weak};

use multirail_core::rdma::{Device, Engine, Options, ProtocolId};
use multirail_fabric::{Domain, Nic};

use crate::config::{Config, Protocol};
use crate::discovery::{DeviceSpec, Inventory};
use crate::error::{Error, TransferError};
use crate::gpu::{self, Flush};
use crate::lock::lock;
use crate::monitor::{Monitor, MonitoredEngine};
use crate::system::{self, System};
use crate::upkeep::{EngineId, UpkeepThread};
use crate::waiters::Waiters;
use crate::{headroom, tracing};

/// What a [`Runtime`](crate::Runtime) and everything opened through it share.
#[derive(Debug)]
pub(crate) struct Devices {
    /// Declared first, so that the thread ends before any device closes.
    pub(crate) upkeep: UpkeepThread,
    pub(crate) config: Config,
    pub(crate) inventory: Inventory,
    /// By device.
    open: Vec<Mutex<OpenDevice>>,
    /// By device, for the one-sided transfers of those whose own protocol has none.
    open_with_writes: Vec<Mutex<OpenDevice>>,
}

#[derive(Debug, Default)]
struct OpenDevice {
    /// `None` until the device is first used. It stays `None` if the NICs cannot share registrations,
    /// as each engine then opens a device of its own.
    device: Option<Device<System>>,
    engines: Vec<Weak<EngineLease>>,
}

/// Keeps an engine open and driven, for as long as any endpoint or context uses it.
#[derive(Debug)]
pub(crate) struct EngineLease {
    pub(crate) engine: Engine<System>,
    pub(crate) waiters: Arc<Waiters>,
    id: EngineId,
    devices: Arc<Devices>,
}

impl EngineLease {
    /// Has `callback` called before each upkeep of this engine, and so less often while that is idle, for as
    /// long as it returns true. The engine's requests are then woken. No engine is driven during a call, so it must be brief.
    pub(crate) fn on_upkeep(&self, callback: impl FnMut() -> bool + Send + 'static) {
        self.waiters.add_callbacks([Box::new(callback) as _]);
        self.hurry_upkeep();
    }

    /// Wakes this engine's requests within 13 ms, after a change that the engine knows nothing of.
    pub(crate) fn wake_requests(&self) {
        self.waiters.note_change();
    }

    /// As [`UpkeepThread::hurry`].
    pub(crate) fn hurry_upkeep(&self) {
        self.devices.upkeep.hurry();
    }
}

impl Drop for EngineLease {
    fn drop(&mut self) {
        self.engine.close();
        self.devices.upkeep.remove(self.id);
    }
}

impl Devices {
    pub(crate) fn new(config: Config) -> Result<Self, Error> {
        let inventory = Inventory::discover(&config)?;
        let monitor = Monitor::new(config.trace_folder.clone());
        let closed = || inventory.devices.iter().map(|_| Mutex::default()).collect();
        Ok(Self {
            upkeep: UpkeepThread::start(monitor).map_err(Error::Thread)?,
            open: closed(),
            open_with_writes: closed(),
            config,
            inventory,
        })
    }

    pub(crate) fn spec(&self, device: usize) -> Result<&DeviceSpec, Error> {
        let (all, count) = (&self.inventory.devices, self.inventory.devices.len());
        all.get(device).ok_or(Error::NoSuchDevice { device, count })
    }

    /// Opens an engine on `device`. All processes share a NIC's few endpoints, so if that
    /// fails, the engine that the fewest contexts use is shared instead. That is done only where
    /// rails can fence: elsewhere one context's abort would close the engine under the others.
    pub(crate) fn lease_engine(self: &Arc<Self>, device: usize) -> Result<Arc<EngineLease>, Error> {
        self.lease(device, self.spec(device)?, &self.open[device])
    }

    /// As [`lease_engine`](Self::lease_engine), for an engine that can have agents and regions. It runs
    /// the RDMA protocol even where the device's is SENDRECV, as on NICs that have no RDMA write.
    pub(crate) fn lease_for_transfers(
        self: &Arc<Self>,
        device: usize,
    ) -> Result<Arc<EngineLease>, Error> {
        let spec = self.spec(device)?;
        if spec.protocol == Protocol::Rdma {
            return self.lease_engine(device);
        }
        let with_writes = gpu::with_relaxed_capture(|| spec.with_writes(&self.config));
        let with_writes = with_writes.map_err(|cause| Error::Open {
            name: spec.name.clone(),
            cause,
        })?;
        self.lease(device, &with_writes, &self.open_with_writes[device])
    }

    fn lease(
        self: &Arc<Self>,
        device: usize,
        spec: &DeviceSpec,
        open: &Mutex<OpenDevice>,
    ) -> Result<Arc<EngineLease>, Error> {
        let mut open = lock(open);
        open.engines.retain(|lease| lease.strong_count() > 0);
        match gpu::with_relaxed_capture(|| self.open_engine(spec, &mut open.device)) {
            Ok(engine) => {
                let monitored = MonitoredEngine {
                    engine: engine.clone(),
                    device,
                    nics: spec.rail_names.clone(),
                };
                let (id, waiters) = self.upkeep.add(monitored);
                let lease = Arc::new(EngineLease {
                    engine,
                    waiters,
                    id,
                    devices: Arc::clone(self),
                });
                open.engines.push(Arc::downgrade(&lease));
                Ok(lease)
            }
            Err(cause) => {
                let can_fence = spec.rails.iter().all(Nic::can_fence);
                let working = open
                    .engines
                    .iter()
                    .filter_map(Weak::upgrade)
                    .filter(|lease| can_fence && !lease.engine.is_closed());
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
    ) -> Result<Engine<System>, TransferError> {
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
        let config = &self.config;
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
        options.process = crate::identity::process_name();
        options.tags_are_ranks = config.tags_are_ranks;
        options.closes_together = config.closes_together;
        options.confirms_sends = config.confirms_sends;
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
