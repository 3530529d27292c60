//! What is known of a device before it is opened.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use multirail_core::rdma::Error as TransferError;
use multirail_fabric::{Description, Nic, PciAddress};

use crate::config::{Config, Protocol};
use crate::gpu::GpuDirect;
use crate::system;
use crate::topology::{DeviceLink, Group, Node, Topology};

/// What NCCL assumes of a NIC that does not say.
const DEFAULT_SPEED_MBPS: u32 = 10_000;

/// A device before it is opened: its rails, and what NCCL is told of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceSpec {
    /// The NIC of each rail: at least one, and at most four. One NIC may serve several.
    pub rails: Vec<Nic>,
    /// What reports call each rail's NIC. A dead interface keeps its name, though another serves its rail.
    pub rail_names: Vec<String>,
    /// The name of its first NIC. Where NICs are listed several times, a number follows it.
    pub name: String,
    /// Its first NIC's folder under `/sys/devices`, if it has one.
    pub pci_path: Option<PathBuf>,
    /// An id that no other device has, and that is the same in every process on this host.
    pub guid: u64,
    /// The GPU to which its NICs were assigned, if any.
    pub nearest_gpu: Option<PciAddress>,
    /// The summed speed of its distinct NICs, in megabits per second.
    pub speed_mbps: u32,
    /// Its port number. libfabric offers each port as a NIC of its own, so this is always 1.
    pub port: u16,
    /// What carries its data.
    pub protocol: Protocol,
    /// How it reaches GPU memory, if it does.
    pub gpu: Option<GpuDirect>,
    /// Whether data arrives once, and in order within each aligned 128 bytes.
    pub ordered_blocks: bool,
    /// Whether it keeps that order, though it may arrive twice before its receive is done. Only then
    /// may a GPU trust flags in the data, as NCCL's LL and LL128 do.
    pub carries_ll: bool,
    /// Whether memory that one context has registered is found in the cache by any other.
    pub global_registrations: bool,
    /// Whether a dead rail's traffic moves to the others, or why not.
    pub failover: Result<(), NoFailover>,
}

/// Why a dead rail fails its connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NoFailover {
    /// There is no other rail.
    #[error("each device has only one")]
    OneRail,
    /// The user has switched failover off.
    #[error("MULTIRAIL_FAILOVER is off")]
    SwitchedOff,
    /// Its rails cannot stop a late write.
    #[error(
        "that needs tcp, or efa-direct from libfabric 2.2, which AWS's EFA installer has from 1.44"
    )]
    NoFence,
}

impl DeviceSpec {
    /// Whether all engines on it use the same registrations, rather than each its own.
    pub(crate) fn shares_registrations(&self) -> bool {
        self.rails
            .iter()
            .all(|nic| nic.description().shares_regions)
    }

    /// The same NICs under the RDMA protocol, whose writes the provider may carry as messages. It is only
    /// for opening an engine: NCCL is never told of it.
    pub(crate) fn with_writes(&self, config: &Config) -> Result<Self, TransferError> {
        let find = |(rail, nic): (usize, &Nic)| match nic.with_writes(!config.use_low_latency_class)
        {
            Ok(found) => found.ok_or(TransferError::Unsupported(
                "the provider has no writes with immediate data, even as messages",
            )),
            Err(cause) => Err(TransferError::Rail { rail, cause }),
        };
        Ok(Self {
            rails: (self.rails.iter().enumerate().map(find)).collect::<Result<_, _>>()?,
            protocol: Protocol::Rdma,
            ..self.clone()
        })
    }

    pub(super) fn new(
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
        let rails = Vec::from_iter(members.cycle().take(rail_count).cloned());
        let distinct = BTreeSet::from_iter(group.nics.iter().take(rail_count));
        let earlier = earlier
            .iter()
            .map(|device| device.rails[0].description().pci);
        let keeps_write_order = first.is_efa()
            && config
                .instance_defaults
                .is_some_and(|it| it.keeps_write_order);
        Self {
            rail_names: Vec::from_iter(rails.iter().map(|it| nic_name(it.description()).into())),
            rails,
            name: nic_name(first).to_owned(),
            pci_path: first.pci.and_then(|pci| config.sysfs().pci_path(pci)),
            guid: guid(&system::boot_id(), first.pci, earlier),
            nearest_gpu: group.gpu,
            speed_mbps: speed_mbps(
                distinct.into_iter().map(|&nic| nics[nic].description()),
                config,
            ),
            port: 1,
            protocol: first.protocol,
            gpu: gpu.filter(|_| first.gpu_memory),
            ordered_blocks: first.ordered_blocks,
            // Under SENDRECV the provider cuts messages where it likes.
            carries_ll: first.ordered_blocks
                || (keeps_write_order && first.protocol == Protocol::Rdma),
            global_registrations: first.shares_regions && !config.mr_cache_disabled,
            failover: match rail_count {
                1 => Err(NoFailover::OneRail),
                _ if !config.failover => Err(NoFailover::SwitchedOff),
                _ if !nics[group.nics[0]].can_fence() => Err(NoFailover::NoFence),
                _ => Ok(()),
            },
        }
    }

    /// Makes it one of several `copies` of its NIC. NCCL would merge devices that have the same
    /// name or PCI path.
    pub(super) fn into_copy(self, copy: usize, copies: usize) -> Self {
        Self {
            name: format!("{}-{copy}", self.name),
            pci_path: None,
            speed_mbps: self.speed_mbps.div_ceil(copies as u32),
            ..self
        }
    }

    /// Where NCCL will look for it in the PCI tree, if it will.
    pub(super) fn link(&self) -> Option<DeviceLink> {
        let first = self.rails[0].description();
        let has_others = (self.rails.iter()).any(|nic| nic.description().domain != first.domain);
        Some(DeviceLink {
            nic: self.pci_path.as_ref().and(first.pci)?,
            summed_mbps: has_others.then_some(self.speed_mbps),
        })
    }
}

impl Topology {
    /// Its GPUs, and `devices` as [`discover`](crate::discovery::discover) has found them.
    pub fn tree(&self, devices: &[DeviceSpec]) -> Vec<Node> {
        self.place(devices.iter().map(|device| {
            let nics = device.rails.iter().map(|nic| nic.description());
            let rails = nics.map(|nic| (nic.pci, Some(nic_name(nic).to_owned())));
            (device.nearest_gpu, rails.collect())
        }))
    }
}

pub(super) fn nic_name(nic: &Description) -> &str {
    nic.device.as_deref().unwrap_or(&nic.domain)
}

/// A GUID has three parts. The PCI address keeps it independent of which other NICs a process can
/// see. A count separates devices with the same address, or with none. A hash of the host separates
/// the hosts of one NVLink domain, which NCCL puts in one topology, where equal GUIDs share
/// bandwidth.
fn guid(
    host: &str,
    pci: Option<PciAddress>,
    earlier: impl Iterator<Item = Option<PciAddress>>,
) -> u64 {
    let mut hasher = DefaultHasher::new();
    host.hash(&mut hasher);
    let place = pci.map_or(0, |pci| {
        let [high, low] = pci.domain.to_be_bytes();
        let slot = pci.device << 3 | pci.function;
        u64::from_be_bytes([0, 0, 1, high, low, pci.bus, slot, 0])
    });
    let count = earlier.filter(|&other| other == pci).count() as u64;
    hasher.finish() << 41 | (place + 1 + count)
}

fn speed_mbps<'a>(nics: impl Iterator<Item = &'a Description>, config: &Config) -> u32 {
    let known = config.instance_defaults.and_then(|it| it.nic_mbps);
    let speed = |nic: &Description| {
        if let Some(mbps) = known.filter(|_| nic.is_efa()) {
            return mbps;
        }
        let mbps = nic.link_bits_per_second.map(|bits| bits / 1_000_000);
        // Virtual links report any speed, from 0 to `u64::MAX`.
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
        let guid_of = |device: usize| guid("a", places[device], places[..device].iter().copied());
        assert_eq!((0..6).map(guid_of).collect::<HashSet<_>>().len(), 6);
        assert_eq!(guid_of(5), guid("a", places[5], std::iter::empty()));
        assert_ne!(guid_of(5), guid("b", places[5], std::iter::empty()));
    }

    #[test]
    fn p5en_overrules_what_an_old_driver_says_of_its_nics() {
        let report = crate::config::Report::new([("OFI_NCCL_FORCE_PRODUCT_NAME", "p5en.48xlarge")]);
        let speed = |provider: &str| {
            let mut nic = Description::default();
            (nic.provider, nic.link_bits_per_second) = (provider.into(), Some(100_000_000_000));
            speed_mbps([&nic, &nic].into_iter(), &report.config().unwrap())
        };
        assert_eq!((speed("efa"), speed("tcp")), (400_000, 200_000));
    }

    #[test]
    fn speeds_add_up_with_a_default_for_the_unknown_and_the_absurd() {
        let nics = [Some(400_000_000_000), None, Some(u64::MAX)].map(|bits| {
            let mut nic = Description::default();
            nic.link_bits_per_second = bits;
            nic
        });
        assert_eq!(
            speed_mbps(nics.iter(), &Config::default()),
            400_000 + 2 * DEFAULT_SPEED_MBPS
        );
    }
}
