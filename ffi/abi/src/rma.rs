//! NCCL's tables of one-sided operations: RMA v14 to v16, and GIN v13 in proxy mode.
//!
//! They serve `ncclPutSignal` and the puts that GPU kernels queue for NCCL's proxy thread. A suffix
//! names the first version with that signature.

use std::ffi::{CStr, c_int, c_void};
use std::fmt;

use bitflags::bitflags;

use crate::properties::PropertiesV12;
use crate::signatures::{Close, Devices, GetProperties, ListenV11};
use crate::tables::PluginName;
use crate::types::{DeviceHandle, Logger, PtrKind, ResultCode};

/// `NCCL_NET_DEVICE_GIN_PROXY`: the `device_type` of a plugin whose operations the CPU posts.
pub const DEVICE_TYPE_PROXY: c_int = 2;

/// A plugin must hold this many requests, times `max_recvs`, for each context and peer.
pub const REQUESTS_MAX: usize = 32;

/// A table of one-sided operations. RMA continues the numbers of GIN, from which it was split.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Version {
    /// Since NCCL 2.30.3.
    Gin13,
    /// Since NCCL 2.30.7.
    V14,
    /// Since NCCL 2.31.
    V15,
    /// Since NCCL 2.32.
    V16,
}

impl Version {
    /// Every version, oldest first.
    pub const ALL: [Self; 4] = [Self::Gin13, Self::V14, Self::V15, Self::V16];

    /// The data symbol under which a plugin exports this version's table.
    pub const fn symbol(self) -> &'static CStr {
        match self {
            Self::Gin13 => c"ncclGinPlugin_v13",
            Self::V14 => c"ncclRmaPlugin_v14",
            Self::V15 => c"ncclRmaPlugin_v15",
            Self::V16 => c"ncclRmaPlugin_v16",
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Gin13 => "GIN v13",
            Self::V14 => "RMA v14",
            Self::V15 => "RMA v15",
            Self::V16 => "RMA v16",
        })
    }
}

bitflags! {
    /// What NCCL says of memory that it registers.
    #[repr(transparent)]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct MrFlags: u64 {
        /// Writes to it must keep their order, as it may hold signals.
        const FORCE_SO = 0x1;
        /// It starts as zeroes, and only the plugin writes it.
        const SIGNAL_NEVER_RESET = 0x2;
    }
}

bitflags! {
    /// Hints that come with a put or a get, from v15.
    #[repr(transparent)]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct OptFlags: u32 {
        /// Another request for this context and peer follows at once.
        const AGGREGATE_REQUESTS = 0x1;
    }
}

/// What a signal does to its counter.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SignalOp(pub u32);

impl SignalOp {
    /// Adds one, whatever the value.
    pub const INC: Self = Self(1);
    /// Adds the value.
    pub const ADD: Self = Self(2);
}

/// `ncclGinConfig_v13_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConfigV13 {
    /// The signals of each context. In proxy mode NCCL keeps them itself.
    pub signals: c_int,
    /// The counters of each context. In proxy mode NCCL keeps them itself.
    pub counters: c_int,
    /// How many independent orders to make.
    pub contexts: c_int,
    /// The length of a kernel's queue.
    pub queue_depth: c_int,
    /// A class of service whose meaning is up to the plugin, or -1.
    pub traffic_class: c_int,
}

/// `ncclRmaConfig_v14_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConfigV14 {
    /// How many independent orders to make.
    pub contexts: c_int,
    /// A class of service whose meaning is up to the plugin, or -1.
    pub traffic_class: c_int,
    /// Only the ranks that are a multiple of this away will be addressed.
    pub rank_stride: c_int,
}

/// `ncclRmaProperties_v16_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RmaPropertiesV16 {
    /// A C `bool`: whether any signal from any rank makes all received puts visible.
    pub flushes_all_puts_on_any_signal: u8,
}

type Ptr = *mut c_void;

/// Makes a context. NCCL calls it twice for each communicator: for host puts, and for kernels'.
pub type Init =
    unsafe extern "C" fn(context: *mut Ptr, comm_id: u64, logger: Option<Logger>) -> ResultCode;

/// Describes how a group's signals behave.
pub type GetRmaProperties =
    unsafe extern "C" fn(coll_comm: Ptr, properties: *mut RmaPropertiesV16) -> ResultCode;

/// Joins the ranks whose handles are given. It is collective, and blocks. `context` may be the net
/// plugin's.
pub type Connect = unsafe extern "C" fn(
    context: Ptr,
    handles: *mut Ptr,
    ranks: c_int,
    rank: c_int,
    listener: Ptr,
    coll_comm: *mut Ptr,
) -> ResultCode;

/// Makes a set of contexts, and what a kernel needs of them unless a proxy serves it.
pub type CreateContextV13 = unsafe extern "C" fn(
    coll_comm: Ptr,
    config: *mut ConfigV13,
    rma_context: *mut Ptr,
    device_handle: *mut *mut DeviceHandle,
) -> ResultCode;

/// Makes a set of contexts, each of which has its own order.
pub type CreateContextV14 = unsafe extern "C" fn(
    coll_comm: Ptr,
    config: *mut ConfigV14,
    rma_context: *mut Ptr,
) -> ResultCode;

/// Declares a function's type with and without the arguments that its other version has.
macro_rules! signatures {
    ($(
        $(#[$doc:meta])*
        ($($shared:ident: $shared_type:ty),*) {
            $($name:ident($($own:ident: $own_type:ty),*);)*
        }
    )*) => {$(
        signatures!(@each [$(#[$doc])*] [$($shared: $shared_type),*] $($name($($own: $own_type),*))*);
    )*};
    (@each $doc:tt $shared:tt $($name:ident $own:tt)*) => {$(
        signatures!(@one $doc $shared $name $own);
    )*};
    (@one [$(#[$doc:meta])*] [$($shared:tt)*] $name:ident($($own:tt)*)) => {
        $(#[$doc])*
        pub type $name = unsafe extern "C" fn($($shared)*, $($own)*) -> ResultCode;
    };
}

signatures! {
    /// Registers one window on every rank. It is collective, and blocks.
    (coll_comm: Ptr, data: Ptr, size: usize, kind: PtrKind, flags: MrFlags, mhandle: *mut Ptr) {
        RegMrSymV13(gin_handle: *mut Ptr);
        RegMrSymV14();
    }
    /// Registers one window on every rank, by its dmabuf. `fd` is closed once the call returns.
    (coll_comm: Ptr, data: Ptr, size: usize, kind: PtrKind, offset: u64, fd: c_int, flags: MrFlags, mhandle: *mut Ptr) {
        RegMrSymDmaBufV13(gin_handle: *mut Ptr);
        RegMrSymDmaBufV14();
    }
    /// Starts a put into `rank`'s part of a window. The request is never null.
    (
        rma_context: Ptr, context: c_int, local_offset: u64, local: Ptr, size: usize,
        remote_offset: u64, remote: Ptr, rank: u32
    ) {
        IputV13(request: *mut Ptr);
        IputV15(flags: OptFlags, request: *mut Ptr);
    }
    /// Starts a put, after which a counter at `rank` grows. With no bytes its handles may be null.
    (
        rma_context: Ptr, context: c_int, local_offset: u64, local: Ptr, size: usize,
        remote_offset: u64, remote: Ptr, rank: u32, signal_offset: u64, signal: Ptr, value: u64,
        op: SignalOp
    ) {
        IputSignalV13(request: *mut Ptr);
        IputSignalV14(is_strong: bool, request: *mut Ptr);
        IputSignalV15(is_strong: bool, flags: OptFlags, request: *mut Ptr);
    }
    /// Starts a get from `rank`'s part of a window.
    (
        rma_context: Ptr, context: c_int, remote_offset: u64, remote: Ptr, size: usize,
        local_offset: u64, local: Ptr, rank: u32
    ) {
        IgetV13(request: *mut Ptr);
        IgetV15(flags: OptFlags, request: *mut Ptr);
    }
}

/// Ends this rank's part of a window.
pub type DeregMrSym = unsafe extern "C" fn(coll_comm: Ptr, mhandle: Ptr) -> ResultCode;

/// Makes completed gets visible to the GPU. A null `*request` means that they already are.
pub type Iflush = unsafe extern "C" fn(
    rma_context: Ptr,
    context: c_int,
    mhandle: Ptr,
    rank: u32,
    request: *mut Ptr,
) -> ResultCode;

/// Polls a request, which is gone once done. It must make progress.
pub type Test = unsafe extern "C" fn(coll_comm: Ptr, request: Ptr, done: *mut c_int) -> ResultCode;

/// Serves the network. NCCL calls it in a loop, even when idle.
pub type Progress = unsafe extern "C" fn(rma_context: Ptr) -> ResultCode;

/// Tells whether the group has failed. Any thread may call it.
pub type QueryLastError =
    unsafe extern "C" fn(rma_context: Ptr, has_error: *mut bool) -> ResultCode;

/// Declares a table from the signatures that vary.
macro_rules! tables {
    ($(
        $(#[$doc:meta])*
        $table:ident $(+ $rma_properties:ident)? {
            $create_context:ty, $reg_mr_sym:ty, $reg_mr_sym_dma_buf:ty,
            $iput:ty, $iput_signal:ty, $iget:ty,
        }
    )*) => {$(
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug)]
        #[allow(missing_docs, reason = "each field's type documents it")]
        pub struct $table {
            pub name: PluginName,
            pub init: Option<Init>,
            pub devices: Option<Devices>,
            $(pub $rma_properties: Option<GetRmaProperties>,)?
            pub get_properties: Option<GetProperties<PropertiesV12>>,
            pub listen: Option<ListenV11>,
            pub connect: Option<Connect>,
            pub create_context: Option<$create_context>,
            pub reg_mr_sym: Option<$reg_mr_sym>,
            pub reg_mr_sym_dma_buf: Option<$reg_mr_sym_dma_buf>,
            pub dereg_mr_sym: Option<DeregMrSym>,
            pub destroy_context: Option<Close>,
            pub close_coll: Option<Close>,
            pub close_listen: Option<Close>,
            pub iput: Option<$iput>,
            pub iput_signal: Option<$iput_signal>,
            pub iget: Option<$iget>,
            pub iflush: Option<Iflush>,
            pub test: Option<Test>,
            pub progress: Option<Progress>,
            pub query_last_error: Option<QueryLastError>,
            pub finalize: Option<Close>,
        }
    )*};
}

tables! {
    /// `ncclGin_v13_t`, whose signals are all strong.
    GinV13 {
        CreateContextV13, RegMrSymV13, RegMrSymDmaBufV13, IputV13, IputSignalV13, IgetV13,
    }
    /// `ncclRma_v14_t`, which drops what only kernels need, and adds weak signals.
    RmaV14 {
        CreateContextV14, RegMrSymV14, RegMrSymDmaBufV14, IputV13, IputSignalV14, IgetV13,
    }
    /// `ncclRma_v15_t`, which adds hints.
    RmaV15 {
        CreateContextV14, RegMrSymV14, RegMrSymDmaBufV14, IputV15, IputSignalV15, IgetV15,
    }
    /// `ncclRma_v16_t`, which adds `getRmaProperties`.
    RmaV16 + get_rma_properties {
        CreateContextV14, RegMrSymV14, RegMrSymDmaBufV14, IputV15, IputSignalV15, IgetV15,
    }
}
