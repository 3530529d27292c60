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
mod pci;
#[cfg(test)]
mod tests;
mod tree;

pub use multirail_fabric::PciAddress;

pub(crate) use self::grouping::Group;
pub(crate) use self::host_hash::HostHash;
pub use self::hwloc::TopologyError;
pub(crate) use self::nccl::{DeviceLink, Hidden};
pub use self::pci::Topology;
pub use self::tree::{Node, Part};
