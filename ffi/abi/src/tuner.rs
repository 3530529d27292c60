//! NCCL's tuner tables, v2 to v6. A suffix names the first version with that signature.
//!
//! Collectives, algorithms and protocols are passed by NCCL's numbers.

use std::ffi::{c_int, c_void};

use crate::signatures::Close;
use crate::tables::PluginName;
use crate::types::{Logger, ResultCode};

/// The rows of the cost table. Before NCCL 2.23 there is one fewer.
pub const ALGORITHMS: usize = 7;
/// The columns of the cost table.
pub const PROTOCOLS: usize = 3;
/// The cost of a cell that NCCL has excluded. A tuner must not write it: from NCCL 2.31 it wins.
pub const EXCLUDED: f32 = -1.0;

/// `ncclNvlDomainInfo_v5_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NvlDomains {
    /// The number of NVLink domains.
    pub count: c_int,
    /// The fewest ranks in one.
    pub min_ranks: c_int,
    /// The most ranks in one.
    pub max_ranks: c_int,
}

/// `ncclTunerConstants_v5_t`: the inputs of NCCL's model, which `init` may edit.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Constants {
    /// In microseconds, by algorithm and protocol.
    pub base_latencies: [[f64; PROTOCOLS]; ALGORITHMS],
    /// Likewise, over NVLink, PCI and the network.
    pub link_latencies: [[[f64; PROTOCOLS]; ALGORITHMS]; 3],
    /// Five limits on bandwidth, each by GPU generation, and for 1, 2 or more nodes.
    pub max_bandwidths: [[[f64; 3]; 4]; 5],
}

/// Makes the context of one communicator.
pub type InitV2 = unsafe extern "C" fn(
    ranks: usize,
    nodes: usize,
    logger: Option<Logger>,
    context: *mut *mut c_void,
) -> ResultCode;

/// As [`InitV2`], before NCCL builds its model from `constants`.
pub type InitV5 = unsafe extern "C" fn(
    context: *mut *mut c_void,
    comm_id: u64,
    ranks: usize,
    nodes: usize,
    logger: Option<Logger>,
    domains: *mut NvlDomains,
    constants: *mut Constants,
) -> ResultCode;

/// May name a collective's algorithm, protocol and channels. NCCL 2.21 does not check them.
pub type GetCollInfoV2 = unsafe extern "C" fn(
    context: *mut c_void,
    collective: c_int,
    bytes: usize,
    has_coll_net: c_int,
    has_nvls: c_int,
    pipe_ops: c_int,
    algorithm: *mut c_int,
    protocol: *mut c_int,
    channels: *mut c_int,
) -> ResultCode;

/// May edit `costs`, of which the lowest wins. C declares it `float**`, but it is one flat array.
pub type GetCollInfoV3 = unsafe extern "C" fn(
    context: *mut c_void,
    collective: c_int,
    bytes: usize,
    pipe_ops: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    channels: *mut c_int,
) -> ResultCode;

/// As [`GetCollInfoV3`], and is told whether the buffers are registered.
pub type GetCollInfoV4 = unsafe extern "C" fn(
    context: *mut c_void,
    collective: c_int,
    bytes: usize,
    pipe_ops: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    registered: c_int,
    channels: *mut c_int,
) -> ResultCode;

/// May change `chunk_bytes`, once the algorithm and protocol are chosen.
pub type GetChunkSize = unsafe extern "C" fn(
    context: *mut c_void,
    collective: c_int,
    bytes: usize,
    algorithm: c_int,
    protocol: c_int,
    channels: c_int,
    chunk_bytes: *mut usize,
) -> ResultCode;

macro_rules! tables {
    ($(
        $(#[$doc:meta])*
        $table:ident { $init:ty, $get_coll_info:ty $(, $get_chunk_size:ty)? }
    )*) => {$(
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug)]
        pub struct $table {
            /// What NCCL logs.
            pub name: PluginName,
            /// Called for each communicator, after the net plugin's `init`.
            pub init: Option<$init>,
            /// Called for each collective, on the thread that launches it.
            pub get_coll_info: Option<$get_coll_info>,
            /// Called even if `init` has failed. Before v5 its name is `destroy`.
            pub finalize: Option<Close>,
            $(
                /// Optional, and called for each collective too.
                pub get_chunk_size: Option<$get_chunk_size>,
            )?
        }
    )*};
}

tables! {
    /// `ncclTunerPlugin_v2`, since NCCL 2.21.
    TunerV2 { InitV2, GetCollInfoV2 }
    /// `ncclTunerPlugin_v3`, since NCCL 2.22.
    TunerV3 { InitV2, GetCollInfoV3 }
    /// `ncclTunerPlugin_v4`, since NCCL 2.24.
    TunerV4 { InitV2, GetCollInfoV4 }
    /// `ncclTunerPlugin_v5`, since NCCL 2.28.
    TunerV5 { InitV5, GetCollInfoV4 }
    /// `ncclTunerPlugin_v6`, since NCCL 2.30.3.
    TunerV6 { InitV5, GetCollInfoV4, GetChunkSize }
}
