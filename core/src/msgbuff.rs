//! A lock-free window of sequence numbers, in which each message meets its request.
//!
//! Each number is widened to a *position* that never wraps. A slot serves one position at a time,
//! and completing it turns the slot over to the position one window later. The slots are thus the
//! whole truth: the tail is the first position whose slot has not been turned over, and finding it
//! is left to whoever asks, which keeps it off the per-message path.

use alloc::vec::Vec;
use core::fmt;

use self::slot::Slot;
use crate::sync::{AtomicU64, Ordering};

mod slot;
#[cfg(test)]
mod tests;

/// The widest window. The numbers in it, those just behind it and the rest must stay distinct.
pub const WINDOW_MAX: usize = 1 << 14;

/// A sequence number, which wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Seq(pub u16);

impl Seq {
    /// The number after this one.
    #[inline]
    #[must_use]
    pub const fn next(self) -> Self {
        self.plus(1)
    }

    /// The number `steps` after this one.
    #[inline]
    #[must_use]
    pub const fn plus(self, steps: u16) -> Self {
        Self(self.0.wrapping_add(steps))
    }

    /// How many steps forward lead from `earlier` to this number.
    #[inline]
    pub const fn since(self, earlier: Self) -> u16 {
        self.0.wrapping_sub(earlier.0)
    }

    #[inline]
    const fn at(position: u64) -> Self {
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

/// Why a [`MsgBuff`] refused an operation on a sequence number.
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

/// A value that a [`MsgBuff`] did not accept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Refused<T> {
    /// The value, given back.
    pub value: T,
    /// Why it was refused.
    pub reason: Reason,
}

/// Why a [`MsgBuff`] could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NewError {
    /// The window is not a power of two up to [`WINDOW_MAX`].
    #[error("the window is not a power of two up to {WINDOW_MAX}")]
    BadWindow,
    /// The heap is exhausted.
    #[error("out of memory")]
    OutOfMemory,
}

/// What was waiting for its other half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parked<M, R> {
    /// A message that nothing claimed.
    Message(M),
    /// A request whose message never came.
    Request(R),
}

/// Pairs messages `M` with requests `R` by sequence number, whichever comes first.
///
/// Any thread may do anything. Exactly one caller gets each pair, and then completes its number.
///
/// ```
/// use multirail_core::msgbuff::{MsgBuff, Seq, Status};
///
/// let window = MsgBuff::new(4, Seq(0));
/// assert_eq!(window.publish(Seq(1), "early"), Ok(None));
/// assert_eq!(window.wait(Seq(0), 'a'), Ok(None));
/// assert_eq!(window.wait(Seq(1), 'b'), Ok(Some(("early", 'b'))));
/// assert_eq!(window.publish(Seq(0), "late"), Ok(Some(("late", 'a'))));
///
/// window.complete(Seq(1))?;
/// assert_eq!((window.tail(), window.status(Seq(4))), (Seq(0), Status::OutOfWindow));
/// window.complete(Seq(0))?;
/// assert_eq!((window.tail(), window.status(Seq(4))), (Seq(2), Status::NotStarted));
/// # Ok::<(), multirail_core::msgbuff::Reason>(())
/// ```
pub struct MsgBuff<M, R> {
    slots: Vec<Slot<M, R>>,
    /// A position that the tail has reached. Racing stores may move it back, which only makes the
    /// next search for the tail longer.
    tail_reached: AtomicU64,
}

impl<M, R> MsgBuff<M, R> {
    /// An empty window of `window` numbers from `first` on.
    ///
    /// # Panics
    ///
    /// Where [`try_new`](Self::try_new) would fail.
    pub fn new(window: usize, first: Seq) -> Self {
        Self::try_new(window, first).unwrap_or_else(|error| panic!("{error}"))
    }

    /// An empty window of `window` numbers from `first` on.
    ///
    /// # Errors
    ///
    /// See [`NewError`].
    pub fn try_new(window: usize, first: Seq) -> Result<Self, NewError> {
        if !window.is_power_of_two() || window > WINDOW_MAX {
            return Err(NewError::BadWindow);
        }
        let first = u64::from(first.0);
        let mut slots = Vec::new();
        slots
            .try_reserve_exact(window)
            .map_err(|_| NewError::OutOfMemory)?;
        slots.extend((first..).take(window).map(Slot::new));
        slots.rotate_right(first as usize % window);
        Ok(Self {
            slots,
            tail_reached: AtomicU64::new(first),
        })
    }

    /// Brings the message for `seq`. Returns the pair if its request was waiting, and otherwise
    /// parks the message. Lock-free.
    ///
    /// # Errors
    ///
    /// Gives the message back if `seq` is a repeat, completed or out of the window.
    #[inline]
    pub fn publish(&self, seq: Seq, message: M) -> Result<Option<(M, R)>, Refused<M>> {
        self.slot(seq).publish(self.locate(seq), message)
    }

    /// Brings the request for `seq`. Returns the pair if its message was waiting, and otherwise
    /// parks the request. Lock-free.
    ///
    /// # Errors
    ///
    /// Gives the request back if `seq` is a repeat, completed or out of the window.
    #[inline]
    pub fn wait(&self, seq: Seq, request: R) -> Result<Option<(M, R)>, Refused<R>> {
        self.slot(seq).wait(self.locate(seq), request)
    }

    /// Takes the message for `seq` if it is parked, and otherwise costs one load. Wait-free.
    #[inline]
    pub fn claim(&self, seq: Seq) -> Option<M> {
        self.slot(seq).claim(seq)
    }

    /// Finishes `seq`, in any order, after its message was met or claimed. Wait-free if it succeeds.
    ///
    /// # Errors
    ///
    /// If `seq` is not met, already completed or out of the window.
    #[inline]
    pub fn complete(&self, seq: Seq) -> Result<(), Reason> {
        if self.slot(seq).turn_over(seq, self.window() as u64) {
            return Ok(());
        }
        Err(match self.status(seq) {
            Status::NotStarted | Status::InProgress => Reason::NotMet,
            Status::Completed => Reason::Completed,
            Status::OutOfWindow => Reason::OutOfWindow,
        })
    }

    /// The oldest number that is not completed. Lock-free.
    ///
    /// Whatever was done before completing the numbers behind it happens before this returns.
    #[inline]
    pub fn tail(&self) -> Seq {
        Seq::at(self.find_tail())
    }

    /// How far `seq` has got. Lock-free.
    #[inline]
    pub fn status(&self, seq: Seq) -> Status {
        match self.locate_from_tail(seq) {
            Ok(position) => self.slot(seq).status(position),
            Err(Reason::Completed) => Status::Completed,
            Err(_) => Status::OutOfWindow,
        }
    }

    /// How many numbers, from the tail on, can be in use at once.
    #[inline]
    pub fn window(&self) -> usize {
        self.slots.len()
    }

    /// Takes back what is parked, oldest first. Each number it yields is not started again.
    pub fn drain(&mut self) -> impl Iterator<Item = (Seq, Parked<M, R>)> {
        let tail = self.tail();
        (0..self.window() as u16).filter_map(move |offset| {
            let seq = tail.plus(offset);
            let index = self.index(seq);
            Some((seq, self.slots[index].unpark()?))
        })
    }

    /// Claims and completes the tail if its message is there, with no atomic exchange. This and
    /// [`pass_tail`](Self::pass_tail) must be the only ways in which numbers are completed.
    #[inline(always)]
    pub(crate) fn take_tail(&mut self) -> Option<M> {
        let tail = Seq::at(self.tail_reached.load(Ordering::Relaxed));
        self.slot(tail).has_message().then(|| self.pass_tail())?
    }

    /// Completes the tail, for an owner who has its message already. Returns any repeat of that.
    #[inline(always)]
    pub(crate) fn pass_tail(&mut self) -> Option<M> {
        let tail = self.tail_reached.load(Ordering::Relaxed);
        let (index, next) = (self.index(Seq::at(tail)), tail + self.window() as u64);
        self.tail_reached.store(tail + 1, Ordering::Relaxed);
        match self.slots[index].move_on(next)? {
            Parked::Message(message) => Some(message),
            Parked::Request(_) => None,
        }
    }

    #[inline]
    fn index(&self, seq: Seq) -> usize {
        usize::from(seq.0) & (self.window() - 1)
    }

    #[inline]
    fn slot(&self, seq: Seq) -> &Slot<M, R> {
        &self.slots[self.index(seq)]
    }

    /// The position of `seq`, if it is in the window. Looks for the tail about once a window.
    #[inline]
    fn locate(&self, seq: Seq) -> Result<u64, Reason> {
        let position = self.slot(seq).position();
        let window_end = self.tail_reached.load(Ordering::Relaxed) + self.window() as u64;
        if Seq::at(position) == seq && position < window_end {
            return Ok(position);
        }
        self.locate_from_tail(seq)
    }

    fn locate_from_tail(&self, seq: Seq) -> Result<u64, Reason> {
        let tail = self.find_tail();
        let ahead = seq.since(Seq::at(tail));
        if usize::from(ahead) < self.window() {
            Ok(tail + u64::from(ahead))
        } else if usize::from(ahead.wrapping_neg()) <= self.window() {
            Err(Reason::Completed)
        } else {
            Err(Reason::OutOfWindow)
        }
    }

    #[inline]
    fn find_tail(&self) -> u64 {
        // Acquire, from the Release below: we inherit what that search saw of the slots we skip.
        let reached = self.tail_reached.load(Ordering::Acquire);
        let mut tail = reached;
        while self.slot(Seq::at(tail)).position() > tail {
            tail += 1;
        }
        if tail != reached {
            self.tail_reached.store(tail, Ordering::Release);
        }
        tail
    }
}

impl<M, R> fmt::Debug for MsgBuff<M, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MsgBuff")
            .field("window", &self.window())
            .field("tail", &self.tail())
            .finish_non_exhaustive()
    }
}
