//! The opaque pointers of one-sided operations. An instance owns its collComms, and a collComm its
//! windows and sets of contexts. The rules cited here are those in [`pointers`](crate::pointers).
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use multirail::nccl::rma::{ContextSet, Group, Instance, Proxy, Window};
use multirail::nccl::{ObjectKind, Result};

use crate::objects::{Object, Opaque, get, give};

pub(super) struct CollComm {
    proxy: UnsafeCell<Proxy>,
    pub(super) group: Group,
}

impl CollComm {
    /// Makes a data call.
    ///
    /// # Safety
    ///
    /// Rule 2.
    #[inline(always)]
    pub(super) unsafe fn call(&self, call: impl FnOnce(&mut Proxy) -> Result) -> Result {
        // SAFETY: the caller's promise, by which no other call has this part of the object.
        unsafe { &mut *self.proxy.get() }.call(&self.group, call)
    }
}

impl Opaque for CollComm {
    const KIND: ObjectKind = ObjectKind::Comm;
    const TAG: [u8; 8] = *b"mrailgrp";
    const NAME: &'static str = "the collComm";
    type Alignment = ();
    type Parent = Arc<Instance>;
}

/// The collComm that owns an object, and so outlives it.
pub(crate) struct OwnedBy(NonNull<CollComm>);

// SAFETY: it gives only what `get` gives any thread that has the collComm's pointer.
unsafe impl Send for OwnedBy {}

impl OwnedBy {
    #[inline(always)]
    pub(super) fn comm(&self) -> &CollComm {
        // SAFETY: the collComm drops the object that holds this before it is freed.
        unsafe { self.0.as_ref() }
    }
}

impl Opaque for ContextSet {
    const KIND: ObjectKind = ObjectKind::Contexts;
    const TAG: [u8; 8] = *b"mrailctx";
    const NAME: &'static str = "the RMA context";
    type Alignment = ();
    type Parent = OwnedBy;
}

impl Opaque for Window {
    const KIND: ObjectKind = ObjectKind::Memory;
    const TAG: [u8; 8] = *b"mrailwin";
    const NAME: &'static str = "the memory handle";
    type Alignment = ();
    type Parent = OwnedBy;
}

pub(super) fn give_comm(instance: &Arc<Instance>, group: Group) -> Result<*mut c_void> {
    let proxy = UnsafeCell::new(Proxy::new(&group)?);
    Ok(give(
        instance.groups(),
        Arc::clone(instance),
        CollComm { proxy, group },
    )
    .cast())
}

/// Null is no error: NCCL cleans up even what it failed to make.
///
/// # Safety
///
/// Rules 1 and 2, for the collComm and all that it owns.
pub(super) unsafe fn close_comm(pointer: *mut c_void) -> Result {
    if !pointer.is_null() {
        // SAFETY: the caller's promise. The reference is not used once the object has been dropped.
        let object = unsafe { get::<CollComm>(pointer) }?;
        let instance = Arc::clone(&object.parent);
        drop(instance.groups().remove(object.key));
    }
    Ok(())
}

/// Has `comm` own a window or a set of contexts.
pub(super) fn give_to<T: Opaque<Parent = OwnedBy>>(comm: &CollComm, value: T) -> *mut c_void {
    give(comm.group.objects(), OwnedBy(comm.into()), value).cast()
}

/// Drops the object that `end` gives the key of, if any. Null is no error.
///
/// # Safety
///
/// Rule 1, and rule 2 for the object that is dropped.
pub(super) unsafe fn close<T: Opaque<Parent = OwnedBy>>(
    pointer: *mut c_void,
    end: impl FnOnce(&Group, &Object<T>) -> Option<usize>,
) -> Result {
    if !pointer.is_null() {
        // SAFETY: the caller's promise. The reference is not used once the object has been dropped.
        let object = unsafe { get::<T>(pointer) }?;
        let owner = OwnedBy(object.parent.0);
        let group = &owner.comm().group;
        drop(end(group, object).map(|key| group.objects().remove(key)));
    }
    Ok(())
}
