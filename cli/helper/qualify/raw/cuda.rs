//! The calls of the CUDA driver that the plugin never makes: allocating, mapping and copying.

use std::ffi::{c_int, c_uint, c_void};
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr;

use anyhow::{Result, ensure};
use libloading::Library;
use multirail_fabric::PciAddress;

use crate::qualify::memory::{SMALL_WORDS, Stamp, WORD_BYTES};

/// The granularity of mappings, and the size of every allocation here.
const BYTES: usize = 2 << 20;
const SMALL_BYTES: usize = SMALL_WORDS * WORD_BYTES;
const ATTRIBUTES_OF_PCI_ADDRESS: [c_int; 3] = [50, 33, 34];
const ATTRIBUTE_WRITES_ORDERING: c_int = 118;
const ORDERED_FOR_OWNER: c_int = 100;
const POINTER_BUFFER_ID: c_int = 7;
const STREAM_NON_BLOCKING: c_uint = 1;
const PINNED: c_int = 1;
const READ_AND_WRITE: c_int = 3;

/// Calls the driver's function of that name, whose arguments have those types in `cuda.h`.
macro_rules! call {
    ($cuda:expr, $name:ident($($value:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> c_int;
        let name = stringify!($name);
        // SAFETY: rule 4, and the signature is that of `cuda.h`.
        let status = unsafe { $cuda.library.get::<Function>(name.as_bytes()).map(|it| it($($value),*)) };
        check(name, status)
    }};
}

fn check(name: &str, status: Result<c_int, libloading::Error>) -> Result<()> {
    let status = status?;
    ensure!(status == 0, "{name} gave CUDA error {status}");
    Ok(())
}

/// A `CUmemLocationType`.
#[derive(Clone, Copy)]
pub(crate) enum Location {
    Device = 1,
    HostNuma = 3,
}

/// One GPU, whose context is current on the thread that opened it.
#[derive(Clone, Copy)]
pub(crate) struct Cuda {
    library: &'static Library,
    device: c_int,
}

impl Cuda {
    /// Opens the GPU at `nearest`, or else the first.
    pub(crate) fn open(nearest: Option<PciAddress>) -> Result<Self> {
        // SAFETY: the driver may be loaded at any time.
        let library = unsafe { Library::new("libcuda.so.1") }?;
        let first = Self {
            library: Box::leak(Box::new(library)),
            device: 0,
        };
        let (mut count, mut context) = (0, ptr::null_mut());
        call!(first, cuInit(0 => c_uint))?;
        call!(first, cuDeviceGetCount(&raw mut count => *mut c_int))?;
        let wanted =
            nearest.map(|it| [it.domain.into(), it.bus.into(), it.device.into()].map(Some));
        let mut all = (0..count).map(|device| Self { device, ..first });
        let is_nearest =
            |it: &Self| Some(ATTRIBUTES_OF_PCI_ADDRESS.map(|which| it.attribute(which))) == wanted;
        let cuda = all.find(is_nearest).unwrap_or(first);
        call!(cuda, cuDevicePrimaryCtxRetain(&raw mut context => *mut *mut c_void, cuda.device => c_int))?;
        call!(cuda, cuCtxSetCurrent(context => *mut c_void))?;
        Ok(cuda)
    }

    fn attribute(self, which: c_int) -> Option<c_int> {
        let mut value = 0;
        call!(self, cuDeviceGetAttribute(&raw mut value => *mut c_int, which => c_int, self.device => c_int)).ok()?;
        Some(value)
    }

    /// Whether CUDA says that this GPU sees a NIC's writes in order without a flush.
    pub(crate) fn orders_writes(self) -> bool {
        self.attribute(ATTRIBUTE_WRITES_ORDERING) >= Some(ORDERED_FOR_OWNER)
    }

    fn allocate(self) -> Result<usize> {
        let mut address = 0;
        call!(self, cuMemAlloc_v2(&raw mut address => *mut usize, BYTES => usize))?;
        Ok(address)
    }

    fn buffer_id(self, address: usize) -> Result<u64> {
        let mut id = 0;
        call!(self, cuPointerGetAttribute(&raw mut id => *mut u64, POINTER_BUFFER_ID => c_int, address => usize))?;
        Ok(id)
    }

    /// The address and the buffer id of an allocation, which is then freed.
    pub(crate) fn allocate_and_free(self) -> Result<(usize, u64)> {
        let address = self.allocate()?;
        let id = self.buffer_id(address);
        call!(self, cuMemFree_v2(address => usize))?;
        Ok((address, id?))
    }

    /// Zeroed memory that is never freed.
    pub(crate) fn buffer(self) -> Result<GpuBuffer> {
        let (address, zeroes) = (self.allocate()?, vec![0_u8; BYTES]);
        call!(self, cuMemcpyHtoD_v2(address => usize, zeroes.as_ptr() => *const u8, BYTES => usize))?;
        call!(self, cuStreamSynchronize(0 => usize))?;
        Ok(GpuBuffer {
            cuda: self,
            address,
        })
    }

    /// A stream that holds up no other. It is never destroyed.
    pub(crate) fn stream(self) -> Result<Stream> {
        let mut stream = 0;
        call!(self, cuStreamCreate(&raw mut stream => *mut usize, STREAM_NON_BLOCKING => c_uint))?;
        Ok(Stream(stream))
    }

    /// Addresses to map memory at. They are never given back.
    pub(crate) fn reserve(self) -> Result<Reservation> {
        let mut address = 0;
        call!(self, cuMemAddressReserve(&raw mut address => *mut usize, BYTES => usize, 0 => usize, 0 => usize, 0 => u64))?;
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
        let Self { cuda, address } = *self;
        let (id, count) = match location {
            Location::Device => (cuda.device, 1),
            Location::HostNuma => (0, 2),
        };
        // A `CUmemAllocationProp`, whose last half holds a pointer, and two `CUmemAccessDesc`.
        #[repr(C)]
        struct Properties([c_int; 4], [usize; 2]);
        let properties = Properties([PINNED, 0, location as c_int, id], [0; 2]);
        let rights = [
            [location as c_int, id, READ_AND_WRITE],
            [Location::Device as c_int, cuda.device, READ_AND_WRITE],
        ];
        let mut handle = 0;
        call!(cuda, cuMemCreate(&raw mut handle => *mut u64, BYTES => usize, &raw const properties => *const Properties, 0 => u64))?;
        let mapped = call!(cuda, cuMemMap(address => usize, BYTES => usize, 0 => usize, handle => u64, 0 => u64));
        call!(cuda, cuMemRelease(handle => u64)).and(mapped)?;
        let opened = call!(cuda, cuMemSetAccess(address => usize, BYTES => usize, rights.as_ptr() => *const [c_int; 3], count => usize));
        let outcome = opened.and_then(|()| work());
        call!(cuda, cuMemUnmap(address => usize, BYTES => usize)).and(outcome)
    }
}

/// GPU memory that holds the small area, a counter, and a copy of that area.
#[derive(Clone, Copy)]
pub(crate) struct GpuBuffer {
    cuda: Cuda,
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
        call!(self.cuda, cuStreamWaitValue64_v2(stream => usize, counter => usize, value => u64, 0 => c_uint))?;
        call!(self.cuda, cuMemcpyDtoDAsync_v2(aside => usize, self.address => usize, SMALL_BYTES => usize, stream => usize))
    }

    /// Waits for that copy, and says whether it is all `stamp`.
    pub(crate) fn copy_shows(self, stamp: Stamp, Stream(stream): Stream) -> Result<bool> {
        call!(self.cuda, cuStreamSynchronize(stream => usize))?;
        self.shows_at(Self::COPY_OFFSET, stamp)
    }

    fn shows_at(self, offset: usize, stamp: Stamp) -> Result<bool> {
        let mut words = vec![0_u64; SMALL_WORDS];
        let (to, from) = (words.as_mut_ptr(), self.address + offset);
        call!(self.cuda, cuMemcpyDtoH_v2(to => *mut u64, from => usize, SMALL_BYTES => usize))?;
        Ok(words.iter().all(|&word| word == stamp.0))
    }
}
