//! Every pointer that crosses the ABI is made, checked and followed here. Contexts and listeners
//! are [numbers](crate::registry) instead.
//!
//! # What NCCL is trusted with
//!
//! 1. A pointer that is not null is valid for its purpose: an out-parameter or array has room, and
//!    an object is one that we gave out and that has not been closed.
//! 2. Data calls on one connection never overlap, and nothing overlaps an object's close.
//! 3. A memory handle counts as closed once its context or thread has ended with no communicator
//!    open. So does every object of a finalized context that [no child](crate::contexts) can be using.
//!
//! Null, misalignment and an object of the wrong kind are caught. A dangling pointer cannot be.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

use multirail::raw::{Registration, RequestId};

use crate::comm::{Comm, Direction, MemoryHandle};
use crate::fault::{Cause, Fault, Result};
use crate::session::Session;

/// A type that NCCL holds by an opaque pointer.
pub(crate) trait Kind: Send + Sync + 'static {
    /// Tells it from the other kinds, and from most other memory.
    const TAG: [u8; 8];
    /// What to call it in a message.
    const NAME: &'static str;
    /// Whether it keeps its session from ending.
    const IS_COMM: bool;
    /// Its pointer is aligned as this is.
    type Alignment: Send + Sync;
}

#[repr(C)]
pub(crate) struct Object<T: Kind> {
    _alignment: [T::Alignment; 0],
    tag: [u8; 8],
    key: usize,
    pub(crate) value: T,
    /// After `value`, which must be dropped while the session's engines are still open.
    pub(crate) session: Arc<Session>,
}

/// An object, as its session keeps it. NCCL's pointer to it rules out a `Box`.
pub(crate) struct Owned {
    object: NonNull<dyn Send + Sync>,
    pub(crate) is_comm: bool,
}

// SAFETY: it owns a value that is `Send`.
unsafe impl Send for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it came from a box in `give`, and by rules 2 and 3 nothing is using it.
        drop(unsafe { Box::from_raw(self.object.as_ptr()) });
    }
}

/// Has `session` keep `value`, and returns the pointer by which NCCL will name it.
pub(crate) fn give<T: Kind>(session: &Arc<Session>, value: T) -> *mut c_void {
    let object = Object {
        _alignment: [],
        tag: T::TAG,
        key: 0,
        value,
        session: Arc::clone(session),
    };
    let object = NonNull::from(Box::leak(Box::new(object)));
    session.objects.keep(|key| {
        // SAFETY: nobody else has the pointer yet.
        unsafe { (*object.as_ptr()).key = key };
        Owned {
            object,
            is_comm: T::IS_COMM,
        }
    });
    object.as_ptr().cast()
}

/// # Safety
///
/// Rule 1, for as long as the result is used.
#[inline(always)]
pub(crate) unsafe fn object<'a, T: Kind>(pointer: *mut c_void) -> Result<&'a Object<T>> {
    let object = NonNull::new(pointer)
        .ok_or_else(|| Fault::from(Cause::Null(T::NAME)))?
        .cast::<Object<T>>();
    // SAFETY: every object starts with its tag, and only one with `T`'s is an `Object<T>`.
    unsafe {
        if object.is_aligned() && object.cast::<[u8; 8]>().read() == T::TAG {
            Ok(object.as_ref())
        } else {
            Err(Fault::from(Cause::Foreign(T::NAME)))
        }
    }
}

/// Drops a communicator, and returns whether it was its session's last. NCCL cleans up even what it
/// failed to make, and stops at the first error, so null is no fault.
///
/// # Safety
///
/// Rules 1 and 2.
pub(crate) unsafe fn close_comm(pointer: *mut c_void, direction: Direction) -> Result<bool> {
    if pointer.is_null() {
        return Ok(false);
    }
    // SAFETY: the caller's promise. The reference is not used once the object is released.
    let comm = unsafe { object::<Comm>(pointer) }?;
    if comm.value.direction != direction {
        return Err(direction.mismatch());
    }
    let (session, key) = (Arc::clone(&comm.session), comm.key);
    drop(session.objects.release(key));
    Ok(!session.objects.has_comms())
}

/// A closed memory handle that its session still has, and that nothing else refers to.
pub(crate) struct Spare(NonNull<Object<MemoryHandle>>);

// SAFETY: it stands for sole use of a value that is `Send`.
unsafe impl Send for Spare {}

impl Spare {
    pub(crate) fn key(&self) -> usize {
        // SAFETY: its session still has it, and nothing else uses it.
        unsafe { self.0.as_ref() }.key
    }
}

/// In place of a spare's tag, so that a use after `deregMr` is refused.
const CLOSED: [u8; 8] = *b"mrailend";

/// As [`give`], for a memory handle that `fill` makes out of an old one that covers nothing.
#[inline]
pub(crate) fn give_memory(
    session: &Arc<Session>,
    fill: impl FnOnce(&mut MemoryHandle) -> Result,
) -> Result<*mut c_void> {
    let object: *mut Object<MemoryHandle> = match session.objects.take_spare() {
        Some(Spare(object)) => object.as_ptr(),
        None => give::<MemoryHandle>(session, None).cast(),
    };
    // SAFETY: the session keeps it, and NCCL does not have it yet.
    unsafe {
        (*object).tag = MemoryHandle::TAG;
        fill(&mut (*object).value).inspect_err(|_| _ = close_memory(object.cast()))?;
    }
    Ok(object.cast())
}

/// Drops a memory handle, or keeps it for reuse. Null is no fault, as for [`close_comm`].
///
/// # Safety
///
/// Rules 1 and 2.
#[inline(always)]
pub(crate) unsafe fn close_memory(pointer: *mut c_void) -> Result {
    let Some(mut place) = NonNull::new(pointer.cast::<Object<MemoryHandle>>()) else {
        return Ok(());
    };
    // SAFETY: the caller's promise, which gives this call sole use of it. Once it is a spare,
    // another thread may reuse it, or free it and its session, so nothing is touched after that.
    unsafe {
        object::<MemoryHandle>(pointer)?;
        let object = place.as_mut();
        object.tag = CLOSED;
        let is_reusable = object.value.as_mut().is_none_or(clear_for_reuse);
        let (objects, key) = (&(*Arc::as_ptr(&object.session)).objects, object.key);
        if !(is_reusable && objects.keep_spare(Spare(place))) {
            drop(objects.release(key));
        }
    }
    Ok(())
}

/// Clears it and returns true, unless that would be an abort, which may panic and so must find
/// the handle already given up. Nor may a spare keep a closed engine's pinned packets.
#[inline(always)]
fn clear_for_reuse(registration: &mut Registration) -> bool {
    let is_reusable = registration.is_idle() && !registration.engine().is_closed();
    if is_reusable {
        registration.clear();
    }
    is_reusable
}

/// A request costs no memory: it is its connection's pointer, with its id in the low bits.
#[inline]
pub(crate) fn request(comm: *mut c_void, id: Option<RequestId>) -> *mut c_void {
    const { assert!(align_of::<Object<Comm>>() > u8::MAX as usize) };
    id.map_or(ptr::null_mut(), |id| comm.wrapping_byte_add(id.0.into()))
}

/// # Safety
///
/// Rule 1, for the request's connection.
#[inline(always)]
pub(crate) unsafe fn split_request<'a>(request: *mut c_void) -> Result<(&'a Comm, RequestId)> {
    if request.is_null() {
        return Err(Fault::from(Cause::Null("the request")));
    }
    let id = RequestId(request.addr() as u8);
    // SAFETY: the caller's promise.
    let comm = unsafe { object::<Comm>(request.wrapping_byte_sub(id.0.into())) };
    Ok((
        &comm
            .map_err(|_| Fault::from(Cause::Foreign("the request")))?
            .value,
        id,
    ))
}

/// An out-parameter, which may hold garbage until it is set.
pub(crate) struct Out<T>(NonNull<T>);

impl<T: Copy> Out<T> {
    /// # Safety
    ///
    /// Rule 1, for as long as the result is used.
    #[inline]
    pub(crate) unsafe fn new(pointer: *mut T, name: &'static str) -> Result<Self> {
        NonNull::new(pointer)
            .map(Self)
            .ok_or_else(|| Fault::from(Cause::Null(name)))
    }

    /// As [`new`](Self::new), and sets it to `initial`, so that a failure leaves no garbage.
    ///
    /// # Safety
    ///
    /// As for `new`.
    #[inline]
    pub(crate) unsafe fn starting_at(
        initial: T,
        pointer: *mut T,
        name: &'static str,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::new(pointer, name) }.inspect(|out| out.set(initial))
    }

    #[inline]
    pub(crate) fn set(&self, value: T) {
        // SAFETY: the promise made to `new`.
        unsafe { self.0.write(value) };
    }
}

/// # Safety
///
/// Rule 1: `count` elements that do not change for as long as the result is used.
#[inline]
pub(crate) unsafe fn array<'a, T>(
    pointer: *const T,
    count: usize,
    name: &'static str,
) -> Result<&'a [T]> {
    // SAFETY: the caller's promise.
    (!pointer.is_null())
        .then(|| unsafe { slice::from_raw_parts(pointer, count) })
        .ok_or_else(|| Fault::from(Cause::Null(name)))
}

/// The part of an object that rule 2 gives to one call at a time, while other calls use the rest.
pub(crate) struct Exclusive<T>(UnsafeCell<T>);

// SAFETY: `get` is the only way in, and its callers never overlap.
unsafe impl<T: Send> Sync for Exclusive<T> {}

impl<T> Exclusive<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// # Safety
    ///
    /// Rule 2: no other result of this call is in use.
    #[inline]
    #[expect(
        clippy::mut_from_ref,
        reason = "NCCL's threading contract stands in for the borrow"
    )]
    pub(crate) unsafe fn get(&self) -> &mut T {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.0.get() }
    }
}
