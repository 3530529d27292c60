//! The layer under the safe API, for those who manage their own memory, as NCCL does.
//!
//! These are [`multirail_core::rdma`]'s types on libfabric. Their data calls never allocate or
//! wait, and say "not yet" instead. Registering memory is `unsafe`.
//!
//! ```
//! use multirail::Runtime;
//! use multirail::config::Config;
//!
//! let context = Runtime::new(Config::loopback(2))?.context();
//! let engine = context.engine(0)?;
//!
//! let mut listener = engine.listen()?;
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

pub use multirail_core::memory::{DmaBuf, Memory, MemoryKind};
use multirail_core::rdma;
pub use multirail_core::rdma::{
    ConnectOptions, Counters, ExportOptions, Journal, Metrics, Peer, RemoteRegion, RequestId,
    Segment, Signal, Sizes, Transfer, TransferId,
};

pub use crate::context::Context;
pub use crate::system::System;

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
/// Accepts one-sided operations from peers, and makes links to them.
pub type Agent = rdma::Agent<System>;
/// The way to one peer's agent.
pub type Link = rdma::Link<System>;
/// One thread's one-sided requests.
pub type Queue = rdma::Queue<System>;
/// Registered memory that peers may put into, get from and signal.
pub type Region = rdma::Region<System>;
