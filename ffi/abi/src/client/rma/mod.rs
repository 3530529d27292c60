//! Drives any plugin's one-sided operations, through any of their tables.
//!
//! ```no_run
//! use multirail_nccl_abi::client::Plugin;
//! use multirail_nccl_abi::client::rma::{Signal, Span};
//! use multirail_nccl_abi::rma::MrFlags;
//!
//! // SAFETY: the library is a sound plugin.
//! let plugin = unsafe { Plugin::load("libnccl-net.so", None) }?;
//! let _net = plugin.init(1)?;
//! let listener = plugin.rma(None)?.init(1)?.listen(0)?;
//! let (comm, mut proxy) = listener.connect(&[listener.handle()], 0)?;
//! let (context, window) = (comm.create_context(1)?, comm.register(4096, MrFlags::FORCE_SO)?);
//!
//! window.write(0, b"hello");
//! let span = Span { local: window.at(0), remote: window.at(64), len: 5 };
//! let signal = Signal::increment(window.at(128));
//! let mut request = proxy.iput_signal(context.to(0, 0), Some(span), signal)?;
//! while !proxy.test(&mut request)? || window.counter(128) == 0 {
//!     proxy.progress(&context)?;
//! }
//! assert_eq!(window.read(64, 5), b"hello");
//! # Ok::<(), multirail_nccl_abi::client::Error>(())
//! ```
//!
//! The [rules](super#what-a-plugin-can-count-on) are those of the net tables, but for two. Data calls
//! on one collComm never overlap because it has one [`Proxy`], so they take no lock. And peers write
//! a [`Window`] at any time, so its bytes are only ever reached atomically.

mod proxy;
mod setup;
mod table;
mod window;

pub use proxy::{Proxy, Request, Signal, Span, Target};
pub use setup::{CollComm, Context, Instance, Listener, RmaPlugin};
pub use table::{RawSignal, RawSpan, RawTarget, Table};
pub use window::{Place, Window};
