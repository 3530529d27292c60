//! The handle through which a process finds its devices and opens them.

use std::sync::Arc;

use crate::config::Config;
use crate::context::Context;
use crate::devices::Devices;
use crate::discovery::DeviceSpec;
use crate::endpoint::Endpoint;
use crate::error::Error;
use crate::gpu;
use crate::topology::HostHash;
use crate::transfer::Agent;

/// This host's devices, and the thread that keeps their engines going. A process needs only one.
///
/// Warnings, such as that of a dead rail, go to the [`log`] crate, so they are seen only once a logger is installed.
///
/// This is a handle: clones, and all that is opened through it, keep the runtime alive.
#[derive(Clone, Debug)]
pub struct Runtime(Arc<Devices>);

impl Runtime {
    /// Finds the devices. None is opened yet.
    pub fn new(config: Config) -> Result<Self, Error> {
        if !config.limit_warnings {
            multirail_telemetry::warnings::lift_limit();
        }
        Ok(Self(Arc::new(Devices::new(config)?)))
    }

    /// The settings that it was made with.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// The devices, by number.
    pub fn devices(&self) -> &[DeviceSpec] {
        &self.0.inventory.devices
    }

    /// The device with this number.
    pub fn device(&self, device: usize) -> Result<&DeviceSpec, Error> {
        self.0.spec(device)
    }

    /// The number of the device that is nearest to the GPU with this CUDA ordinal.
    pub fn device_near_gpu(&self, ordinal: u32) -> Result<usize, Error> {
        let gpu = gpu::pci_address(ordinal).ok_or(Error::NoSuchGpu(ordinal))?;
        Ok(self.0.inventory.nearest(gpu))
    }

    /// The same for the GPU whose memory is at `address`. For host memory it is device 0.
    pub fn device_near_memory(&self, address: usize) -> Result<usize, Error> {
        gpu::owner_of(address).map_or(Ok(0), |ordinal| self.device_near_gpu(ordinal))
    }

    /// Opens an endpoint on the device with this number.
    pub fn open(&self, device: usize) -> Result<Endpoint, Error> {
        self.0.lease_engine(device).map(Endpoint)
    }

    /// Opens an agent for [transfers](crate::transfer) on the device with this number. Its peers know it by
    /// `name`, of up to [`MAX_NAME_BYTES`](crate::transfer::MAX_NAME_BYTES).
    pub fn agent(&self, device: usize, name: &str) -> Result<Agent, Error> {
        Agent::open(name, self.device(device)?.gpu, || {
            self.0.lease_for_transfers(device)
        })
    }

    /// A new context for the [`raw`](crate::raw) layer, with no engines yet.
    pub fn context(&self) -> Context {
        Context::new(Arc::clone(&self.0), Devices::lease_engine)
    }

    /// As [`context`](Self::context), but its engines can have [agents](crate::raw::Agent) on any device.
    /// They run the RDMA protocol even where NICs have no RDMA write, as on a p4d: libfabric then carries
    /// writes as messages.
    pub fn context_for_transfers(&self) -> Context {
        Context::new(Arc::clone(&self.0), Devices::lease_for_transfers)
    }

    /// What to give NCCL in `NCCL_TOPO_FILE`, if it would otherwise misjudge the devices.
    pub(crate) fn nccl_topology(&self, hash: HostHash) -> Option<String> {
        self.0.inventory.nccl_topology(self.config(), hash)
    }
}
