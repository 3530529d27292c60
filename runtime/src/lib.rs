//! Multi-rail RDMA over libfabric and EFA.
//!
//! [`config`] reads the settings, and [`discovery`] finds this host's devices. A device is the NICs
//! beside one GPU, and each NIC is one of its rails. A [`Runtime`] holds the devices, and gives each
//! [`Context`] an [`Engine`] on those that it uses. Engines listen, connect and register memory.
//!
//! ```
//! use multirail::Runtime;
//! use multirail::config::Config;
//!
//! let mut config = Config::default();
//! config.provider = Some("tcp".into());
//! config.tcp_interface = Some("lo".into());
//! config.force_num_rails = 2;
//! let context = Runtime::new(config)?.context();
//! let engine = context.engine(0)?;
//!
//! let mut listener = engine.listen();
//! let mut connecting = engine.connect(&listener.handle())?;
//! let mut receiver = None;
//! let sender = loop {
//!     receiver = receiver.or(listener.accept()?);
//!     if let Some(sender) = connecting.poll()? {
//!         break sender;
//!     }
//! };
//! assert_eq!(sender.rails(), 2);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod config;
mod context;
pub mod discovery;
mod error;
mod runtime;
mod system;
mod topology;
mod upkeep;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use multirail_core::memory::{DmaBuf, Memory, MemoryKind};
use multirail_core::rdma;
pub use multirail_core::rdma::{
    Error as TransferError, Handle, HandleError, MAX_CONNECTIONS, MAX_GROUP, MAX_RECEIVES,
    MAX_SENDS, RequestId, Sizes,
};

pub use self::context::Context;
pub use self::error::Error;
pub use self::runtime::Runtime;
pub use self::system::System;

/// Endpoints on every rail of one device.
pub type Engine = rdma::Engine<System>;
/// Accepts connections.
pub type Listener = rdma::Listener<System>;
/// A connection that has not been accepted yet.
pub type Connecting = rdma::Connecting<System>;
/// The end of a connection that sends.
pub type Sender = rdma::Sender<System>;
/// The end of a connection that receives.
pub type Receiver = rdma::Receiver<System>;
/// Memory that an engine's connections may use.
pub type Registration = rdma::Registration<System>;
/// Registered bytes to send, receive into or flush.
pub type Slice<'a> = rdma::Slice<'a, System>;

static_assertions::assert_impl_all!(Runtime: Send, Sync);
static_assertions::assert_impl_all!(Context: Send, Sync);
static_assertions::assert_impl_all!(Registration: Send, Sync);
static_assertions::assert_impl_all!(Sender: Send);
static_assertions::assert_impl_all!(Receiver: Send);

/// Locks `mutex`, even after a panic: no update here is left half done by one.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
