//! The calls of the CUDA driver that the plugin never makes: allocating, mapping and copying.

use std::ffi::{c_int, c_uint};
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr;

use anyhow::{Context, Result};
use multirail_cli::cuda::Device;
use multirail_fabric::PciAddress;

use crate::qualify::memory::{SMALL_WORDS, Stamp, WORD_BYTES};

/// The granularity of mappings, and the size of every allocation here.
const BYTES: usize = 2 << 20;
const SMALL_BYTES: usize = SMALL_WORDS * WORD_BYTES;
const ATTRIBUTE_WRITES_ORDERING: c_int = 118;
const ORDERED_FOR_OWNER: c_int = 100;
const POINTER_BUFFER_ID: c_int = 7;
const STREAM_NON_BLOCKING: c_uint = 1;
const PINNED: c_int = 1;
const READ_AND_WRITE: c_int = 3;

macro_rules! call {
    ($($call:tt)*) => {
        // SAFETY: rule 4, and the signature is that of `cuda.h`.
        unsafe { multirail_cli::cuda_call!($($call)*) }
    };
}

/// A `CUmemLocationType`.
#[derive(Clone, Copy)]
pub(crate) enum Location {
    Device = 1,
    HostNuma = 3,
}

/// One GPU, whose context is current on the thread that opened it.
#[derive(Clone, Copy)]
pub(crate) struct Cuda(Device);

impl Cuda {
    /// Opens the GPU at `nearest`, or else the first.
    pub(crate) fn open(nearest: Option<PciAddress>) -> Result<Self> {
        let (all, wanted) = (Device::all()?, nearest.map(|it| it.to_string()));
        let found = all.iter().find(|it| Some(&it.1) == wanted.as_ref());
        let &(device, _) = found.or(all.first()).context("CUDA shows no GPU")?;
        device.enter().map(|()| Self(device))
    }

    /// Whether CUDA says that this GPU sees a NIC's writes in order without a flush.
    pub(crate) fn orders_writes(self) -> bool {
        self.0.attribute(ATTRIBUTE_WRITES_ORDERING).ok() >= Some(ORDERED_FOR_OWNER)
    }

    fn allocate(self) -> Result<usize> {
        let mut address = 0;
        call!(cuMemAlloc_v2(&raw mut address => *mut usize, BYTES => usize))?;
        Ok(address)
    }

    fn buffer_id(self, address: usize) -> Result<u64> {
        let mut id = 0;
        call!(cuPointerGetAttribute(&raw mut id => *mut u64, POINTER_BUFFER_ID => c_int, address => usize))?;
        Ok(id)
    }

    /// The address and the buffer id of an allocation, which is then freed.
    pub(crate) fn allocate_and_free(self) -> Result<(usize, u64)> {
        let address = self.allocate()?;
        let id = self.buffer_id(address);
        call!(cuMemFree_v2(address => usize))?;
        Ok((address, id?))
    }

    /// Zeroed memory that is never freed.
    pub(crate) fn buffer(self) -> Result<GpuBuffer> {
        let (address, zeroes) = (self.allocate()?, vec![0_u8; BYTES]);
        call!(cuMemcpyHtoD_v2(address => usize, zeroes.as_ptr() => *const u8, BYTES => usize))?;
        call!(cuStreamSynchronize(0 => usize))?;
        Ok(GpuBuffer { address })
    }

    /// A stream that holds up no other. It is never destroyed.
    pub(crate) fn stream(self) -> Result<Stream> {
        let mut stream = 0;
        call!(cuStreamCreate(&raw mut stream => *mut usize, STREAM_NON_BLOCKING => c_uint))?;
        Ok(Stream(stream))
    }

    /// Addresses to map memory at. They are never given back.
    pub(crate) fn reserve(self) -> Result<Reservation> {
        let mut address = 0;
        call!(cuMemAddressReserve(&raw mut address => *mut usize, BYTES => usize, 0 => usize, 0 => usize, 0 => u64))?;
        Ok(Reservation {
            cuda: self,
            address,
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Stream(usize);

pub(crate) struct Reservation {
    cuda: Cuda,
    address: usize,
}

impl Reservation {
    /// The buffer id of new GPU memory that is mapped here, and then unmapped.
    pub(crate) fn map_and_unmap(&self) -> Result<u64> {
        self.while_mapped(Location::Device, || self.cuda.buffer_id(self.address))
    }

    /// Whether the CPU may store to new memory that is mapped here. The kernel makes the store, and so
    /// gives an error where we would crash.
    pub(crate) fn is_open_to_cpu(&self, location: Location) -> Result<bool> {
        self.while_mapped(location, || {
            let (reader, mut writer) = io::pipe()?;
            writer.write_all(&[1])?;
            let place = ptr::with_exposed_provenance_mut(self.address);
            // SAFETY: the address is reserved for us, and nothing refers to its byte.
            Ok(unsafe { libc::read(reader.as_raw_fd(), place, 1) } == 1)
        })
    }

    /// Maps memory at `location`, and opens it to that location and to the GPU, as NCCL does its own.
    fn while_mapped<T>(&self, location: Location, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (Device(device), address) = (self.cuda.0, self.address);
        let (id, count) = match location {
            Location::Device => (device, 1),
            Location::HostNuma => (0, 2),
        };
        // A `CUmemAllocationProp`, whose last half holds a pointer, and two `CUmemAccessDesc`.
        #[repr(C)]
        struct Properties([c_int; 4], [usize; 2]);
        let properties = Properties([PINNED, 0, location as c_int, id], [0; 2]);
        let rights = [
            [location as c_int, id, READ_AND_WRITE],
            [Location::Device as c_int, device, READ_AND_WRITE],
        ];
        let mut handle = 0;
        call!(cuMemCreate(&raw mut handle => *mut u64, BYTES => usize, &raw const properties => *const Properties, 0 => u64))?;
        let mapped =
            call!(cuMemMap(address => usize, BYTES => usize, 0 => usize, handle => u64, 0 => u64));
        call!(cuMemRelease(handle => u64)).and(mapped)?;
        let opened = call!(cuMemSetAccess(address => usize, BYTES => usize, rights.as_ptr() => *const [c_int; 3], count => usize));
        let outcome = opened.and_then(|()| work());
        call!(cuMemUnmap(address => usize, BYTES => usize)).and(outcome)
    }
}

/// GPU memory that holds the small area, a counter, and a copy of that area.
#[derive(Clone, Copy)]
pub(crate) struct GpuBuffer {
    address: usize,
}

impl GpuBuffer {
    pub(crate) const COUNTER_OFFSET: usize = SMALL_BYTES;
    const COPY_OFFSET: usize = 2 * SMALL_BYTES;

    pub(crate) fn addresses(self) -> Range<usize> {
        self.address..self.address + BYTES
    }

    /// Whether the GPU sees `stamp` in all of the small area.
    pub(crate) fn shows(self, stamp: Stamp) -> Result<bool> {
        self.shows_at(0, stamp)
    }

    /// Has the GPU wait until the counter is `value`, and then copy the small area aside.
    pub(crate) fn copy_aside_at(self, value: u64, Stream(stream): Stream) -> Result<()> {
        let (counter, aside) = (
            self.address + Self::COUNTER_OFFSET,
            self.address + Self::COPY_OFFSET,
        );
        call!(cuStreamWaitValue64_v2(stream => usize, counter => usize, value => u64, 0 => c_uint))?;
        call!(cuMemcpyDtoDAsync_v2(aside => usize, self.address => usize, SMALL_BYTES => usize, stream => usize))
    }

    /// Waits for that copy, and says whether it is all `stamp`.
    pub(crate) fn copy_shows(self, stamp: Stamp, Stream(stream): Stream) -> Result<bool> {
        call!(cuStreamSynchronize(stream => usize))?;
        self.shows_at(Self::COPY_OFFSET, stamp)
    }

    fn shows_at(self, offset: usize, stamp: Stamp) -> Result<bool> {
        let mut words = vec![0_u64; SMALL_WORDS];
        let (to, from) = (words.as_mut_ptr(), self.address + offset);
        call!(cuMemcpyDtoH_v2(to => *mut u64, from => usize, SMALL_BYTES => usize))?;
        Ok(words.iter().all(|&word| word == stamp.0))
    }
}
