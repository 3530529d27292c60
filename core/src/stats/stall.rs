//! Requests and connects that have waited too long, and why.

use core::fmt;
use core::time::Duration;

use super::journal::ConnectionName;
use crate::base::{HostName, ProcessName, bits};

/// What is waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Work {
    /// A connect.
    Connect,
    /// A send.
    Send,
    /// A receive.
    Receive,
    /// A flush.
    Flush,
    /// One-sided transfers, which are not told apart. The number is of those that have finished.
    Transfer,
    /// A peer's signal or notification.
    Signal,
}

/// Why a request or a connect is waiting. Each variant's description says where to look.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StallReason {
    /// The peer's process, or the network.
    #[error("nothing shows that it has reached the peer")]
    Unreached,
    /// The peer's user.
    #[error("the peer has not accepted it")]
    NotAccepted,
    /// The peer's user.
    #[error("the peer has not posted the receive")]
    NotPosted,
    /// Our user, who must first send with another tag, or the peer's user.
    #[error("the peer's oldest receive has no free buffer with tag {0}")]
    WrongTag(i32),
    /// Under SENDRECV, the peer's user or the network.
    #[error("the peer has not posted the receive, or has not acknowledged the message")]
    NotTaken,
    /// The peer's process, or the network.
    #[error("piece {stripe} on rail {rail} was never acknowledged")]
    Unacknowledged {
        /// Counted from 0.
        stripe: u8,
        /// The rail's index.
        rail: usize,
    },
    /// The peer's process, or the network. The peer cannot make its move without that message.
    #[error("a message to the peer on rail {0} was never acknowledged")]
    MessageUnacknowledged(usize),
    /// The peer's process.
    #[error("piece {stripe} failed on rail {rail}, and the peer has not fenced that rail")]
    Unfenced {
        /// Counted from 0.
        stripe: u8,
        /// The rail's index.
        rail: usize,
    },
    /// The peer's process.
    #[error("the peer has replaced an endpoint, and has not said where to write")]
    Unrouted,
    /// The peer's process or its user, who may be leaving notifications unread.
    #[error("the peer has not applied earlier signals and notifications")]
    NotApplied,
    /// This rail of ours.
    #[error("rail {0} has no room for it")]
    NoRoom(usize),
    /// The peer's user, or the network.
    #[error("the peer has sent nothing for it")]
    NotSent,
    /// The network, or the peer's process.
    #[error("piece {stripe} of its {stripes} has not arrived")]
    Incomplete {
        /// The first that is missing, counted from 0.
        stripe: u8,
        /// How many there are.
        stripes: u8,
    },
    /// The network, or the peer's process.
    #[error("a write that it follows has not arrived")]
    WriteMissing,
    /// Our user.
    #[error("its counter is busy, or too many notifications are unread")]
    NotTakenHere,
    /// Our NIC.
    #[error("our NIC has not finished an operation to itself")]
    OwnNic,
}

/// Where a [`StallReason`] says to look first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suspect {
    /// The peer's process or its user.
    Peer,
    /// The path to the peer, on that rail if it is known, unless the peer's process is stopped.
    Network(Option<usize>),
    /// One of our NICs.
    OwnNic,
    /// Our user.
    OwnUser,
}

impl StallReason {
    /// Where to look first.
    pub fn suspect(self) -> Suspect {
        match self {
            Self::NotAccepted
            | Self::NotPosted
            | Self::WrongTag(_)
            | Self::NotTaken
            | Self::NotApplied
            | Self::NotSent
            | Self::Unrouted => Suspect::Peer,
            // A rail also fills up behind a peer that is stopped.
            Self::Unacknowledged { rail, .. }
            | Self::MessageUnacknowledged(rail)
            | Self::Unfenced { rail, .. }
            | Self::NoRoom(rail) => Suspect::Network(Some(rail)),
            Self::Unreached | Self::Incomplete { .. } | Self::WriteMissing => {
                Suspect::Network(None)
            }
            Self::OwnNic => Suspect::OwnNic,
            Self::NotTakenHere => Suspect::OwnUser,
        }
    }
}

/// The oldest thing that a connection is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wait {
    /// What is waiting.
    pub work: Work,
    /// How many of its kind came before it on this connection.
    pub number: u64,
    /// The size of a send, or the room in a receive's first empty buffer.
    pub bytes: u32,
    /// Why it waits.
    pub reason: StallReason,
}

impl Work {
    pub(crate) fn waits(self, number: u64, bytes: u32, reason: StallReason) -> Wait {
        Wait {
            work: self,
            number,
            bytes,
            reason,
        }
    }
}

/// A [`Wait`] that has lasted [too long](crate::rdma::Options::stall_after). Each is reported once,
/// unless a report of a like wait for the same peer stands for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stall {
    /// What is waiting, and for what.
    pub wait: Wait,
    /// For how long, not counting time in which this process was paused.
    pub time: Duration,
    /// This host.
    pub host: HostName,
    /// The peer's host.
    pub peer_host: HostName,
    /// As [`Peer::process`](crate::rdma::Peer::process).
    pub peer_process: ProcessName,
    /// As [`Peer::rank`](crate::rdma::Peer::rank).
    pub peer_rank: Option<u32>,
    /// Our end.
    pub connection: ConnectionName,
    /// What the peer calls its end, once it has accepted.
    pub peer_connection: Option<ConnectionName>,
    /// How many rails the ends share.
    pub rails: usize,
    /// Those that are out of use, a bit for each.
    pub rails_down: u8,
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Wait { number, bytes, .. } = self.wait;
        write!(f, "Stall on {}: ", self.host)?;
        match self.wait.work {
            Work::Connect => write!(f, "the connect to"),
            Work::Send => write!(f, "send {number} of {bytes} bytes to"),
            Work::Receive => write!(f, "receive {number} of up to {bytes} bytes from"),
            Work::Transfer => write!(f, "one-sided transfer {number} with"),
            Work::Signal => write!(f, "signal {number} from"),
            Work::Flush => write!(f, "flush {number} of data from"),
        }?;
        if let Some(rank) = self.peer_rank {
            write!(f, " rank {rank} on")?;
        }
        let (seconds, reason) = (self.time.as_secs_f32(), self.wait.reason);
        write!(f, " {} has waited {seconds:.1} s: ", self.peer_host)?;
        write!(f, "{reason}. Connection {}", self.connection)?;
        if let Some(theirs) = self.peer_connection {
            write!(f, " here, {theirs} there")?;
        }
        let up = self.rails - self.rails_down.count_ones() as usize;
        write!(f, "; {up} of {} rails in use", self.rails)?;
        bits(self.rails_down).try_for_each(|rail| write!(f, ", not rail {rail}"))
    }
}
