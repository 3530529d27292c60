//! The RDMA protocol: NCCL's sends and grouped receives, as writes striped over several rails.
//!
//! A receiver advertises each receive, and the sender writes into it. A small message that finds
//! no advertisement goes at once, eagerly, to a pooled buffer. The n-th send with some tag meets
//! the n-th receive buffer with that tag.
//!
//! A receiver can also [export](Receiver::export) a buffer, which its sender then writes and reads
//! unasked.
//!
//! For NICs without RDMA write, the same types speak [`Protocol::SendRecv`] instead.
//!
//! A [`Device`] opens an [`Engine`], which listens and connects. A connection carries data one
//! way, from a [`Sender`] to a [`Receiver`]. No call on them waits for the peer, and their data
//! calls never wait for another thread, allocate or make a system call: they say "not yet"
//! instead. Slow work is left to [`Engine::upkeep`], which someone must call on a timer.

mod board;
mod connection;
mod courtesy;
mod device;
mod driver;
mod end;
mod engine;
mod error;
mod event;
mod handle;
mod handshake;
mod health;
mod heap;
mod host;
mod incoming;
mod io;
mod journal;
mod lane;
mod link;
mod memory;
mod metrics;
mod neighbour;
mod observer;
mod outgoing;
mod packet;
mod peer;
mod pinned;
mod pool;
mod receiver;
mod remote_buffer;
mod repeats;
mod reports;
mod route;
mod router;
mod sealed;
mod secrets;
mod sender;
mod service;
mod slots;
mod stall;
mod terms;
mod wire;

use core::time::Duration;

use arrayvec::ArrayVec;

#[cfg(loom)]
pub use self::board::Board;
pub use self::device::Device;
pub use self::engine::Engine;
pub use self::error::Error;
pub use self::event::Event;
pub use self::handle::Handle;
pub use self::handshake::{ConnectOptions, Connecting, Listener};
pub use self::host::HostName;
pub use self::journal::{ConnectionName, Journal, Record, Step, Tracer};
pub use self::memory::{Registration, Slice};
pub use self::metrics::{Counts, Latencies, Metrics, RailCounts, RailMetrics, Tally};
pub use self::peer::Peer;
pub use self::receiver::{Receiver, Sizes};
pub use self::remote_buffer::RemoteBuffer;
pub use self::sealed::HandleError;
pub use self::sender::Sender;
pub use self::service::Upkeep;
pub use self::stall::{Stall, StallReason, Wait, Work};
pub use self::terms::{Protocol, ProtocolId};

/// The most buffers in one receive.
pub const MAX_GROUP: usize = 8;

/// The most receives in flight on one connection, and also the most flushes.
pub const MAX_RECEIVES: usize = 32;

/// The most sends, writes and reads in flight on one connection.
pub const MAX_SENDS: usize = MAX_RECEIVES * MAX_GROUP;

/// The most senders and receivers on one device, those still closing included.
pub const MAX_CONNECTIONS: u32 = if cfg!(loom) { 4 } else { 1 << 16 };

/// The longest message that can be sent eagerly.
pub const MAX_EAGER_BYTES: usize = 8192;

/// The longest [inline write](Sender::write_inline).
pub const MAX_INLINE_BYTES: usize = 4096;

/// The most eager messages that a receiver holds for one connection.
const EAGER_WINDOW: usize = 16;

/// A write up to this long stays on its connection's home rail, and the clock is not read for it.
const SMALL_WRITE_BYTES: u32 = 8192;

/// How many bytes are read through a NIC, to make what it has written visible to a GPU.
const FLUSH_BYTES: u32 = 4;

/// Names a request of one connection from its posting until it is reported done. Like a file
/// descriptor, it may then be given to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub u8);

impl RequestId {
    #[inline]
    fn index(self) -> usize {
        self.0.into()
    }
}

/// How a [`Device`] behaves. The two ends of a connection need agree only on the protocol.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Options {
    /// What carries the data.
    pub protocol: Protocol,
    /// The longest message to send eagerly, held to [`MAX_EAGER_BYTES`]. With `None`, eager
    /// messages are neither sent nor taken.
    pub eager_bytes_max: Option<usize>,
    /// The shortest message to stripe.
    pub stripe_bytes_min: u32,
    /// Whether a range that is already registered is found rather than registered again.
    pub cache_registrations: bool,
    /// Whether a [flush](Receiver::flush) reads through the NICs. If not, it does nothing.
    pub flush_by_read: bool,
    /// Whether RDMA carries on over the other rails when one fails.
    pub failover: bool,
    /// What peers call this host in their errors.
    pub host: HostName,
    /// How long a request or a connect waits before that is reported as a [`Stall`], if it is.
    pub stall_after: Option<Duration>,
    /// Who is told of every step as it happens.
    pub tracer: Option<Tracer>,
    /// Whether a receive's tag is its sender's rank, as under NCCL. Reports then name that rank.
    pub tags_are_ranks: bool,
    /// Whether connections are closed only once all the engine's requests have been reported done, as
    /// under NCCL, unless their owner is aborting. Peers then hear of an abort on the idle ones too,
    /// and a run of aborts is given longer pauses before the remaining connections carry on.
    pub closes_together: bool,
    /// What an [`Error::Mismatch`] tells the user to do, given our protocol and the peer's.
    pub mismatch_advice: fn(&ProtocolId, &ProtocolId) -> &'static str,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            protocol: Protocol::Rdma,
            eager_bytes_max: Some(MAX_EAGER_BYTES),
            stripe_bytes_min: 128 << 10,
            cache_registrations: true,
            flush_by_read: true,
            failover: true,
            host: HostName::new(""),
            stall_after: Some(Duration::from_secs(60)),
            tracer: None,
            tags_are_ranks: false,
            closes_together: false,
            mismatch_advice: |_, _| "both ends need the same multirail, protocol and kind of NIC",
        }
    }
}

/// Marks a branch that the data path rarely takes. Without these, the compiler thinks that little
/// gets past a long run of checks, and neither inlines nor keeps in registers what follows.
#[inline(always)]
fn rarely<T>(value: T) -> T {
    core::hint::cold_path();
    value
}

/// As [`ArrayVec::remove`], which is slow even for the only element.
#[inline(always)]
fn remove<T, const N: usize>(list: &mut ArrayVec<T, N>, position: usize) -> T {
    match list.len() - position {
        1 => list.pop().expect("it is the last"),
        _ => list.remove(position),
    }
}

/// The positions of the set bits of `mask`, lowest first.
#[inline]
fn bits(mask: impl Into<u64>) -> impl Iterator<Item = usize> {
    let mut mask = mask.into();
    core::iter::from_fn(move || {
        let lowest = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(lowest)
    })
}
