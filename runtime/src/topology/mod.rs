//! A machine's PCI tree: which NICs are beside which GPU.
//!
//! ```no_run
//! use multirail::topology::{Node, Topology};
//!
//! fn draw(nodes: &[Node], depth: usize) {
//!     for node in nodes {
//!         println!("{:depth$}{}", "", node.part);
//!         draw(&node.children, depth + 2);
//!     }
//! }
//! draw(&Topology::from_file("p5.xml")?.efa_tree(), 0);
//! # Ok::<(), multirail::topology::TopologyError>(())
//! ```

mod grouping;
mod host_hash;
mod hwloc;
mod nccl;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::BTreeMap;

pub use multirail_fabric::PciAddress;

pub(crate) use self::grouping::Group;
pub use self::host_hash::HostHash;
pub use self::hwloc::TopologyError;
pub(crate) use self::nccl::{Hidden, Uplink};
pub use self::tree::{Node, Part};

/// A machine's PCI tree, as far as it is known.
#[derive(Clone, Debug, Default)]
pub struct Topology {
    functions: BTreeMap<PciAddress, Function>,
    numa_nodes: Vec<usize>,
}

#[derive(Clone, Debug, Default)]
struct Function {
    role: Role,
    /// The bridges above it, nearest first.
    bridges: Vec<Bridge>,
    numa_node: Option<usize>,
    /// A GPU's model, or a NIC's name.
    label: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Role {
    Gpu,
    Efa,
    #[default]
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Bridge {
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

    fn function(&self, address: Option<PciAddress>) -> Option<&Function> {
        self.functions.get(&address?)
    }
}

impl Function {
    /// The switches above it, outermost first. Each is two bridges, and goes by the upper one.
    fn switches(&self) -> impl Iterator<Item = PciAddress> {
        let upper = self.bridges.iter().skip(1).step_by(2).rev();
        upper.filter_map(|bridge| match *bridge {
            Bridge::Pci(address) => Some(address),
            Bridge::Host { .. } => None,
        })
    }
}
