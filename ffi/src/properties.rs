//! A device's properties, in NCCL's types.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Mutex, PoisonError};

use multirail::nccl::DeviceProperties;
use multirail_nccl_abi::{MemberDevices, Properties, PtrKind};

pub(crate) fn translate(number: c_int, device: DeviceProperties<'_>) -> Properties<'static> {
    let spec = device.spec;
    let mut ptr_support = PtrKind::HOST;
    ptr_support.set(PtrKind::CUDA, spec.gpu.is_some());
    ptr_support.set(PtrKind::DMABUF, spec.gpu.is_some_and(|gpu| gpu.dmabuf));
    Properties {
        name: intern(&spec.name),
        pci_path: spec.pci_path.as_ref().map(intern),
        guid: spec.guid,
        ptr_support,
        reg_is_global: device.global_registrations,
        speed_mbps: spec.speed_mbps.try_into().unwrap_or(c_int::MAX),
        port: spec.port.into(),
        latency_us: device.latency_us,
        max_comms: multirail::MAX_CONNECTIONS as c_int,
        max_recvs: device.max_recvs as c_int,
        members: MemberDevices::new(&[number]),
        ..Properties::default()
    }
}

/// NCCL may keep these strings for ever, so each distinct one is leaked, once.
fn intern(text: impl AsRef<OsStr>) -> &'static CStr {
    static KNOWN: Mutex<BTreeSet<&'static CStr>> = Mutex::new(BTreeSet::new());
    let text = CString::new(text.as_ref().as_bytes()).unwrap_or_default();
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    known.get(&*text).copied().unwrap_or_else(|| {
        let leaked = &*Box::leak(text.into_boxed_c_str());
        known.insert(leaked);
        leaked
    })
}
