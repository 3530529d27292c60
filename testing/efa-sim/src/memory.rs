//! The client's memory, as a NIC reaches it: at any time, and from another thread.
//!
//! It copies only bytes that a client has posted or registered, under the device's lock, which
//! closing a region or an endpoint also takes. As with a NIC, those copies race with a client that
//! touches bytes in flight. The check that they are mapped is a diagnostic: it misses memory that
//! was freed, protected or mapped anew.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::gpu::{self, Pin};
use crate::rules::broken;

pub(crate) fn page_bytes() -> usize {
    rustix::param::page_size()
}

/// Bytes that the client has lent to the provider.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    address: usize,
    len: usize,
    /// Set in a registration of GPU memory.
    window: Option<GpuWindow>,
}

/// How one NIC reaches GPU memory.
#[derive(Clone, Copy, Debug)]
struct GpuWindow {
    pin: Pin,
    /// From the NIC's addresses to the GPU's. A dmabuf may be registered at any address.
    shift: usize,
    /// That NIC, if its writes need a flush.
    hidden_by: Option<usize>,
}

impl Span {
    /// # Safety
    ///
    /// Whenever libfabric's contract lets a provider read or write these bytes, they are either
    /// fit for that or unmapped. The device touches them at no other time.
    pub(crate) unsafe fn new(address: usize, len: usize) -> Self {
        Self {
            address,
            len,
            window: None,
        }
    }

    /// The same addresses, standing for the GPU memory at `gpu_address`.
    pub(crate) fn onto_gpu(self, pin: Pin, gpu_address: usize, hidden_by: Option<usize>) -> Self {
        let shift = gpu_address.wrapping_sub(self.address);
        let window = Some(GpuWindow {
            pin,
            shift,
            hidden_by,
        });
        Self { window, ..self }
    }

    pub(crate) fn gpu(self) -> Option<gpu::Ordinal> {
        self.window.map(|window| window.pin.device)
    }

    pub(crate) fn address(self) -> usize {
        self.address
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// The `len` bytes at `address`, if they all lie in this span.
    pub(crate) fn within(self, address: usize, len: usize) -> Option<Self> {
        let end = address.checked_sub(self.address)?.checked_add(len)?;
        (end <= self.len).then_some(Self {
            address,
            len,
            ..self
        })
    }

    /// What this span has of the offsets in `part`.
    pub(crate) fn part(self, part: Range<usize>) -> Self {
        let (start, end) = (part.start.min(self.len), part.end.min(self.len));
        Self {
            address: self.address + start,
            len: end.saturating_sub(start),
            ..self
        }
    }

    pub(crate) fn is_mapped(self) -> bool {
        let slack = self.address % page_bytes();
        let page = ptr::without_provenance_mut(self.address - slack);
        // Linux would round a greater length up to zero, and find all of that mapped.
        self.len <= isize::MAX as usize
            // SAFETY: with this flag, Linux only checks that the range is mapped.
            && unsafe { libc::msync(page, self.len + slack, libc::MS_ASYNC) == 0 }
    }

    fn start(self) -> *mut u8 {
        if self.len > 0 && gpu::is_gpu_address(self.address) {
            broken(17, "the provider's CPU was given GPU memory as host memory");
        }
        if self.len > 0 && !self.is_mapped() {
            broken(16, "memory was unmapped under a live operation");
        }
        ptr::with_exposed_provenance_mut(self.address)
    }

    pub(crate) fn read(self) -> Vec<u8> {
        if let Some(GpuWindow { pin, shift, .. }) = self.window {
            return gpu::memory().read(pin, self.address.wrapping_add(shift), self.len);
        }
        let mut bytes = vec![0; self.len];
        // SAFETY: the promise made to `new`, and `start` has found the bytes mapped.
        unsafe { self.start().copy_to(bytes.as_mut_ptr(), self.len) };
        bytes
    }

    /// Writes as much of `bytes` as fits, in no particular order.
    pub(crate) fn write(self, bytes: &[u8]) {
        let len = bytes.len().min(self.len);
        if let Some(window) = self.window {
            let address = self.address.wrapping_add(window.shift);
            return gpu::memory().write(window.pin, address, &bytes[..len], window.hidden_by);
        }
        // SAFETY: as in `read`.
        unsafe { self.start().copy_from(bytes.as_ptr(), len) };
    }

    /// As `write`, but whoever sees one byte also sees all those before it.
    fn write_in_order(self, bytes: &[u8]) {
        if self.window.is_some() {
            return self.write(bytes);
        }
        let start = self.start();
        for (offset, &byte) in bytes.iter().enumerate().take(self.len) {
            // SAFETY: as in `read`.
            unsafe { AtomicU8::from_ptr(start.add(offset)) }.store(byte, Ordering::Release);
        }
    }
}

/// The segments of `spans` that hold these offsets of the whole.
fn segments(spans: &[Span], part: Range<usize>) -> impl Iterator<Item = Span> {
    spans.iter().scan(0, move |before: &mut usize, span| {
        let segment =
            span.part(part.start.saturating_sub(*before)..part.end.saturating_sub(*before));
        *before += span.len;
        Some(segment)
    })
}

pub(crate) fn gather(spans: &[Span], part: Range<usize>) -> Vec<u8> {
    let segments: Vec<_> = segments(spans, part).map(Span::read).collect();
    segments.concat()
}

/// Writes as much of `bytes` as fits.
pub(crate) fn scatter(spans: &[Span], offset: usize, mut bytes: &[u8], in_order: bool) {
    for segment in segments(spans, offset..offset + bytes.len()) {
        match in_order {
            true => segment.write_in_order(bytes),
            false => segment.write(bytes),
        }
        bytes = &bytes[segment.len..];
    }
}
