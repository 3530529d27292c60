//! The opaque pointers that NCCL holds: communicators, memory handles and requests.
//!
//! Each object is a tagged heap allocation that a table of [`Objects`] owns. The rules cited here are those
//! in [`pointers`](crate::pointers).
//!
//! # Evidence
//!
//! A closed memory handle that is kept as its session's spare is refused until it has its one next
//! owner: `a_memory_handle_that_was_just_closed_is_refused_and_then_serves_another_range`.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use multirail::nccl::{self, Comm, Failure, ObjectKind, Objects, Result, Session, Spare};
use multirail::raw::{Engine, Registration, RequestId};

/// A type that NCCL holds by an opaque pointer.
pub(crate) trait Opaque: Send + 'static {
    const KIND: ObjectKind;
    /// Tells its objects from those of other kinds, and from most other memory.
    const TAG: [u8; 8];
    /// What to call it in an error.
    const NAME: &'static str;
    /// Its objects have the alignment of this type.
    type Alignment: Send;
    /// What leads to the table that owns them.
    type Parent: Send;
}

/// A memory handle of no bytes has no registration.
pub(crate) type MemoryHandle = Option<Registration>;

impl Opaque for MemoryHandle {
    const KIND: ObjectKind = ObjectKind::Memory;
    const TAG: [u8; 8] = *b"mrailmem";
    const NAME: &'static str = "the memory handle";
    type Alignment = ();
    type Parent = Arc<Session>;
}

/// The tag of a memory handle after `deregMr`, so that a use of the spare is refused.
const CLOSED: [u8; 8] = *b"mrailend";

pub(crate) struct CommHandle {
    comm: UnsafeCell<Comm>,
    /// A copy for `regMr`, which may overlap a data call, and so must not touch `comm`.
    pub(crate) engine: Engine,
}

/// Leaves the low bits of a communicator's pointer free for a request's id.
#[repr(align(256))]
pub(crate) struct RoomForRequestId;

impl Opaque for CommHandle {
    const KIND: ObjectKind = ObjectKind::Comm;
    const TAG: [u8; 8] = *b"mrailcom";
    const NAME: &'static str = "the communicator";
    type Alignment = RoomForRequestId;
    type Parent = Arc<Session>;
}

#[repr(C)]
pub(crate) struct Object<T: Opaque> {
    _alignment: [T::Alignment; 0],
    tag: [u8; 8],
    /// Its key in its parent's table.
    pub(crate) key: usize,
    pub(crate) value: T,
    /// Declared last, so that `value` is dropped while the parent's engines are still open.
    pub(crate) parent: T::Parent,
}

/// Owns an object. A `Box` would claim sole access, which NCCL's pointer rules out.
struct Owner<T: Opaque>(NonNull<Object<T>>);

// SAFETY: it owns a value that is `Send`.
unsafe impl<T: Opaque> Send for Owner<T> {}

impl<T: Opaque> Drop for Owner<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a box in `give`, and by rules 2 and 3 nothing is using it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Has `table` own `value`, and returns the pointer by which NCCL will name it.
#[inline(never)]
pub(crate) fn give<T: Opaque>(table: &Objects, parent: T::Parent, value: T) -> *mut Object<T> {
    let object = NonNull::from(Box::leak(Box::new(Object {
        _alignment: [],
        tag: T::TAG,
        key: 0,
        value,
        parent,
    })));
    let key = table.insert(T::KIND, Box::new(Owner(object)));
    // SAFETY: NCCL does not have the pointer yet. By rules 2 and 3, the table drops no object
    // during the call that makes it.
    unsafe { (*object.as_ptr()).key = key };
    object.as_ptr()
}

/// # Safety
///
/// Rule 1, for as long as the result is used.
pub(crate) unsafe fn get<'a, T: Opaque>(pointer: *mut c_void) -> Result<&'a Object<T>> {
    let object = NonNull::new(pointer.cast::<Object<T>>()).ok_or_else(|| Failure::null(T::NAME))?;
    // SAFETY: every object starts with its tag, and only one with `T`'s is an `Object<T>`.
    unsafe {
        if object.is_aligned() && object.cast::<[u8; 8]>().read() == T::TAG {
            Ok(object.as_ref())
        } else {
            Err(Failure::foreign(T::NAME))
        }
    }
}

pub(crate) fn give_comm(session: &Arc<Session>, comm: Comm) -> *mut c_void {
    let (engine, comm) = (comm.engine().clone(), UnsafeCell::new(comm));
    give(
        session.objects(),
        Arc::clone(session),
        CommHandle { comm, engine },
    )
    .cast()
}

/// # Safety
///
/// Rules 1 and 2, for as long as the result is used.
pub(crate) unsafe fn comm<'a>(pointer: *mut c_void) -> Result<&'a mut Comm> {
    // SAFETY: the caller's promise, by which no other call has this part of the object.
    unsafe { Ok(&mut *get::<CommHandle>(pointer)?.value.comm.get()) }
}

/// Closes a communicator, unless `as_end` finds that it is of the other direction.
///
/// Null is no error: NCCL cleans up even what it failed to make, and stops at the first error.
///
/// # Safety
///
/// Rules 1 and 2.
pub(crate) unsafe fn close_comm<T>(
    pointer: *mut c_void,
    as_end: fn(&mut Comm) -> Result<&mut T>,
) -> Result {
    if !pointer.is_null() {
        // SAFETY: the caller's promise. No reference is used once the object has been dropped.
        let object = unsafe {
            as_end(comm(pointer)?)?;
            get::<CommHandle>(pointer)?
        };
        nccl::close_comm(Arc::clone(&object.parent), object.key);
    }
    Ok(())
}

/// Makes a memory handle, from the session's spare if it has one. `fill` gets it covering no bytes.
pub(crate) fn give_memory(
    session: &Arc<Session>,
    fill: impl FnOnce(&mut MemoryHandle) -> Result,
) -> Result<*mut c_void> {
    let object: *mut Object<MemoryHandle> = match session.objects().take_spare() {
        Some(spare) => ptr::with_exposed_provenance_mut(spare.address),
        None => give(session.objects(), Arc::clone(session), None),
    };
    // SAFETY: the session owns it, and NCCL does not have it yet. Only `close_memory` makes a spare.
    unsafe {
        (*object).tag = MemoryHandle::TAG;
        fill(&mut (*object).value).inspect_err(|_| _ = close_memory(object.cast()))?;
    }
    Ok(object.cast())
}

/// Drops a memory handle, or makes it the spare. Null is no error, as for [`close_comm`].
///
/// # Safety
///
/// Rules 1 and 2.
#[inline(always)]
pub(crate) unsafe fn close_memory(pointer: *mut c_void) -> Result {
    if pointer.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's promise gives this call sole use of the object. Once that is the spare,
    // another thread may reuse it, or free it and its session, so nothing is touched after that.
    unsafe {
        get::<MemoryHandle>(pointer)?;
        let object = &mut *pointer.cast::<Object<MemoryHandle>>();
        object.tag = CLOSED;
        let is_reusable = object.value.as_mut().is_none_or(nccl::clear_for_reuse);
        let objects = (*Arc::as_ptr(&object.parent)).objects();
        let (key, address) = (object.key, pointer.expose_provenance());
        if !(is_reusable && objects.keep_spare(Spare { key, address })) {
            drop(objects.remove(key));
        }
    }
    Ok(())
}

/// A request takes no memory: it is its communicator's pointer, with its id in the low bits.
pub(crate) fn request(comm: *mut c_void, id: Option<RequestId>) -> *mut c_void {
    const { assert!(align_of::<Object<CommHandle>>() > u8::MAX as usize) };
    id.map_or(ptr::null_mut(), |id| comm.wrapping_byte_add(id.0.into()))
}

/// # Safety
///
/// As for [`comm`], for the request's communicator.
pub(crate) unsafe fn split_request<'a>(request: *mut c_void) -> Result<(&'a mut Comm, RequestId)> {
    const NAME: &str = "the request";
    if request.is_null() {
        return Err(Failure::null(NAME));
    }
    let id = RequestId(request.addr() as u8);
    // SAFETY: the caller's promise.
    let comm = unsafe { comm(request.wrapping_byte_sub(id.0.into())) };
    Ok((comm.map_err(|_| Failure::foreign(NAME))?, id))
}
