//! Why something failed.

use std::time::Duration;
use std::{fmt, io};

pub use multirail_core::rdma::Error as TransferError;

use crate::discovery::DiscoveryError;
use crate::gpu::CudaError;
use crate::{headroom, system};

/// Why something failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The host has no usable device.
    #[error(transparent)]
    Discovery(#[from] DiscoveryError),
    /// The upkeep thread could not be started.
    #[error("cannot start the upkeep thread: {0}")]
    Thread(io::Error),
    /// A connection or a transfer failed, or a call was wrong.
    #[error(transparent)]
    Transfer(#[from] TransferError),
    /// A NIC refused memory. None of it stays registered on any rail, so it may be tried again.
    #[error("cannot register {len} bytes: {cause}; {}", advice(*locked_bytes_max))]
    Register {
        /// The size of the memory.
        len: usize,
        /// What failed.
        cause: TransferError,
        /// This process's `RLIMIT_MEMLOCK`, unless it has none.
        locked_bytes_max: Option<u64>,
    },
    /// A range to register is not memory that the device can use.
    #[error("cannot register {len} bytes at {start:#x}: {cause}")]
    Memory {
        /// Its address.
        start: usize,
        /// Its length.
        len: usize,
        /// What is wrong with it.
        cause: &'static str,
    },
    /// The CUDA driver failed.
    #[error(transparent)]
    Driver(#[from] CudaError),
    /// Bytes are not the address of an agent that can be added, for this reason.
    #[error("cannot use the peer's address: {0}")]
    Address(&'static str),
    /// Bytes are not the descriptor of one of that peer's regions, for this reason.
    #[error("cannot read the region's descriptor: {0}")]
    Descriptor(&'static str),
    /// An argument is wrong, in the way that this says.
    #[error("{0}")]
    Argument(String),
    /// A range, a page or a counter reaches past the end of its region.
    #[error("{len} bytes at offset {offset} lie outside the {side} region, which has {size}")]
    OutOfBounds {
        /// Whose region it is.
        side: Side,
        /// Where in the region the bytes start.
        offset: usize,
        /// How many they are.
        len: usize,
        /// How many the region has.
        size: usize,
    },
    /// A request names a region that has been withdrawn.
    #[error("the {0} region has been withdrawn")]
    Withdrawn(Side),
    /// A peer has died or closed, or no rail reaches it.
    #[error("agent {name:?}: {cause}")]
    PeerLost {
        /// The name of its agent.
        name: String,
        /// How that showed.
        cause: TransferError,
    },
    /// A transfer was cancelled when its timeout had passed.
    #[error("the transfer did not end within its timeout of {0:?}")]
    TimedOut(Duration),
    /// A device number is out of range.
    #[error("there is no device {device}: this host has {count}")]
    NoSuchDevice {
        /// The number that was asked for.
        device: usize,
        /// How many devices there are.
        count: usize,
    },
    /// CUDA knows no GPU with this ordinal, or has no driver here.
    #[error("CUDA has no GPU {0}")]
    NoSuchGpu(u32),
    /// A device's NICs or endpoints could not be opened.
    #[error("cannot open device {name}: {}", with_advice(cause))]
    Open {
        /// The device's name.
        name: String,
        /// What failed.
        cause: TransferError,
    },
}

/// One end of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Ours.
    Local,
    /// The peer's.
    Remote,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Local => "local",
            Self::Remote => "remote",
        })
    }
}

impl Error {
    /// Explains why [`Engine::register`](crate::raw::Engine::register) failed on `len` bytes. No limit
    /// explains a bad address.
    #[doc(hidden)]
    pub fn registering(len: usize, cause: TransferError) -> Self {
        match cause {
            TransferError::Rail { cause: it, .. }
                if [libc::EFAULT, libc::EINVAL].contains(&it.code) =>
            {
                cause.into()
            }
            TransferError::Rail { .. } => Self::Register {
                len,
                cause,
                locked_bytes_max: system::locked_bytes_max(),
            },
            _ => cause.into(),
        }
    }
}

fn with_advice(cause: &TransferError) -> String {
    match cause {
        TransferError::OutOfMemory => format!("{cause}: {}", headroom::ADVICE),
        _ => cause.to_string(),
    }
}

fn advice(locked_bytes_max: Option<u64>) -> String {
    const LIMIT: &str = "the locked-memory limit (RLIMIT_MEMLOCK)";
    match locked_bytes_max {
        Some(bytes) => format!(
            "{LIMIT} is {bytes} bytes, against which each rail counts: raise it with `ulimit -l unlimited`, \
             Docker's `--ulimit memlock=-1` or systemd's `LimitMEMLOCK=infinity`"
        ),
        None => format!("{LIMIT} is unlimited, so it is not the cause"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nobody_is_told_to_raise_a_limit_that_they_do_not_have() {
        assert!(advice(Some(65536)).contains("is 65536 bytes"));
        assert!(advice(None).contains("is unlimited") && !advice(None).contains("ulimit -l"));
    }
}
