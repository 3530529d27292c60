//! Why something failed.

use std::io;

use crate::TransferError;
use crate::discovery::DiscoveryError;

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
    /// A connection, a registration or a transfer failed.
    #[error(transparent)]
    Transfer(#[from] TransferError),
    /// A device number is out of range.
    #[error("there is no device {device}: this host has {count}")]
    NoSuchDevice {
        /// The number that was asked for.
        device: usize,
        /// How many devices there are.
        count: usize,
    },
    /// A device's NICs or endpoints could not be opened.
    #[error("cannot open device {name}: {cause}")]
    Open {
        /// The device's name.
        name: String,
        /// What failed.
        cause: TransferError,
    },
}
