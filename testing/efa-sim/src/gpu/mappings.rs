//! CUDA's virtual memory management, on which PyTorch's expandable segments are built.
//!
//! A handle stands only for its device, so each mapping gets new memory, open to every GPU.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::slice;

use super::cuda::{CUresult, Out, answer, call, ordinal};
use super::{Failure, Ordinal, Result, arena, check, memory};
use crate::settings::Flaw;

const GRANULARITY: usize = 2 << 20;

/// A handle is this plus its device's ordinal.
const FIRST_HANDLE: u64 = 0xa110_0000;

/// A `CUmemAllocationProp`.
#[derive(Default)]
#[repr(C)]
struct Properties {
    kind: c_int,
    _handle_kinds: c_int,
    location_kind: c_int,
    device: c_int,
    _rest: [usize; 2],
}

/// A `CUmemAccessDesc`.
#[repr(C)]
struct Right {
    location_kind: c_int,
    _rest: [c_int; 2],
}

fn device_of(handle: u64) -> Result<Ordinal> {
    ordinal(handle.wrapping_sub(FIRST_HANDLE) as c_int)
}

fn pages(start: usize, len: usize) -> Result<Range<usize>> {
    check(len > 0 && len.is_multiple_of(GRANULARITY))?;
    Ok(start..start.checked_add(len).ok_or(Failure::InvalidValue)?)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    start: Out<'_, usize>,
    len: usize,
    _alignment: usize,
    _hint: usize,
    flags: u64,
) -> CUresult {
    answer(start, |_| {
        check(flags == 0)?;
        memory().reserve(pages(0, len)?.len())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(start: usize, len: usize) -> CUresult {
    call(|_| memory().unreserve(pages(start, len)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(
    handle: Out<'_, u64>,
    len: usize,
    properties: Option<&Properties>,
    flags: u64,
) -> CUresult {
    answer(handle, |_| {
        check(flags == 0).and(pages(0, len))?;
        Ok(FIRST_HANDLE + ordinal(properties.ok_or(Failure::InvalidValue)?.device)? as u64)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: u64) -> CUresult {
    call(|_| device_of(handle).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(
    out: Out<'_, usize>,
    _properties: *const c_void,
    _option: c_int,
) -> CUresult {
    answer(out, |_| Ok(GRANULARITY))
}

/// It fails for the memory of `cuMemAlloc`, which has no handle.
#[unsafe(no_mangle)]
extern "C" fn cuMemRetainAllocationHandle(handle: Out<'_, u64>, address: usize) -> CUresult {
    answer(handle, |_| {
        let memory = memory();
        check(memory.is_mapping(address))?;
        Ok(FIRST_HANDLE + memory.describe(address)?.device as u64)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationPropertiesFromHandle(
    out: Out<'_, Properties>,
    handle: u64,
) -> CUresult {
    const PINNED: c_int = 1;
    const ON_DEVICE: c_int = 1;
    answer(out, |_| {
        Ok(Properties {
            kind: PINNED,
            location_kind: ON_DEVICE,
            device: device_of(handle)? as c_int,
            ..Properties::default()
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(
    start: usize,
    len: usize,
    offset: usize,
    handle: u64,
    flags: u64,
) -> CUresult {
    call(|_| {
        check(offset == 0 && flags == 0)?;
        memory().map(device_of(handle)?, pages(start, len)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemSetAccess(
    start: usize,
    len: usize,
    rights: *const Right,
    count: usize,
) -> CUresult {
    const HOST_NUMA: c_int = 3;
    call(|_| {
        check(memory().pin(start, len).is_some())?;
        // SAFETY: the caller's contract.
        let rights = (!rights.is_null()).then(|| unsafe { slice::from_raw_parts(rights, count) });
        let is_for_cpu = rights
            .into_iter()
            .flatten()
            .any(|it| it.location_kind == HOST_NUMA);
        if is_for_cpu && !Flaw::HostWindow.is_on() {
            arena::open_to_cpu(start..start + len, true);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(start: usize, len: usize) -> CUresult {
    call(|_| {
        memory().unmap(pages(start, len)?)?;
        arena::open_to_cpu(start..start + len, false);
        Ok(())
    })
}
