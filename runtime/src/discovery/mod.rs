//! Finds this host's devices.

mod device;
mod eligibility;
mod error;
mod interfaces;
mod named;
mod search;
mod selection;
mod shortfall;

use multirail_core::rail::MAX_RAILS;
use multirail_fabric::{Description, Nic, PciAddress, Version};

use self::device::nic_name;
pub use self::device::{DeviceSpec, NoFailover};
pub use self::eligibility::{Reason, Refusal};
pub use self::error::{DiscoveryError, NoNic};
pub use self::interfaces::{DeadInterface, Interface};
pub use self::named::{BadInterfaces, Flaw};
pub use self::shortfall::Shortfall;
use crate::config::{Config, Protocol};
use crate::gpu::{self, GpuDirect};
use crate::headroom;
use crate::topology::{Group, HostHash, Topology};

/// Chooses a provider, and groups its NICs into devices. There is at least one.
#[doc(hidden)]
pub fn discover(config: &Config) -> Result<Vec<DeviceSpec>, DiscoveryError> {
    Ok(Inventory::discover(config)?.devices)
}

/// This host's devices, and the PCI tree by which their NICs were grouped.
#[derive(Debug)]
#[doc(hidden)]
pub struct Inventory {
    pub devices: Vec<DeviceSpec>,
    pub shortfalls: Vec<Shortfall>,
    topology: Topology,
}

impl Inventory {
    pub fn discover(config: &Config) -> Result<Self, DiscoveryError> {
        if config.force_num_rails > MAX_RAILS {
            return Err(DiscoveryError::TooManyRails(config.force_num_rails));
        }
        headroom::check(headroom::TO_START).map_err(|_| DiscoveryError::OutOfMemory)?;
        log::info!("Using Libfabric version {}", Version::loaded());
        let gpu = GpuDirect::of_this_host(config);
        let (working, dead) = named::without_dead(config).map_err(DiscoveryError::AllDead)?;
        let mut nics = gpu::with_relaxed_capture(|| search::best_nics(&working, gpu.is_some()))?;
        let first = nics[0].description().clone();
        log_provider(&first, nics.len());
        if let Some(gpu) = gpu {
            check_gpudirect(&first, gpu, config)?;
        }

        let topology = topology_around(&nics);
        if config.skip_nics_without_gpu && config.interfaces.is_empty() {
            skip_those_without_gpu(&mut nics, &topology);
        }
        let groups = group(&nics, &dead, &topology, config);
        let copies = copies(&first, config);
        let mut devices = Vec::new();
        for copy in 0..copies {
            for group in &groups {
                let device = DeviceSpec::new(&nics, group, config, gpu, &devices);
                log_device(devices.len(), &device);
                devices.push(match copies {
                    1 => device,
                    _ => device.into_copy(copy, copies),
                });
            }
        }
        match (devices[0].failover, dead.first()) {
            (Ok(()), _) => log::info!("Rails fail over"),
            (Err(why), None) => log::info!("Rails do not fail over: {why}"),
            (Err(why), Some(dead)) => return Err(DiscoveryError::DeadRail(dead.clone(), why)),
        }
        if !dead.is_empty() {
            for device in &mut devices {
                let names = config.interfaces.iter().cycle().take(device.rails.len());
                device.rail_names = names.cloned().collect();
            }
        }
        let dead = dead.into_iter().map(Shortfall::Dead);
        let shortfalls = Vec::from_iter(dead.chain(Shortfall::of_unnamed(&nics, config)));
        for it in &shortfalls {
            multirail_telemetry::warn!("Not every interface is used: {it}. Fix: {}", it.fix());
        }
        Ok(Self {
            devices,
            shortfalls,
            topology,
        })
    }

    /// The number of the device that is nearest to the GPU at this address.
    pub(crate) fn nearest(&self, gpu: PciAddress) -> usize {
        let places =
            (self.devices.iter()).map(|it| (it.rails[0].description().pci, it.nearest_gpu));
        self.topology.nearest(gpu, places)
    }

    /// NCCL's topology file, unless a device has no PCI path. NCCL attaches such a device to the
    /// file's first CPU, and fails if it has no data on that CPU.
    pub(crate) fn nccl_topology(&self, config: &Config, hash: HostHash) -> Option<String> {
        let links: Option<Vec<_>> = self.devices.iter().map(DeviceSpec::link).collect();
        let hidden = config.instance_defaults.and_then(|it| it.hidden);
        self.topology.nccl_xml(&links?, hidden, hash.of_this_host())
    }
}

fn check_gpudirect(
    nic: &Description,
    GpuDirect { dmabuf, flush, .. }: GpuDirect,
    config: &Config,
) -> Result<(), DiscoveryError> {
    if nic.gpu_memory {
        log::info!("GPUDirect RDMA is on (dmabuf: {dmabuf}, flush: {flush:?})");
        return Ok(());
    }
    let is_required = config
        .instance_defaults
        .is_some_and(|it| it.requires_gpudirect);
    if is_required && nic.is_efa() && !config.gpudirect_check_disabled {
        return Err(DiscoveryError::NoGpuDirect);
    }
    let provider = &nic.provider;
    log::info!("GPUDirect RDMA is off, as {provider} does not reach GPU memory here");
    Ok(())
}

fn topology_around(nics: &[Nic]) -> Topology {
    if nics.iter().all(|nic| nic.description().pci.is_none()) {
        return Topology::default();
    }
    Topology::of_this_host().unwrap_or_else(|error| {
        multirail_telemetry::warn!("Each NIC will be a device of its own: {error}");
        Topology::default()
    })
}

fn skip_those_without_gpu(nics: &mut Vec<Nic>, topology: &Topology) {
    let has_gpu = |nic: &Nic| topology.has_gpu_beside(nic.description().pci);
    if !nics.iter().any(has_gpu) {
        return log::info!("No NIC has a GPU on its PCI switch, so none is skipped for that");
    }
    for nic in nics.extract_if(.., |nic| !has_gpu(nic)) {
        let name = nic_name(nic.description());
        log::info!("Skipping {name}, which has no GPU on its PCI switch");
    }
}

fn group(nics: &[Nic], dead: &[DeadInterface], topology: &Topology, config: &Config) -> Vec<Group> {
    let mut groups = if config.interfaces.is_empty() {
        let places: Vec<_> = nics.iter().map(|nic| nic.description().pci).collect();
        let index_on_card = |nic: usize| {
            let nic = Some(nics[nic].description()).filter(|nic| nic.is_efa())?;
            config.sysfs().index_on_card(nic_name(nic))
        };
        let mut groups = topology.group(&places);
        (groups.iter_mut()).for_each(|group| group.alternate(index_on_card));
        groups
    } else {
        let nics = named::rails(&config.interfaces, dead);
        vec![Group { nics, gpu: None }]
    };
    if nics[0].description().protocol != Protocol::Rdma {
        groups = groups.iter().flat_map(Group::split).collect();
    }
    groups
}

/// How many times to list each NIC.
fn copies(nic: &Description, config: &Config) -> usize {
    let why_not = match config.duplicate_connections {
        0 | 1 => return 1,
        _ if nic.protocol == Protocol::Rdma => {
            "under RDMA, where OFI_NCCL_FORCE_NUM_RAILS does that"
        }
        _ if nic.gpu_memory => "with GPUDirect, which NCCL would not use on a copy of a NIC",
        copies => return copies,
    };
    multirail_telemetry::warn!("OFI_NCCL_NIC_DUP_CONNS has no effect {why_not}");
    1
}

/// Health checks search for these words.
fn log_provider(nic: &Description, count: usize) {
    let (provider, fabric) = (&nic.provider, &nic.fabric);
    log::info!("Selected provider is {provider}, fabric is {fabric} (found {count} nics)");
    log::info!("Selected Provider is {provider} (found {count} nics), as older scripts spell it");
    log::info!("Using transport protocol {}", nic.protocol);
}

fn log_device(number: usize, device: &DeviceSpec) {
    let nics = || device.rails.iter().map(Nic::description);
    let names = Vec::from_iter(nics().map(nic_name)).join(", ");
    let beside = device.nearest_gpu.map(|gpu| format!(", beside GPU {gpu}"));
    let beside = beside.unwrap_or_default();
    log::info!("Device {number} has rails {names}{beside}");
    for (rail, pci) in nics()
        .enumerate()
        .filter_map(|(rail, nic)| Some((rail, nic.pci?)))
    {
        log::info!("NIC group {number} device #{rail} {pci}");
    }
}
