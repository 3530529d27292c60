//! Registered memory: the user's, the references that work in flight has to it, packet pools and rings.

mod domains;
mod packet;
mod pool;
mod rings;
mod state;
mod user;

pub(crate) use self::domains::Domains;
pub(crate) use self::packet::{Packet, PacketHooks, Packets, contents, decode};
pub(crate) use self::pool::{Plain, Pool, SharedPool};
pub(crate) use self::rings::{RingId, RingPool, Rings};
pub(crate) use self::state::{EngineLockToken, MrOwner, MrRef, MrState};
pub use self::user::Slice;
pub(crate) use self::user::{EngineId, ExportedMemory, QueuedSpan, Span, UserMemory};
