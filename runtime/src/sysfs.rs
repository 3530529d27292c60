//! What Linux says of the machine and its NICs. A container may hide any of it.

use std::fs;
use std::path::{Path, PathBuf};

use multirail_fabric::PciAddress;

/// Amazon's PCI vendor id.
pub(crate) const AMAZON: u16 = 0x1d0f;

/// The folder where sysfs is mounted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sysfs<'a>(pub(crate) &'a Path);

impl Sysfs<'_> {
    /// On EC2, this is the instance type.
    pub(crate) fn product_name(self) -> Option<String> {
        first_line(&self.0.join("devices/virtual/dmi/id/product_name"))
    }

    pub(crate) fn is_ec2(self) -> bool {
        let maker = first_line(&self.0.join("devices/virtual/dmi/id/sys_vendor"));
        let functions = fs::read_dir(self.0.join("bus/pci/devices"));
        let mut vendors = (functions.into_iter().flatten().flatten())
            .filter_map(|function| first_line(&function.path().join("vendor")));
        maker.as_deref() == Some("Amazon EC2") || vendors.any(|id| id == format!("{AMAZON:#06x}"))
    }

    /// The function's folder, whose path names the bridges above it.
    pub(crate) fn pci_path(self, function: PciAddress) -> Option<PathBuf> {
        fs::canonicalize(self.0.join(format!("bus/pci/devices/{function}"))).ok()
    }

    /// Which of its card's virtual functions an EFA NIC is: the last byte of its node GUID.
    pub(crate) fn index_on_card(self, nic: &str) -> Option<u8> {
        let guid = first_line(&self.0.join(format!("class/infiniband/{nic}/node_guid")))?;
        let [_, index] = u16::from_str_radix(guid.rsplit_once(':')?.1, 16)
            .ok()?
            .to_be_bytes();
        Some(index)
    }
}

fn first_line(file: &Path) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let line = text.lines().next()?.trim();
    (!line.is_empty()).then(|| line.to_owned())
}
