//! `fi_getinfo`: what we ask of providers, and the `fi_info`s that they answer with. Each describes
//! one way to open one NIC.
//!
//! An [`Info`] owns one entry that libfabric allocated. The entry has all five attribute structures,
//! and each of its strings is null or ends in NUL. Once shared, it is never changed.

use std::ffi::{CStr, CString, c_char};
use std::mem;
use std::ptr::{self, NonNull};

use libfabric_sys::bindgen as sys;
use multirail_core::rdma::Protocol;

use super::description::{AddressFamily, Description, PciAddress, Version};
use crate::error::{RailError, Result, check, from_code};

/// The first version with `FI_MR_DMABUF`.
const API_VERSION: u32 = 1 << 16 | 20;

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

/// Which NICs to look for. By default: RDMA, any provider, and host memory only.
#[derive(Clone, Copy, Debug, Default)]
pub struct Query<'a> {
    /// Asks only this provider. libfabric's own `FI_PROVIDER` still applies.
    pub provider: Option<&'a str>,
    /// Asks for what this protocol needs.
    pub protocol: Protocol,
    /// Asks only for NICs that can register GPU memory.
    pub gpu_memory: bool,
    /// Keeps messages in the traffic class of writes, even where the NIC has a low-latency one.
    pub one_traffic_class: bool,
}

/// The optional mode that we offer to serve. A rail cannot serve both: the first leaves it one
/// endpoint, where immediates would take the receives that were posted for messages.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Offer {
    /// `FI_MR_ENDPOINT`.
    EndpointRegions,
    /// `FI_RX_CQ_DATA`.
    ReceivePerImmediate,
}

impl Query<'_> {
    /// Lists the entries that providers answer with.
    pub(crate) fn run(&self, offer: Offer) -> Result<Vec<Info>> {
        let hints = self.hints(offer)?;
        let (mut head, none) = (ptr::null_mut(), ptr::null());
        // SAFETY: the hints are a whole `fi_info`, and `head` is ours to write.
        let status =
            unsafe { sys::fi_getinfo(API_VERSION, none, none, 0, hints.as_ptr(), &raw mut head) };
        if status == -(sys::FI_ENODATA as i32) {
            return Ok(Vec::new());
        }
        check("fi_getinfo", status)?;

        let mut entries = Vec::new();
        while !head.is_null() {
            // SAFETY: the list is ours. Its entries are allocated one by one, so each can be freed
            // alone once it is unlinked.
            unsafe {
                let next = mem::take(&mut (*head).next);
                entries.push(Info::own(mem::replace(&mut head, next))?);
            }
        }
        Ok(entries)
    }

    fn hints(&self, offer: Offer) -> Result<Info> {
        let Ok(provider) = self.provider.map(CString::new).transpose() else {
            let reason = "the provider's name holds a NUL";
            return Err(RailError::new("fi_getinfo", libc::EINVAL, reason));
        };
        let (mode, mr_mode) = match offer {
            Offer::EndpointRegions => (0, sys::FI_MR_ENDPOINT),
            Offer::ReceivePerImmediate => (sys::FI_RX_CQ_DATA, 0),
        };
        let (caps, cq_data_size) = match (self.protocol, self.gpu_memory) {
            (Protocol::Rdma, _) => (sys::FI_RMA, size_of::<u32>()),
            // A flush reads. Tags number the messages, so no order is needed.
            (_, true) => (sys::FI_TAGGED | sys::FI_RMA, 0),
            (_, false) => (sys::FI_TAGGED, 0),
        };
        // SAFETY: the call returns a new entry, or null.
        let hints = unsafe { Info::own(sys::fi_allocinfo()) }?;
        // SAFETY: nothing else has the new entry, whose attribute structures are there and zeroed.
        // `fi_freeinfo` frees the provider's name with `free`.
        unsafe {
            let info = &mut *hints.as_ptr();
            info.caps = u64::from(sys::FI_MSG | caps);
            if self.gpu_memory {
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
    unsafe fn own(info: *mut sys::fi_info) -> Result<Self> {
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

    /// The facts of this entry, which answered `query`.
    pub(crate) fn describe(&self, query: &Query<'_>) -> Description {
        // SAFETY: the entry and its attributes live as long as `self`. So does the NIC, each of its
        // parts and every string, unless it is null. `bus_type` tells which member of the union is set.
        unsafe {
            let info = self.0.as_ref();
            let (fabric, domain) = (&*info.fabric_attr, &*info.domain_attr);
            let (tx, rx, endpoint) = (&*info.tx_attr, &*info.rx_attr, &*info.ep_attr);
            let mr_mode = domain.mr_mode as u32;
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
                // Some providers offer GPU memory unasked, but set it up only on request.
                gpu_memory: query.gpu_memory && info.caps & sys::FI_HMEM != 0,
                protocol: query.protocol,
                ordered_blocks: false,
                shares_regions: mr_mode & sys::FI_MR_ENDPOINT == 0,
                orders_sends: tx.msg_order & rx.msg_order & u64::from(sys::FI_ORDER_SAS) != 0,
                provider_version: Version::unpack(fabric.prov_version),
                immediates_consume_receives: (info.mode | rx.mode) & sys::FI_RX_CQ_DATA != 0,
                virtual_addresses: mr_mode & sys::FI_MR_VIRT_ADDR != 0,
                own_key_bytes: (mr_mode & sys::FI_MR_PROV_KEY == 0).then_some(domain.mr_key_size),
                endpoints: domain.ep_cnt,
                transmit_depth: tx.size,
                receive_depth: rx.size,
                write_segments: tx.iov_limit.min(tx.rma_iov_limit),
                message_bytes: endpoint.max_msg_size,
                tag_bits: u64::BITS - endpoint.mem_tag_format.leading_zeros(),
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
