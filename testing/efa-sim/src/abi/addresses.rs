//! `fid_av`.

use std::ffi::{c_int, c_void};

use libfabric_sys::bindgen as sys;

use super::{
    INSTANT, close, count, device, fid, hold_race_open, id_of, items, publish, shared, status,
    unsupported,
};
use crate::device::{Device, ensure};
use crate::wire::Name;

pub(super) const NOT_AVAILABLE: sys::fi_addr_t = u64::MAX;

closed_by!(FID, close_vector);
table!(VECTOR: fi_ops_av {
    insert: insert,
    insertsvc: unsupported::of6,
    insertsym: unsupported::of8,
    remove: remove,
    lookup: unsupported::of4,
    straddr: unsupported::text,
});

pub(super) unsafe extern "C" fn open(
    domain: *mut sys::fid_domain,
    _attributes: *mut sys::fi_av_attr,
    out: *mut *mut sys::fid_av,
    context: *mut c_void,
) -> c_int {
    let vector = sys::fid_av {
        fid: fid(sys::FI_CLASS_AV, context, &FID),
        ops: shared(&VECTOR),
    };
    // SAFETY: invariants 1 and 2.
    unsafe { publish(out, device().open_vector(id_of(domain)), vector) };
    0
}

unsafe extern "C" fn close_vector(vector: *mut sys::fid) -> c_int {
    // SAFETY: invariant 2.
    unsafe { close::<sys::fid_av>(vector.cast(), Device::close_vector) }
}

/// Returns how many addresses were good.
unsafe extern "C" fn insert(
    vector: *mut sys::fid_av,
    names: *const c_void,
    len: usize,
    slots: *mut sys::fi_addr_t,
    flags: u64,
    _context: *mut c_void,
) -> c_int {
    // SAFETY: invariants 1 and 2. Any bytes make a name.
    count(|| unsafe {
        ensure(flags & !u64::from(sys::FI_MORE) == 0, sys::FI_ENOSYS)?;
        let race = device().begin_insert(id_of(vector));
        hold_race_open(race);
        let mut inserted = 0;
        for index in 0..len {
            let name = names.cast::<Name>().add(index).read_unaligned();
            let slot = device().insert_address(id_of(vector), name);
            if let (Some(instant), Some(slot)) = (INSTANT.get(), slot) {
                instant.set_address(id_of(vector), slot, Some(name))?;
            }
            inserted += usize::from(slot.is_some());
            if !slots.is_null() {
                *slots.add(index) = slot.map_or(NOT_AVAILABLE, |slot| slot as u64);
            }
        }
        Ok(inserted)
    }) as c_int
}

unsafe extern "C" fn remove(
    vector: *mut sys::fid_av,
    slots: *mut sys::fi_addr_t,
    len: usize,
    _flags: u64,
) -> c_int {
    // SAFETY: invariants 1 and 2.
    let (vector, slots) = unsafe { (id_of(vector), items(slots, len)) };
    let remove = |&slot: &u64| {
        device().remove_address(vector, slot as usize)?;
        (INSTANT.get()).map_or(Ok(()), |it| it.set_address(vector, slot as usize, None))
    };
    status(|| slots.iter().try_for_each(remove))
}
