//! Reads the PCI tree with hwloc.

use std::error::Error;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use hwlocality::errors::RawHwlocError;
use hwlocality::object::TopologyObject;
use hwlocality::object::attributes::{
    DownstreamAttributes, ObjectAttributes, PCIDeviceAttributes, UpstreamAttributes,
};
use hwlocality::object::types::{BridgeType, ObjectType};
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};
use multirail_fabric::PciAddress;

use super::pci::{Bridge, Function, Role, Topology};
use crate::environment;
use crate::sysfs::AMAZON;

const GPU_VENDORS: [u16; 2] = [0x10de /* NVIDIA */, 0x1002 /* AMD */];
const GPU_BASE_CLASSES: [u16; 2] = [0x03 /* display */, 0x12 /* accelerator */];
/// The last digit is the generation.
const EFA_DEVICES: std::ops::RangeInclusive<u16> = 0xefa0..=0xefaf;

/// A hundred times what the largest machines need.
const FILE_BYTES_MAX: u64 = 64 << 20;

/// Why there is no topology.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TopologyError {
    /// hwloc cannot examine this host.
    #[error("cannot read the PCI topology: {0}")]
    Host(String),
    /// The file cannot be read as text.
    #[error("cannot read {path:?}: {cause}")]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What failed.
        cause: io::Error,
    },
    /// hwloc does not accept the file.
    #[error("{0:?} is not a topology that hwloc can read: `lstopo --whole-io FILE.xml` writes one")]
    NotHwloc(PathBuf),
    /// The file is in NCCL's own format.
    #[error("{0:?} is a topology for NCCL, not hwloc: `lstopo --whole-io FILE.xml` writes one")]
    ForNccl(PathBuf),
}

impl Topology {
    /// This host's, or the one in `HWLOC_XMLFILE`.
    pub fn of_this_host() -> Result<Self, TopologyError> {
        // hwloc would read this variable itself, but its builds differ in which files they accept.
        if let Some(path) = environment::get("HWLOC_XMLFILE") {
            return Self::from_file(path);
        }
        // The x86 component would run this thread on every CPU in turn, to learn nothing of PCI.
        let builder = TopologyBuilder::new().without_component("x86");
        // To look for the system's own devices, hwloc would start CUDA, OpenCL and more.
        let builder = builder.unwrap_or_else(|_| TopologyBuilder::new());
        Self::load(builder, TypeFilter::KeepNone)
            .map_err(|cause| TopologyError::Host(cause.to_string()))
    }

    /// Reads an XML file that hwloc's `lstopo` has written.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, TopologyError> {
        let path = path.as_ref().to_owned();
        let read = |file: File| io::read_to_string(file.take(FILE_BYTES_MAX));
        let xml = match File::open(&path).and_then(read) {
            Ok(xml) => xml,
            Err(cause) => return Err(TopologyError::Unreadable { path, cause }),
        };
        Self::from_xml(&xml).map_err(|_| match xml.contains("<system version=") {
            true => TopologyError::ForNccl(path),
            false => TopologyError::NotHwloc(path),
        })
    }

    pub(super) fn from_xml(xml: &str) -> Result<Self, Box<dyn Error>> {
        let builder = TopologyBuilder::new().from_xml(&as_lstopo_writes(xml))?;
        Self::load(builder, TypeFilter::KeepAll)
    }

    fn load(builder: TopologyBuilder, named: TypeFilter) -> Result<Self, Box<dyn Error>> {
        let host = builder
            // In a container, GPUs and NICs may hang off CPUs that we cannot run on.
            .with_flags(BuildFlags::INCLUDE_DISALLOWED)?
            .with_cpu_cache_type_filter(TypeFilter::KeepNone)?
            .with_type_filter(ObjectType::Bridge, TypeFilter::KeepImportant)?
            .with_type_filter(ObjectType::PCIDevice, TypeFilter::KeepImportant)?
            .with_type_filter(ObjectType::OSDevice, named)?
            .build()
            .map_err(in_plain_words)?;

        let numa_nodes = host.objects_with_type(ObjectType::NUMANode);
        let functions = host.pci_devices().map(|it| match it.attributes()? {
            ObjectAttributes::PCIDevice(pci) => Some((address(pci), function(it, pci)?)),
            _ => None,
        });
        Ok(Self {
            functions: (functions.collect::<Option<_>>()).ok_or("a PCI bridge is malformed")?,
            numa_nodes: numa_nodes.filter_map(TopologyObject::os_index).collect(),
        })
    }
}

/// Without libxml2, hwloc reads only its own output: no comments, blank lines or carriage returns.
fn as_lstopo_writes(xml: &str) -> String {
    let mut parts = xml.trim_start_matches('\u{feff}').split("<!--");
    let start = parts.next().into_iter();
    let after_comments = parts.filter_map(|part| Some(part.split_once("-->")?.1));
    let bare: String = start.chain(after_comments).collect();
    let lines = bare.lines().map(str::trim).filter(|line| !line.is_empty());
    lines.flat_map(|line| [line, "\n"]).collect()
}

/// hwlocality shows the error number in its `Debug` form.
fn in_plain_words(RawHwlocError { api, errno }: RawHwlocError) -> String {
    errno.map_or_else(
        || format!("{api} failed"),
        |errno| format!("{api} failed: {errno}"),
    )
}

fn function(object: &TopologyObject, pci: &PCIDeviceAttributes) -> Option<Function> {
    let (vendor, base_class) = (pci.vendor_id(), pci.class_id() >> 8);
    let (role, label) = if GPU_VENDORS.contains(&vendor) && GPU_BASE_CLASSES.contains(&base_class) {
        (Role::Gpu, object.info("PCIDevice"))
    } else if vendor == AMAZON && EFA_DEVICES.contains(&pci.device_id()) {
        let name = object.io_children().find_map(TopologyObject::name);
        (Role::Efa, name)
    } else {
        (Role::Other, None)
    };
    let is_bridge = |above: &&TopologyObject| above.object_type() == ObjectType::Bridge;
    let bridges = object.ancestors().filter(is_bridge).map(bridge);
    Some(Function {
        role,
        bridges: bridges.collect::<Option<_>>()?,
        numa_node: numa_node(object),
        label: label.map(|text| text.to_string_lossy().into_owned()),
    })
}

fn bridge(object: &TopologyObject) -> Option<Bridge> {
    let ObjectAttributes::Bridge(bridge) = object.attributes()? else {
        return None;
    };
    // A damaged file can give it another type, at which hwlocality would panic.
    if bridge.downstream_type() != BridgeType::PCI {
        return None;
    }
    if let Some(UpstreamAttributes::PCI(pci)) = bridge.upstream_attributes() {
        return Some(Bridge::Pci(address(pci)));
    }
    let DownstreamAttributes::PCI(buses) = bridge.downstream_attributes()?;
    Some(Bridge::Host {
        domain: buses.domain(),
        bus: buses.secondary_bus(),
    })
}

/// hwloc hangs a function off the whole machine if the firmware does not say where it is.
fn numa_node(object: &TopologyObject) -> Option<usize> {
    let near = object.first_non_io_ancestor()?;
    let nodes = near.nodeset()?;
    let is_known = near.object_type() != ObjectType::Machine || nodes.weight() == Some(1);
    nodes.first_set().filter(|_| is_known).map(usize::from)
}

fn address(pci: &PCIDeviceAttributes) -> PciAddress {
    PciAddress {
        domain: pci.domain(),
        bus: pci.bus_id(),
        device: pci.bus_device(),
        function: pci.function(),
    }
}
