//! libfabric's objects, one owning type each. Every call into the library is made here.
//!
//! # Invariants
//!
//! 1. A [`Fid`] is the only owner of an open object, and closes it once.
//! 2. Each type holds its `Fid` in its first field, and an `Arc` of every object that must outlive
//!    it in later ones. Fields drop in order, so children close before their parents.
//! 3. Every object descends from an [`Info`], which is only ever made by asking for
//!    `FI_THREAD_SAFE`. So any thread may call any of them at any time, but for the two races of
//!    old EFA providers that [`Profile`](crate::profile::Profile) names.
#![allow(unsafe_code)]

mod address_vector;
mod domain;
mod endpoint;
mod info;
mod listener;
mod options;
mod queues;
mod registration;
mod tagged;
pub(crate) mod tcp;
#[cfg(test)]
mod tests;

use std::ptr::{self, NonNull};

use libfabric_sys::bindgen as sys;
use multirail_core::rail::RailError;

pub(crate) use address_vector::{AddressVector, SLOTS, Slot};
pub(crate) use domain::Domain;
pub(crate) use endpoint::{Buffer, Endpoint, Status};
pub(crate) use info::{Attributes, Class, Info, Offer, library_version};
pub(crate) use options::IN_ORDER_CALL;
pub(crate) use queues::{CompletionQueue, Entry, ErrorEntry, EventQueue, Read};
pub(crate) use registration::{Descriptor, Registration};

use crate::error::{check, from_code};

/// An open libfabric object, of a type `T` that starts with a `struct fid`.
#[derive(Debug)]
struct Fid<T>(NonNull<T>);

// SAFETY: invariant 3.
unsafe impl<T> Send for Fid<T> {}
// SAFETY: invariant 3.
unsafe impl<T> Sync for Fid<T> {}

impl<T> Fid<T> {
    /// Takes the object that `open` stores through its argument.
    ///
    /// # Safety
    ///
    /// Unless `open` returns a negative status, it stores a new object that nothing else owns.
    unsafe fn open(
        call: &'static str,
        open: impl FnOnce(*mut *mut T) -> i32,
    ) -> Result<Self, RailError> {
        let mut object = ptr::null_mut();
        check(call, open(&raw mut object))?;
        let object = NonNull::new(object).ok_or_else(|| from_code(call, libc::EIO))?;
        Ok(Self(object))
    }

    #[inline]
    fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    fn as_fid(&self) -> *mut sys::fid {
        self.0.as_ptr().cast()
    }
}

impl<T> Drop for Fid<T> {
    fn drop(&mut self) {
        // SAFETY: invariants 1 and 2.
        let status = unsafe { sys::fi_close(self.as_fid()) };
        if let Err(error) = check("fi_close", status) {
            multirail_telemetry::warn!("Leaking a {}: {error}", std::any::type_name::<T>());
        }
    }
}
