//! A lock-free window of sequence numbers, in which each message meets its request.
//!
//! Each number is widened to a *position* that never wraps. A slot serves one position at a time,
//! and completing it turns the slot over to the position one window later. The slots are thus the
//! whole truth: the tail is the first position whose slot has not been turned over, and finding it
//! is left to whoever asks, which keeps it off the per-message path.
//!
//! A [`MsgBuff`] can be shared between threads. An owner who does not share it, such as a connection
//! under its engine's lock, uses its [`Exclusive`] form, which runs the same state machine with plain
//! loads and stores.
//!
//! # Evidence
//!
//! The models are in `loom-tests/tests/msgbuff.rs`.
//!
//! - Exactly one caller gets each message, whole: models `publish_races_claim`,
//!   `publish_races_wait_and_exactly_one_gets_the_pair` and `a_claim_and_a_request_do_not_both_get_the_message`.
//! - A repeat is given back, and disturbs nothing: models `one_of_two_publishers_is_a_repeat`,
//!   `a_late_repeat_never_lands_on_the_next_lap` and `one_of_two_completions_is_refused`.
//! - A request is either withdrawn or met, and its message is never lost: models
//!   `a_request_is_withdrawn_or_met`, `one_of_two_withdrawals_gets_the_request` and
//!   `a_request_is_withdrawn_and_replaced_while_its_message_comes`.
//! - A slot is emptied before its next use: model `a_slot_is_reused_across_the_wrap_by_three_threads`.
//! - The tail passes only completed numbers, and shows their work: models
//!   `the_tail_passes_only_finished_work` and `a_tail_that_another_thread_found_is_as_good`.
//! - Both forms give the sequential answers, in any mix: test `agrees_with_a_queue_of_stages`.
//! - Each parked value is drained or dropped once: test `drops_each_value_once`.
//!
//! A repeat that is a whole wrap late (65,536 numbers) looks new, so the caller must bound how late
//! one can be. Memory safety does not depend on that, since slots count positions in 59 bits.

use alloc::vec::Vec;

use self::slot::{MET, Machine, Slot, VACANT};
pub use self::types::{Parked, Reason, Refused, Seq, Status};
use crate::sync::{AtomicU64, Ordering};

mod slot;
#[cfg(test)]
mod tests;
mod types;

/// The widest window. The numbers in it, those just behind it and the rest must stay distinct.
pub const WINDOW_MAX: usize = 1 << 14;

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
#[derive(derive_more::Debug)]
#[debug("MsgBuff({} from {:?})", self.window(), self.tail())]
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
    pub fn publish(&self, seq: Seq, message: M) -> Result<Option<(M, R)>, Refused<M>> {
        let position = self.locate(seq, self.slot(seq).position());
        self.slot(seq).shared().publish(position, message)
    }

    /// Brings the request for `seq`. Returns the pair if its message was waiting, and otherwise
    /// parks the request. Lock-free.
    ///
    /// # Errors
    ///
    /// Gives the request back if `seq` is a repeat, completed or out of the window.
    pub fn wait(&self, seq: Seq, request: R) -> Result<Option<(M, R)>, Refused<R>> {
        let position = self.locate(seq, self.slot(seq).position());
        self.slot(seq).shared().wait(position, request)
    }

    /// Takes the message for `seq` if it is parked, and otherwise costs one load. Wait-free.
    pub fn claim(&self, seq: Seq) -> Option<M> {
        self.slot(seq).shared().claim(seq)
    }

    /// Takes back the request for `seq` if it is parked. Wait-free.
    ///
    /// `None` means that no request is parked, or that its message has come: then the caller of
    /// [`publish`](Self::publish) gets the pair.
    ///
    /// Once this has returned the request, the number is as if it had never had one. Its message is
    /// parked when it comes, for another request or a claim, and the tail still waits for the number.
    ///
    /// ```
    /// use multirail_core::msgbuff::{MsgBuff, Seq};
    ///
    /// let window = MsgBuff::new(4, Seq(0));
    /// assert_eq!(window.wait(Seq(0), 'a'), Ok(None));
    /// assert_eq!(window.withdraw(Seq(0)), Some('a'));
    /// assert_eq!(window.publish(Seq(0), "late"), Ok(None));
    /// assert_eq!(window.wait(Seq(0), 'b'), Ok(Some(("late", 'b'))));
    /// ```
    pub fn withdraw(&self, seq: Seq) -> Option<R> {
        self.slot(seq).shared().withdraw(seq)
    }

    /// Finishes `seq`, in any order, after its message was met or claimed. Wait-free if it succeeds.
    ///
    /// # Errors
    ///
    /// If `seq` is not met, already completed or out of the window.
    pub fn complete(&self, seq: Seq) -> Result<(), Reason> {
        let slot = self.slot(seq).shared();
        match slot.turn_over(MET, seq, self.window() as u64) {
            true => Ok(()),
            false => Err(self.why_incomplete(seq)),
        }
    }

    /// The operations on `seq` without atomic read-modify-writes, for an owner who does not share it.
    pub fn exclusive(&mut self, seq: Seq) -> Exclusive<'_, M, R> {
        #[expect(unsafe_code)]
        // SAFETY: the buffer stays borrowed exclusively, and the result changes no other slot.
        let slot = unsafe { self.slot(seq).exclusive() };
        Exclusive {
            buff: self,
            slot,
            seq,
        }
    }

    /// The oldest number that is not completed. Lock-free.
    ///
    /// Whatever was done before completing the numbers behind it happens before this returns.
    pub fn tail(&self) -> Seq {
        Seq::at(self.find_tail())
    }

    /// How far `seq` has got. Lock-free.
    pub fn status(&self, seq: Seq) -> Status {
        match self.locate_from_tail(seq) {
            Ok(position) => self.slot(seq).status(position),
            Err(Reason::Completed) => Status::Completed,
            Err(_) => Status::OutOfWindow,
        }
    }

    /// How many numbers, from the tail on, can be in use at once.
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

    #[cold]
    fn why_incomplete(&self, seq: Seq) -> Reason {
        match self.status(seq) {
            Status::NotStarted | Status::InProgress => Reason::NotMet,
            Status::Completed => Reason::Completed,
            Status::OutOfWindow => Reason::OutOfWindow,
        }
    }

    fn index(&self, seq: Seq) -> usize {
        usize::from(seq.0) & (self.window() - 1)
    }

    fn slot(&self, seq: Seq) -> &Slot<M, R> {
        &self.slots[self.index(seq)]
    }

    /// The position of `seq`, if it is in the window, given the `position` that its slot serves. Looks
    /// for the tail about once a window.
    fn locate(&self, seq: Seq, position: u64) -> Result<u64, Reason> {
        let window_end = self.tail_reached.load(Ordering::Relaxed) + self.window() as u64;
        if Seq::at(position) == seq && position < window_end {
            return Ok(position);
        }
        self.locate_from_tail(seq)
    }

    #[cold]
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

/// One sequence number of a [`MsgBuff`] that no other thread can reach.
///
/// ```
/// use multirail_core::msgbuff::{MsgBuff, Seq};
///
/// let mut window = MsgBuff::<_, ()>::new(4, Seq(0));
/// let mut first = window.exclusive(Seq(0));
/// assert_eq!(first.publish("hello"), Ok(None));
/// assert_eq!(first.peek(), Some(&"hello"));
/// assert_eq!(first.claim(), Some("hello"));
/// assert_eq!(first.complete(), Ok(()));
/// ```
#[derive(derive_more::Debug)]
#[debug("Exclusive({seq:?})")]
pub struct Exclusive<'a, M, R> {
    buff: &'a MsgBuff<M, R>,
    slot: Machine<'a, M, R, false>,
    seq: Seq,
}

impl<M, R> Exclusive<'_, M, R> {
    /// Gives the slot's own position, which lets the compiler fold the transitions that follow.
    fn locate(&self) -> Result<u64, Reason> {
        let position = self.slot.position();
        match self.buff.locate(self.seq, position)? == position {
            true => Ok(position),
            false => Err(Reason::Completed),
        }
    }

    /// As [`MsgBuff::publish`].
    pub fn publish(&mut self, message: M) -> Result<Option<(M, R)>, Refused<M>> {
        self.slot.publish(self.locate(), message)
    }

    /// As [`MsgBuff::wait`].
    pub fn wait(&mut self, request: R) -> Result<Option<(M, R)>, Refused<R>> {
        self.slot.wait(self.locate(), request)
    }

    /// The message, if it is parked. It stays there.
    pub fn peek(&mut self) -> Option<&M> {
        self.slot.peek(self.seq)
    }

    /// As [`MsgBuff::claim`].
    pub fn claim(&mut self) -> Option<M> {
        self.slot.claim(self.seq)
    }

    /// As [`MsgBuff::withdraw`].
    pub fn withdraw(&mut self) -> Option<R> {
        self.slot.withdraw(self.seq)
    }

    /// As [`MsgBuff::complete`].
    pub fn complete(&mut self) -> Result<(), Reason> {
        match self.turn_over(MET) {
            true => Ok(()),
            false => Err(self.buff.why_incomplete(self.seq)),
        }
    }

    /// Completes a number whose message came by another way, such as inside an earlier one. Returns
    /// false, and does nothing, unless the number is [not started](Status::NotStarted).
    pub fn skip(&mut self) -> bool {
        self.locate().is_ok() && self.turn_over(VACANT)
    }

    /// Also moves the tail, so that an owner who completes in order never searches for it.
    fn turn_over(&self, flags: u64) -> bool {
        let Self { buff, slot, seq } = self;
        let position = slot.position();
        let is_turned = slot.turn_over(flags, *seq, buff.window() as u64);
        if is_turned && buff.tail_reached.load(Ordering::Relaxed) == position {
            buff.tail_reached.store(position + 1, Ordering::Relaxed);
        }
        is_turned
    }
}
