//! The names of connections, requests and receive buffers.

use super::limits::MAX_RECEIVES;

/// Names one end of a connection. The low bits are its index in the engine's table. The rest are a
/// serial number, so that traffic for a closed connection never reaches the next at that index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConnectionId(pub(crate) u64);

impl ConnectionId {
    pub(crate) fn new(index: u16, serial: u64) -> Self {
        Self(serial << u16::BITS | u64::from(index))
    }

    pub(crate) fn index(self) -> u16 {
        self.0 as u16
    }

    pub(crate) fn serial(self) -> u64 {
        self.0 >> u16::BITS
    }
}

/// Names a request of one connection from its posting until it is reported done. Like a file
/// descriptor, it may then be given to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RequestId(pub u8);

impl RequestId {
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

/// Names a buffer among one connection's open receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct BufferId {
    /// The receive's number, modulo [`MAX_RECEIVES`].
    pub(crate) receive: u8,
    /// The buffer's position in that receive's group.
    pub(crate) index: u8,
}

impl BufferId {
    pub(crate) fn new(receive: u64, index: usize) -> Self {
        Self {
            receive: (receive % MAX_RECEIVES as u64) as u8,
            index: index as u8,
        }
    }
}

/// Names a step of a one-sided transfer, in its engine's table. Bytes, so that an `Op` is not padded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StepId([u8; 4]);

impl StepId {
    pub(crate) fn new(index: u32) -> Self {
        Self(index.to_ne_bytes())
    }

    pub(crate) fn index(self) -> u32 {
        u32::from_ne_bytes(self.0)
    }
}
