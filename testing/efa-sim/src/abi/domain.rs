//! `fid_fabric` and `fid_domain`.

use std::ffi::{CStr, c_char, c_int, c_void};

use libfabric_sys::bindgen as sys;

use super::{addresses, endpoint, info, nic, queues, regions, unsupported};
use super::{close, device, fid, id_of, publish, settings, shared, start_network, status};
use crate::device::{Device, Domain, ensure};
use crate::settings::{Fabric, Release};

table!(FABRIC_FID: fi_ops { close: close_fabric, bind: unsupported::of3, control: unsupported::of3, ops_open: open_extension });
table!(FABRIC: fi_ops_fabric {
    domain: open_domain,
    passive_ep: unsupported::of4,
    eq_open: queues::open_events,
    wait_open: unsupported::of3,
    trywait: unsupported::of3,
});

closed_by!(DOMAIN_FID, close_domain);
table!(DOMAIN: fi_ops_domain {
    av_open: addresses::open,
    cq_open: queues::open_completions,
    endpoint: endpoint::open,
    scalable_ep: unsupported::of4,
    cntr_open: unsupported::of4,
    poll_open: unsupported::of3,
    stx_ctx: unsupported::of4,
    srx_ctx: unsupported::of4,
    query_atomic: unsupported::of5,
    query_collective: unsupported::of4,
});

pub(super) unsafe extern "C" fn open_fabric(
    attributes: *mut sys::fi_fabric_attr,
    out: *mut *mut sys::fid_fabric,
    context: *mut c_void,
) -> c_int {
    let fabric = sys::fid_fabric {
        fid: fid(sys::FI_CLASS_FABRIC, context, &FABRIC_FID),
        ops: shared(&FABRIC),
        ..Default::default()
    };
    // SAFETY: invariant 1.
    status(|| unsafe {
        start_network()?;
        publish(
            out,
            device().open_fabric(info::fabric_of(attributes)),
            fabric,
        );
        Ok(())
    })
}

/// Offers `fi_efa_feature_ops`, whose one entry says whether a feature is present.
unsafe extern "C" fn open_extension(
    fabric: *mut sys::fid,
    name: *const c_char,
    _flags: u64,
    out: *mut *mut c_void,
    _context: *mut c_void,
) -> c_int {
    type Query = unsafe extern "C" fn(*const c_char) -> bool;
    static DIRECT: Query = has_feature::<true>;
    static EFA: Query = has_feature::<false>;
    // SAFETY: invariants 1 and 2.
    status(|| unsafe {
        let is_new = settings()?.release != Release::V1_22;
        ensure(
            is_new && CStr::from_ptr(name) == c"efa feature ops",
            sys::FI_ENOSYS,
        )?;
        let is_direct = device().fabric(id_of::<sys::fid_fabric>(fabric.cast())) == Fabric::Direct;
        *out = shared(if is_direct { &DIRECT } else { &EFA }).cast();
        Ok(())
    })
}

unsafe extern "C" fn has_feature<const IS_DIRECT: bool>(name: *const c_char) -> bool {
    // SAFETY: invariant 1.
    IS_DIRECT && !name.is_null() && unsafe { CStr::from_ptr(name) } == c"mixed_hmem_iov"
}

unsafe extern "C" fn close_fabric(fabric: *mut sys::fid) -> c_int {
    // SAFETY: invariant 2.
    unsafe { close::<sys::fid_fabric>(fabric.cast(), Device::close_fabric) }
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
    // SAFETY: invariants 1 and 2. The entry came from `fi_getinfo`, so it names its domain.
    status(|| unsafe {
        let (profile, name) = (settings()?.profile, (*(*info).domain_attr).name);
        let is_named = |&index: &usize| *nic::domain_name(&profile, index) == *CStr::from_ptr(name);
        let nic = (0..profile.nics).find(is_named).ok_or(sys::FI_ENODEV)?;
        let opened = Domain {
            parent: id_of(fabric),
            nic,
            fabric: info::fabric_of((*info).fabric_attr),
            needs_descriptors: (*(*info).domain_attr).mr_mode & sys::FI_MR_LOCAL as c_int != 0,
            api_version: (*fabric).api_version,
            is_thread_safe: (*(*info).domain_attr).threading == sys::fi_threading_FI_THREAD_SAFE,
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
