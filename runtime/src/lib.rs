//! Multi-rail RDMA over libfabric and EFA.
//!
//! To move pages of host or GPU memory between named peers, start at [`transfer`]. The rest of this page is
//! about messages.
//!
//! A [`Runtime`] finds this host's devices. A device is the NICs beside one GPU, and each NIC is
//! one of its rails. An [`Endpoint`] on a device makes [`Buffer`]s and connections, and a
//! connection carries messages one way, from a [`Sender`] to a [`Receiver`].
//!
//! Each operation takes its buffer, and returns a [`Request`] that gives it back when it is done.
//! So no safe code can touch or free memory in flight. A request can be tested, waited for, or
//! awaited on any executor. Dropping one, as a timeout does, [loses nothing](Request#dropping-it)
//! that the peer has sent.
//!
//! ```
//! use multirail::Runtime;
//! use multirail::config::Config;
//!
//! let endpoint = Runtime::new(Config::loopback(4))?.open(0)?;
//! let listener = endpoint.listen()?;
//! let (connecting, accepting) = (endpoint.connect(&listener.handle()), listener.accept());
//! let (sender, receiver) = (connecting.wait()?, accepting.wait()?);
//!
//! let mut message = endpoint.buffer(5)?;
//! message.copy_from_slice(b"hello");
//! let sending = sender.send(message, 0);
//! let received = receiver.receive(endpoint.buffer(1024)?, 0).wait()?;
//! assert_eq!(&*received, b"hello");
//! sending.wait()?;
//! # Ok::<(), multirail::Error>(())
//! ```
//!
//! Each of these calls takes its connection's mutex, and allocates. [`raw`] is the layer below,
//! which works on the caller's own memory and never allocates.

mod buffer;
pub mod config;
mod connection;
mod context;
mod devices;
pub mod discovery;
#[doc(hidden)]
pub mod ec2;
mod endpoint;
mod environment;
mod error;
pub mod gpu;
mod handshake;
mod headroom;
mod identity;
mod lock;
mod monitor;
#[doc(hidden)]
pub mod nccl;
mod queue;
pub mod raw;
mod receives;
mod request;
mod runtime;
mod schedule;
mod sysfs;
mod system;
#[doc(hidden)]
pub mod topology;
mod tracing;
pub mod transfer;
mod transmits;
#[doc(hidden)]
pub mod tuning;
mod upkeep;
mod waiters;

pub use multirail_core::rdma::{
    Handle, HandleError, HostName, MAX_CONNECTIONS, MAX_GROUP, MAX_INLINE_BYTES, MAX_RECEIVES,
    MAX_SENDS, ProtocolId, RemoteBuffer,
};

pub use self::buffer::{Buffer, Exported};
pub use self::connection::{Receiver, Sender};
pub use self::endpoint::{Endpoint, Listener};
pub use self::error::{Error, TransferError};
pub use self::request::{Failed, Request};
pub use self::runtime::Runtime;

static_assertions::assert_impl_all!(Runtime: Send, Sync);
static_assertions::assert_impl_all!(Endpoint: Send, Sync);
static_assertions::assert_impl_all!(Listener: Send, Sync);
static_assertions::assert_impl_all!(Sender: Send, Sync);
static_assertions::assert_impl_all!(Receiver: Send, Sync);
static_assertions::assert_impl_all!(Buffer: Send, Sync);
static_assertions::assert_impl_all!(Request<Buffer>: Send, Unpin);
static_assertions::assert_impl_all!(raw::Context: Send, Sync);
