//! Sequence numbers, and what a message buffer answers.

/// A sequence number, which wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Seq(pub u16);

impl Seq {
    /// The number after this one.
    #[must_use]
    pub const fn next(self) -> Self {
        self.plus(1)
    }

    /// The number `steps` after this one.
    #[must_use]
    pub const fn plus(self, steps: u16) -> Self {
        Self(self.0.wrapping_add(steps))
    }

    /// How many steps forward lead from `earlier` to this number.
    pub const fn since(self, earlier: Self) -> u16 {
        self.0.wrapping_sub(earlier.0)
    }

    pub(super) const fn at(position: u64) -> Self {
        Self(position as u16)
    }
}

/// How far a sequence number has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It is in the window, and neither its message nor its request has come.
    NotStarted,
    /// Its message, its request or both have come, and it has not been completed.
    InProgress,
    /// It was completed, or lies at most one window behind the tail.
    Completed,
    /// It lies a window or more ahead of the tail, or more than a window behind.
    OutOfWindow,
}

/// Why a [`MsgBuff`](super::MsgBuff) refused an operation on a sequence number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Reason {
    /// The number already has its message, or its request. A claim counts as a request.
    #[error("the sequence number is a repeat")]
    Repeat,
    /// See [`Status::Completed`].
    #[error("the sequence number is already completed")]
    Completed,
    /// See [`Status::OutOfWindow`].
    #[error("the sequence number is out of the window")]
    OutOfWindow,
    /// The number cannot be completed before its message has been met or claimed.
    #[error("the sequence number's message has not met its request")]
    NotMet,
}

/// A value that a [`MsgBuff`](super::MsgBuff) did not accept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Refused<T> {
    /// The value, given back.
    pub value: T,
    /// Why it was refused.
    pub reason: Reason,
}

/// What was waiting for its other half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parked<M, R> {
    /// A message that nothing claimed.
    Message(M),
    /// A request whose message never came.
    Request(R),
}
