//! Where one message and one request meet.
//!
//! A slot's state is its position and five flags. The position only grows. Within one position a
//! withdrawal brings earlier flags back, which is harmless: a thread carries nothing but the state
//! from a load to its swap, and touches a cell only after the swap.
//!
//! # Access rules
//!
//! 1. Whoever sets a side's `arrived` flag owns that side's cell, until it sets `parked`. Whoever
//!    clears the request's `parked` flag owns that cell again, until it clears `arrived`.
//! 2. A cell whose `parked` flag is set holds a value, unless the state is `MEETING`.
//! 3. Whoever makes the state `MEETING` owns both cells. Nobody else changes that state, so it
//!    empties them and moves on to `MET` with a plain store.
//! 4. Each step that gives up a cell is a Release, and each that gains one an Acquire. From one
//!    position to the next, that chain runs through `turn_over`.
//! 5. A `&mut Slot` owns both cells and the state, and so does an [exclusive](Slot::exclusive) machine.
#![allow(unsafe_code)]

use core::mem::MaybeUninit;

use super::types::{Parked, Reason, Refused, Seq, Status};
use crate::sync::{AtomicU64, Ordering, UnsafeCell, try_replace};

/// The pair if the other side was waiting, `None` if the `T` is now parked, or else that `T` back.
type Arrival<M, R, T> = Result<Option<(M, R)>, Refused<T>>;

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
pub(super) const VACANT: u64 = 0;
const MEETING: u64 = MESSAGE.waiting() | REQUEST.waiting();
pub(super) const MET: u64 = MESSAGE.arrived | REQUEST.arrived | 1 << 4;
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
    unsafe fn fill(&self, value: T) {
        // SAFETY: the caller's promise.
        self.0
            .with_mut(|cell| unsafe { cell.write(MaybeUninit::new(value)) });
    }

    /// # Safety
    ///
    /// The caller owns the cell, which holds a value and counts as empty from now on.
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
    pub(super) fn position(&self) -> u64 {
        unpack(self.state.load(Ordering::Acquire)).0
    }

    pub(super) fn status(&self, position: u64) -> Status {
        match unpack(self.state.load(Ordering::Relaxed)) {
            (served, _) if served > position => Status::Completed,
            (_, VACANT) => Status::NotStarted,
            _ => Status::InProgress,
        }
    }

    pub(super) fn shared(&self) -> Machine<'_, M, R, true> {
        self.machine(0)
    }

    /// # Safety
    ///
    /// While the machine lives, nothing else changes the slot.
    pub(super) unsafe fn exclusive(&self) -> Machine<'_, M, R, false> {
        self.machine(self.state.load(Ordering::Relaxed))
    }

    fn machine<const IS_SHARED: bool>(&self, copy: u64) -> Machine<'_, M, R, IS_SHARED> {
        Machine {
            state: &self.state,
            copy: copy.into(),
            message: &self.message,
            request: &self.request,
        }
    }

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

impl<M, R> Drop for Slot<M, R> {
    fn drop(&mut self) {
        self.unpark();
    }
}

/// The transitions of one slot. Unless it `IS_SHARED`, they are plain stores, which never fail.
pub(super) struct Machine<'a, M, R, const IS_SHARED: bool> {
    state: &'a AtomicU64,
    /// An exclusive machine loads from this copy of `state`, so that the compiler can fold several
    /// transitions into one. A shared machine ignores it.
    copy: core::cell::Cell<u64>,
    message: &'a Cell<M>,
    request: &'a Cell<R>,
}

impl<M, R, const IS_SHARED: bool> Machine<'_, M, R, IS_SHARED> {
    pub(super) fn publish(&self, position: Result<u64, Reason>, message: M) -> Arrival<M, R, M> {
        let (own, other) = ((MESSAGE, self.message), (REQUEST, self.request));
        // SAFETY: each side is paired with its own cell.
        unsafe { self.arrive(position, message, own, other) }
    }

    pub(super) fn wait(&self, position: Result<u64, Reason>, request: R) -> Arrival<M, R, R> {
        let (own, other) = ((REQUEST, self.request), (MESSAGE, self.message));
        // SAFETY: each side is paired with its own cell.
        let pair = unsafe { self.arrive(position, request, own, other) }?;
        Ok(pair.map(|(request, message)| (message, request)))
    }

    /// # Safety
    ///
    /// The two cells are this slot's, and each comes with its side's flags.
    unsafe fn arrive<A, B>(
        &self,
        position: Result<u64, Reason>,
        value: A,
        (own, own_cell): (Side, &Cell<A>),
        (other, other_cell): (Side, &Cell<B>),
    ) -> Arrival<A, B, A> {
        let (position, flags) = match position.and_then(|at| self.enter(at, own, other)) {
            Ok(state) => unpack(state),
            Err(reason) => return Err(Refused { value, reason }),
        };
        let value = if flags == MEETING {
            value
        } else {
            // SAFETY: rule 1.
            unsafe { own_cell.fill(value) };
            if self.park(own) & other.parked == 0 {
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
    fn enter(&self, position: u64, own: Side, other: Side) -> Result<u64, Reason> {
        loop {
            let state = self.load();
            let entered = match unpack(state) {
                (served, _) if served != position => return Err(Reason::Completed),
                (_, flags) if flags & own.arrived != 0 => return Err(Reason::Repeat),
                (_, flags) if flags & other.parked != 0 => state | MEETING,
                _ => state | own.arrived,
            };
            if !IS_SHARED {
                self.store(entered, Ordering::Relaxed);
            } else if !try_replace(self.state, state, entered, Ordering::Acquire) {
                continue;
            }
            return Ok(entered);
        }
    }

    fn leave_meeting(&self, position: u64) {
        self.store(pack(position, MET), Ordering::Release);
    }

    /// Marks `own` as parked. Returns the state before.
    fn park(&self, own: Side) -> u64 {
        if IS_SHARED {
            // The flag is clear, so adding sets it; x86 has no one instruction for `fetch_or`.
            return self.state.fetch_add(own.parked, Ordering::AcqRel);
        }
        let before = self.load();
        self.store(before + own.parked, Ordering::Relaxed);
        before
    }

    /// The position of `seq`, if the slot serves it and has exactly these flags.
    fn find(&self, seq: Seq, flags: u64) -> Option<u64> {
        let (position, found) = unpack(self.load());
        (Seq::at(position) == seq && found == flags).then_some(position)
    }

    pub(super) fn claim(&self, seq: Seq) -> Option<M> {
        let position = self.find(seq, MESSAGE.waiting())?;
        let (waiting, meeting) = (pack(position, MESSAGE.waiting()), pack(position, MEETING));
        // Fails only if another claim or a request gets the message.
        self.replace(waiting, meeting, Ordering::Acquire)
            .then_some(())?;
        // SAFETY: rule 3; the message was parked, so by rule 2 its cell is full.
        let message = unsafe { self.message.take() };
        self.leave_meeting(position);
        Some(message)
    }

    pub(super) fn withdraw(&self, seq: Seq) -> Option<R> {
        let position = self.find(seq, REQUEST.waiting())?;
        let waiting = pack(position, REQUEST.waiting());
        // Acquire, from `park`. Fails only if a message or another withdrawal gets the request.
        self.replace(waiting, waiting - REQUEST.parked, Ordering::Acquire)
            .then_some(())?;
        // SAFETY: rule 1; the request was parked, so by rule 2 its cell is full.
        let request = unsafe { self.request.take() };
        if IS_SHARED {
            // A message may have come meanwhile, and its flags stay. Release, to `enter`.
            self.state.fetch_sub(REQUEST.arrived, Ordering::Release);
        } else {
            self.store(pack(position, VACANT), Ordering::Relaxed);
        }
        Some(request)
    }

    /// Moves on to the position `window` later, if `seq` has these `flags`: `MET`, or `VACANT` to skip it.
    pub(super) fn turn_over(&self, flags: u64, seq: Seq, window: u64) -> bool {
        self.find(seq, flags).is_some_and(|position| {
            let (current, next) = (pack(position, flags), pack(position + window, VACANT));
            self.replace(current, next, Ordering::Release)
        })
    }

    fn load(&self) -> u64 {
        match IS_SHARED {
            true => self.state.load(Ordering::Relaxed),
            false => self.copy.get(),
        }
    }

    /// Only a shared machine needs the `order`.
    fn store(&self, new: u64, order: Ordering) {
        let order = if IS_SHARED { order } else { Ordering::Relaxed };
        self.copy.set(new);
        self.state.store(new, order);
    }

    /// A compare-and-swap. Returns whether it stored `new`; a failure orders nothing.
    fn replace(&self, current: u64, new: u64, order: Ordering) -> bool {
        if IS_SHARED {
            let swapped = (self.state).compare_exchange(current, new, order, Ordering::Relaxed);
            return swapped.is_ok();
        }
        debug_assert_eq!(self.load(), current, "nobody else changes it");
        self.store(new, order);
        true
    }
}

impl<M, R> Machine<'_, M, R, false> {
    pub(super) fn position(&self) -> u64 {
        unpack(self.load()).0
    }

    /// It borrows the machine exclusively, so that nothing claims the message meanwhile.
    pub(super) fn peek(&mut self, seq: Seq) -> Option<&M> {
        self.find(seq, MESSAGE.waiting())?;
        let Cell(message) = self.message;
        // SAFETY: by rule 2 the cell is full, and by rule 5 it stays so while it is borrowed.
        Some(message.with(|cell| unsafe { (*cell).assume_init_ref() }))
    }
}
