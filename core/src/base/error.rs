//! Why a call, or a connection, failed.

use core::fmt;

use super::hint::rarely;
use super::host::HostName;
use super::limits::{MAX_GROUP, MAX_RECEIVES};
use super::protocol_id::{ProtocolId, VERSION};
use crate::rail::RailError;

pub(crate) type Result<T = (), E = Error> = core::result::Result<T, E>;

/// Why a call, or a connection, failed. Back-pressure is not an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The fabric failed.
    #[error("rail {rail}: {cause}")]
    Rail {
        /// The rail's index.
        rail: usize,
        /// What it reported.
        cause: RailError,
    },
    /// No pages were to be had.
    #[error("out of memory")]
    OutOfMemory,
    /// A device or a memory range has a shape that the protocol cannot use.
    #[error("unsupported: {0}")]
    Unsupported(&'static str),
    /// The device has given out all its connection ids.
    #[error("the device is at its limit of {0} connections")]
    TooManyConnections(u32),
    /// A listener's handle could not be read.
    #[error(transparent)]
    Handle(#[from] HandleError),
    /// The two ends cannot talk to each other.
    #[error("the peer speaks {theirs}, and we speak {ours}: {advice}")]
    Mismatch {
        /// What this end speaks.
        ours: ProtocolId,
        /// What the peer speaks.
        theirs: ProtocolId,
        /// What [`Options::mismatch_advice`](crate::rdma::Options::mismatch_advice) says of them.
        advice: &'static str,
    },
    /// Nothing is known to have got through to the peer.
    #[error("the peer on {host} was never reached: {}", PathError(*rail, cause))]
    Unreachable {
        /// The peer's host.
        host: HostName,
        /// The rail that failed, or one of them, unless all were silent.
        rail: Option<u8>,
        /// What that rail last reported, unless it was silent.
        cause: Option<RailError>,
    },
    /// The peer was reached, and now no rail reaches it.
    #[error("the peer on {host} was lost: {}", PathError(*rail, cause))]
    Lost {
        /// The peer's host.
        host: HostName,
        /// The rail that failed, or one of them, unless all were silent.
        rail: Option<u8>,
        /// What that rail last reported, unless it was silent.
        cause: Option<RailError>,
    },
    /// The peer has no such listener, or the listener has too many connects waiting.
    #[error("the peer refused the connection: its listener is closed, or has too many waiting")]
    Refused,
    /// The peer closed the connection before it met this request.
    #[error("the peer closed the connection")]
    PeerClosed,
    /// The peer failed, or gave up with work in flight, [perhaps elsewhere](crate::rdma::Options::closes_together).
    #[error("the peer aborted the connection")]
    PeerAborted,
    /// The peer's write failed on its way here.
    #[error("the peer could not write to us on rail {0}")]
    PeerWriteFailed(usize),
    /// The peer sent what no correct peer would.
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
    /// Memory was deregistered, or the connection closed, with work in flight.
    #[error("the connection was aborted: memory was deregistered with work in flight")]
    Aborted,
    /// The engine was closed, by its owner or as the only way to stop work in flight.
    #[error("the connection's endpoints were closed, by an abort or by their owner")]
    EngineClosed,
    /// A range to register is empty, or runs past the end of the address space.
    #[error("cannot register {len} bytes at {start:#x}")]
    BadRange {
        /// The range's address.
        start: usize,
        /// Its length.
        len: usize,
    },
    /// A buffer does not lie in the registration given with it.
    #[error("{len} bytes at {start:#x} lie outside their registration")]
    OutsideRegistration {
        /// The buffer's address.
        start: usize,
        /// Its length.
        len: usize,
    },
    /// A registration was used on another engine's connection.
    #[error("the registration was made for another context or device")]
    ForeignRegistration,
    /// A one-sided operation reaches past the end of the peer's buffer.
    #[error("{len} bytes at offset {offset} lie outside a remote buffer of {size}")]
    OutsideRemoteBuffer {
        /// Where in the buffer the operation starts.
        offset: u64,
        /// Its length.
        len: usize,
        /// The buffer's.
        size: u64,
    },
    /// A remote buffer was changed, or used on another connection than the one that exported it.
    #[error("the remote buffer was not exported on this connection")]
    ForeignRemoteBuffer,
    /// A transfer names a region that has been dropped, here or at the peer.
    #[error("the region has been withdrawn")]
    RegionWithdrawn,
    /// A transfer was [cancelled](crate::rdma::Queue::cancel).
    #[error("the transfer was cancelled")]
    Cancelled,
    /// A transfer names a region of another engine than its link leads to.
    #[error("the remote region is not this peer's")]
    ForeignRegion,
    /// A link was used with another engine's queue.
    #[error("the link was made on another context or device")]
    ForeignLink,
    /// A segment or a signal reaches past the end of its region.
    #[error("{len} bytes at offset {offset} lie outside a region of {size}")]
    OutsideRegion {
        /// Where in the region it starts.
        offset: u64,
        /// Its length.
        len: usize,
        /// The region's.
        size: u64,
    },
    /// A signal's counter cannot be added to.
    #[error("there can be no counter there: {0}")]
    BadCounter(&'static str),
    /// The engine has all the regions that it can.
    #[error("the engine is at its limit of {0} regions")]
    TooManyRegions(usize),
    /// A send is longer than the device can carry.
    #[error("a message of {len} bytes is over the limit of {limit}")]
    MessageTooLong {
        /// The send's length.
        len: usize,
        /// The most that the device carries.
        limit: usize,
    },
    /// Under SENDRECV, a send did not fit its receive.
    #[error(
        "the message is too long for its receive: do all ranks pass the same counts and types?"
    )]
    ReceiveTooShort,
    /// A receive has no buffers, or too many.
    #[error("a receive takes 1 to {MAX_GROUP} buffers, not {0}")]
    BadGroup(usize),
    /// A call was made under [`Protocol::SendRecv`](crate::rdma::Protocol::SendRecv) that it does not have.
    #[error("{0} needs the RDMA protocol, and SENDRECV is in use")]
    NeedsRdma(&'static str),
    /// More flushes are in flight than there can be receives.
    #[error("more than {MAX_RECEIVES} flushes in flight on one connection")]
    TooManyFlushes,
    /// A request was tested that is not in flight, perhaps because it was reported done.
    #[error("the request is not in flight")]
    UnknownRequest,
}

impl Error {
    /// For `map_err`: names the rail that an error came from.
    pub(crate) fn on_rail(rail: usize) -> impl Fn(RailError) -> Self {
        move |cause| rarely(Self::Rail { rail, cause })
    }
}

/// Shows the rail that failed, if one is known, and its last error, if it was not just silent.
pub(crate) struct PathError<'a>(pub(crate) Option<u8>, pub(crate) &'a Option<RailError>);

impl fmt::Display for PathError<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(rail) = self.0 {
            write!(f, "rail {rail}: ")?;
        }
        match self.1 {
            Some(cause) => cause.fmt(f),
            None => f.write_str("nothing answers"),
        }
    }
}

/// Why bytes are not a [`Handle`](crate::rdma::Handle), a [`RemoteBuffer`](crate::rdma::RemoteBuffer)
/// or a [`RemoteRegion`](crate::rdma::RemoteRegion).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HandleError {
    /// They were made by something else.
    #[error("the connection handle is not multirail's: do all ranks load the same plugin?")]
    Foreign,
    /// They were made by a multirail that speaks another version of the protocol.
    #[error("the peer speaks version {0} of multirail's protocol, and we speak version {VERSION}")]
    Version(u16),
    /// They were changed on the way.
    #[error("the connection handle is garbled")]
    Garbled,
}
