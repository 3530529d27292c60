//! Checks the caller's pointers, as far as they can be. `name` is always the argument's, for the message.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use crate::status::{Failure, Result};

/// Where the caller wants a result.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Failure::argument(format!("`{name}` is NULL")))
}

/// Zeroes the result, so that the caller finds NULL there if the call fails.
pub(crate) fn cleared<'a, T: Default>(out: Out<'a, T>, name: &str) -> Result<&'a mut T> {
    Ok(required(out, name)?.write(T::default()))
}

/// # Safety
///
/// Rule 2: unless it is null, `start` leads to `count` items that stay as they are for `'a`.
pub(crate) unsafe fn items<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    required(Some(start).filter(|it| !it.is_null()), name)?;
    if !start.is_aligned() || count > isize::MAX as usize / size_of::<T>() {
        let message = format!("`{name}` cannot be an array of {count} items at {start:p}");
        return Err(Failure::argument(message));
    }
    // SAFETY: the caller's promise, and the checks above.
    Ok(unsafe { slice::from_raw_parts(start, count) })
}

/// # Safety
///
/// Rule 2: unless it is null, `start` leads to a C string that stays as it is for `'a`.
pub(crate) unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<&'a str> {
    required(Some(start).filter(|it| !it.is_null()), name)?;
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(start) }.to_str();
    text.map_err(|_| Failure::argument(format!("`{name}` is not UTF-8")))
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Bytes {
    data: *const c_void,
    len: usize,
}

impl Bytes {
    /// # Safety
    ///
    /// As for [`items`].
    pub(crate) unsafe fn get<'a>(self, name: &str) -> Result<&'a [u8]> {
        // SAFETY: the caller's promise.
        unsafe { items(self.data.cast(), self.len, name) }
    }
}

impl Default for Bytes {
    fn default() -> Self {
        let (data, len) = (ptr::null(), 0);
        Self { data, len }
    }
}

impl From<&[u8]> for Bytes {
    fn from(bytes: &[u8]) -> Self {
        let (data, len) = (bytes.as_ptr().cast(), bytes.len());
        Self { data, len }
    }
}
