//! The entry points of GDRCopy's `libgdrapi.so`, by which the CPU reaches GPU memory (point 20).
//!
//! Callers keep `gdrapi.h`'s contract: a handle came from here, and a pointer is valid for what the
//! header says. Handles are never freed, so that a late use is noticed. A mapping is a range of the
//! GPUs' addresses that nothing backs, and its addresses are never followed.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::{process, slice};

use libc::{EAGAIN, EINVAL, ENOMEM};

use super::cuda::Out;
use super::memory::gpu_pages;
use super::{GPU_PAGE_BYTES, Memory, Pin, is_gpu_address, memory};
use crate::memory::page_bytes;
use crate::rules::broken;
use crate::settings::{GdrcopySettings, Version};

const OLDEST_DRIVER: Version = Version(2, 0);
/// This value serves both as a mapping's type and as the flag that asks for it.
const WRITE_COMBINING: c_int = 1;

static SETTINGS: LazyLock<GdrcopySettings> = LazyLock::new(|| {
    GdrcopySettings::from_environment().unwrap_or_else(|why| {
        eprintln!("efa-sim: {why}");
        process::abort()
    })
});

/// What a `gdr_t` points to.
struct Session {
    driver: Version,
    /// `None` once it is closed.
    buffers: Mutex<Option<Vec<&'static Buffer>>>,
}

/// What a `gdr_mh_t` holds. Its atomics are used only under the lock of [`memory`].
struct Buffer {
    pin: Pin,
    pages: Range<usize>,
    starts_page: bool,
    is_pinned: AtomicBool,
    mapping_start: AtomicUsize,
    /// Zero while it is not mapped.
    mapping_len: AtomicUsize,
}

/// A `gdr_info_v1_t`.
#[repr(C)]
struct Info {
    address: u64,
    len: u64,
    page_bytes: u32,
    cycles: u64,
    cycles_per_ms: u32,
    /// The bits `mapped` and `wc_mapping`.
    flags: u32,
}

/// A `gdr_info_v2_t`.
#[repr(C)]
struct InfoV2 {
    info: Info,
    mapping_type: c_int,
}

impl Session {
    fn with_buffers<T>(&self, body: impl FnOnce(&mut Vec<&'static Buffer>) -> T) -> T {
        match &mut *self
            .buffers
            .lock()
            .expect("the pretend GDRCopy has panicked")
        {
            Some(buffers) => body(buffers),
            None => broken(20, "GDRCopy was used after gdr_close"),
        }
    }
}

impl Buffer {
    fn mapping(&self, _locked: &Memory) -> Range<usize> {
        if !self.is_pinned.load(Relaxed) {
            broken(20, "a GDRCopy handle was used after it was unpinned");
        }
        let start = self.mapping_start.load(Relaxed);
        start..start + self.mapping_len.load(Relaxed)
    }

    fn unmap(&self, memory: &mut Memory) {
        let mapping = self.mapping(memory);
        if !mapping.is_empty() {
            (memory.unreserve(gpu_pages(mapping))).expect("gdr_map reserved them");
            self.mapping_len.store(0, Relaxed);
        }
    }

    fn unpin(&self) {
        let mut memory = memory();
        self.unmap(&mut memory);
        self.is_pinned.store(false, Relaxed);
    }

    fn info(&self) -> Info {
        Info {
            address: self.pages.start as u64,
            len: self.pages.len() as u64,
            page_bytes: GPU_PAGE_BYTES as u32,
            cycles: 0,
            cycles_per_ms: 0,
            flags: u32::from(!self.mapping(&memory()).is_empty()) * 0b11,
        }
    }

    /// Gives `body` the GPU's address for `mapped`, unless there are no bytes to copy.
    fn copy(
        &self,
        mapped: usize,
        host: usize,
        len: usize,
        body: impl FnOnce(&mut Memory, usize),
    ) -> c_int {
        let mut memory = memory();
        let mapping = self.mapping(&memory);
        if mapping.is_empty() {
            return EINVAL;
        }
        if len > 0 {
            if !mapping.contains(&mapped) || len > mapping.end - mapped || is_gpu_address(host) {
                broken(
                    20,
                    "a copy was not between its handle's mapping and host memory",
                );
            }
            body(&mut memory, self.pages.start + (mapped - mapping.start));
        }
        0
    }
}

/// For a call that older libraries do not export.
fn require_library(version: Version, call: &str) {
    if SETTINGS.library < version {
        broken(20, format!("this version of GDRCopy has no {call}"));
    }
}

fn give_version(version: Version, major: &mut MaybeUninit<c_int>, minor: &mut MaybeUninit<c_int>) {
    major.write(version.0.into());
    minor.write(version.1.into());
}

#[unsafe(no_mangle)]
extern "C" fn gdr_runtime_get_version(
    major: &mut MaybeUninit<c_int>,
    minor: &mut MaybeUninit<c_int>,
) {
    give_version(SETTINGS.library, major, minor);
}

#[unsafe(no_mangle)]
extern "C" fn gdr_driver_get_version(
    session: &Session,
    major: &mut MaybeUninit<c_int>,
    minor: &mut MaybeUninit<c_int>,
) -> c_int {
    session.with_buffers(|_| give_version(session.driver, major, minor));
    0
}

#[unsafe(no_mangle)]
extern "C" fn gdr_open() -> Option<&'static Session> {
    let driver = SETTINGS.driver.filter(|&it| it >= OLDEST_DRIVER)?;
    let buffers = Mutex::new(Some(Vec::new()));
    Some(Box::leak(Box::new(Session { driver, buffers })))
}

#[unsafe(no_mangle)]
extern "C" fn gdr_close(session: &Session) -> c_int {
    session.with_buffers(|buffers| buffers.iter().for_each(|it| it.unpin()));
    *session.buffers.lock().expect("it was just used") = None;
    0
}

#[unsafe(no_mangle)]
extern "C" fn gdr_pin_buffer(
    session: &Session,
    address: usize,
    len: usize,
    token: u64,
    address_space: u32,
    handle: Out<'_, &'static Buffer>,
) -> c_int {
    let is_valid = token == 0 && address_space == 0 && len > 0 && address <= isize::MAX as usize;
    let (Some(handle), true) = (handle, is_valid && len <= isize::MAX as usize) else {
        return EINVAL;
    };
    let pages = gpu_pages(address..address + len);
    let Some(pin) = memory().pin_gpu_pages(&pages) else {
        return EINVAL;
    };
    let buffer = Box::leak(Box::new(Buffer {
        pin,
        starts_page: address == pages.start,
        pages,
        is_pinned: true.into(),
        mapping_start: 0.into(),
        mapping_len: 0.into(),
    }));
    session.with_buffers(|buffers| buffers.push(*handle.write(buffer)));
    0
}

/// Only platforms with coherent GPUs take its one flag, `GDR_PIN_FLAG_FORCE_PCIE`.
#[unsafe(no_mangle)]
extern "C" fn gdr_pin_buffer_v2(
    session: &Session,
    address: usize,
    len: usize,
    flags: u32,
    handle: Out<'_, &'static Buffer>,
) -> c_int {
    require_library(Version(2, 5), "gdr_pin_buffer_v2");
    match flags {
        0 => gdr_pin_buffer(session, address, len, 0, 0, handle),
        _ => EINVAL,
    }
}

#[unsafe(no_mangle)]
extern "C" fn gdr_unpin_buffer(session: &Session, buffer: &Buffer) -> c_int {
    session.with_buffers(|buffers| buffers.retain(|&it| !std::ptr::eq(it, buffer)));
    buffer.unpin();
    0
}

#[unsafe(no_mangle)]
extern "C" fn gdr_get_info(_: &Session, buffer: &Buffer, out: &mut MaybeUninit<Info>) -> c_int {
    out.write(buffer.info());
    0
}

#[unsafe(no_mangle)]
extern "C" fn gdr_get_info_v2(
    _: &Session,
    buffer: &Buffer,
    out: &mut MaybeUninit<InfoV2>,
) -> c_int {
    require_library(Version(2, 4), "gdr_get_info_v2");
    let info = buffer.info();
    let mapping_type = c_int::from(info.flags != 0) * WRITE_COMBINING;
    out.write(InfoV2 { info, mapping_type });
    0
}

#[unsafe(no_mangle)]
extern "C" fn gdr_map(
    _: &Session,
    buffer: &Buffer,
    out: &mut MaybeUninit<usize>,
    len: usize,
) -> c_int {
    let mut memory = memory();
    if !buffer.mapping(&memory).is_empty() {
        return EAGAIN;
    }
    if !buffer.starts_page || !(1..=buffer.pages.len()).contains(&len) {
        return EINVAL;
    }
    let Ok(start) = memory.reserve(len.next_multiple_of(GPU_PAGE_BYTES)) else {
        return ENOMEM;
    };
    buffer.mapping_start.store(*out.write(start), Relaxed);
    (buffer.mapping_len).store(len.next_multiple_of(page_bytes()), Relaxed);
    0
}

#[unsafe(no_mangle)]
extern "C" fn gdr_map_v2(
    session: &Session,
    buffer: &Buffer,
    out: &mut MaybeUninit<usize>,
    len: usize,
    flags: c_int,
) -> c_int {
    require_library(Version(2, 5), "gdr_map_v2");
    match flags {
        0 | WRITE_COMBINING => gdr_map(session, buffer, out, len),
        _ => EINVAL,
    }
}

#[unsafe(no_mangle)]
extern "C" fn gdr_unmap(_: &Session, buffer: &Buffer, start: usize, len: usize) -> c_int {
    let mut memory = memory();
    let mapping = buffer.mapping(&memory);
    if mapping.is_empty() {
        return EINVAL;
    }
    if (start, len.div_ceil(page_bytes())) != (mapping.start, mapping.len() / page_bytes()) {
        broken(20, "gdr_unmap was not given the range that gdr_map made");
    }
    buffer.unmap(&mut memory);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gdr_copy_to_mapping(
    buffer: &Buffer,
    to: usize,
    from: *const u8,
    len: usize,
) -> c_int {
    buffer.copy(to, from.addr(), len, |memory, address| {
        // SAFETY: the caller's contract.
        memory.store(buffer.pin, address, unsafe {
            slice::from_raw_parts(from, len)
        });
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gdr_copy_from_mapping(
    buffer: &Buffer,
    to: *mut u8,
    from: usize,
    len: usize,
) -> c_int {
    buffer.copy(from, to.addr(), len, |memory, address| {
        let bytes = memory.load(buffer.pin, address, len);
        // SAFETY: the caller's contract.
        unsafe { to.copy_from(bytes.as_ptr(), len) };
    })
}
