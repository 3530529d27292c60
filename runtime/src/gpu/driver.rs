//! The CUDA driver, loaded at run time. None of the calls made here disturbs a stream capture.
//!
//! # Access rules
//!
//! The driver is never unloaded once it works. It is given only integers to fill, addresses to
//! look up, and its own contexts and handles.
//!
//! # Evidence
//!
//! The GPU setups of the plugin's conformance suite.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;
use std::sync::LazyLock;

use libloading::Library;
use multirail_fabric::PciAddress;

type Status = c_int;

const NOT_SUPPORTED: Status = 801;
const POINTER_MEMORY_TYPE: c_int = 2;
const POINTER_BUFFER_ID: c_int = 7;
const POINTER_DEVICE_ORDINAL: c_int = 9;
const MEMORY_TYPE_DEVICE: c_uint = 2;
const HANDLE_DMA_BUF: c_int = 1;
const FLUSH_CURRENT_CONTEXT: c_int = 0;
const FLUSH_TO_OWNER: c_int = 100;
const ORDERED_FOR_OWNER: c_int = 100;
const CAPTURE_MODE_RELAXED: c_int = 2;

/// Values of `CUdevice_attribute`.
#[derive(Clone, Copy, Debug)]
pub(super) enum DeviceAttribute {
    PciBus = 33,
    PciDevice = 34,
    PciDomain = 50,
    /// `GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS`, whose low bit says that the host can flush.
    FlushOptions = 117,
    /// `GPU_DIRECT_RDMA_WRITES_ORDERING`: who sees a NIC's writes in order without a flush.
    WritesOrdering = 118,
    DmaBuf = 124,
}

/// An allocation of CUDA's, or one mapping of its virtual memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Allocation {
    /// CUDA never reuses one.
    pub(crate) id: u64,
    pub(crate) addresses: Range<usize>,
    /// The ordinal of the GPU that it is on, unless it is in host memory.
    pub(crate) gpu: Option<u32>,
}

/// A call to the CUDA driver that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call}: {name} (CUDA error {code})")]
#[non_exhaustive]
pub struct CudaError {
    /// The name of the call.
    pub call: &'static str,
    /// The driver's name for the error.
    pub name: &'static str,
    /// Its number.
    pub code: i32,
}

macro_rules! driver {
    ($($name:ident($($argument:ty),*);)*) => {
        #[derive(Debug)]
        #[allow(non_snake_case, reason = "the driver's names")]
        pub(super) struct Driver {
            $($name: unsafe extern "C" fn($($argument),*) -> Status,)*
            library: Library,
        }

        impl Driver {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the driver may be loaded at any time. These are the signatures in
                // `cuda.h` since CUDA 11.3, and the library is kept beside them.
                unsafe {
                    let library = Library::new("libcuda.so.1")?;
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        library,
                    })
                }
            }
        }
    };
}

driver! {
    cuInit(c_uint);
    cuGetErrorName(Status, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuPointerGetAttribute(*mut c_void, c_int, u64);
    cuMemGetAddressRange_v2(*mut u64, *mut usize, u64);
    cuMemRetainAllocationHandle(*mut u64, u64);
    cuMemRelease(u64);
    cuDevicePrimaryCtxRetain(*mut *mut c_void, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuCtxPushCurrent_v2(*mut c_void);
    cuCtxPopCurrent_v2(*mut *mut c_void);
    cuFlushGPUDirectRDMAWrites(c_int, c_int);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
}

impl Driver {
    /// The driver, or why there is none that works. It is never unloaded.
    pub(super) fn get() -> Result<&'static Self, &'static str> {
        static DRIVER: LazyLock<Result<Driver, String>> = LazyLock::new(|| {
            let driver = Driver::load().map_err(|error| error.to_string())?;
            // SAFETY: it has no preconditions.
            match driver.check("cuInit", unsafe { (driver.cuInit)(0) }) {
                Ok(()) => Ok(driver),
                Err(error) => Err(error.to_string()),
            }
        });
        DRIVER.as_ref().map_err(String::as_str)
    }

    /// Whether every GPU has `attribute`. It is false if the driver is too old to know the
    /// attribute.
    pub(super) fn all_have(&self, attribute: DeviceAttribute) -> bool {
        let has = |ordinal| {
            self.attribute(ordinal, attribute)
                .is_some_and(|it| it & 1 == 1)
        };
        let mut count = 0;
        // SAFETY: it writes one integer, to a place that is ours.
        unsafe { (self.cuDeviceGetCount)(&raw mut count) == 0 && (0..count).all(has) }
    }

    /// Whether the GPU with this ordinal sees a NIC's writes before any later write to it, as from
    /// Hopper on.
    pub(super) fn orders_writes(&self, ordinal: u32) -> bool {
        self.attribute(ordinal.cast_signed(), DeviceAttribute::WritesOrdering)
            >= Some(ORDERED_FOR_OWNER)
    }

    /// Where the GPU with this ordinal is, if there is one.
    pub(super) fn pci_address(&self, ordinal: u32) -> Option<PciAddress> {
        let attribute = |attribute| self.attribute(ordinal.cast_signed(), attribute);
        Some(PciAddress {
            domain: attribute(DeviceAttribute::PciDomain)? as u16,
            bus: attribute(DeviceAttribute::PciBus)? as u8,
            device: attribute(DeviceAttribute::PciDevice)? as u8,
            function: 0,
        })
    }

    fn attribute(&self, ordinal: c_int, attribute: DeviceAttribute) -> Option<c_int> {
        let (mut device, mut value) = (0, 0);
        // SAFETY: each call writes one integer, to a place that is ours.
        let is_known = unsafe {
            (self.cuDeviceGet)(&raw mut device, ordinal) == 0
                && (self.cuDeviceGetAttribute)(&raw mut value, attribute as c_int, device) == 0
        };
        is_known.then_some(value)
    }

    /// The ordinal of the GPU whose memory is at `address`, if it is any GPU's.
    pub(super) fn owner_of(&self, address: usize) -> Option<u32> {
        let attribute = |attribute| {
            let mut value: c_uint = 0;
            let place = (&raw mut value).cast();
            // SAFETY: both attributes are 32 bits wide, and the address is only looked up.
            let status = unsafe { (self.cuPointerGetAttribute)(place, attribute, address as u64) };
            (status == 0).then_some(value)
        };
        (attribute(POINTER_MEMORY_TYPE)? == MEMORY_TYPE_DEVICE)
            .then(|| attribute(POINTER_DEVICE_ORDINAL))?
    }

    /// The id and the addresses of the allocation or mapping at `address`.
    pub(super) fn allocation_at(&self, address: usize) -> Option<(u64, Range<usize>)> {
        let (address, mut id, mut start, mut len) = (address as u64, 0_u64, 0, 0);
        // SAFETY: each result is 64 bits wide, and the address is only looked up.
        let is_known = unsafe {
            (self.cuPointerGetAttribute)((&raw mut id).cast(), POINTER_BUFFER_ID, address) == 0
                && (self.cuMemGetAddressRange_v2)(&raw mut start, &raw mut len, address) == 0
        };
        is_known.then_some((id, start as usize..(start as usize).saturating_add(len)))
    }

    /// Whether `cuMemMap` put the memory at `address` there.
    pub(super) fn is_mapping(&self, address: usize) -> bool {
        let mut handle = 0;
        // SAFETY: the address is only looked up, and only a handle that we have retained is released.
        unsafe {
            (self.cuMemRetainAllocationHandle)(&raw mut handle, address as u64) == 0
                && (self.cuMemRelease)(handle) == 0
        }
    }

    /// Runs `work` with the primary context of the GPU with this ordinal current.
    pub(super) fn with_context<T>(
        &self,
        ordinal: u32,
        work: impl FnOnce() -> T,
    ) -> Result<T, CudaError> {
        let (mut device, mut context) = (0, ptr::null_mut());
        // SAFETY: each call writes to a place that is ours, and the context is used while it is retained.
        unsafe {
            self.check(
                "cuDeviceGet",
                (self.cuDeviceGet)(&raw mut device, ordinal.cast_signed()),
            )?;
            let status = (self.cuDevicePrimaryCtxRetain)(&raw mut context, device);
            self.check("cuDevicePrimaryCtxRetain", status)?;
            let pushed = self.check("cuCtxPushCurrent", (self.cuCtxPushCurrent_v2)(context));
            let result = pushed.map(|()| work());
            if result.is_ok() {
                (self.cuCtxPopCurrent_v2)(&raw mut context);
            }
            (self.cuDevicePrimaryCtxRelease_v2)(device);
            result
        }
    }

    /// A dmabuf of these whole `pages`. Drivers before CUDA 11.7 lack the call.
    pub(super) fn export_dmabuf(&self, pages: Range<usize>) -> Result<OwnedFd, CudaError> {
        type Export = unsafe extern "C" fn(*mut c_int, u64, usize, c_int, u64) -> Status;
        const CALL: &str = "cuMemGetHandleForAddressRange";
        let (mut fd, start) = (-1, pages.start as u64);
        // SAFETY: that is its signature in `cuda.h`. It writes a new descriptor, which is then ours.
        unsafe {
            let status = (self.library.get::<Export>(CALL.as_bytes()))
                .map_or(NOT_SUPPORTED, |it| {
                    it(&raw mut fd, start, pages.len(), HANDLE_DMA_BUF, 0)
                });
            self.check(CALL, status).map(|()| OwnedFd::from_raw_fd(fd))
        }
    }

    /// Makes what NICs have written visible to the GPU of this thread's context.
    pub(super) fn flush(&self) -> Result<(), CudaError> {
        // SAFETY: it has no preconditions.
        let status =
            unsafe { (self.cuFlushGPUDirectRDMAWrites)(FLUSH_CURRENT_CONTEXT, FLUSH_TO_OWNER) };
        self.check("cuFlushGPUDirectRDMAWrites", status)
    }

    /// Runs `work` in relaxed capture mode, so that its CUDA calls invalidate no thread's stream
    /// capture.
    pub(super) fn with_relaxed_capture<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps this thread's mode with the one in a place that is ours.
        let mut exchange = || unsafe { (self.cuThreadExchangeStreamCaptureMode)(&raw mut mode) };
        let relaxed = exchange() == 0;
        let result = work();
        if relaxed {
            exchange();
        }
        result
    }

    fn check(&self, call: &'static str, code: Status) -> Result<(), CudaError> {
        if code == 0 {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: it leaves null, or a pointer to a constant string of the driver. An error
        // leaves this module only while the driver is loaded for good.
        let name = unsafe {
            (self.cuGetErrorName)(code, &raw mut name);
            (!name.is_null()).then(|| CStr::from_ptr(name))
        };
        let name = name
            .and_then(|name| name.to_str().ok())
            .unwrap_or("unknown");
        Err(CudaError { call, name, code })
    }
}
