//! `fid_cq` and `fid_eq`.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::time::Instant;

use libfabric_sys::bindgen as sys;

use super::{
    absent, close, count, device, fid, id_of, publish, settings, shared, status, with_device,
};
use crate::device::{Completion, Device, ensure};
use crate::rules::{Status, broken};
use crate::settings::Fabric;

const DEFAULT_DEPTH: usize = 1024;
/// What `efa-direct` may write through a client's `err_data`, whatever size it is told.
const ERROR_DATA_BYTES: usize = 1024;

closed_by!(COMPLETIONS_FID, close_completions);
table!(COMPLETIONS: fi_ops_cq {
    read: read,
    readfrom: absent::of4,
    readerr: read_error,
    sread: absent::of5,
    sreadfrom: absent::of6,
    signal: absent::of1,
    strerror: explain,
});

closed_by!(EVENTS_FID, close_events);
table!(EVENTS: fi_ops_eq {
    read: read_event,
    readerr: read_event_error,
    write: absent::of5,
    sread: absent::of6,
    strerror: explain,
});

pub(super) unsafe extern "C" fn open_completions(
    domain: *mut sys::fid_domain,
    attributes: *mut sys::fi_cq_attr,
    out: *mut *mut sys::fid_cq,
    context: *mut c_void,
) -> c_int {
    let queue = sys::fid_cq {
        fid: fid(sys::FI_CLASS_CQ, context, &COMPLETIONS_FID),
        ops: shared(&COMPLETIONS),
    };
    // SAFETY: invariants 1 and 2.
    status(|| unsafe {
        let sys::fi_cq_attr {
            size,
            format,
            wait_obj,
            ..
        } = *attributes;
        let entry_bytes = match format {
            sys::fi_cq_format_FI_CQ_FORMAT_MSG => size_of::<sys::fi_cq_msg_entry>(),
            sys::fi_cq_format_FI_CQ_FORMAT_DATA => size_of::<sys::fi_cq_data_entry>(),
            sys::fi_cq_format_FI_CQ_FORMAT_TAGGED => size_of::<sys::fi_cq_tagged_entry>(),
            _ => size_of::<sys::fi_cq_entry>(),
        };
        ensure(wait_obj == sys::fi_wait_obj_FI_WAIT_NONE, sys::FI_ENOSYS)?;
        let depth = if size == 0 { DEFAULT_DEPTH } else { size };
        publish(
            out,
            device().open_queue(id_of(domain), depth, entry_bytes)?,
            queue,
        );
        Ok(())
    })
}

unsafe extern "C" fn close_completions(queue: *mut sys::fid) -> c_int {
    // SAFETY: invariant 2.
    unsafe { close::<sys::fid_cq>(queue.cast(), Device::close_queue) }
}

fn context_of(completion: &Completion) -> *mut c_void {
    ptr::with_exposed_provenance_mut(completion.context.map_or(0, |context| context.address()))
}

unsafe extern "C" fn read(queue: *mut sys::fid_cq, room: *mut c_void, len: usize) -> isize {
    // SAFETY: invariants 1 and 2. Each format is a prefix of the tagged one.
    count(|| unsafe {
        let id = id_of(queue);
        let completions = with_device(|device| device.read_queue(id, len, Instant::now()))?;
        let entry_bytes = device().entry_bytes(id);
        for (index, completion) in completions.iter().enumerate() {
            let entry = sys::fi_cq_tagged_entry {
                op_context: context_of(completion),
                flags: completion.flags.into(),
                len: completion.len,
                buf: ptr::null_mut(),
                data: completion.immediate.into(),
                tag: completion.tag,
            };
            (room.add(index * entry_bytes)).copy_from((&raw const entry).cast(), entry_bytes);
        }
        Ok(completions.len())
    })
}

unsafe extern "C" fn read_error(
    queue: *mut sys::fid_cq,
    entry: *mut sys::fi_cq_err_entry,
    _flags: u64,
) -> isize {
    // SAFETY: invariants 1 and 2. Fields are written one by one, as old clients lack the last.
    count(|| unsafe {
        let is_direct = device().fabric_of_queue(id_of(queue)) == Fabric::Direct;
        if is_direct && (1..ERROR_DATA_BYTES).contains(&(*entry).err_data_size) {
            broken(15, "fi_cq_readerr would overflow err_data");
        }
        let completion = device().read_error(id_of(queue))?;
        (*entry).op_context = context_of(&completion);
        (*entry).flags = completion.flags.into();
        (*entry).data = completion.immediate.into();
        ((*entry).buf, (*entry).len) = (ptr::null_mut(), 0);
        if completion.overflow > 0 {
            (*entry).len = completion.len;
        }
        ((*entry).tag, (*entry).olen) = (completion.tag, completion.overflow);
        (*entry).err_data_size = 0;
        (*entry).err = completion.status.errno(settings()?.release) as c_int;
        (*entry).prov_errno = completion.status as c_int;
        Ok(1)
    })
}

unsafe extern "C" fn explain<Queue>(
    _queue: *mut Queue,
    number: c_int,
    _data: *const c_void,
    room: *mut c_char,
    len: usize,
) -> *const c_char {
    let Some((point, words)) = Status::from_number(number).map(Status::rule) else {
        return c"unknown error".as_ptr();
    };
    if room.is_null() || len == 0 {
        return words.as_ptr();
    }
    let (format, point) = (c"point %d: %s".as_ptr(), c_int::from(point));
    // SAFETY: invariant 1, and the arguments fit the format.
    unsafe { libc::snprintf(room, len, format, point, words.as_ptr()) };
    room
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
    let has_error = device().has_event(unsafe { id_of(queue) });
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
