//! `fid_cq` and `fid_eq`.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::time::Instant;

use libfabric_sys::bindgen as sys;

use super::addresses::NOT_AVAILABLE;
use super::{
    INSTANT, close, count, device, fid, id_of, publish, settings, shared, status, unsupported,
    with_device,
};
use crate::device::{Device, Entry, Failure, Id, Result, ensure};
use crate::rules::{Status, broken};
use crate::settings::Fabric;

const DEFAULT_DEPTH: usize = 1024;
/// What `efa-direct` may write through a client's `err_data`, whatever size it is told.
const ERROR_DATA_BYTES: usize = 1024;

closed_by!(COMPLETIONS_FID, close_completions);

/// Defines the table of a completion queue whose entries are of that type.
macro_rules! completions {
    ($name:ident, $entry:ident) => {
        table!($name: fi_ops_cq {
            read: read::<{ size_of::<sys::$entry>() / size_of::<usize>() }>,
            readfrom: read_from::<{ size_of::<sys::$entry>() / size_of::<usize>() }>,
            readerr: read_error,
            sread: unsupported::of5,
            sreadfrom: unsupported::of6,
            signal: unsupported::of1,
            strerror: explain,
        });
    };
}
completions!(CONTEXTS, fi_cq_entry);
completions!(MESSAGES, fi_cq_msg_entry);
completions!(DATA, fi_cq_data_entry);
completions!(TAGGED, fi_cq_tagged_entry);

closed_by!(EVENTS_FID, close_events);
table!(EVENTS: fi_ops_eq {
    read: read_event,
    readerr: read_event_error,
    write: unsupported::of5,
    sread: unsupported::of6,
    strerror: explain,
});

pub(super) unsafe extern "C" fn open_completions(
    domain: *mut sys::fid_domain,
    attributes: *mut sys::fi_cq_attr,
    out: *mut *mut sys::fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: invariants 1 and 2.
    status(|| unsafe {
        let sys::fi_cq_attr {
            size,
            format,
            wait_obj,
            ..
        } = *attributes;
        let queue = sys::fid_cq {
            fid: fid(sys::FI_CLASS_CQ, context, &COMPLETIONS_FID),
            ops: shared(match format {
                sys::fi_cq_format_FI_CQ_FORMAT_MSG => &MESSAGES,
                sys::fi_cq_format_FI_CQ_FORMAT_DATA => &DATA,
                sys::fi_cq_format_FI_CQ_FORMAT_TAGGED => &TAGGED,
                _ => &CONTEXTS,
            }),
        };
        ensure(wait_obj == sys::fi_wait_obj_FI_WAIT_NONE, sys::FI_ENOSYS)?;
        let depth = if size == 0 { DEFAULT_DEPTH } else { size };
        publish(out, device().open_queue(id_of(domain), depth)?, queue);
        Ok(())
    })
}

unsafe extern "C" fn close_completions(queue: *mut sys::fid) -> c_int {
    // SAFETY: invariant 2.
    unsafe { close::<sys::fid_cq>(queue.cast(), Device::close_queue) }
}

/// Writes the first `WORDS` of a tagged entry. Each format is a prefix of that one.
///
/// # Safety
///
/// `destination` holds more than `index` entries of that size.
#[inline(always)]
unsafe fn write_entry<const WORDS: usize>(destination: *mut c_void, index: usize, entry: Entry) {
    let entry = sys::fi_cq_tagged_entry {
        op_context: ptr::with_exposed_provenance_mut(entry.context),
        flags: entry.flags.into(),
        len: entry.len,
        buf: ptr::null_mut(),
        data: entry.immediate.into(),
        tag: entry.tag,
    };
    let destination = destination.cast::<[usize; WORDS]>().wrapping_add(index);
    // SAFETY: the caller's promise.
    unsafe { destination.copy_from_nonoverlapping((&raw const entry).cast(), 1) }
}

unsafe extern "C" fn read<const WORDS: usize>(
    queue: *mut sys::fid_cq,
    destination: *mut c_void,
    len: usize,
) -> isize {
    // SAFETY: invariant 2.
    let id = unsafe { id_of(queue) };
    // SAFETY: invariant 1. The queue's table is that of its format, and at most `len` are given.
    let give = |index, entry| unsafe { write_entry::<WORDS>(destination, index, entry) };
    count(|| match INSTANT.get() {
        Some(instant) => (instant.queue(id)).read(len, |index, it| give(index, it.entry)),
        None => read_simulated(id, len, |index, entry, _| give(index, entry)),
    })
}

unsafe extern "C" fn read_from<const WORDS: usize>(
    queue: *mut sys::fid_cq,
    destination: *mut c_void,
    len: usize,
    sources: *mut sys::fi_addr_t,
) -> isize {
    // SAFETY: invariant 2.
    let id = unsafe { id_of(queue) };
    // SAFETY: as in `read`, and `sources` has room for as many.
    let give = |index, entry, slot: Option<usize>| unsafe {
        write_entry::<WORDS>(destination, index, entry);
        if !sources.is_null() {
            *sources.add(index) = slot.map_or(NOT_AVAILABLE, |slot| slot as u64);
        }
    };
    count(|| match INSTANT.get() {
        Some(instant) => (instant.queue(id)).read(len, |index, it| {
            give(index, it.entry, instant.source_of(&it));
        }),
        None => read_simulated(id, len, give),
    })
}

#[inline(never)]
fn read_simulated(
    queue: Id,
    most: usize,
    give: impl Fn(usize, Entry, Option<usize>),
) -> Result<usize> {
    let successes = with_device(|device| device.read_queue(queue, most, Instant::now()))?;
    for (index, &(entry, source)) in successes.iter().enumerate() {
        give(index, entry, source);
    }
    Ok(successes.len())
}

unsafe extern "C" fn read_error(
    queue: *mut sys::fid_cq,
    out: *mut sys::fi_cq_err_entry,
    _flags: u64,
) -> isize {
    // SAFETY: invariants 1 and 2. Fields are written one by one, as old clients lack the last.
    count(|| unsafe {
        let is_direct = device().fabric_of_queue(id_of(queue)) == Fabric::Direct;
        if is_direct && (1..ERROR_DATA_BYTES).contains(&(*out).err_data_size) {
            broken(15, "fi_cq_readerr would overflow err_data");
        }
        let Failure {
            entry,
            status,
            overflow,
        } = match INSTANT.get() {
            Some(instant) => instant.queue(id_of(queue)).read_error(),
            None => device().read_error(id_of(queue)),
        }?;
        (*out).op_context = ptr::with_exposed_provenance_mut(entry.context);
        (*out).flags = entry.flags.into();
        (*out).data = entry.immediate.into();
        ((*out).buf, (*out).len) = (ptr::null_mut(), 0);
        if overflow > 0 {
            (*out).len = entry.len;
        }
        ((*out).tag, (*out).olen) = (entry.tag, overflow);
        (*out).err_data_size = 0;
        (*out).err = status.errno(settings()?.release) as c_int;
        (*out).prov_errno = status as c_int;
        Ok(1)
    })
}

unsafe extern "C" fn explain<Queue>(
    _queue: *mut Queue,
    number: c_int,
    _data: *const c_void,
    destination: *mut c_char,
    len: usize,
) -> *const c_char {
    let Some((point, words)) = Status::from_number(number).map(Status::rule) else {
        return c"unknown error".as_ptr();
    };
    if destination.is_null() || len == 0 {
        return words.as_ptr();
    }
    let (format, point) = (c"point %d: %s".as_ptr(), c_int::from(point));
    // SAFETY: invariant 1, and the arguments fit the format.
    unsafe { libc::snprintf(destination, len, format, point, words.as_ptr()) };
    destination
}

pub(super) unsafe extern "C" fn open_events(
    fabric: *mut sys::fid_fabric,
    _attributes: *mut sys::fi_eq_attr,
    out: *mut *mut sys::fid_eq,
    context: *mut c_void,
) -> c_int {
    let queue = sys::fid_eq {
        fid: fid(sys::FI_CLASS_EQ, context, &EVENTS_FID),
        ops: shared(&EVENTS),
    };
    // SAFETY: invariants 1 and 2.
    unsafe { publish(out, device().open_events(id_of(fabric)), queue) };
    0
}

unsafe extern "C" fn close_events(queue: *mut sys::fid) -> c_int {
    // SAFETY: invariant 2.
    unsafe { close::<sys::fid_eq>(queue.cast(), Device::close_events) }
}

/// Errors are the only events.
unsafe extern "C" fn read_event(
    queue: *mut sys::fid_eq,
    _kind: *mut u32,
    _room: *mut c_void,
    _len: usize,
    _flags: u64,
) -> isize {
    // SAFETY: invariant 2.
    let id = unsafe { id_of(queue) };
    // The instant path has no events, and must not wait for the device's lock.
    let has_error = INSTANT.get().is_none() && device().has_event(id);
    count(|| {
        Err(if has_error {
            sys::FI_EAVAIL
        } else {
            sys::FI_EAGAIN
        })
    })
}

unsafe extern "C" fn read_event_error(
    queue: *mut sys::fid_eq,
    entry: *mut sys::fi_eq_err_entry,
    _flags: u64,
) -> isize {
    // SAFETY: invariants 1 and 2. As on EFA, the entry names no endpoint and no peer.
    count(|| unsafe {
        let status = device().take_event(id_of(queue)).ok_or(sys::FI_EAGAIN)?;
        entry.write(sys::fi_eq_err_entry {
            err: status.errno(settings()?.release) as c_int,
            prov_errno: status as c_int,
            ..Default::default()
        });
        Ok(size_of::<sys::fi_eq_err_entry>())
    })
}
