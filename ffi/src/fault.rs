//! How a call fails: one line in NCCL's log, and one of its result codes.

use std::any::Any;
use std::ffi::c_int;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, process};

use multirail::config::{BadValue, Config};
use multirail::discovery::DiscoveryError;
use multirail::gpu::CudaError;
use multirail::raw::Peer;
use multirail::{Error, TransferError};
use multirail_nccl_abi::ResultCode;

use crate::protocols::Disagreement;
use crate::{logger, name};

const ABORT_SETTING: &str = "OFI_NCCL_ABORT_ON_ERROR";

static ABORTS: AtomicBool = AtomicBool::new(false);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("{0} is NULL")]
    Null(&'static str),
    #[error("{0} is not one that multirail gave out for this purpose")]
    Foreign(&'static str),
    #[error("the listener has been closed, or has ended with its context or thread")]
    ListenerClosed,
    #[error("{0} is {1}, which is out of range")]
    Range(&'static str, i64),
    #[error("memory of type {0} cannot be registered: it must be host (1) or CUDA (2) memory")]
    MemoryKind(c_int),
    #[error(
        "CUDA memory cannot be registered, as GPUDirect RDMA is off: NCCL_DEBUG=INFO shows why"
    )]
    NoGpuDirect,
    #[error("{0:#x} was given as CUDA memory, and is in no GPU's")]
    NotOnGpu(usize),
    #[error(transparent)]
    Cuda(#[from] CudaError),
    #[error("the plugin has not been initialised")]
    NotInitialised,
    #[error(transparent)]
    Setting(#[from] BadValue),
    #[error(transparent)]
    Runtime(#[from] Error),
    #[error(transparent)]
    Transfer(#[from] TransferError),
    #[error("{}", with_peer(.0, .1))]
    Connection(TransferError, Peer),
    #[error("{0}")]
    Disagreement(Disagreement),
    #[error("a bug in multirail: {0}")]
    Panic(String),
    /// It has been logged before.
    #[error("{0}")]
    Known(ResultCode),
}

/// Boxed, so that a call that succeeds has no large result to move.
#[derive(Debug)]
pub(crate) struct Fault(pub(crate) Box<Cause>);

impl<C: Into<Cause>> From<C> for Fault {
    #[cold]
    fn from(cause: C) -> Self {
        Self(Box::new(cause.into()))
    }
}

pub(crate) type Result<T = ()> = std::result::Result<T, Fault>;

impl Cause {
    pub(crate) fn code(&self) -> ResultCode {
        match self {
            Self::Null(_)
            | Self::Foreign(_)
            | Self::ListenerClosed
            | Self::Range(..)
            | Self::MemoryKind(_)
            | Self::NoGpuDirect
            | Self::NotOnGpu(_) => ResultCode::INVALID_ARGUMENT,
            Self::Runtime(Error::NoSuchDevice { .. }) => ResultCode::INVALID_ARGUMENT,
            Self::NotInitialised
            | Self::Setting(_)
            | Self::Disagreement(_)
            | Self::Runtime(Error::Discovery(DiscoveryError::Interfaces(_))) => {
                ResultCode::INVALID_USAGE
            }
            Self::Runtime(Error::Transfer(error)) => transfer_code(error),
            Self::Connection(error, _) => transfer_code(error),
            Self::Cuda(_) => ResultCode::UNHANDLED_CUDA_ERROR,
            Self::Runtime(_) => ResultCode::SYSTEM_ERROR,
            Self::Transfer(error) => transfer_code(error),
            Self::Panic(_) => ResultCode::INTERNAL_ERROR,
            Self::Known(code) => *code,
        }
    }

    /// The failure of a connection with `peer`. One that all of them meet is logged for the first.
    pub(crate) fn of_connection(error: TransferError, peer: Option<&Peer>) -> Self {
        use TransferError::*;
        let Some(peer) = peer else {
            return error.into();
        };
        match error {
            Lost { .. } | Unreachable { .. } | Refused | PeerClosed | PeerAborted
                if !peer.claim_failure() =>
            {
                Self::Known(transfer_code(&error))
            }
            _ => Self::Connection(error, peer.clone()),
        }
    }

    fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let text = payload
            .downcast_ref::<&str>()
            .copied()
            .or(payload.downcast_ref::<String>().map(String::as_str));
        Self::Panic(text.unwrap_or("it panicked").to_owned())
    }
}

fn with_peer(error: &TransferError, peer: &Peer) -> String {
    match (error, peer.rank()) {
        // These name the host themselves.
        (TransferError::Lost { .. } | TransferError::Unreachable { .. }, None) => error.to_string(),
        _ => format!("{error} (the peer is {peer})"),
    }
}

fn transfer_code(error: &TransferError) -> ResultCode {
    use TransferError::*;
    const PEER_LOST: &[c_int] = &[
        // What tcp gives a transmit whose socket the peer closed. Our own close has another error.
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
        Rail { cause, .. } if PEER_LOST.contains(&cause.code) => ResultCode::REMOTE_ERROR,
        Unreachable { .. }
        | Lost { .. }
        | Refused
        | PeerClosed
        | PeerAborted
        | PeerWriteFailed(_)
        | Protocol(_) => ResultCode::REMOTE_ERROR,
        Handle(_)
        | BadRange { .. }
        | OutsideRegistration { .. }
        | ForeignRegistration
        | MessageTooLong { .. }
        | BadGroup(_)
        | NeedsRdma(_)
        | UnknownRequest => ResultCode::INVALID_ARGUMENT,
        Aborted | TooManyFlushes | ReceiveTooShort | Mismatch { .. } => ResultCode::INVALID_USAGE,
        _ => ResultCode::SYSTEM_ERROR,
    }
}

/// Runs `work`, and turns a panic into a fault.
#[inline(always)]
pub(crate) fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|payload| Err(Cause::from_panic(&*payload).into()))
}

/// The body of every entry point. No panic gets past it.
#[inline(always)]
pub(crate) fn guard(call: &'static str, work: impl FnOnce() -> Result) -> ResultCode {
    match catch(work) {
        Ok(()) => ResultCode::SUCCESS,
        Err(fault) => report(call, fault),
    }
}

/// Reads that one setting by itself, so that it covers a bad value of any other.
pub(crate) fn read_abort_setting() -> Result {
    let config = Config::parse(|name| env::var_os(name).filter(|_| name == ABORT_SETTING))?;
    ABORTS.store(config.abort_on_error, Ordering::Relaxed);
    Ok(())
}

#[cold]
fn report(call: &str, Fault(fault): Fault) -> ResultCode {
    if ABORTS.load(Ordering::Relaxed) {
        // NCCL's logger is silent unless NCCL_DEBUG is set, and a crash must say why.
        let last_words = format!("{call} failed: {fault}. Aborting, as {ABORT_SETTING} is set");
        log::error!(target: multirail_telemetry::warnings::TARGET, "{last_words}");
        logger::write_to_stderr(&last_words);
        process::abort();
    }
    if !matches!(*fault, Cause::Known(_)) {
        _ = panic::catch_unwind(AssertUnwindSafe(|| warn(call, &fault)));
    }
    fault.code()
}

/// Where aws-ofi-nccl has words that monitors search for, the line has them too.
fn warn(call: &str, fault: &Cause) {
    let topic = (call, fault.code());
    match (call, fault) {
        ("init", _) => {
            let outcome = match name::asked_for() {
                Some(_) => "NCCL will now fail too, as NCCL_NET asks for this plugin",
                None => {
                    "NCCL will now use sockets, which are far slower, unless it finds InfiniBand. \
                     NCCL_NET=Libfabric makes it fail instead"
                }
            };
            let text = format!(
                "init failed: {fault}. {outcome}. \
                 (This is multirail's form of \"aws-ofi-nccl initialization failed\".)"
            );
            multirail_telemetry::warn!(topic: topic, "{text}");
            if !logger::shows_warnings() {
                logger::write_to_stderr(&text);
            }
        }
        ("test", Cause::Connection(..) | Cause::Transfer(_)) => multirail_telemetry::warn!(
            topic: topic,
            "Request from NCCL completed with error: test failed: {fault}"
        ),
        _ => multirail_telemetry::warn!(topic: topic, "{call} failed: {fault}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error_that_keeps_its_text() {
        assert_eq!(guard("test", || panic!("oops")), ResultCode::INTERNAL_ERROR);
        let fault =
            catch::<()>(|| panic!("slot {} is empty", std::hint::black_box(3))).unwrap_err();
        assert_eq!(fault.0.to_string(), "a bug in multirail: slot 3 is empty");
    }
}
