//! Finds this host's devices.

mod named;
mod search;
mod selection;

use std::fmt;
use std::path::PathBuf;

use multirail_core::rail::{MAX_RAILS, RailError};
use multirail_fabric::{Description, Nic, PciAddress, Version};

pub use self::named::{BadInterfaces, Flaw};
pub(crate) use self::search::nic_towards;
pub use self::selection::{Reason, Refusal};
use crate::config::{Config, Protocol};
use crate::gpu::{self, GpuDirect};
use crate::topology::{Group, Topology};

/// What NCCL assumes of a NIC that does not say.
const DEFAULT_SPEED_MBPS: u32 = 10_000;

/// A device before it is opened: its rails, and what NCCL is told of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceSpec {
    /// The NIC of each rail: at least one, and at most [`MAX_RAILS`]. One NIC may serve several.
    pub rails: Vec<Nic>,
    /// The name of its first NIC.
    pub name: String,
    /// Its first NIC's folder under `/sys/devices`, if it has one.
    pub pci_path: Option<PathBuf>,
    /// Differs from that of every other device on this host, and is the same in every process.
    pub guid: u64,
    /// The summed speed of its distinct NICs, in megabits per second.
    pub speed_mbps: u32,
    /// Its port number. libfabric offers each port as a NIC of its own, so this is always 1.
    pub port: u16,
    /// What carries its data.
    pub protocol: Protocol,
    /// How it reaches GPU memory, if it does.
    pub gpu: Option<GpuDirect>,
    /// Whether data arrives once, and in order within each aligned 128 bytes. Only then may a GPU
    /// trust flags in the data, as NCCL's LL and LL128 do.
    pub ordered_blocks: bool,
    /// Whether memory that one context has registered is found in the cache by any other.
    pub global_registrations: bool,
}

/// Why there are no devices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DiscoveryError {
    /// libfabric could not be asked.
    #[error("cannot list NICs with libfabric {}: {}", Version::loaded(), .0)]
    Fabric(#[from] RailError),
    /// [`Config::force_num_rails`] is too large.
    #[error("a device can have at most {MAX_RAILS} rails, not {0}")]
    TooManyRails(usize),
    /// [`Config::interfaces`] cannot be followed.
    #[error(transparent)]
    Interfaces(#[from] BadInterfaces),
    /// A NIC was offered, and could not be opened.
    #[error("cannot open {name}: {cause}")]
    Probe {
        /// Its domain.
        name: String,
        /// What failed.
        cause: RailError,
    },
    /// No NIC will do.
    #[error(transparent)]
    NoNic(#[from] NoNic),
}

/// What was tried in vain.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct NoNic {
    /// The provider that was asked, or `None` if all were.
    pub provider: Option<String>,
    /// The protocol that was insisted on, if one was.
    pub protocol: Option<Protocol>,
    /// The NICs that were on offer, and why each was refused.
    pub refusals: Vec<Refusal>,
}

impl fmt::Display for NoNic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "No eligible providers were found: asked ")?;
        match &self.provider {
            Some(name) => write!(f, "{name:?}")?,
            None => write!(f, "efa, then every provider that FI_PROVIDER allows,")?,
        }
        f.write_str(match self.protocol {
            Some(Protocol::Rdma) => " for reliable messages and RDMA writes with immediate data",
            Some(_) => " for reliable tagged messages",
            None => {
                " for reliable messages, either tagged or beside RDMA writes with immediate data"
            }
        })?;
        if self.refusals.is_empty() {
            return write!(f, "; no NIC was offered (FI_LOG_LEVEL=info shows why)");
        }
        self.refusals
            .iter()
            .try_for_each(|refusal| write!(f, "; {refusal}"))
    }
}

/// Chooses a provider, and groups its NICs into devices. There is at least one.
pub fn discover(config: &Config) -> Result<Vec<DeviceSpec>, DiscoveryError> {
    if config.force_num_rails > MAX_RAILS {
        return Err(DiscoveryError::TooManyRails(config.force_num_rails));
    }
    log::info!("Using Libfabric version {}", Version::loaded());
    let gpu = GpuDirect::of_this_host(config);
    let nics = gpu::beside_captures(|| search::best_nics(config, gpu.is_some()))?;
    let Description {
        provider,
        fabric,
        protocol,
        gpu_memory,
        ..
    } = nics[0].description();
    log::info!(
        "Selected provider is {provider}, fabric is {fabric} (found {} nics)",
        nics.len()
    );
    log::info!("Using transport protocol {protocol}");
    match gpu {
        Some(GpuDirect { dmabuf, flush, .. }) if *gpu_memory => {
            log::info!("GPUDirect RDMA is on (dmabuf: {dmabuf}, flush: {flush:?})");
        }
        Some(_) => {
            log::info!("GPUDirect RDMA is off, as {provider} does not reach GPU memory here")
        }
        None => {}
    }

    let mut devices = Vec::new();
    let mut groups = group(&nics, config);
    if *protocol != Protocol::Rdma {
        groups = groups.iter().flat_map(Group::split).collect();
    }
    for group in groups {
        let device = DeviceSpec::new(&nics, &group, config, gpu, &devices);
        let beside = group
            .gpu
            .map(|gpu| format!(", beside GPU {gpu}"))
            .unwrap_or_default();
        let rails: Vec<_> = device
            .rails
            .iter()
            .map(|nic| name(nic.description()))
            .collect();
        log::info!(
            "Device {} has rails {}{beside}",
            devices.len(),
            rails.join(", ")
        );
        devices.push(device);
    }
    Ok(devices)
}

fn group(nics: &[Nic], config: &Config) -> Vec<Group> {
    if !config.interfaces.is_empty() {
        let nics = (0..nics.len()).collect();
        return vec![Group { nics, gpu: None }];
    }
    let places: Vec<_> = nics.iter().map(|nic| nic.description().pci).collect();
    let topology = match places.iter().flatten().count() {
        0 | 1 => Topology::default(),
        _ => Topology::of_this_host(),
    };
    topology.group(&places)
}

impl DeviceSpec {
    /// Whether all engines on it use the same registrations, rather than each its own.
    pub(crate) fn shares_registrations(&self) -> bool {
        self.rails
            .iter()
            .all(|nic| nic.description().shares_regions)
    }

    fn new(
        nics: &[Nic],
        group: &Group,
        config: &Config,
        gpu: Option<GpuDirect>,
        earlier: &[Self],
    ) -> Self {
        let first = nics[group.nics[0]].description();
        let rail_count = match (first.protocol, config.force_num_rails) {
            (Protocol::Rdma, forced @ 1..) => forced,
            _ => group.nics.len(),
        };
        let members = group.nics.iter().map(|&nic| &nics[nic]);
        let earlier = earlier
            .iter()
            .map(|device| device.rails[0].description().pci);
        let sysfs = |pci| std::fs::canonicalize(format!("/sys/bus/pci/devices/{pci}")).ok();
        Self {
            rails: members.clone().cycle().take(rail_count).cloned().collect(),
            name: name(first).to_owned(),
            pci_path: first.pci.and_then(sysfs),
            guid: guid(first.pci, earlier),
            speed_mbps: speed_mbps(members.take(rail_count).map(Nic::description)),
            port: 1,
            protocol: first.protocol,
            gpu: gpu.filter(|_| first.gpu_memory),
            ordered_blocks: first.ordered_blocks,
            global_registrations: first.shares_regions && !config.mr_cache_disabled,
        }
    }
}

fn name(nic: &Description) -> &str {
    nic.device.as_deref().unwrap_or(&nic.domain)
}

/// Made of the PCI address, so that it does not depend on which other NICs a process can see, and
/// of a count that tells apart devices with the same address or none.
fn guid(pci: Option<PciAddress>, earlier: impl Iterator<Item = Option<PciAddress>>) -> u64 {
    let place = pci.map_or(0, |pci| {
        let [high, low] = pci.domain.to_be_bytes();
        u64::from_be_bytes([1, high, low, pci.bus, pci.device, pci.function, 0, 0])
    });
    place + 1 + earlier.filter(|&other| other == pci).count() as u64
}

fn speed_mbps<'a>(nics: impl Iterator<Item = &'a Description>) -> u32 {
    let speed = |nic: &Description| {
        let mbps = nic.link_bits_per_second.map(|bits| bits / 1_000_000);
        // Virtual links claim anything from nothing to all ones.
        mbps.filter(|mbps| (1..=100_000_000).contains(mbps))
            .map_or(DEFAULT_SPEED_MBPS, |mbps| mbps as u32)
    };
    nics.map(speed).sum()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn guids_differ_and_those_of_pci_devices_stay_put() {
        let at = |domain, bus| {
            Some(PciAddress {
                domain,
                bus,
                device: 0,
                function: 0,
            })
        };
        let places = [None, at(0, 0), at(0, 1), at(0, 1), None, at(1, 0)];
        let guid_of = |device: usize| guid(places[device], places[..device].iter().copied());
        assert_eq!((0..6).map(guid_of).collect::<HashSet<_>>().len(), 6);
        assert_eq!(guid_of(5), guid(places[5], std::iter::empty()));
    }

    #[test]
    fn speeds_add_up_with_a_default_for_the_unknown_and_the_absurd() {
        let nics = [Some(400_000_000_000), None, Some(u64::MAX)].map(|bits| {
            let mut nic = Description::default();
            nic.link_bits_per_second = bits;
            nic
        });
        assert_eq!(speed_mbps(nics.iter()), 400_000 + 2 * DEFAULT_SPEED_MBPS);
    }
}
