//! Where one message and one request meet.
//!
//! A slot's state is its position and five flags. The position only grows, so no state returns
//! while another thread can be looking.
//!
//! # Access rules
//!
//! 1. Whoever sets a side's `arrived` flag owns that side's cell, until it sets `parked`.
//! 2. A cell whose `parked` flag is set holds a value, unless the state is `MEETING`.
//! 3. Whoever makes the state `MEETING` owns both cells. Nobody else changes that state, so it
//!    empties them and moves on to `MET` with a plain store.
//! 4. Each step that gives up a cell is a Release, and each that gains one an Acquire. From one
//!    position to the next, that chain runs through `turn_over`.
//! 5. A `&mut Slot` owns both cells and the state, and so does a machine over an [`Owned`] state.
#![allow(unsafe_code)]

use core::mem::MaybeUninit;

use super::types::{Parked, Reason, Refused, Seq, Status};
use super::word::{Owned, Word};
use crate::sync::{AtomicU64, Ordering, UnsafeCell};

/// The flags of the message, or of the request.
#[derive(Clone, Copy)]
struct Side {
    arrived: u64,
    parked: u64,
}

impl Side {
    const fn waiting(self) -> u64 {
        self.arrived | self.parked
    }
}

const MESSAGE: Side = Side {
    arrived: 1 << 0,
    parked: 1 << 1,
};
const REQUEST: Side = Side {
    arrived: 1 << 2,
    parked: 1 << 3,
};
const VACANT: u64 = 0;
const MEETING: u64 = MESSAGE.waiting() | REQUEST.waiting();
const MET: u64 = MESSAGE.arrived | REQUEST.arrived | 1 << 4;
const FLAG_BITS: u32 = 5;

const fn pack(position: u64, flags: u64) -> u64 {
    position << FLAG_BITS | flags
}

const fn unpack(state: u64) -> (u64, u64) {
    (state >> FLAG_BITS, state & ((1 << FLAG_BITS) - 1))
}

/// Room for one value. The slot's flags say whether it is there.
struct Cell<T>(UnsafeCell<MaybeUninit<T>>);

impl<T> Cell<T> {
    fn empty() -> Self {
        Self(UnsafeCell::new(MaybeUninit::uninit()))
    }

    /// # Safety
    ///
    /// The caller owns the cell.
    #[inline]
    unsafe fn fill(&self, value: T) {
        // SAFETY: the caller's promise.
        self.0
            .with_mut(|cell| unsafe { cell.write(MaybeUninit::new(value)) });
    }

    /// # Safety
    ///
    /// The caller owns the cell, which holds a value and counts as empty from now on.
    #[inline]
    unsafe fn take(&self) -> T {
        // SAFETY: the caller's promise.
        self.0.with(|cell| unsafe { (*cell).assume_init_read() })
    }
}

pub(super) struct Slot<M, R> {
    state: AtomicU64,
    message: Cell<M>,
    request: Cell<R>,
}

// SAFETY: by rules 1 and 3 values pass from thread to thread and are never shared.
unsafe impl<M: Send, R: Send> Sync for Slot<M, R> {}

impl<M, R> Slot<M, R> {
    pub(super) fn new(position: u64) -> Self {
        Self {
            state: AtomicU64::new(pack(position, VACANT)),
            message: Cell::empty(),
            request: Cell::empty(),
        }
    }

    /// The position now served. Acquire, from `turn_over`, for whoever concludes that the one
    /// before is completed.
    #[inline]
    pub(super) fn position(&self) -> u64 {
        unpack(self.state.load(Ordering::Acquire)).0
    }

    #[inline]
    pub(super) fn status(&self, position: u64) -> Status {
        match unpack(self.state.load(Ordering::Relaxed)) {
            (served, _) if served > position => Status::Completed,
            (_, VACANT) => Status::NotStarted,
            _ => Status::InProgress,
        }
    }

    #[inline(always)]
    pub(super) fn shared(&self) -> Machine<'_, &AtomicU64, M, R> {
        self.machine(&self.state)
    }

    /// # Safety
    ///
    /// While the machine lives, nothing else changes the slot.
    #[inline(always)]
    pub(super) unsafe fn exclusive(&self) -> Machine<'_, Owned<'_>, M, R> {
        self.machine(Owned::new(&self.state))
    }

    #[inline(always)]
    fn machine<W>(&self, state: W) -> Machine<'_, W, M, R> {
        let (message, request) = (&self.message, &self.request);
        Machine {
            state,
            message,
            request,
        }
    }

    #[inline]
    pub(super) fn unpark(&mut self) -> Option<Parked<M, R>> {
        let (position, flags) = unpack(self.state.load(Ordering::Relaxed));
        let parked = if flags == MESSAGE.waiting() {
            // SAFETY: rules 2 and 5.
            Parked::Message(unsafe { self.message.take() })
        } else if flags == REQUEST.waiting() {
            // SAFETY: as above.
            Parked::Request(unsafe { self.request.take() })
        } else {
            return None;
        };
        self.state.store(pack(position, VACANT), Ordering::Relaxed);
        Some(parked)
    }
}

/// The transitions of one slot, over a state that is shared or owned.
pub(super) struct Machine<'a, W, M, R> {
    state: W,
    message: &'a Cell<M>,
    request: &'a Cell<R>,
}

impl<W: Word, M, R> Machine<'_, W, M, R> {
    #[inline(always)]
    pub(super) fn publish(
        &self,
        position: Result<u64, Reason>,
        message: M,
    ) -> Result<Option<(M, R)>, Refused<M>> {
        let (own, other) = ((MESSAGE, self.message), (REQUEST, self.request));
        // SAFETY: each side is paired with its own cell.
        unsafe { self.arrive(position, message, own, other) }
    }

    #[inline(always)]
    pub(super) fn wait(
        &self,
        position: Result<u64, Reason>,
        request: R,
    ) -> Result<Option<(M, R)>, Refused<R>> {
        let (own, other) = ((REQUEST, self.request), (MESSAGE, self.message));
        // SAFETY: each side is paired with its own cell.
        let pair = unsafe { self.arrive(position, request, own, other) }?;
        Ok(pair.map(|(request, message)| (message, request)))
    }

    /// # Safety
    ///
    /// The two cells are this slot's, and each comes with its side's flags.
    #[inline(always)]
    unsafe fn arrive<A, B>(
        &self,
        position: Result<u64, Reason>,
        value: A,
        (own, own_cell): (Side, &Cell<A>),
        (other, other_cell): (Side, &Cell<B>),
    ) -> Result<Option<(A, B)>, Refused<A>> {
        let (position, flags) = match position.and_then(|at| self.enter(at, own, other)) {
            Ok(state) => unpack(state),
            Err(reason) => return Err(Refused { value, reason }),
        };
        let value = if flags == MEETING {
            value
        } else {
            // SAFETY: rule 1.
            unsafe { own_cell.fill(value) };
            // The flag is clear, so adding sets it; x86 has no one instruction for `fetch_or`.
            if self.state.fetch_add(own.parked, Ordering::AcqRel) & other.parked == 0 {
                return Ok(None);
            }
            // SAFETY: the other side parked meanwhile, so we made the state `MEETING`: rule 3.
            unsafe { own_cell.take() }
        };
        // SAFETY: rule 3; the other side was parked, so by rule 2 its cell is full.
        let partner = unsafe { other_cell.take() };
        self.leave_meeting(position);
        Ok(Some((value, partner)))
    }

    /// Marks `own` as arrived, or goes straight to `MEETING`. Returns the new state.
    #[inline(always)]
    fn enter(&self, position: u64, own: Side, other: Side) -> Result<u64, Reason> {
        loop {
            let state = self.state.load(Ordering::Relaxed);
            let entered = match unpack(state) {
                (served, _) if served != position => return Err(Reason::Completed),
                (_, flags) if flags & own.arrived != 0 => return Err(Reason::Repeat),
                (_, flags) if flags & other.parked != 0 => state | MEETING,
                _ => state | own.arrived,
            };
            if self.state.try_replace(state, entered, Ordering::Acquire) {
                return Ok(entered);
            }
        }
    }

    #[inline(always)]
    fn leave_meeting(&self, position: u64) {
        self.state.store(pack(position, MET), Ordering::Release);
    }

    /// The position of `seq`, if the slot serves it and has exactly these flags.
    #[inline(always)]
    fn find(&self, seq: Seq, flags: u64) -> Option<u64> {
        let (position, found) = unpack(self.state.load(Ordering::Relaxed));
        (Seq::at(position) == seq && found == flags).then_some(position)
    }

    #[inline(always)]
    pub(super) fn claim(&self, seq: Seq) -> Option<M> {
        let position = self.find(seq, MESSAGE.waiting())?;
        let (waiting, meeting) = (pack(position, MESSAGE.waiting()), pack(position, MEETING));
        // Fails only if another claim or a request gets the message.
        self.state
            .replace(waiting, meeting, Ordering::Acquire)
            .then_some(())?;
        // SAFETY: rule 3; the message was parked, so by rule 2 its cell is full.
        let message = unsafe { self.message.take() };
        self.leave_meeting(position);
        Some(message)
    }

    /// Moves on to the position `window` later, if `seq` is met.
    #[inline(always)]
    pub(super) fn turn_over(&self, seq: Seq, window: u64) -> bool {
        self.turn_over_from(MET, seq, window)
    }

    /// As [`turn_over`](Self::turn_over), if nothing has come for `seq`.
    #[inline(always)]
    pub(super) fn skip(&self, seq: Seq, window: u64) -> bool {
        self.turn_over_from(VACANT, seq, window)
    }

    #[inline(always)]
    fn turn_over_from(&self, flags: u64, seq: Seq, window: u64) -> bool {
        self.find(seq, flags).is_some_and(|position| {
            let (current, next) = (pack(position, flags), pack(position + window, VACANT));
            self.state.replace(current, next, Ordering::Release)
        })
    }
}

impl<M, R> Machine<'_, Owned<'_>, M, R> {
    pub(super) fn position(&self) -> u64 {
        unpack(self.state.load(Ordering::Relaxed)).0
    }

    /// It borrows the machine exclusively, so that nothing claims the message meanwhile.
    #[inline(always)]
    pub(super) fn peek(&mut self, seq: Seq) -> Option<&M> {
        self.find(seq, MESSAGE.waiting())?;
        // SAFETY: by rule 2 the cell is full, and by rule 5 it stays so while it is borrowed.
        Some(
            self.message
                .0
                .with(|cell| unsafe { (*cell).assume_init_ref() }),
        )
    }
}

impl<M, R> Drop for Slot<M, R> {
    fn drop(&mut self) {
        self.unpark();
    }
}
