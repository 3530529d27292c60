//! `fi_getinfo`: what we ask of providers.

use std::ffi::CString;
use std::{mem, ptr};

use libfabric_sys::bindgen as sys;
use multirail_core::rdma::Protocol;

use super::info::Info;
use crate::error::{RailError, Result, check};

/// The first version with `FI_MR_DMABUF`.
const API_VERSION: u32 = 1 << 16 | 20;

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
