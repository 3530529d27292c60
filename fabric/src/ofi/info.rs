//! `fi_info`: a provider's description of one way to open one NIC.
//!
//! An [`Info`] owns one entry that libfabric allocated. The entry has all five attribute structures,
//! and each of its strings is null or ends in NUL. Once shared, it is never changed.

use std::ffi::{CStr, c_char};
use std::ptr::NonNull;

use libfabric_sys::bindgen as sys;

use super::description::{AddressFamily, Description, PciAddress, Version};
use crate::error::{Result, from_code};

impl Version {
    /// The version of the library that this process has loaded.
    pub fn loaded() -> Self {
        // SAFETY: the call has no preconditions.
        Self::unpack(unsafe { sys::fi_version() })
    }

    fn unpack(version: u32) -> Self {
        Self((version >> 16) as u16, version as u16)
    }
}

/// The parts of an `fi_info` that only this crate acts on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attributes {
    pub(crate) provider_version: Version,
    pub(crate) immediates_consume_receives: bool,
    /// Peers name memory by its address, not by its offset in the region.
    pub(crate) virtual_addresses: bool,
    /// The width of a key, if we are to choose them.
    pub(crate) own_key_bytes: Option<usize>,
    pub(crate) endpoints: usize,
    pub(crate) transmit_depth: usize,
    pub(crate) receive_depth: usize,
    pub(crate) message_bytes: usize,
    pub(crate) tag_bits: u32,
}

/// One way to open one NIC.
#[derive(Debug)]
pub(crate) struct Info(NonNull<sys::fi_info>);

// SAFETY: it is plain data on the heap, and shared references only read it.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

impl Info {
    /// Takes over the result of `fi_allocinfo` or `fi_dupinfo`, or an entry from `fi_getinfo`.
    ///
    /// # Safety
    ///
    /// `info` is null, or an entry that nothing else owns or links to, and which links to no other.
    pub(super) unsafe fn own(info: *mut sys::fi_info) -> Result<Self> {
        let info = NonNull::new(info).ok_or_else(|| from_code("fi_dupinfo", libc::ENOMEM))?;
        Ok(Self(info))
    }

    /// A copy for a call that takes a mutable `fi_info`.
    pub(super) fn try_clone(&self) -> Result<Self> {
        // SAFETY: the call only reads the entry, and copies it alone.
        unsafe { Self::own(sys::fi_dupinfo(self.as_ptr())) }
    }

    pub(super) fn as_ptr(&self) -> *mut sys::fi_info {
        self.0.as_ptr()
    }

    pub(crate) fn attributes(&self) -> Attributes {
        // SAFETY: the entry lives, unchanged, as long as `self`.
        let info = unsafe { self.0.as_ref() };
        // SAFETY: the entry has all of its attributes, which live as long.
        let (fabric, domain) = unsafe { (&*info.fabric_attr, &*info.domain_attr) };
        // SAFETY: as above.
        let (tx, rx, endpoint) = unsafe { (&*info.tx_attr, &*info.rx_attr, &*info.ep_attr) };
        let mr_mode = domain.mr_mode as u32;
        Attributes {
            provider_version: Version::unpack(fabric.prov_version),
            immediates_consume_receives: (info.mode | rx.mode) & sys::FI_RX_CQ_DATA != 0,
            virtual_addresses: mr_mode & sys::FI_MR_VIRT_ADDR != 0,
            own_key_bytes: (mr_mode & sys::FI_MR_PROV_KEY == 0).then_some(domain.mr_key_size),
            endpoints: domain.ep_cnt,
            transmit_depth: tx.size,
            receive_depth: rx.size,
            message_bytes: endpoint.max_msg_size,
            tag_bits: u64::BITS - endpoint.mem_tag_format.leading_zeros(),
        }
    }

    pub(crate) fn describe(&self) -> Description {
        // SAFETY: the entry and its attributes live as long as `self`. So does the NIC, each of its
        // parts and every string, unless it is null. `bus_type` tells which member of the union is set.
        unsafe {
            let info = self.0.as_ref();
            let (fabric, domain) = (&*info.fabric_attr, &*info.domain_attr);
            let nic = info.nic.as_ref();
            let device = nic.and_then(|nic| nic.device_attr.as_ref());
            let link = nic.and_then(|nic| nic.link_attr.as_ref());
            let pci = nic
                .and_then(|nic| nic.bus_attr.as_ref())
                .filter(|bus| bus.bus_type == sys::fi_bus_type_FI_BUS_PCI)
                .map(|bus| bus.attr.pci);
            Description {
                provider: text(fabric.prov_name).unwrap_or_default(),
                fabric: text(fabric.name).unwrap_or_default(),
                domain: text(domain.name).unwrap_or_default(),
                device: device.and_then(|device| text(device.name)),
                pci: pci.map(|pci| PciAddress {
                    domain: pci.domain_id,
                    bus: pci.bus_id,
                    device: pci.device_id,
                    function: pci.function_id,
                }),
                link_bits_per_second: link.map(|link| link.speed as u64).filter(|&bits| bits > 0),
                family: match info.addr_format {
                    sys::FI_SOCKADDR_IN => AddressFamily::Ipv4,
                    sys::FI_SOCKADDR_IN6 => AddressFamily::Ipv6,
                    sys::FI_ADDR_STR => AddressFamily::Text,
                    _ => AddressFamily::Native,
                },
                reaches_other_hosts: (info.caps | domain.caps) & sys::FI_REMOTE_COMM != 0,
                gpu_memory: info.caps & sys::FI_HMEM != 0,
                shares_regions: domain.mr_mode as u32 & sys::FI_MR_ENDPOINT == 0,
                ..Description::default()
            }
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the entry is ours, and providers copy what they keep of it.
        unsafe { sys::fi_freeinfo(self.as_ptr()) }
    }
}

/// Copies a C string.
///
/// # Safety
///
/// `string` is null or ends in NUL.
unsafe fn text(string: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    let string = (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) })?;
    Some(string.to_string_lossy().into_owned())
}
