//! A transmit in flight, and the events that it goes through.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::ops::Range;
use core::{ptr, slice};

use crate::rail::{RailError, Remote, Token};

/// Registered bytes on the poster's side.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) key: u64,
}

impl Buffer {
    /// # Safety
    ///
    /// The bytes stay mapped and unchanged for as long as the slice is used.
    pub(super) unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.len) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Send,
    /// A send that succeeds even on a dead path, as on a socket.
    UnconfirmedSend,
    TaggedSend(u64),
    /// A write to this target, with any immediate.
    Write(Remote, Option<u32>),
    Read(Remote),
}

#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub(super) action: Action,
    /// The rail that it was posted on.
    pub(super) rail: usize,
    /// The endpoint that it goes to.
    pub(super) to: usize,
    pub(super) local: Buffer,
    pub(super) token: Token,
    /// Whether the script has decided that it takes effect and yet fails.
    pub(super) loses_reply: bool,
}

pub(super) enum Event {
    /// An operation that the script delayed or held starts.
    Launch(Operation),
    /// The last of these ranges of its bytes moves. The operation has arrived when none is left.
    Move(Operation, Vec<Range<usize>>),
    /// The outcome reaches the poster.
    End(Operation, Result<(), RailError>),
    /// The poster's own NIC fails the operation, so no dead path can delay this.
    TimeOut(Operation),
    /// A copy of the bytes of an operation that has already ended reaches its target.
    Late(Operation, Vec<u8>),
    /// A message that a test made up reaches this endpoint.
    Injected(usize, Vec<u8>),
}

impl Event {
    /// The operation that this event advances, unless that has already ended.
    pub(super) fn operation(&self) -> Option<Operation> {
        match *self {
            Self::Launch(it) | Self::Move(it, _) | Self::End(it, _) | Self::TimeOut(it) => Some(it),
            Self::Late(..) | Self::Injected(..) => None,
        }
    }
}
