//! Checks the arguments that NCCL passes: out-parameters, arrays and sizes.
//!
//! # Trusted
//!
//! These are the rules that "NCCL's promise" stands for, throughout this crate.
//!
//! 1. A pointer that is not null is valid for its purpose: an out-parameter or array has room, and
//!    an [object](crate::objects) or a tuner's context is one that we gave out and that has not been closed.
//! 2. Data calls on one connection or collComm never overlap, and nothing overlaps an object's close.
//! 3. A memory handle counts as closed once its context or thread has ended with no communicator
//!    open. So does every object of a finalized context, once all contexts are finalized or if NCCL
//!    is a release that does not finalize early.
//! 4. What a collComm made counts as closed with it, and a collComm with its context. A window
//!    counts as closed only once 1,024 more have been deregistered after it.
//!
//! A dangling pointer cannot be caught.
//!
//! # Evidence
//!
//! Null, a misaligned pointer, an object of the wrong kind and a number out of range are refused, and
//! not followed: the tests in `bad_calls.rs` and `bad_setup.rs`.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::NonNull;
use std::slice;

use multirail::nccl::{Failure, Result};

/// Refuses a negative `value`.
pub(crate) fn unsigned(value: c_int, name: &'static str) -> Result<usize> {
    value
        .try_into()
        .map_err(|_| Failure::out_of_range(name, value))
}

/// A size, in the type that some version of the ABI gives it.
pub(crate) trait Size: Copy {
    /// Whether that version is v9 or later, where `irecv` is told that a receive is LL's.
    const MARKS_LL: bool;

    fn get(self) -> Result<usize>;
}

impl Size for usize {
    const MARKS_LL: bool = true;

    fn get(self) -> Result<usize> {
        Ok(self)
    }
}

impl Size for c_int {
    const MARKS_LL: bool = false;

    fn get(self) -> Result<usize> {
        unsigned(self, "a size")
    }
}

/// An out-parameter, which may hold garbage until it is set.
pub(crate) struct Out<T>(NonNull<T>);

impl<T: Copy> Out<T> {
    /// # Safety
    ///
    /// Rule 1, for as long as the result is used.
    pub(crate) unsafe fn new(pointer: *mut T, name: &'static str) -> Result<Self> {
        NonNull::new(pointer)
            .map(Self)
            .ok_or_else(|| Failure::null(name))
    }

    /// As [`new`](Self::new), and sets it to 0 or null, so that a failure leaves no garbage.
    ///
    /// # Safety
    ///
    /// As for `new`.
    pub(crate) unsafe fn cleared(pointer: *mut T, name: &'static str) -> Result<Self>
    where
        T: Default,
    {
        // SAFETY: the caller's promise.
        unsafe { Self::new(pointer, name) }.inspect(|out| out.set(T::default()))
    }

    pub(crate) fn set(&self, value: T) {
        // SAFETY: the promise made to `new`.
        unsafe { self.0.write(value) };
    }
}

/// # Safety
///
/// Rule 1: `count` elements that do not change for as long as the result is used.
pub(crate) unsafe fn array<'a, T>(
    pointer: *const T,
    count: usize,
    name: &'static str,
) -> Result<&'a [T]> {
    // SAFETY: the caller's promise.
    (!pointer.is_null())
        .then(|| unsafe { slice::from_raw_parts(pointer, count) })
        .ok_or_else(|| Failure::null(name))
}

/// # Safety
///
/// Rule 1.
pub(crate) unsafe fn read<T: Copy>(pointer: *const T, name: &'static str) -> Result<T> {
    // SAFETY: the caller's promise.
    Ok(unsafe { array(pointer, 1, name) }?[0])
}
