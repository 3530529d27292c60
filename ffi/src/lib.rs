//! multirail as an NCCL net plugin and tuner: `libnccl_net_multirail.so`.
//!
//! It exports `ncclNetPlugin_v6` to `ncclNetPlugin_v12`, `ncclRmaPlugin_v14` to `ncclRmaPlugin_v16`,
//! `ncclGinPlugin_v13`, `ncclTunerPlugin_v2` to `ncclTunerPlugin_v6` and nothing else. This crate only translates NCCL's C ABI.
//! Every decision is made in `multirail::nccl` and `multirail::tuning`.
//!
//! | Module | Job |
//! | --- | --- |
//! | `tables` | the exported tables, which adapt each version's signatures to the entry points |
//! | `setup`, `memory`, `transfer` | the entry points |
//! | `rma` | those of one-sided operations |
//! | `tuner` | those of the tuner |
//! | `guard` | the panic guard round each of them, and result codes |
//! | `objects`, `pointers` | NCCL's pointers: those that we give out, and those that it passes in |
//! | `properties`, `logger`, `nccl_version` | a device's properties, NCCL's logger, and `ncclGetVersion` |
//!
//! The tests that these modules name are in `tests/plugin/`, unless they are unit tests.

mod guard;
mod logger;
mod memory;
mod nccl_version;
mod objects;
mod pointers;
mod properties;
mod rma;
mod setup;
mod tables;
mod transfer;
mod tuner;
