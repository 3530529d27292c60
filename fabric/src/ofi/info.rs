//! `fi_info`: what we ask of providers, and what they answer.
//!
//! An [`Info`] owns a list that libfabric allocated. Each entry has all five attribute structures,
//! and each of its strings is null or ends in NUL. Once shared, it is never changed.

use std::ffi::{CStr, CString, c_char};
use std::ptr::{self, NonNull};

use libfabric_sys::bindgen as sys;
use multirail_core::rail::RailError;
use multirail_core::rdma::Protocol;

use crate::error::{check, from_code, refusal};
use crate::nic::{AddressFamily, Description, PciAddress, Query, Version};

/// The first with `FI_MR_DMABUF`.
const API_VERSION: u32 = 1 << 16 | 20;

/// The version of the loaded library.
pub(crate) fn library_version() -> Version {
    // SAFETY: it has no preconditions.
    unpack(unsafe { sys::fi_version() })
}

fn unpack(version: u32) -> Version {
    Version::new((version >> 16) as u16, version as u16)
}

/// Two modes that we serve, but not together: on a rail's only endpoint, immediates would take the
/// receives that were posted for messages.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Offer {
    /// `FI_MR_ENDPOINT`.
    EndpointRegions,
    /// `FI_RX_CQ_DATA`.
    ReceivePerImmediate,
}

/// What is asked of an endpoint, beyond its entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Default,
    LowLatency,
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
    /// Asks providers for what the query's protocol needs.
    pub(crate) fn query(query: &Query<'_>, offer: Offer) -> Result<Vec<Self>, RailError> {
        let hints = Self::hints(query, offer)?;
        let mut head = ptr::null_mut();
        let none = ptr::null();
        // SAFETY: the hints are a whole `fi_info`, and `head` is ours to write.
        let status =
            unsafe { sys::fi_getinfo(API_VERSION, none, none, 0, hints.as_ptr(), &raw mut head) };
        if status == -(sys::FI_ENODATA as i32) {
            return Ok(Vec::new());
        }
        check("fi_getinfo", status)?;

        let mut entries = Vec::new();
        while let Some(mut entry) = NonNull::new(head) {
            // SAFETY: the list is ours. Its entries are allocated one by one, so each can be freed
            // alone once it is unlinked.
            head = std::mem::replace(unsafe { &mut entry.as_mut().next }, ptr::null_mut());
            entries.push(Self(entry));
        }
        Ok(entries)
    }

    fn hints(query: &Query<'_>, offer: Offer) -> Result<Self, RailError> {
        let provider = query.provider.map(CString::new).transpose().map_err(|_| {
            refusal(
                "fi_getinfo",
                sys::FI_EINVAL,
                "the provider's name holds a NUL",
            )
        })?;
        let (mode, mr_mode) = match offer {
            Offer::EndpointRegions => (0, sys::FI_MR_ENDPOINT),
            Offer::ReceivePerImmediate => (sys::FI_RX_CQ_DATA, 0),
        };
        let (caps, cq_data_size) = match (query.protocol, query.gpu_memory) {
            (Protocol::Rdma, _) => (sys::FI_RMA, size_of::<u32>()),
            // A flush reads. Tags number the messages, so no order is needed.
            (_, true) => (sys::FI_TAGGED | sys::FI_RMA, 0),
            (_, false) => (sys::FI_TAGGED, 0),
        };
        // SAFETY: it has no preconditions.
        let hints = Self::own(unsafe { sys::fi_allocinfo() })?;
        // SAFETY: nothing else has the new entry, whose attribute structures are there and zeroed.
        // `fi_freeinfo` frees the provider's name with `free`.
        unsafe {
            let info = &mut *hints.as_ptr();
            info.caps = u64::from(sys::FI_MSG | caps);
            if query.gpu_memory {
                info.caps |= sys::FI_HMEM;
            }
            info.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2 | mode;
            (*info.ep_attr).type_ = sys::fi_ep_type_FI_EP_RDM;

            let domain = &mut *info.domain_attr;
            domain.threading = sys::fi_threading_FI_THREAD_SAFE;
            domain.cq_data_size = cq_data_size;
            domain.mr_mode = (sys::FI_MR_LOCAL
                | sys::FI_MR_HMEM
                | sys::FI_MR_VIRT_ADDR
                | sys::FI_MR_ALLOCATED
                | sys::FI_MR_PROV_KEY
                | mr_mode) as i32;
            if let Some(provider) = provider {
                (*info.fabric_attr).prov_name = libc::strdup(provider.as_ptr());
            }
        }
        Ok(hints)
    }

    fn own(info: *mut sys::fi_info) -> Result<Self, RailError> {
        let info = NonNull::new(info).ok_or_else(|| from_code("fi_dupinfo", libc::ENOMEM))?;
        Ok(Self(info))
    }

    /// A copy for a call that takes a mutable `fi_info`.
    pub(super) fn try_clone(&self) -> Result<Self, RailError> {
        // SAFETY: it only reads the entry.
        Self::own(unsafe { sys::fi_dupinfo(self.as_ptr()) })
    }

    /// The same entry, for an endpoint of `class`.
    pub(super) fn in_class(self, class: Class) -> Self {
        if class == Class::LowLatency {
            // SAFETY: the entry is ours alone, and has its attributes.
            unsafe { (*(*self.as_ptr()).tx_attr).tclass = sys::FI_TC_LOW_LATENCY };
        }
        self
    }

    pub(super) fn as_ptr(&self) -> *mut sys::fi_info {
        self.0.as_ptr()
    }

    fn parts(&self) -> (&sys::fi_info, &sys::fi_fabric_attr, &sys::fi_domain_attr) {
        // SAFETY: the entry and its attributes live, unchanged, as long as `self`.
        unsafe {
            let info = self.0.as_ref();
            (info, &*info.fabric_attr, &*info.domain_attr)
        }
    }

    pub(crate) fn attributes(&self) -> Attributes {
        let (info, fabric, domain) = self.parts();
        // SAFETY: as in `parts`.
        let (transmit, receive, endpoint) =
            unsafe { (&*info.tx_attr, &*info.rx_attr, &*info.ep_attr) };
        let mr_mode = domain.mr_mode as u32;
        Attributes {
            provider_version: unpack(fabric.prov_version),
            immediates_consume_receives: (info.mode | receive.mode) & sys::FI_RX_CQ_DATA != 0,
            virtual_addresses: mr_mode & sys::FI_MR_VIRT_ADDR != 0,
            own_key_bytes: (mr_mode & sys::FI_MR_PROV_KEY == 0).then_some(domain.mr_key_size),
            endpoints: domain.ep_cnt,
            transmit_depth: transmit.size,
            receive_depth: receive.size,
            message_bytes: endpoint.max_msg_size,
            tag_bits: u64::BITS - endpoint.mem_tag_format.leading_zeros(),
        }
    }

    pub(crate) fn describe(&self) -> Description {
        let (info, fabric, domain) = self.parts();
        // SAFETY: the NIC and each of its parts is null or lives as long as the entry, and so does
        // every string. `bus_type` tells which member of the union is set.
        unsafe {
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
                family: family(info.addr_format),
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

fn family(address_format: u32) -> AddressFamily {
    match address_format {
        sys::FI_SOCKADDR_IN => AddressFamily::Ipv4,
        sys::FI_SOCKADDR_IN6 => AddressFamily::Ipv6,
        sys::FI_ADDR_STR => AddressFamily::Text,
        _ => AddressFamily::Native,
    }
}

/// # Safety
///
/// `string` is null or ends in NUL.
unsafe fn text(string: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    let string = (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) })?;
    Some(string.to_string_lossy().into_owned())
}
