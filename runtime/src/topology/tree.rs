//! The PCI tree with its GPUs and devices, as `multirail topo` draws it.

use std::fmt;

use multirail_fabric::PciAddress;

use super::pci::{Bridge, Function, Topology};

/// A part of the machine, and those below it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Node {
    /// What it is.
    pub part: Part,
    /// Those with GPUs come first, in PCI order. A device's are its rails, in order.
    pub children: Vec<Node>,
}

/// A part of the machine. It displays as one line of plain text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// A NUMA node, by number. `None` holds the functions whose node is not known.
    NumaNode(Option<usize>),
    /// Where a PCI tree meets the CPU.
    HostBridge {
        /// The PCI domain.
        domain: u16,
        /// The first bus below it.
        bus: u8,
    },
    /// A PCI switch, by its upstream port.
    Switch(PciAddress),
    /// A GPU.
    #[non_exhaustive]
    Gpu {
        /// Where it is.
        address: PciAddress,
        /// Its model, if that is known. It may be any text.
        model: Option<String>,
    },
    /// A device. It is where its first NIC is, or at the top if that is not known.
    #[non_exhaustive]
    Device {
        /// Its number.
        number: usize,
        /// The GPU to which its NICs were assigned, if any.
        gpu: Option<PciAddress>,
    },
    /// The NIC of one rail.
    #[non_exhaustive]
    Nic {
        /// Where it is, if that is known.
        address: Option<PciAddress>,
        /// Such as `rdmap79s0`, if that is known. It may be any text.
        name: Option<String>,
    },
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut labelled = |kind, address: Option<_>, label: &Option<String>| {
            f.write_str(kind)?;
            address.iter().try_for_each(|it| write!(f, " {it}"))?;
            (label.iter()).try_for_each(|it| write!(f, " {}", it.escape_debug()))
        };
        match self {
            Self::Switch(address) => labelled("Switch", Some(*address), &None),
            Self::Gpu { address, model } => labelled("GPU", Some(*address), model),
            Self::Nic { address, name } => labelled("NIC", *address, name),
            Self::NumaNode(Some(number)) => write!(f, "NUMA node {number}"),
            Self::NumaNode(None) => write!(f, "Unknown NUMA node"),
            Self::HostBridge { domain, bus } => write!(f, "Host bridge {domain:04x}:{bus:02x}"),
            Self::Device { number, gpu } => {
                write!(f, "Device {number}")?;
                (gpu.iter()).try_for_each(|gpu| write!(f, ", beside GPU {gpu}"))
            }
        }
    }
}

/// The address and the name of a rail's NIC.
type Rail = (Option<PciAddress>, Option<String>);

impl Topology {
    /// Its GPUs, and the devices that all its EFA NICs would form under RDMA, with their rails in
    /// PCI order. libfabric is not asked, so this serves for another machine's file.
    pub fn efa_tree(&self) -> Vec<Node> {
        let nics: Vec<_> = self.efa_nics().map(Some).collect();
        let name = |nic| self.function(nic)?.label.clone();
        self.place(self.group(&nics).into_iter().map(|group| {
            let rails = group.nics.iter().map(|&nic| (nics[nic], name(nics[nic])));
            (group.gpu, rails.collect())
        }))
    }

    /// Its GPUs, and `devices`, each of which is given as its nearest GPU and its rails.
    pub(crate) fn place(
        &self,
        devices: impl Iterator<Item = (Option<PciAddress>, Vec<Rail>)>,
    ) -> Vec<Node> {
        let mut top = Vec::new();
        for address in self.gpus() {
            let gpu = &self.functions[&address];
            let model = gpu.label.clone();
            below(&mut top, path_to(gpu)).push(leaf(Part::Gpu { address, model }));
        }
        for (number, (gpu, rails)) in devices.enumerate() {
            let first = rails.first().and_then(|rail| self.function(rail.0));
            let rails =
                (rails.into_iter()).map(|(address, name)| leaf(Part::Nic { address, name }));
            below(&mut top, first.into_iter().flat_map(path_to)).push(Node {
                part: Part::Device { number, gpu },
                children: rails.collect(),
            });
        }
        top
    }
}

fn leaf(part: Part) -> Node {
    let children = Vec::new();
    Node { part, children }
}

fn path_to(function: &Function) -> impl Iterator<Item = Part> {
    let host = function.bridges.last().and_then(|bridge| match *bridge {
        Bridge::Host { domain, bus } => Some(Part::HostBridge { domain, bus }),
        Bridge::Pci(_) => None,
    });
    let top = [Part::NumaNode(function.numa_node)].into_iter().chain(host);
    top.chain(function.switches().map(Part::Switch))
}

/// The children of the last of `path`. Its nodes are added if they are new.
fn below(top: &mut Vec<Node>, path: impl Iterator<Item = Part>) -> &mut Vec<Node> {
    path.fold(top, |nodes, part| {
        let known = nodes.iter().position(|node| node.part == part);
        let place = known.unwrap_or_else(|| {
            nodes.push(leaf(part));
            nodes.len() - 1
        });
        &mut nodes[place].children
    })
}
