//! Loads any plugin and calls it as NCCL does, through any version of the ABI.
//!
//! ```no_run
//! use std::time::Duration;
//! use multirail_nccl_abi::client::Plugin;
//!
//! // SAFETY: the library is a sound net plugin.
//! let plugin = unsafe { Plugin::load("libnccl-net.so", None) }?;
//! let context = plugin.init(1)?;
//! let (sender, receiver) = context.connect_to(&context, 0, Duration::from_secs(10))?;
//!
//! let (mut from, mut into) = (sender.register(5)?, receiver.register(64)?);
//! from.bytes_mut().copy_from_slice(b"hello");
//! let (mut send, mut recv) = (None, None);
//! while send.is_none() || recv.is_none() {
//!     if recv.is_none() {
//!         recv = receiver.irecv(&mut [into.slot(.., 0)])?;
//!     }
//!     if send.is_none() {
//!         send = sender.isend(&from, .., 0)?;
//!     }
//! }
//! let (mut send, mut recv) = (send.unwrap(), recv.unwrap());
//! while !(send.test()? & recv.test()?) {}
//!
//! assert_eq!(recv.sizes(), [5]);
//! assert_eq!(&into.bytes()[..5], b"hello");
//! # Ok::<(), multirail_nccl_abi::client::Error>(())
//! ```
//!
//! # What a plugin can count on
//!
//! 1. Each object keeps its parent alive: a request or buffer its connection, a connection or
//!    listener its context, and a context the library. Dropping an object closes it and ignores
//!    errors; closing it by name reports them.
//! 2. Calls overlap no more than NCCL's do. A context has one lock for the calls of NCCL's service
//!    thread and one for those of its progress thread; `init` and `finalize` exclude each other.
//! 3. The bytes of a [`Buffer`] are out of Rust's reach while a request uses it, and stay mapped
//!    until `deregMr` has succeeded.
//! 4. A request is never tested again once it is done.
//!
//! Out-parameters arrive full of garbage wherever NCCL's may. [`Table`] makes any other call.
//! [`rma`] drives one-sided operations.
//!
//! # Trusted
//!
//! The library given to the unsafe [`Plugin::load`], or the table given to [`Plugin::linked`]. Only
//! tests, benchmarks and the `multirail` command use this module.
//!
//! # Evidence
//!
//! | Rule | Kept by | Test in `tests/client.rs` |
//! | --- | --- | --- |
//! | 1 | reference counts | `a_context_is_finalized_once_after_all_that_was_made_from_it` |
//! | 2 | two locks per context, and one for `init` and `finalize` | none |
//! | 3 | a loan per request; pages are leaked if `deregMr` fails | `a_buffer_cannot_be_read_during_a_receive`, `dropping_a_request_does_not_free_its_buffer` |
//! | 4 | `Request` drops its loans once it is done | `a_message_moves_from_one_range_to_another` |

mod buffer;
mod comm;
mod connect;
mod error;
pub mod log;
mod plugin;
mod request;
pub mod rma;
mod table;

use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use buffer::{Buffer, GpuMemory, Slot};
pub use comm::{Comm, Receiving, RecvComm, SendComm, Sending};
pub use connect::{Connector, Handle, Listener};
pub use error::{Error, Result};
pub use plugin::{Context, Plugin};
pub use request::Request;
pub use table::Table;

/// Out-parameters are filled with this byte, of which no valid pointer, count or flag consists.
const GARBAGE_BYTE: u8 = 0xA5;
const GARBAGE_INT: i32 = i32::from_ne_bytes([GARBAGE_BYTE; 4]);
const GARBAGE_PTR: *mut c_void =
    std::ptr::without_provenance_mut(usize::from_ne_bytes([GARBAGE_BYTE; 8]));

/// An object of the plugin's, which only the plugin dereferences.
#[derive(Clone, Copy, Debug)]
struct Opaque(*mut c_void);

// SAFETY: NCCL too passes these pointers between threads; rule 2 orders the calls that use them.
#[allow(unsafe_code)]
unsafe impl Send for Opaque {}
// SAFETY: as for `Send`.
#[allow(unsafe_code)]
unsafe impl Sync for Opaque {}

/// Ignores poisoning, since no lock here guards an invariant that a panic could break.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
