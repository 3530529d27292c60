//! NCCL's net plugin ABI, versions 6 to 12, and its tables of [one-sided operations](rma) and of [tuners](tuner).
//!
//! A plugin is a shared library that exports one table of functions for each version it speaks,
//! [`NetV6`] to [`NetV12`]. This crate declares those tables and all that passes through them, and
//! pins their layouts at compile time. [`Properties`] describes a device for every version at once.
//!
//! The `client` feature adds NCCL's side: a module that loads any plugin and drives it.
//!
//! # Safety
//!
//! The tables and properties are plain `#[repr(C)]` data, whose sizes and offsets `layout.rs` pins
//! to those of NCCL's headers. C enums are integer newtypes, so no value from the other side is
//! invalid. Without `client` there are only two unsafe items: [`PluginName`] is `Send` and `Sync`
//! because it never dereferences its pointer, and [`VersionedProperties::to_neutral`] reads C
//! strings that its caller vouches for.

#[cfg(feature = "client")]
pub mod client;
mod layout;
mod param;
mod properties;
pub mod rma;
pub mod signatures;
mod tables;
pub mod tuner;
mod types;
mod version;

pub use param::integer_param;
pub use properties::{
    MemberDevices, MemberDevicesV9, MemberDevicesV12, Properties, PropertiesV6, PropertiesV7,
    PropertiesV8, PropertiesV9, PropertiesV10, PropertiesV11, PropertiesV12, VersionedProperties,
};
pub use tables::{NetV6, NetV7, NetV8, NetV9, NetV10, NetV11, NetV12, PluginName};
pub use types::{
    CommAttr, CommConfig, DeviceHandle, GROUP_MAX, HANDLE_BYTES, LogFlags, LogLevel, Logger,
    MESSAGE_BYTES_MAX, NetAttr, OPTIONAL_RECV_COMPLETION, Profiler, PtrKind, ResultCode,
};
pub use version::{UnknownVersion, Version};
