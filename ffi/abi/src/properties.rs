//! What a plugin says about a device: once for all versions, and in each version's layout.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use crate::types::{MESSAGE_BYTES_MAX, PtrKind};

/// A device's properties in no particular version.
///
/// A version drops the fields that it lacks, and reads them back as their defaults.
///
/// ```
/// use multirail_nccl_abi::{Properties, PropertiesV8};
///
/// let device = Properties { name: c"rdmap0", speed_mbps: 400_000, ..Properties::default() };
/// assert_eq!(PropertiesV8::from(&device).speed_mbps, 400_000);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Properties<'a> {
    /// The key of the device in NCCL's topology.
    pub name: &'a CStr,
    /// The device's directory under `/sys`, unless it is virtual.
    pub pci_path: Option<&'a CStr>,
    /// Devices with the same `guid` and `port` share their bandwidth.
    pub guid: u64,
    /// The kinds of memory that can be registered.
    pub ptr_support: PtrKind,
    /// Whether a registration serves every connection. From v8.
    pub reg_is_global: bool,
    /// Whether every receive into GPU memory must be flushed. From v9.
    pub force_flush: bool,
    /// The bandwidth in megabits per second.
    pub speed_mbps: c_int,
    /// The port's number.
    pub port: c_int,
    /// The latency in microseconds.
    pub latency_us: f32,
    /// The most connections.
    pub max_comms: c_int,
    /// The most buffers in one receive.
    pub max_recvs: c_int,
    /// The kind of offload to the GPU, or 0 for none. From v7.
    pub device_type: c_int,
    /// The version of that offload. From v7.
    pub device_version: c_int,
    /// The devices that this one fuses, or else itself. From v9; before v12, the first four.
    pub members: MemberDevicesV12,
    /// The largest point-to-point message, from 1 to 2<sup>40</sup> bytes. From v9.
    pub max_p2p_bytes: usize,
    /// The largest message of an offloaded collective. From v9.
    pub max_coll_bytes: usize,
    /// The most requests in one multi-request. From v11.
    pub max_multi_request_size: c_int,
    /// The rail of the cluster's network that the device is on, or -1. From v12.
    pub rail_id: i16,
    /// The plane of the cluster's network that the device is on, or -1. From v12.
    pub plane_id: i16,
}

impl Default for Properties<'_> {
    fn default() -> Self {
        Self {
            name: c"",
            pci_path: None,
            guid: 0,
            ptr_support: PtrKind::HOST,
            reg_is_global: false,
            force_flush: false,
            speed_mbps: 0,
            port: 0,
            latency_us: 0.0,
            max_comms: 0,
            max_recvs: 1,
            device_type: 0,
            device_version: 0,
            members: MemberDevices::new(&[]),
            max_p2p_bytes: MESSAGE_BYTES_MAX,
            max_coll_bytes: MESSAGE_BYTES_MAX,
            max_multi_request_size: 1,
            rail_id: -1,
            plane_id: -1,
        }
    }
}

/// `ncclNetVDeviceProps_t`: the numbers of up to `N` devices.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberDevices<const N: usize> {
    count: c_int,
    devices: [c_int; N],
}

/// The members of a device in v9 to v11.
pub type MemberDevicesV9 = MemberDevices<4>;
/// The members of a device in v12.
pub type MemberDevicesV12 = MemberDevices<8>;

impl<const N: usize> MemberDevices<N> {
    /// Takes the first `N` of `members`.
    pub fn new(members: &[c_int]) -> Self {
        let count = members.len().min(N);
        let mut devices = [0; N];
        devices[..count].copy_from_slice(&members[..count]);
        Self {
            count: count as c_int,
            devices,
        }
    }

    /// The members. A count out of range, as foreign code may write, is clamped.
    pub fn as_slice(&self) -> &[c_int] {
        &self.devices[..usize::try_from(self.count).unwrap_or(0).min(N)]
    }
}

/// One version's layout of [`Properties`]. It points to the strings of the value it was made from.
pub trait VersionedProperties: Copy + for<'a> From<&'a Properties<'a>> {
    /// The name and the PCI path, unchecked.
    fn strings(&self) -> [*const c_char; 2];

    /// Reads the properties back.
    ///
    /// # Safety
    ///
    /// Each of [`Self::strings`] is null or a C string that stays as it is for `'a`.
    unsafe fn to_neutral<'a>(&self) -> Properties<'a>;
}

/// Converts a field between its Rust and C types, in either direction.
trait Convert<To> {
    fn convert(self) -> To;
}

impl Convert<c_int> for bool {
    fn convert(self) -> c_int {
        self.into()
    }
}

impl Convert<bool> for c_int {
    fn convert(self) -> bool {
        self != 0
    }
}

impl<const FROM: usize, const TO: usize> Convert<MemberDevices<TO>> for MemberDevices<FROM> {
    fn convert(self) -> MemberDevices<TO> {
        MemberDevices::new(self.as_slice())
    }
}

/// Declares a layout from the fields after `ptr_support`. `as T` marks one that needs converting.
macro_rules! properties {
    ($(#[$doc:meta])* $layout:ident { $($field:ident $(: $same:ty)? $(as $other:ty)?),* $(,)? }) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug)]
        #[allow(missing_docs, reason = "`Properties` documents each field")]
        pub struct $layout {
            pub name: *const c_char,
            pub pci_path: *const c_char,
            pub guid: u64,
            pub ptr_support: PtrKind,
            $(pub $field: $($same)? $($other)?,)*
        }

        impl From<&Properties<'_>> for $layout {
            fn from(neutral: &Properties<'_>) -> Self {
                Self {
                    name: neutral.name.as_ptr(),
                    pci_path: neutral.pci_path.map_or(ptr::null(), CStr::as_ptr),
                    guid: neutral.guid,
                    ptr_support: neutral.ptr_support,
                    $($field: field!(neutral.$field $(, $other)?),)*
                }
            }
        }

        impl VersionedProperties for $layout {
            fn strings(&self) -> [*const c_char; 2] {
                [self.name, self.pci_path]
            }

            #[allow(clippy::needless_update, reason = "only the newest version has every field")]
            unsafe fn to_neutral<'a>(&self) -> Properties<'a> {
                let [name, pci_path] = self.strings().map(|string| {
                    // SAFETY: the caller vouches for each string that is not null.
                    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) })
                });
                Properties {
                    name: name.unwrap_or_default(),
                    pci_path,
                    guid: self.guid,
                    ptr_support: self.ptr_support,
                    $($field: field!(self.$field $(, $other)?),)*
                    ..Properties::default()
                }
            }
        }
    };
}

macro_rules! field {
    ($value:expr) => {
        $value
    };
    ($value:expr, $converted:ty) => {
        $value.convert()
    };
}

properties! {
    /// `ncclNetProperties_v6_t`.
    PropertiesV6 {
        speed_mbps: c_int, port: c_int, latency_us: f32, max_comms: c_int, max_recvs: c_int,
    }
}

properties! {
    /// `ncclNetProperties_v7_t`.
    PropertiesV7 {
        speed_mbps: c_int, port: c_int, latency_us: f32, max_comms: c_int, max_recvs: c_int,
        device_type: c_int, device_version: c_int,
    }
}

properties! {
    /// `ncclNetProperties_v8_t`.
    PropertiesV8 {
        reg_is_global as c_int,
        speed_mbps: c_int, port: c_int, latency_us: f32, max_comms: c_int, max_recvs: c_int,
        device_type: c_int, device_version: c_int,
    }
}

properties! {
    /// `ncclNetProperties_v9_t`.
    PropertiesV9 {
        reg_is_global as c_int, force_flush as c_int,
        speed_mbps: c_int, port: c_int, latency_us: f32, max_comms: c_int, max_recvs: c_int,
        device_type: c_int, device_version: c_int,
        members as MemberDevicesV9, max_p2p_bytes: usize, max_coll_bytes: usize,
    }
}

/// `ncclNetProperties_v10_t`.
pub type PropertiesV10 = PropertiesV9;

properties! {
    /// `ncclNetProperties_v11_t`.
    PropertiesV11 {
        reg_is_global as c_int, force_flush as c_int,
        speed_mbps: c_int, port: c_int, latency_us: f32, max_comms: c_int, max_recvs: c_int,
        device_type: c_int, device_version: c_int,
        members as MemberDevicesV9, max_p2p_bytes: usize, max_coll_bytes: usize,
        max_multi_request_size: c_int,
    }
}

properties! {
    /// `ncclNetProperties_v12_t`.
    PropertiesV12 {
        reg_is_global as c_int, force_flush as c_int,
        speed_mbps: c_int, port: c_int, latency_us: f32, max_comms: c_int, max_recvs: c_int,
        device_type: c_int, device_version: c_int,
        members as MemberDevicesV12, max_p2p_bytes: usize, max_coll_bytes: usize,
        max_multi_request_size: c_int, rail_id: i16, plane_id: i16,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn through<P: VersionedProperties>(neutral: &Properties<'static>) -> Properties<'static> {
        // SAFETY: the strings are those of `neutral`, which are static.
        unsafe { P::from(neutral).to_neutral() }
    }

    #[test]
    fn each_version_keeps_exactly_its_own_fields() {
        let v6 = Properties {
            name: c"nic",
            pci_path: Some(c"/sys/devices/nic"),
            guid: 1,
            ptr_support: PtrKind::all(),
            speed_mbps: 2,
            port: 3,
            latency_us: 4.0,
            max_comms: 5,
            max_recvs: 6,
            ..Properties::default()
        };
        let v7 = Properties {
            device_type: 7,
            device_version: 8,
            ..v6
        };
        let v8 = Properties {
            reg_is_global: true,
            ..v7
        };
        let members = MemberDevices::new(&[1, 2, 3, 4]);
        let v9 = Properties {
            force_flush: true,
            members,
            max_p2p_bytes: 9,
            max_coll_bytes: 10,
            ..v8
        };
        let v11 = Properties {
            max_multi_request_size: 11,
            ..v9
        };
        let members = MemberDevices::new(&[1, 2, 3, 4, 5]);
        let v12 = Properties {
            members,
            rail_id: 12,
            plane_id: 13,
            ..v11
        };

        assert_eq!(through::<PropertiesV6>(&v12), v6);
        assert_eq!(through::<PropertiesV7>(&v12), v7);
        assert_eq!(through::<PropertiesV8>(&v12), v8);
        assert_eq!(through::<PropertiesV9>(&v12), v9);
        assert_eq!(through::<PropertiesV11>(&v12), v11);
        assert_eq!(through::<PropertiesV12>(&v12), v12);
    }

    #[test]
    fn a_virtual_device_has_a_null_pci_path() {
        assert!(
            PropertiesV6::from(&Properties::default())
                .pci_path
                .is_null()
        );
        assert_eq!(
            through::<PropertiesV6>(&Properties::default()).pci_path,
            None
        );
    }

    #[test]
    fn a_foreign_member_count_is_clamped() {
        let members = |count| MemberDevices {
            count,
            devices: [1, 2],
        };
        assert_eq!(members(-1).as_slice(), []);
        assert_eq!(members(9).as_slice(), [1, 2]);
    }
}
