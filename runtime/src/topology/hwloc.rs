//! Reads the PCI tree with hwloc.

use std::error::Error;

use hwlocality::object::attributes::{ObjectAttributes, PCIDeviceAttributes};
use hwlocality::object::types::ObjectType;
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};
use multirail_fabric::PciAddress;

use super::Topology;

const GPU_VENDORS: [u16; 2] = [0x10de /* NVIDIA */, 0x1002 /* AMD */];
const GPU_BASE_CLASSES: [u16; 2] = [0x03 /* display */, 0x12 /* accelerator */];

impl Topology {
    /// This host's tree, or the one in `HWLOC_XMLFILE`. If hwloc fails, an empty one.
    pub(crate) fn of_this_host() -> Self {
        // The x86 component would run this thread on every CPU in turn, to learn nothing of PCI.
        let builder = TopologyBuilder::new().without_component("x86");
        Self::load(builder.unwrap_or_else(|_| TopologyBuilder::new())).unwrap_or_else(|error| {
            multirail_warnings::warn!(
                "Cannot read the PCI topology, so each NIC will be a device: {error}"
            );
            Self::default()
        })
    }

    pub(super) fn load(builder: TopologyBuilder) -> Result<Self, Box<dyn Error>> {
        let host = builder
            // In a container, GPUs and NICs may hang off CPUs that we cannot run on.
            .with_flags(BuildFlags::INCLUDE_DISALLOWED)?
            .with_common_type_filter(TypeFilter::KeepNone)?
            .with_type_filter(ObjectType::Bridge, TypeFilter::KeepImportant)?
            .with_type_filter(ObjectType::PCIDevice, TypeFilter::KeepImportant)?
            .build()?;

        let mut topology = Self::default();
        for function in host.pci_devices() {
            let Some(ObjectAttributes::PCIDevice(pci)) = function.attributes() else {
                continue;
            };
            let bridges = function
                .ancestors()
                .filter(|above| above.object_type() == ObjectType::Bridge);
            let bridges = bridges.map(|bridge| bridge.global_persistent_index());
            topology
                .bridges_above
                .insert(address(pci), bridges.collect());
            if GPU_VENDORS.contains(&pci.vendor_id())
                && GPU_BASE_CLASSES.contains(&(pci.class_id() >> 8))
            {
                topology.gpus.push(address(pci));
            }
        }
        Ok(topology)
    }
}

fn address(pci: &PCIDeviceAttributes) -> PciAddress {
    PciAddress {
        domain: pci.domain(),
        bus: pci.bus_id(),
        device: pci.bus_device(),
        function: pci.function(),
    }
}
