//! What a test's script sees of each transmit, and what it may decide.

use core::time::Duration;

use super::faults::Loss;
use crate::rail::Address;

/// What an operation does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Sends a message.
    Send,
    /// Writes, with or without immediate data.
    Write,
    /// Reads.
    Read,
    /// Sends a tagged message.
    TaggedSend,
}

/// A transmit that a rail is about to accept, as a [script](super::Network::script) sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Posting<'a> {
    /// What it does.
    pub kind: Kind,
    /// The index of the NICs that it travels between.
    pub nic: usize,
    /// The endpoint that it goes to.
    pub to: Address,
    /// The address that it writes or reads, the tag of a tagged send, or else 0.
    pub remote_address: u64,
    /// Its length in bytes.
    pub len: usize,
    /// The message of a send.
    pub message: &'a [u8],
}

/// What a script decides for an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// It proceeds as usual.
    Deliver,
    /// It starts after this long.
    Delay(Duration),
    /// It waits for [`Network::release`](super::Network::release).
    Hold,
    /// It fails, and nothing of it arrives.
    Fail,
    /// It fails, and its bytes are lost in this way. Late bytes land after a millisecond.
    Lose(Loss),
    /// Its post returns an error.
    Reject,
}
