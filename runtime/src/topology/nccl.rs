//! Writes NCCL's topology XML, with the facts that NCCL cannot find in sysfs.
//!
//! NCCL reads the rest from sysfs: each attribute that is left out, and each function that is. Only
//! numbers are written, so nothing needs escaping.

use std::collections::BTreeMap;
use std::fmt;

use multirail_fabric::PciAddress;

use super::pci::{Bridge, Function, Topology};

/// Every NCCL release knows this link speed. NCCL treats a speed that it does not know as a slow
/// one.
const PCIE_SPEED: &str = "32.0 GT/s PCIe";
const PCIE_LANE_MBPS: u32 = 32_000;

/// The attributes of a hidden switch, which sysfs lacks. The link is the slowest that carries a
/// p4d's NIC.
const HIDDEN_SWITCH: &str = r#"vendor="0xffff" device="0xffff" subsystem_vendor="0xffff" subsystem_device="0xffff" link_speed="8.0 GT/s PCIe" link_width="16""#;

/// What an instance type's hypervisor leaves out of the PCI tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hidden {
    /// Each host bridge is really a switch. Across a host bridge NCCL would not use GPUDirect.
    Switches,
    /// The GPUs are spread evenly over the NUMA nodes, in order, and the NIC is on the last.
    NumaNodes,
}

/// A device, as NCCL sees it: by its first NIC.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceLink {
    pub(crate) nic: PciAddress,
    /// The device's speed, if it has several NICs. NCCL would otherwise cap it at the first NIC's
    /// link.
    pub(crate) summed_mbps: Option<u32>,
}

/// Elements, by the text of their opening tags.
#[derive(Default)]
struct Elements(BTreeMap<String, Elements>);

impl Topology {
    /// The file for `devices`, unless NCCL needs none.
    pub(crate) fn nccl_xml(
        &self,
        devices: &[DeviceLink],
        hidden: Option<Hidden>,
        host_hash: u64,
    ) -> Option<String> {
        let gpus: Vec<_> = self.gpus().collect();
        let hidden = hidden.filter(|hidden| {
            let is_hidden = |gpu| match hidden {
                Hidden::Switches => self.functions[gpu].switches().next().is_none(),
                Hidden::NumaNodes => self.functions[gpu].numa_node.is_none(),
            };
            !gpus.is_empty() && gpus.iter().all(is_hidden)
        });
        let mut system = Elements::default();
        // List every NUMA node. If our hash differed from NCCL's, a node that NCCL added would seem
        // to be on another host.
        for &node in &self.numa_nodes {
            system.add([cpu(host_hash, Some(node))]);
        }
        let mut is_needed = false;
        for device in devices {
            let Some(nic) = self.functions.get(&device.nic) else {
                continue;
            };
            let link = device.summed_mbps.map(link).unwrap_or_default();
            let last_node = self.numa_nodes.last().copied();
            system.add(path_to(nic, host_hash, hidden, last_node).chain([pci(device.nic) + &link]));
            is_needed |= hidden.is_some() || device.summed_mbps.is_some();
        }
        if hidden.is_some() {
            for (index, &gpu) in gpus.iter().enumerate() {
                let node = (self.numa_nodes).get(index * self.numa_nodes.len() / gpus.len());
                system.add(
                    path_to(&self.functions[&gpu], host_hash, hidden, node.copied())
                        .chain([pci(gpu)]),
                );
            }
        }
        is_needed.then(|| format!("<system version=\"1\">\n{system:2}</system>\n"))
    }
}

fn path_to(
    function: &Function,
    host_hash: u64,
    hidden: Option<Hidden>,
    hidden_node: Option<usize>,
) -> impl Iterator<Item = String> {
    let (node, restored) = match (hidden, function.bridges.last()) {
        (Some(Hidden::NumaNodes), _) => (hidden_node, None),
        (Some(Hidden::Switches), Some(&Bridge::Host { domain, bus })) => {
            let unused = PciAddress {
                domain: !domain,
                bus,
                device: 0,
                function: 0,
            };
            let restored = format!("{} {HIDDEN_SWITCH}", switch(unused));
            (function.numa_node, Some(restored))
        }
        _ => (function.numa_node, None),
    };
    let top = [cpu(host_hash, node)].into_iter().chain(restored);
    top.chain(function.switches().map(switch))
}

fn cpu(host_hash: u64, numa_node: Option<usize>) -> String {
    let id = numa_node.map_or("-1".into(), |node| node.to_string());
    format!(r#"cpu numaid="{id}" host_hash="{host_hash:#x}""#)
}

fn pci(address: PciAddress) -> String {
    format!(r#"pci busid="{address}""#)
}

/// NCCL fails if it can learn no class for a function.
fn switch(address: PciAddress) -> String {
    pci(address) + r#" class="0x060400""#
}

/// The link that a single NIC of that speed would have.
fn link(mbps: u32) -> String {
    let lanes = mbps.div_ceil(PCIE_LANE_MBPS).next_power_of_two();
    format!(r#" link_speed="{PCIE_SPEED}" link_width="{lanes}""#)
}

impl Elements {
    /// Adds each of `path` inside the one before, unless it is there.
    fn add(&mut self, path: impl IntoIterator<Item = String>) {
        (path.into_iter()).fold(self, |outer, tag| outer.0.entry(tag).or_default());
    }
}

/// The width is the indentation.
impl fmt::Display for Elements {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indent = f.width().unwrap_or(0);
        let deeper = indent + 2;
        self.0.iter().try_for_each(|(tag, inner)| {
            let name = tag.split(' ').next().unwrap_or(tag);
            match inner.0.is_empty() {
                true => writeln!(f, "{:indent$}<{tag}/>", ""),
                false => writeln!(
                    f,
                    "{0:indent$}<{tag}>\n{inner:deeper$}{0:indent$}</{name}>",
                    ""
                ),
            }
        })
    }
}
