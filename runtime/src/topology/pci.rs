//! The PCI functions of a machine, and the bridges above each.

use std::collections::BTreeMap;

use multirail_fabric::PciAddress;

/// A machine's PCI tree, as far as it is known.
#[derive(Clone, Debug, Default)]
pub struct Topology {
    pub(super) functions: BTreeMap<PciAddress, Function>,
    pub(super) numa_nodes: Vec<usize>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Function {
    pub(super) role: Role,
    /// The bridges above it, nearest first.
    pub(super) bridges: Vec<Bridge>,
    pub(super) numa_node: Option<usize>,
    /// A GPU's model, or a NIC's name.
    pub(super) label: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Role {
    Gpu,
    Efa,
    #[default]
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Bridge {
    Host { domain: u16, bus: u8 },
    Pci(PciAddress),
}

impl Topology {
    /// Its EFA NICs, in PCI order. A container may be allowed to use only some.
    pub fn efa_nics(&self) -> impl Iterator<Item = PciAddress> {
        self.all(Role::Efa)
    }

    /// Its GPUs, in PCI order.
    pub fn gpus(&self) -> impl Iterator<Item = PciAddress> {
        self.all(Role::Gpu)
    }

    fn all(&self, role: Role) -> impl Iterator<Item = PciAddress> {
        (self.functions.iter())
            .filter_map(move |(&address, function)| (function.role == role).then_some(address))
    }

    pub(super) fn function(&self, address: Option<PciAddress>) -> Option<&Function> {
        self.functions.get(&address?)
    }
}

impl Function {
    /// The switches above it, outermost first. A switch is two bridges, and has the upper one's
    /// address.
    pub(super) fn switches(&self) -> impl Iterator<Item = PciAddress> {
        let upper = self.bridges.iter().skip(1).step_by(2).rev();
        upper.filter_map(|bridge| match *bridge {
            Bridge::Pci(address) => Some(address),
            Bridge::Host { .. } => None,
        })
    }
}
