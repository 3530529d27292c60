//! Why one of NCCL's calls failed, and which result code that deserves.

use std::any::Any;
use std::io;
use std::panic::{self, AssertUnwindSafe};

use multirail_core::rdma::HostName;
use multirail_telemetry::tag::Kind;

use crate::config::BadValue;
use crate::discovery::DiscoveryError;
use crate::error::{Error, TransferError};
use crate::gpu::CudaError;
use crate::identity;
use crate::raw::Peer;
use crate::tuning::{NoAwsTuner, TableError};

/// The outcome of one of NCCL's calls.
pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

/// Why a call failed. It is boxed, so that a call that succeeds has no large result to move.
#[derive(Debug)]
pub struct Failure(pub(super) Box<Cause>);

/// NCCL's result codes for failures, each under its name in `nccl.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// A call to CUDA failed.
    UnhandledCudaError,
    /// Something failed on this host.
    SystemError,
    /// The plugin has a bug.
    InternalError,
    /// The call's arguments are wrong.
    InvalidArgument,
    /// The job is set up wrongly, or the calls do not fit together.
    InvalidUsage,
    /// The peer, or the network between, failed.
    RemoteError,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("{0}")]
    Argument(String),
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Setting(#[from] BadValue),
    #[error(transparent)]
    Table(#[from] TableError),
    #[error("AWS's tuner has served this process, but now {0}")]
    AwsTuner(#[from] NoAwsTuner),
    #[error(transparent)]
    Cuda(#[from] CudaError),
    #[error(transparent)]
    Runtime(#[from] Error),
    #[error(transparent)]
    Transfer(#[from] TransferError),
    #[error("{}", with_peer(.0, .1))]
    Connection(TransferError, Peer),
    /// Something that concerns one rank of a group, on the host given if that is known.
    #[error("rank {0}{host}: {2}", host = .1.map_or(String::new(), |it| format!(" on {it}")))]
    Rank(u32, Option<HostName>, TransferError),
    #[error("rank {0} could not register its part of the window, and its log says why")]
    NotRegistered(u32),
    #[error("GDRCopy cannot map the GPU's memory: {0}")]
    Map(io::Error),
    /// The failure of a data call of one-sided operations.
    #[error("{}", .0.0)]
    Proxy(Failure),
    /// One-sided operations are not on offer. NCCL goes on without them.
    #[error("one-sided operations are off")]
    Declined,
    #[error("a bug in multirail: {0}")]
    Panic(String),
    /// A failure that an earlier call has logged.
    #[error("nccl{0:?}")]
    Logged(Code),
}

impl<C: Into<Cause>> From<C> for Failure {
    #[cold]
    fn from(cause: C) -> Self {
        Self(Box::new(cause.into()))
    }
}

impl Failure {
    /// An argument is wrong, in the way that `text` says.
    #[cold]
    pub fn argument(text: impl Into<String>) -> Self {
        Cause::Argument(text.into()).into()
    }

    /// The pointer called `name` is null.
    #[cold]
    pub fn null(name: &str) -> Self {
        Self::argument(format!("{name} is NULL"))
    }

    /// The number called `name` has a `value` that it never may.
    #[cold]
    pub fn out_of_range(name: &str, value: i32) -> Self {
        Self::argument(format!("{name} is {value}, which is out of range"))
    }

    /// The argument called `name` is not an object of the kind that the call takes.
    #[cold]
    pub fn foreign(name: &str) -> Self {
        Self::argument(format!(
            "{name} is not one that multirail gave out for this purpose"
        ))
    }

    /// The failure of a connection with `peer`. An error that all connections with that peer meet is
    /// logged only for the first of them.
    pub(super) fn of_connection(error: TransferError, peer: Option<&Peer>) -> Self {
        use TransferError::*;
        let Some(peer) = peer else {
            return error.into();
        };
        match error {
            Lost { .. } | Unreachable { .. } | Refused | PeerClosed | PeerAborted
                if !peer.claim_failure() =>
            {
                Cause::Logged(transfer_code(&error)).into()
            }
            _ => Cause::Connection(error, peer.clone()).into(),
        }
    }

    /// A failure that concerns `rank` of a group, which `peer` leads to.
    #[cold]
    pub(super) fn of_rank(rank: u32, peer: Option<&Peer>, error: TransferError) -> Self {
        Cause::Rank(rank, peer.map(Peer::host), error).into()
    }

    #[cold]
    fn of_panic(payload: &(dyn Any + Send)) -> Self {
        let text = payload
            .downcast_ref::<&str>()
            .copied()
            .or(payload.downcast_ref::<String>().map(String::as_str));
        Cause::Panic(text.unwrap_or("it panicked").to_owned()).into()
    }

    pub(super) fn code(&self) -> Code {
        match &*self.0 {
            Cause::Argument(_) | Cause::Runtime(Error::NoSuchDevice { .. }) => {
                Code::InvalidArgument
            }
            Cause::Usage(_)
            | Cause::Declined
            | Cause::Setting(_)
            | Cause::Table(_)
            | Cause::Runtime(Error::Discovery(DiscoveryError::Interfaces(_))) => Code::InvalidUsage,
            Cause::Transfer(error)
            | Cause::Connection(error, _)
            | Cause::Rank(.., error)
            | Cause::Runtime(Error::Transfer(error)) => transfer_code(error),
            Cause::Runtime(_) | Cause::Map(_) | Cause::AwsTuner(_) => Code::SystemError,
            Cause::NotRegistered(_) => Code::RemoteError,
            Cause::Proxy(failure) => failure.code(),
            Cause::Cuda(_) => Code::UnhandledCudaError,
            Cause::Panic(_) => Code::InternalError,
            Cause::Logged(code) => *code,
        }
    }
}

/// Runs `work`, and turns a panic into a failure.
#[inline(always)]
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|payload| Err(Failure::of_panic(&*payload)))
}

fn with_peer(error: &TransferError, peer: &Peer) -> String {
    let (TransferError::Lost { rail, .. } | TransferError::Unreachable { rail, .. }) = error else {
        return format!("{error} (the peer is {peer})");
    };
    let mut tag = identity::tag_about(Kind::Lost, peer.host(), peer.process());
    tag.rail = rail.map(usize::from);
    match peer.rank() {
        // These errors name the host themselves.
        None => format!("{error} {tag}"),
        Some(_) => format!("{error} (the peer is {peer}) {tag}"),
    }
}

fn transfer_code(error: &TransferError) -> Code {
    use TransferError::*;
    const PEER_LOST: &[i32] = &[
        // tcp cancels a transmit whose socket the peer closed. Our own close gives another error.
        libc::ECANCELED,
        libc::ECONNABORTED,
        libc::ECONNREFUSED,
        libc::ECONNRESET,
        libc::EHOSTDOWN,
        libc::EHOSTUNREACH,
        libc::ENETUNREACH,
        libc::ENOTCONN,
        libc::EPIPE,
        libc::ETIMEDOUT,
    ];
    match error {
        Rail { cause, .. } if PEER_LOST.contains(&cause.code) => Code::RemoteError,
        Unreachable { .. }
        | Lost { .. }
        | Refused
        | PeerClosed
        | PeerAborted
        | PeerWriteFailed(_)
        | RegionWithdrawn
        | Protocol(_) => Code::RemoteError,
        Handle(_)
        | BadRange { .. }
        | OutsideRegistration { .. }
        | ForeignRegistration
        | ForeignRegion
        | OutsideRegion { .. }
        | BadCounter(_)
        | MessageTooLong { .. }
        | BadGroup(_)
        | NeedsRdma(_)
        | UnknownRequest => Code::InvalidArgument,
        Aborted | TooManyFlushes | ReceiveTooShort | Mismatch { .. } => Code::InvalidUsage,
        _ => Code::SystemError,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_keeps_its_text() {
        let failure = catch_panic::<()>(|| panic!("slot {} is empty", std::hint::black_box(3)));
        let text = failure.unwrap_err().0.to_string();
        assert_eq!(text, "a bug in multirail: slot 3 is empty");
    }
}
