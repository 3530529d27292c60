//! `fid_nic`, which tells a client where a NIC is. libfabric copies and frees it through its table.

use std::ffi::{CString, c_int, c_void};

use libfabric_sys::bindgen as sys;

use super::{fid, status, unsupported};
use crate::device::{ensure, limits};
use crate::settings::Profile;

table!(OPERATIONS: fi_ops { close: close, bind: unsupported::of3, control: control, ops_open: unsupported::of5 });

/// A `fid_nic` with all that it points to.
#[repr(C)]
struct Nic {
    public: sys::fid_nic,
    device: sys::fi_device_attr,
    bus: sys::fi_bus_attr,
    link: sys::fi_link_attr,
    texts: [CString; 2],
    profile: Profile,
    index: usize,
}

pub(super) fn domain_name(profile: &Profile, index: usize) -> CString {
    c_string(profile.nic_name(index) + "-rdm")
}

fn c_string(text: String) -> CString {
    CString::new(text).expect("our names hold no NUL")
}

pub(super) fn describe(profile: Profile, index: usize) -> *mut sys::fid_nic {
    let device_id = format!("{:#x}", profile.pci_device_id);
    let mut nic = Nic {
        public: sys::fid_nic::default(),
        device: sys::fi_device_attr::default(),
        bus: sys::fi_bus_attr::default(),
        link: sys::fi_link_attr::default(),
        texts: [profile.nic_name(index), device_id].map(c_string),
        profile,
        index,
    };
    nic.device.vendor_id = c"0x1d0f".as_ptr().cast_mut();
    nic.device.driver = c"efa".as_ptr().cast_mut();
    nic.device.firmware = c"simulated".as_ptr().cast_mut();
    nic.bus.bus_type = sys::fi_bus_type_FI_BUS_PCI;
    nic.bus.attr.pci = sys::fi_pci_attr {
        bus_id: profile.pci_bus(index),
        device_id: profile.pci_slot,
        ..Default::default()
    };
    nic.link.mtu = limits::PACKET_BYTES;
    nic.link.speed = profile.link_gbps * 1_000_000_000;
    nic.link.state = sys::fi_link_state_FI_LINK_UP;
    nic.public.fid = fid(sys::FI_CLASS_NIC, std::ptr::null_mut(), &OPERATIONS);
    let nic = Box::into_raw(Box::new(nic));
    // SAFETY: it is new. A move or a `&mut` would invalidate these pointers, so they come last.
    unsafe {
        let texts = (*nic).texts.each_ref().map(|it| it.as_ptr().cast_mut());
        [(*nic).device.name, (*nic).device.device_id] = texts;
        (*nic).public.device_attr = &raw mut (*nic).device;
        (*nic).public.bus_attr = &raw mut (*nic).bus;
        (*nic).public.link_attr = &raw mut (*nic).link;
    }
    nic.cast()
}

unsafe extern "C" fn close(nic: *mut sys::fid) -> c_int {
    // SAFETY: only `describe` makes objects with this table.
    drop(unsafe { Box::from_raw(nic.cast::<Nic>()) });
    0
}

unsafe extern "C" fn control(nic: *mut sys::fid, command: c_int, copy: *mut c_void) -> c_int {
    status(|| {
        ensure(command == sys::FI_DUP as c_int, sys::FI_ENOSYS)?;
        // SAFETY: as in `close`. The argument of this command is where the copy goes.
        unsafe {
            let nic = &*nic.cast::<Nic>();
            *copy.cast() = describe(nic.profile, nic.index);
        }
        Ok(())
    })
}
