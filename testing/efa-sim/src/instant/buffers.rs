//! The client's host memory, reached with no check and no system call.
//!
//! It copies posted buffers, and the remote range of a write or a read, without checking key or
//! range.
#![allow(unsafe_code)]

use std::ptr;

use crate::device::limits;
use crate::gpu::is_gpu_address;
use crate::rules::broken;

/// One or two buffers of an operation, as addresses and lengths.
///
/// Only host memory that fits a packet is ever copied: on EFA the NIC moves the rest, at no cost to the CPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HostBuffers([(usize, usize); 2]);

impl HostBuffers {
    /// # Safety
    ///
    /// These are being posted. They, and the remote range of a write or a read, are the pretend GPU's,
    /// or host memory of this process, which libfabric's contract lends to the provider until the operation ends.
    #[inline(always)]
    pub(crate) unsafe fn new(ranges: &[libc::iovec]) -> Self {
        if ranges.len() > 2 {
            broken(2, "an instant operation has at most two buffers");
        }
        let segment = |it: &libc::iovec| (it.iov_base.expose_provenance(), it.iov_len);
        Self([0, 1].map(|index| ranges.get(index).map_or((0, 0), segment)))
    }

    fn at(address: usize, len: usize) -> Self {
        Self([(address, len), (0, 0)])
    }

    #[inline(always)]
    pub(super) fn len(self) -> usize {
        self.0[0].1 + self.0[1].1
    }

    /// Copies as much as fits.
    #[inline(always)]
    pub(super) fn copy_into(self, destination: Self) {
        if self.len() > limits::PACKET_BYTES {
            return;
        }
        let [head, tail] = self.0;
        destination.write_at(0, head);
        if tail.1 > 0 {
            destination.write_at(head.1, tail);
        }
    }

    #[inline(always)]
    fn write_at(self, mut offset: usize, (mut source, mut left): (usize, usize)) {
        for (address, room) in self.0 {
            let len = left.min(room.saturating_sub(offset));
            if len > 0 && !is_gpu_address(source) && !is_gpu_address(address) {
                let from = ptr::with_exposed_provenance::<u8>(source);
                // SAFETY: the promise made to `new`, or a slice that the caller here borrows.
                unsafe { from.copy_to(ptr::with_exposed_provenance_mut(address + offset), len) };
            }
            (source, left, offset) = (source + len, left - len, offset.saturating_sub(room));
        }
    }

    /// Carries out the write whose buffers these are.
    #[inline(always)]
    pub(super) fn place_at(self, remote: u64) {
        self.copy_into(Self::at(remote as usize, self.len()));
    }

    /// Carries out the read whose buffers these are.
    pub(super) fn fetch_from(self, remote: u64) {
        Self::at(remote as usize, self.len()).copy_into(self);
    }

    pub(super) fn fill(self, bytes: &[u8]) {
        Self::lend(bytes, |source| source.copy_into(self));
    }

    /// Lets `body` use `bytes` as a source. It must neither keep them nor write to them.
    pub(super) fn lend<T>(bytes: &[u8], body: impl FnOnce(Self) -> T) -> T {
        body(Self::at(bytes.as_ptr().expose_provenance(), bytes.len()))
    }

    /// Empty if these are too long to copy.
    pub(super) fn to_vec(self) -> Vec<u8> {
        let is_copied = self.len() <= limits::PACKET_BYTES;
        let mut bytes = vec![0; usize::from(is_copied) * self.len()];
        let room = Self::at(bytes.as_mut_ptr().expose_provenance(), bytes.len());
        self.copy_into(room);
        bytes
    }
}
