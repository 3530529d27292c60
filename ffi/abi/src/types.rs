//! Codes, flags and small structures that are the same in every version that has them.
//!
//! C enums are integer newtypes here, since the other side may send any value.

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::{fmt, ptr};

use bitflags::bitflags;

/// The size of the buffer that `listen` fills and `connect` reads.
pub const HANDLE_BYTES: usize = 128;

/// The most buffers that NCCL groups in one receive.
pub const GROUP_MAX: usize = 8;

/// The largest message that NCCL sends.
pub const MESSAGE_BYTES_MAX: usize = 1 << 30;

/// What `irecv` finds in `*request`, from v9, when the GPU polls the data instead of waiting.
pub const OPTIONAL_RECV_COMPLETION: *mut c_void = ptr::without_provenance_mut(1);

/// `ncclResult_t`.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[must_use]
pub struct ResultCode(pub c_int);

impl ResultCode {
    /// The call did its job, which may have been to say "not yet".
    pub const SUCCESS: Self = Self(0);
    /// A call into CUDA failed.
    pub const UNHANDLED_CUDA_ERROR: Self = Self(1);
    /// A call into the system or the network library failed.
    pub const SYSTEM_ERROR: Self = Self(2);
    /// A bug in NCCL or the plugin.
    pub const INTERNAL_ERROR: Self = Self(3);
    /// An argument has a value that is never right.
    pub const INVALID_ARGUMENT: Self = Self(4);
    /// The call is wrong at this point, or under this configuration.
    pub const INVALID_USAGE: Self = Self(5);
    /// The peer or the path to it failed.
    pub const REMOTE_ERROR: Self = Self(6);
    /// A non-blocking NCCL call goes on in the background.
    pub const IN_PROGRESS: Self = Self(7);
    /// The operation ran out of time. Only recent releases of NCCL know this code.
    pub const TIMEOUT: Self = Self(8);
}

/// Writes the name that the code has in `nccl.h`.
impl fmt::Display for ResultCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::SUCCESS => "ncclSuccess",
            Self::UNHANDLED_CUDA_ERROR => "ncclUnhandledCudaError",
            Self::SYSTEM_ERROR => "ncclSystemError",
            Self::INTERNAL_ERROR => "ncclInternalError",
            Self::INVALID_ARGUMENT => "ncclInvalidArgument",
            Self::INVALID_USAGE => "ncclInvalidUsage",
            Self::REMOTE_ERROR => "ncclRemoteError",
            Self::IN_PROGRESS => "ncclInProgress",
            Self::TIMEOUT => "ncclTimeout",
            Self(unknown) => return write!(f, "unknown result {unknown}"),
        })
    }
}

impl fmt::Debug for ResultCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// `ncclDebugLogLevel`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LogLevel(pub c_int);

impl LogLevel {
    /// The banner of a library.
    pub const VERSION: Self = Self(1);
    /// A failure. The last such line becomes `ncclGetLastError`.
    pub const WARN: Self = Self(2);
    /// Set-up and decisions.
    pub const INFO: Self = Self(3);
    /// Unused by plugins.
    pub const ABORT: Self = Self(4);
    /// Single calls.
    pub const TRACE: Self = Self(5);
}

bitflags! {
    /// The subsystems of a log line, which `NCCL_DEBUG_SUBSYS` filters.
    #[repr(transparent)]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct LogFlags: c_ulong {
        /// Start-up. Shown by default.
        const INIT = 0x1;
        /// The network. Hidden by default.
        const NET = 0x10;
        /// The choice of algorithms.
        const TUNING = 0x40;
        /// Environment variables.
        const ENV = 0x80;
        /// Passes every filter, as a warning should.
        const ALL = !0;
    }
}

bitflags! {
    /// Kinds of memory: a set in a device's properties, and a single one in `regMr`.
    #[repr(transparent)]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct PtrKind: c_int {
        /// Host memory.
        const HOST = 0x1;
        /// GPU memory.
        const CUDA = 0x2;
        /// In properties only: `regMrDmaBuf` works.
        const DMABUF = 0x4;
    }
}

/// `ncclDebugLogger_t`, which formats like `printf`.
pub type Logger = unsafe extern "C" fn(
    level: LogLevel,
    flags: LogFlags,
    file: *const c_char,
    line: c_int,
    format: *const c_char,
    ...
);

/// `ncclProfilerCallback_t`.
pub type Profiler = unsafe extern "C" fn(
    event: *mut *mut c_void,
    action: c_int,
    parent: *mut c_void,
    plugin_id: i64,
    data: *mut c_void,
) -> ResultCode;

/// `ncclNetCommConfig_t`, from v10.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommConfig {
    /// A class of service whose meaning is up to the plugin, or -1.
    pub traffic_class: c_int,
}

impl CommConfig {
    /// What NCCL passes unless the user chose otherwise.
    pub const UNSET: Self = Self { traffic_class: -1 };
}

/// `ncclNetCommAttr_t`: the load to expect in one direction. A field is -1 when unknown.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommAttr {
    /// The most peers at a time.
    pub max_concurrent_peers: i32,
    /// The fewest peers at a time.
    pub min_concurrent_peers: i32,
    /// The most connections to one peer.
    pub max_flows_per_peer: i32,
    /// The fewest connections to one peer.
    pub min_flows_per_peer: i32,
}

/// `ncclNetAttr_t`, from v11: hints at coming traffic.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NetAttr {
    /// The load on sending connections.
    pub send: CommAttr,
    /// The load on receiving connections.
    pub recv: CommAttr,
    /// The collectives in use.
    pub op: u32,
    /// The algorithms in use.
    pub algo: u32,
    /// The protocols in use.
    pub proto: u32,
}

/// `ncclNetDeviceHandle_t`, from v7: for plugins with code that runs on the GPU.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DeviceHandle {
    /// The kind of offload, or 0 for none.
    pub device_type: c_int,
    /// The version of that offload.
    pub device_version: c_int,
    /// What the GPU's code is given.
    pub handle: *mut c_void,
    /// The bytes at `handle`.
    pub size: usize,
    /// Whether the host must still drive the connection.
    pub needs_proxy_progress: c_int,
}
