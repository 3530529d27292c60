//! A table of pointers that grows without a lock and never moves.
//!
//! Row `n` has 2^n cells. It is allocated when its first cell is filled.
//!
//! # Access rules
//!
//! 1. A row and a cell each change once, from null.
//! 2. Rows are freed only when the directory is dropped. It never frees what cells point to.

use alloc::vec::Vec;
use core::ptr::{self, NonNull};

use super::config::{GrowError, INDEX_BITS};
use crate::sync::{AtomicPtr, Ordering};

pub(super) struct Directory<T> {
    rows: [AtomicPtr<AtomicPtr<T>>; INDEX_BITS as usize],
}

fn row_and_column(number: usize) -> (usize, usize) {
    let row = (number + 1).ilog2();
    (row as usize, number + 1 - (1 << row))
}

/// # Safety
///
/// `cells` was allocated for `row`, and is not used again.
unsafe fn free_row<T>(cells: *mut AtomicPtr<T>, row: usize) {
    // SAFETY: `Directory::row` leaked a vector of exactly this length and capacity.
    drop(unsafe { Vec::from_raw_parts(cells, 1 << row, 1 << row) });
}

impl<T> Directory<T> {
    pub(super) fn new() -> Self {
        Self {
            rows: core::array::from_fn(|_| AtomicPtr::new(ptr::null_mut())),
        }
    }

    /// Stores `value` in cell `number`, or returns false if that is already filled.
    pub(super) fn fill<E>(&self, number: usize, value: NonNull<T>) -> Result<bool, GrowError<E>> {
        let (row, column) = row_and_column(number);
        let cells = self.row(row).ok_or(GrowError::OutOfMemory)?;
        // SAFETY: the column is within the row, which by rule 2 is alive.
        let cell = unsafe { &*cells.add(column) };
        // Relaxed: `get` leaves the ordering to its caller.
        let (empty, relaxed) = (ptr::null_mut(), Ordering::Relaxed);
        Ok(cell
            .compare_exchange(empty, value.as_ptr(), relaxed, relaxed)
            .is_ok())
    }

    /// # Safety
    ///
    /// A successful `fill` of cell `number` happened before this call.
    pub(super) unsafe fn get(&self, number: usize) -> NonNull<T> {
        let (row, column) = row_and_column(number);
        let cells = self.rows[row].load(Ordering::Relaxed);
        // SAFETY: by the caller's promise and rule 1, both loads see what `fill` did.
        unsafe { NonNull::new_unchecked((*cells.add(column)).load(Ordering::Relaxed)) }
    }

    /// The cells of `row`, allocated if need be.
    fn row(&self, row: usize) -> Option<*mut AtomicPtr<T>> {
        // Both Acquires pair with the Release below, to see the cells initialized.
        let present = self.rows[row].load(Ordering::Acquire);
        if !present.is_null() {
            return Some(present);
        }
        let mut cells = Vec::<AtomicPtr<T>>::new();
        cells.try_reserve_exact(1 << row).ok()?;
        cells.resize_with(1 << row, || AtomicPtr::new(ptr::null_mut()));
        let ours = alloc::boxed::Box::into_raw(cells.into_boxed_slice()).cast();
        match self.rows[row].compare_exchange(present, ours, Ordering::Release, Ordering::Acquire) {
            Ok(_) => Some(ours),
            Err(theirs) => {
                // SAFETY: no other thread has seen `ours`.
                unsafe { free_row(ours, row) };
                Some(theirs)
            }
        }
    }
}

impl<T> Drop for Directory<T> {
    fn drop(&mut self) {
        for (row, cells) in self.rows.iter().enumerate() {
            let cells = cells.load(Ordering::Relaxed);
            if !cells.is_null() {
                // SAFETY: rule 2.
                unsafe { free_row(cells, row) };
            }
        }
    }
}
