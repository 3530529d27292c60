//! What users hold: NCCL's sends and grouped receives, as writes striped over several rails.
//!
//! A receiver advertises each receive, and the sender writes into it. A small message that finds
//! no advertisement goes at once, eagerly, to a pooled buffer. The n-th send with some tag meets
//! the n-th receive buffer with that tag.
//!
//! A receiver can also [export](Receiver::export) a buffer, which its sender then writes and reads
//! unasked.
//!
//! An [`Agent`] does that for any number of peers, with no call at the target. A [`Queue`] submits
//! [`Transfer`]s between [`Region`]s over a [`Link`], each with a [`Signal`] or a notification if it likes.
//!
//! For NICs without RDMA write, the same types speak [`Protocol::SendRecv`] instead.
//!
//! A [`Device`] opens an [`Engine`], which listens and connects. A connection carries data one
//! way, from a [`Sender`] to a [`Receiver`]. No call on them waits for the peer, and their data
//! calls never wait for another thread, allocate or make a system call: they say "not yet"
//! instead. Slow work is left to [`Engine::upkeep`], which someone must call on a timer.
//!
//! # Which calls can wait
//!
//! | Call | Progress |
//! | --- | --- |
//! | `test` of a finished request | Wait-free: it takes no lock. |
//! | `send`, `receive`, `flush`, `write`, `write_inline`, `read`, `submit`, `take_notifications`, other `test`s | Non-blocking: they try the engine's lock, and say "not yet" if it is taken. So a holder that is preempted delays transfers, but no caller. |
//! | `upkeep`, `listen`, `connect`, `accept`, `register`, dropping an idle connection | They allocate, use spin locks and may call the kernel. They wait for the engine's lock only if 1,024 commands are queued, a rail needs repair, or the rails cannot resolve addresses beside the data path. |
//! | `export`, `recall`, opening or dropping an agent or a queue | They wait for the engine's lock, and may allocate. |
//! | `metrics`, `journal` | They allocate, and wait for a tick's copy or another reader, but never for the engine's lock. |
//! | Dropping a region or a link, or a registration or a connection with work in flight, `close` | They wait for the engine's lock, and for a bounded time for posted transmits. A region also waits that long for its peers. |
//!
//! A [`Tracer`] runs inside data calls, and a data call that finds a rail broken for good closes the
//! engine's endpoints. Either may block.

mod abort;
mod activity;
mod agent;
mod backlog;
mod connect;
mod device;
mod end;
mod engine;
mod listener;
mod queue;
mod receiver;
mod region;
mod registration;
mod reports;
mod sender;
mod upkeep;

pub use self::agent::{Agent, Link};
pub use self::connect::{ConnectOptions, Connecting};
pub use self::device::Device;
pub use self::end::Peer;
pub use self::engine::Engine;
pub use self::listener::Listener;
pub use self::queue::{Queue, TransferId};
pub use self::receiver::{Receiver, Sizes};
pub use self::region::{ExportOptions, Region};
pub use self::registration::Registration;
pub use self::sender::Sender;
pub use self::upkeep::Upkeep;
pub use crate::base::{
    Error, HandleError, HostName, MAX_CONNECTIONS, MAX_EAGER_BYTES, MAX_GROUP, MAX_INLINE_BYTES,
    MAX_NOTIFICATION_BYTES, MAX_RECEIVES, MAX_REGIONS, MAX_SENDS, ProcessName, Protocol,
    ProtocolId, RequestId,
};
pub use crate::mr::Slice;
pub use crate::options::Options;
pub use crate::protocol::rma::{Counters, Segment, Signal, Transfer};
pub use crate::stats::{
    ConnectionName, Counts, Event, Journal, Latencies, Metrics, RailCounts, RailMetrics, Record,
    Stall, StallReason, Step, Suspect, Tally, Tracer, Wait, Work,
};
pub use crate::wire::{Handle, RemoteBuffer, RemoteRegion};
