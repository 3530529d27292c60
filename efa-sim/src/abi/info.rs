//! `fi_getinfo`: what is on offer, and whether it meets a client's hints (point 1).

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use libfabric_sys::bindgen as sys;

use super::{nic, settings, status};
use crate::device::{ensure, limits};
use crate::settings::Settings;

const FABRIC: &CStr = c"efa-direct";
const TRANSMIT_CAPS: u64 =
    (sys::FI_MSG | sys::FI_RMA | sys::FI_SEND | sys::FI_READ | sys::FI_WRITE) as u64;
const RECEIVE_CAPS: u64 =
    (sys::FI_MSG | sys::FI_RMA | sys::FI_RECV | sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE) as u64;
const DOMAIN_CAPS: u64 = sys::FI_LOCAL_COMM | sys::FI_REMOTE_COMM;
const CAPS: u64 = TRANSMIT_CAPS | RECEIVE_CAPS | DOMAIN_CAPS;
const MR_MODE: c_int =
    (sys::FI_MR_LOCAL | sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY) as c_int;

pub(super) unsafe extern "C" fn get(
    _version: u32,
    node: *const c_char,
    service: *const c_char,
    _flags: u64,
    hints: *const sys::fi_info,
    list: *mut *mut sys::fi_info,
) -> c_int {
    // SAFETY: invariant 1. Each new entry is ours until it is in the list.
    status(|| unsafe {
        ensure(node.is_null() && service.is_null(), sys::FI_ENODATA)?;
        let (settings, hints) = (settings()?, hints.as_ref());
        // As on EFA, offering `FI_RX_CQ_DATA` turns unsolicited write receives off.
        let offered = hints.map_or(0, |hints| hints.mode & sys::FI_RX_CQ_DATA);
        let needed = u64::from(!settings.unsolicited_writes) * sys::FI_RX_CQ_DATA;
        let mode = sys::FI_CONTEXT2 | offered | needed;
        let wants_gpus = hints.is_some_and(|hints| hints.caps & sys::FI_HMEM != 0);
        let mut head = ptr::null_mut();
        for index in (0..settings.profile.nics).rev() {
            let Some(entry) = sys::fi_allocinfo().as_mut() else {
                sys::fi_freeinfo(head);
                return Err(sys::FI_ENOMEM);
            };
            fill(entry, settings, index, mode);
            if wants_gpus && settings.gpu.access.is_direct() {
                entry.caps |= sys::FI_HMEM;
                (*entry.tx_attr).caps |= sys::FI_HMEM;
                (*entry.rx_attr).caps |= sys::FI_HMEM;
                (*entry.domain_attr).mr_mode |= sys::FI_MR_HMEM as c_int;
            }
            if hints.is_none_or(|hints| meets(entry, hints)) {
                entry.next = std::mem::replace(&mut head, entry);
            } else {
                sys::fi_freeinfo(entry);
            }
        }
        list.write(head);
        ensure(!head.is_null(), sys::FI_ENODATA)
    })
}

/// # Safety
///
/// `info` is fresh from `fi_allocinfo`.
unsafe fn fill(info: &mut sys::fi_info, settings: &Settings, index: usize, mode: u64) {
    (info.caps, info.mode, info.addr_format) = (CAPS, mode, sys::FI_ADDR_EFA);
    info.nic = nic::describe(settings.profile, index);
    // SAFETY: such an entry has all five attribute structures. `fi_freeinfo` frees its names.
    unsafe {
        let transmit = &mut *info.tx_attr;
        (transmit.caps, transmit.mode) = (TRANSMIT_CAPS, sys::FI_CONTEXT2);
        (transmit.size, transmit.inject_size) = (limits::TRANSMITS, limits::INJECT_BYTES);
        (transmit.iov_limit, transmit.rma_iov_limit) = (limits::SEND_BUFFERS, 1);

        let receive = &mut *info.rx_attr;
        (receive.caps, receive.mode) = (RECEIVE_CAPS, mode);
        (receive.size, receive.iov_limit) = (limits::RECEIVES, 1);

        let endpoint = &mut *info.ep_attr;
        (endpoint.type_, endpoint.protocol) = (sys::fi_ep_type_FI_EP_RDM, sys::FI_PROTO_EFA);
        // The larger of the two limits, as on EFA.
        endpoint.max_msg_size = limits::RMA_BYTES;
        (endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt) = (1, 1);

        let domain = &mut *info.domain_attr;
        domain.name = libc::strdup(nic::domain_name(&settings.profile, index).as_ptr());
        (domain.caps, domain.threading) = (DOMAIN_CAPS, sys::fi_threading_FI_THREAD_SAFE);
        // The second is `data_progress`, which libfabric 2's headers wrap in a nameless union.
        let progress = ptr::from_mut(domain)
            .byte_add(std::mem::offset_of!(sys::fi_domain_attr, control_progress));
        *progress.cast() = [sys::fi_progress_FI_PROGRESS_AUTO; 2];
        domain.resource_mgmt = sys::fi_resource_mgmt_FI_RM_DISABLED;
        domain.av_type = sys::fi_av_type_FI_AV_TABLE;
        (domain.mr_mode, domain.mr_iov_limit) = (MR_MODE, 1);
        (domain.mr_key_size, domain.cq_data_size) = (size_of::<u32>(), size_of::<u32>());
        (domain.ep_cnt, domain.cq_cnt) = (limits::ENDPOINTS, limits::COMPLETION_QUEUES);
        domain.mr_cnt = limits::REGIONS;

        (*info.fabric_attr).name = libc::strdup(FABRIC.as_ptr());
    }
}

/// # Safety
///
/// `offer` is filled, and each pointer in `hints` is null or valid.
unsafe fn meets(offer: &sys::fi_info, hints: &sys::fi_info) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let allows =
            |wanted: *mut c_char, name| wanted.is_null() || libc::strcmp(wanted, name) == 0;
        let transmit = hints.tx_attr.as_ref().is_none_or(|it| {
            (it.caps & !offer.caps | it.msg_order) == 0
                && it.size <= limits::TRANSMITS
                && it.inject_size <= limits::INJECT_BYTES
                && it.iov_limit <= limits::SEND_BUFFERS
                && it.rma_iov_limit <= 1
        });
        let receive = hints.rx_attr.as_ref().is_none_or(|it| {
            (it.caps & !offer.caps | it.msg_order) == 0
                && it.size <= limits::RECEIVES
                && it.iov_limit <= 1
        });
        let endpoint = hints.ep_attr.as_ref().is_none_or(|it| {
            [sys::fi_ep_type_FI_EP_UNSPEC, sys::fi_ep_type_FI_EP_RDM].contains(&it.type_)
                && it.max_msg_size <= limits::RMA_BYTES
        });
        let domain = hints.domain_attr.as_ref().is_none_or(|it| {
            allows(it.name, (*offer.domain_attr).name)
                && (*offer.domain_attr).mr_mode & !it.mr_mode == 0
                && it.cq_data_size <= size_of::<u32>()
        });
        let fabric = (hints.fabric_attr.as_ref())
            .is_none_or(|it| allows(it.name, FABRIC.as_ptr().cast_mut()));
        (hints.caps & !offer.caps | offer.mode & !hints.mode) == 0
            && [sys::FI_FORMAT_UNSPEC, sys::FI_ADDR_EFA].contains(&hints.addr_format)
            && transmit
            && receive
            && endpoint
            && domain
            && fabric
    }
}
