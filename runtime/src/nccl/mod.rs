//! The NCCL plugin's decisions, in safe Rust. `multirail-ffi` puts NCCL's C ABI on top.
//!
//! This is public only for that crate and the command, and changes with them. Each module imports only those
//! before it in this table.
//!
//! | Module | Decides |
//! | --- | --- |
//! | `version` | which quirks the calling NCCL has |
//! | `name` | the name by which `NCCL_NET` selects the plugin |
//! | `protocols` | which protocols NCCL's variables allow |
//! | `tuner_lookup`, `low_latency`, `tuning` | which tuner NCCL will load, what keeps LL off an unordered NIC, and the two together |
//! | `terms` | what the two ends of a connection must agree on |
//! | `failure`, `logging` | each failure's result code, and whether and how it is logged |
//! | `topology_file`, `variables` | what is put in NCCL's and libfabric's variables |
//! | `plugin` | when the runtime starts and stops, and what NCCL is told of a device |
//! | `tuner` | which sources and cells a communicator's tuner has |
//! | `comm` | what a communicator does after a failure, and how it flushes |
//! | `memory` | which bytes are registered, transferred and flushed |
//! | `connects` | which of several tentative connects are kept |
//! | `objects`, `session`, `id_table`, `listeners`, `contexts` | how long each of NCCL's objects lives |
//! | [`rma`] | all that is particular to one-sided operations |
//!
//! The tests that these modules name are in `ffi/tests/plugin/`.
//!
//! # Trusted
//!
//! A child process that starts the plugin was not forked while another thread was setting up,
//! closing or logging. It would inherit a locked mutex, and hang.
#![expect(
    missing_debug_implementations,
    reason = "only `multirail-ffi` uses these types"
)]

mod comm;
mod connects;
mod contexts;
mod failure;
mod id_table;
mod listeners;
mod logging;
mod low_latency;
mod memory;
mod name;
mod objects;
mod plugin;
mod protocols;
pub mod rma;
mod session;
mod terms;
mod topology_file;
mod tuner;
mod tuner_lookup;
mod tuning;
mod variables;
mod version;

pub use self::comm::Comm;
pub use self::contexts::{close_comm, finalize, init, session};
pub use self::failure::{Code, Failure, Result, catch_panic};
pub use self::listeners::{accept, close_listener, listen};
pub use self::logging::{printable, report};
pub use self::low_latency::LowLatency;
pub use self::memory::{buffer_to_flush, clear_for_reuse, flush_slice, memory_to_register, slice};
pub use self::name::{DEFAULT_NAME, requested_name};
pub use self::objects::{ObjectKind, Objects, Spare};
pub use self::plugin::{DeviceProperties, Plugin};
pub use self::session::Session;
pub use self::tuner::CommTuner;
pub use self::tuner_lookup::{Doubt, Lookup};
pub use self::tuning::Tuning;
pub use self::version::Version;
