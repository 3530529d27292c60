//! What an engine did last.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;

use crate::base::{ConnectionId, HostName};
use crate::time::Instant;

/// How many records are kept.
pub(crate) const RECORDS: usize = if cfg!(loom) { 2 } else { 512 };

/// Is told of each [`Record`] as it is made, with the host at the connection's other end. It is
/// called inside data calls and under the engine's lock, and must not call the engine.
pub type Tracer = fn(&Record, HostName);

/// Names one end of a connection in reports and traces.
#[derive(Clone, Copy, Debug, derive_more::Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[display("{_0:08x}")]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct ConnectionName(u32);

impl ConnectionName {
    pub(crate) fn of(id: ConnectionId) -> Self {
        Self(id.0 as u32)
    }

    pub(crate) fn index(self) -> u16 {
        ConnectionId(self.0.into()).index()
    }
}

/// What a [`Record`] tells of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Step {
    /// A send, write or read was taken. Without a [`Tracer`], a put of up to 8 KiB with no signal may not be recorded.
    SendStarted,
    /// That request is done.
    SendDone,
    /// A receive was taken. The bytes are those that its first buffer holds.
    ReceiveStarted,
    /// That receive is done.
    ReceiveDone,
    /// The sender has the advertisement of its next receive. Recorded only for a [`Tracer`].
    AdvertArrived,
    /// The sender has used up that advertisement's buffers. Recorded only for a [`Tracer`].
    AdvertUsed,
    /// A rail has taken a piece, which is one stripe of a message. Without a [`Tracer`], those of up to 8 KiB are not recorded,
    /// or of up to 64 KiB if they are one-sided.
    PieceStarted,
    /// That piece has been acknowledged.
    PieceDone,
    /// A piece has failed, or been given up.
    PieceFailed,
    /// The receiver has a piece. Recorded as [`PieceStarted`](Self::PieceStarted) is.
    PieceLanded,
    /// A rail was taken out of use for the connection's peer.
    RailDown,
    /// The connection's stall was reported.
    Stalled,
    /// The connection has failed, or been aborted.
    Failed,
    /// Its owner has closed it.
    Closed,
}

/// One step of one connection. Fields that do not apply to the step are 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Record {
    /// When the engine had last read the clock, which it does for large writes, for samples of
    /// latency and every 50 ms. With a [`Tracer`] it does so for each record.
    pub at: Instant,
    /// Our end.
    pub connection: ConnectionName,
    /// The low bits of the number of the send, or else of the receive. Each counts from 0.
    pub number: u32,
    /// The size of the message or piece.
    pub bytes: u32,
    /// What happened.
    pub step: Step,
    /// Which piece of its message it is.
    pub piece: u8,
    /// The rail of a piece that we sent, or the one that is down.
    pub rail: u8,
}

impl Record {
    /// A record that has no time yet, and is of no one stripe or rail.
    pub(crate) fn new(step: Step, connection: ConnectionId, number: u64, bytes: u32) -> Self {
        Self {
            at: Instant(0),
            connection: ConnectionName::of(connection),
            number: number as u32,
            bytes,
            step,
            piece: 0,
            rail: 0,
        }
    }
}

/// An engine's last few hundred steps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Journal {
    /// Oldest first.
    pub records: Vec<Record>,
    /// The peer's host, escaped, for those of their connections that are still open.
    pub hosts: Vec<(ConnectionName, String)>,
}

/// The latest records.
pub(crate) struct Ring {
    records: Box<[Record; RECORDS]>,
    /// How many there have ever been.
    count: usize,
}

impl Default for Ring {
    fn default() -> Self {
        let blank = Record::new(Step::Closed, ConnectionId(0), 0, 0);
        Self {
            records: Box::new([blank; RECORDS]),
            count: 0,
        }
    }
}

impl Ring {
    pub(crate) fn push(&mut self, record: Record) -> &mut Record {
        let place = &mut self.records[self.count % RECORDS];
        (*place, self.count) = (record, self.count + 1);
        place
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    /// Becomes a copy of `other`, and returns whether that is a change.
    pub(crate) fn copy_from(&mut self, other: &Self) -> bool {
        let is_behind = self.count != other.count;
        if is_behind {
            (*self.records, self.count) = (*other.records, other.count);
        }
        is_behind
    }

    /// Oldest first.
    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = &Record> {
        (self.count.saturating_sub(RECORDS)..self.count).map(|nth| &self.records[nth % RECORDS])
    }
}
