//! `fid_fabric` and `fid_domain`.

use std::ffi::{CStr, c_int, c_void};

use libfabric_sys::bindgen as sys;

use super::{absent, addresses, endpoint, nic, queues, regions};
use super::{close, device, fid, publish, settings, shared, start_network, status};
use crate::device::{Device, Domain};

closed_by!(FABRIC_FID, close_fabric);
table!(FABRIC: fi_ops_fabric {
    domain: open_domain,
    passive_ep: absent::of4,
    eq_open: queues::open_events,
    wait_open: absent::of3,
    trywait: absent::of3,
});

closed_by!(DOMAIN_FID, close_domain);
table!(DOMAIN: fi_ops_domain {
    av_open: addresses::open,
    cq_open: queues::open_completions,
    endpoint: endpoint::open,
    scalable_ep: absent::of4,
    cntr_open: absent::of4,
    poll_open: absent::of3,
    stx_ctx: absent::of4,
    srx_ctx: absent::of4,
    query_atomic: absent::of5,
    query_collective: absent::of4,
});

pub(super) unsafe extern "C" fn open_fabric(
    _attributes: *mut sys::fi_fabric_attr,
    out: *mut *mut sys::fid_fabric,
    context: *mut c_void,
) -> c_int {
    let fabric = sys::fid_fabric {
        fid: fid(sys::FI_CLASS_FABRIC, context, &FABRIC_FID),
        ops: shared(&FABRIC),
        ..Default::default()
    };
    // SAFETY: invariant 1.
    status(|| start_network().map(|()| unsafe { publish(out, 0, fabric) }))
}

unsafe extern "C" fn close_fabric(fabric: *mut sys::fid) -> c_int {
    // SAFETY: invariant 2.
    unsafe { close::<sys::fid_fabric>(fabric.cast(), |_, _| Ok(())) }
}

unsafe extern "C" fn open_domain(
    fabric: *mut sys::fid_fabric,
    info: *mut sys::fi_info,
    out: *mut *mut sys::fid_domain,
    context: *mut c_void,
) -> c_int {
    let domain = sys::fid_domain {
        fid: fid(sys::FI_CLASS_DOMAIN, context, &DOMAIN_FID),
        ops: shared(&DOMAIN),
        mr: regions::table(),
    };
    // SAFETY: invariant 1. The entry came from `fi_getinfo`, so it names its domain.
    status(|| unsafe {
        let (profile, name) = (settings()?.profile, (*(*info).domain_attr).name);
        let is_named = |&index: &usize| *nic::domain_name(&profile, index) == *CStr::from_ptr(name);
        let nic = (0..profile.nics).find(is_named).ok_or(sys::FI_ENODEV)?;
        let opened = Domain {
            nic,
            api_version: (*fabric).api_version,
            knows_gpus: (*info).caps & sys::FI_HMEM != 0,
        };
        publish(out, device().open_domain(opened), domain);
        Ok(())
    })
}

unsafe extern "C" fn close_domain(domain: *mut sys::fid) -> c_int {
    // SAFETY: invariant 2.
    unsafe { close::<sys::fid_domain>(domain.cast(), Device::close_domain) }
}
