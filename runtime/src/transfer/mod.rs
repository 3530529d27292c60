//! Moves pages between named peers, such as a KV cache from prefill to decode.
//!
//! An [`Agent`] registers memory as [`Region`]s, and adds each [`Peer`] by its address. A [`Batch`] lists pages
//! of ours and of a peer's, and one call writes or reads them all. A notification or a counter tells the peer
//! once they are in place. Addresses and descriptors are bytes, which travel by any means.
//!
//! ```
//! use multirail::Runtime;
//! use multirail::config::Config;
//! use multirail::transfer::Batch;
//!
//! const PAGE: usize = 16 << 10;
//! let runtime = Runtime::new(Config::loopback(4))?;
//! let (prefill, decode) = (runtime.agent(0, "prefill")?, runtime.agent(0, "decode")?);
//! let source = prefill.register(vec![7; 4 * PAGE], PAGE)?;
//! let cache = decode.allocate(64 * PAGE, PAGE)?;
//!
//! let peer = prefill.add_peer(&decode.address())?;
//! let remote = peer.region(&cache.descriptor())?;
//! let mut batch = Batch::new();
//! batch.pages(&source, &[0, 1, 3], &remote, &[40, 9, 17])?;
//! batch.notify(b"request 5")?;
//! let writing = peer.write(&batch);
//!
//! let notification = decode.notification().wait()?;
//! assert_eq!((notification.sender(), notification.bytes()), ("prefill", &b"request 5"[..]));
//! let mut first = [0];
//! cache.load(9 * PAGE, &mut first)?;
//! assert_eq!(first, [7]);
//! writing.wait()?;
//! # Ok::<(), multirail::Error>(())
//! ```

mod address;
mod agent;
mod batch;
mod memory;
mod peer;
mod region;
mod shared;

pub use self::address::{MAX_NAME_BYTES, MAX_NOTIFICATION_BYTES, Notification};
pub use self::agent::Agent;
pub use self::batch::Batch;
pub use self::peer::{Peer, Transfer};
pub use self::region::{Refused, Region, RemoteRegion};
pub use crate::error::Side;

static_assertions::assert_impl_all!(Agent: Send, Sync);
static_assertions::assert_impl_all!(Peer: Send, Sync);
static_assertions::assert_impl_all!(Region: Send, Sync);
static_assertions::assert_impl_all!(Transfer: Send, Unpin);
