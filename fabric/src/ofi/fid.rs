//! `struct fid`, which every libfabric object starts with.

use std::ptr::{self, NonNull};

use libfabric_sys::bindgen as sys;

use crate::error::{Result, check, from_code};

/// An open libfabric object, of a type `T` that starts with a `struct fid`.
#[derive(Debug)]
pub(super) struct Fid<T>(NonNull<T>);

// SAFETY: `ofi`'s invariant 3.
unsafe impl<T> Send for Fid<T> {}
// SAFETY: `ofi`'s invariant 3.
unsafe impl<T> Sync for Fid<T> {}

impl<T> Fid<T> {
    /// Takes the object that `open` stores through its argument.
    ///
    /// # Safety
    ///
    /// Unless `open` returns a negative status, it stores a new object that nothing else owns.
    pub(super) unsafe fn open(
        call: &'static str,
        open: impl FnOnce(*mut *mut T) -> i32,
    ) -> Result<Self> {
        let mut object = ptr::null_mut();
        check(call, open(&raw mut object))?;
        let object = NonNull::new(object).ok_or_else(|| from_code(call, libc::EIO))?;
        Ok(Self(object))
    }

    pub(super) fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    pub(super) fn as_fid(&self) -> *mut sys::fid {
        self.0.as_ptr().cast()
    }
}

impl<T> Drop for Fid<T> {
    fn drop(&mut self) {
        // SAFETY: `ofi`'s invariants 1 and 2.
        let status = unsafe { sys::fi_close(self.as_fid()) };
        if let Err(error) = check("fi_close", status) {
            multirail_telemetry::warn!("Leaking a {}: {error}", std::any::type_name::<T>());
        }
    }
}
