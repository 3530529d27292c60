//! NCCL's net plugin ABI, versions 6 to 12.
//!
//! A plugin is a shared library that exports one table of functions for each version it speaks,
//! [`NetV6`] to [`NetV12`]. This crate declares those tables and all that passes through them, and
//! pins their layouts at compile time. [`Properties`] describes a device for every version at once.
//!
//! The `client` feature adds NCCL's side: a module that loads any plugin and drives it.

#[cfg(feature = "client")]
pub mod client;
mod layout;
mod properties;
pub mod signatures;
mod tables;
mod types;
mod version;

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
