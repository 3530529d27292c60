//! GPU memory, through whichever `libcuda.so.1` loads: NVIDIA's or the simulator's.

use std::ffi::{CStr, c_int, c_uint};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::LazyLock;

use libloading::Library;
use multirail_nccl_abi::client::GpuMemory;

use crate::setup::Setup;

static DRIVER: LazyLock<Result<Library, libloading::Error>> =
    // SAFETY: a CUDA driver may be loaded at any time, and this one stays.
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") });

/// Calls the driver, and gives its `CUresult`. The arguments must be those of `cuda.h`.
macro_rules! try_call {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        let driver = DRIVER.as_ref().unwrap();
        let function = driver.get::<unsafe extern "C" fn($($type),*) -> c_uint>(stringify!($name).as_bytes());
        function.unwrap()($($argument),*)
    }};
}

/// Calls the driver, and panics unless the call succeeds.
macro_rules! call {
    ($name:ident $arguments:tt) => {
        assert_eq!(try_call!($name $arguments), 0, stringify!($name))
    };
}

/// Finds no GPUs unless there is a driver that works.
pub(crate) fn gpu_count() -> c_int {
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    unsafe {
        if DRIVER.is_ok() && try_call!(cuInit(0 => c_uint)) == 0 {
            call!(cuDeviceGetCount(&mut count => *mut c_int));
        }
    }
    count
}

/// Such as `0000:53:00.0`.
pub(crate) fn pci_address(gpu: c_int) -> String {
    let (mut device, mut text) = (0, [0_u8; 32]);
    // SAFETY: the pointers are to locals, and the length is the array's.
    unsafe {
        call!(cuDeviceGet(&mut device => *mut c_int, gpu => c_int));
        call!(cuDeviceGetPCIBusId(text.as_mut_ptr() => *mut u8, text.len() as c_int => c_int, device => c_int));
    }
    let text = CStr::from_bytes_until_nul(&text).unwrap();
    text.to_string_lossy().to_lowercase()
}

/// Shows that the calling thread has the setup's GPU as its current context.
#[derive(Clone, Copy)]
pub(crate) struct Gpu(());

impl Gpu {
    pub(crate) fn enter() -> Self {
        static CONTEXT: LazyLock<usize> = LazyLock::new(|| {
            let (mut device, mut context) = (0, 0);
            // SAFETY: the pointers are to locals.
            unsafe {
                call!(cuInit(0 => c_uint));
                call!(cuDeviceGet(&mut device => *mut c_int, Setup::current().gpu => c_int));
                call!(cuDevicePrimaryCtxRetain(&mut context => *mut usize, device => c_int));
            }
            context
        });
        // SAFETY: the context is retained for good.
        unsafe { call!(cuCtxSetCurrent(*CONTEXT => usize)) };
        Self(())
    }

    /// Zeroes, which need not start a page.
    pub(crate) fn allocate(self, len: usize) -> Allocation {
        let mut base = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuMemAlloc_v2(&mut base => *mut usize, len => usize)) };
        self.write(base, &vec![0; len]);
        Allocation {
            base,
            used: base..base + len,
        }
    }

    /// Zeroes on whole pages of the host's size, as a dmabuf needs.
    pub(crate) fn allocate_pages(self, len: usize) -> Allocation {
        // SAFETY: it only reads a constant.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let len = len.next_multiple_of(page);
        let mut allocation = self.allocate(len + page);
        let start = allocation.base.next_multiple_of(page);
        allocation.used = start..start + len;
        allocation
    }

    pub(crate) fn write(self, address: usize, bytes: &[u8]) {
        // SAFETY: the source is a slice, and the driver checks the destination.
        unsafe {
            call!(cuMemcpyHtoD_v2(address => usize, bytes.as_ptr() => *const u8, bytes.len() => usize))
        };
        // That copy may return once it is staged. One in the other direction waits for it.
        self.read(address, bytes.len().min(1));
    }

    pub(crate) fn read(self, address: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: the destination has room, and the driver checks the source.
        unsafe {
            call!(cuMemcpyDtoH_v2(bytes.as_mut_ptr() => *mut u8, address => usize, len => usize))
        };
        bytes
    }

    /// Does `work` while this thread captures a stream, in the mode that restricts every thread.
    ///
    /// Panics if the capture does not survive.
    pub(crate) fn capturing<T>(self, work: impl FnOnce() -> T) -> T {
        const STREAM_PER_THREAD: usize = 2;
        const MODE_GLOBAL: c_uint = 0;
        // SAFETY: that stream always exists.
        unsafe {
            call!(cuStreamBeginCapture_v2(STREAM_PER_THREAD => usize, MODE_GLOBAL => c_uint))
        };
        let (outcome, mut graph) = (work(), 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuStreamEndCapture(STREAM_PER_THREAD => usize, &mut graph => *mut usize)) };
        outcome
    }
}

#[derive(Debug)]
pub(crate) struct Allocation {
    base: usize,
    used: Range<usize>,
}

impl Allocation {
    pub(crate) fn start(&self) -> usize {
        self.used.start
    }

    pub(crate) fn export(&self) -> OwnedFd {
        export(self.used.clone())
    }
}

/// A dmabuf of these pages.
pub(crate) fn export(pages: Range<usize>) -> OwnedFd {
    const DMA_BUF_FD: c_uint = 1;
    let mut fd = -1;
    // SAFETY: the pointer is to a local, and the descriptor that it gets is new.
    unsafe {
        call!(cuMemGetHandleForAddressRange(
            &mut fd => *mut c_int, pages.start => usize, pages.len() => usize, DMA_BUF_FD => c_uint, 0 => u64
        ));
        OwnedFd::from_raw_fd(fd)
    }
}

// SAFETY: the range lies in this value's own allocation, which only `drop` frees.
unsafe impl GpuMemory for Allocation {
    fn addresses(&self) -> Range<usize> {
        self.used.clone()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        Gpu::enter();
        // SAFETY: `allocate` gave the address.
        unsafe { call!(cuMemFree_v2(self.base => usize)) };
    }
}

/// Addresses whose memory the test frees when it likes, as a user does under NCCL.
#[derive(Debug)]
pub(crate) struct Lent(pub(crate) Range<usize>);

// SAFETY: the memory is mapped whenever a request uses it.
unsafe impl GpuMemory for Lent {
    fn addresses(&self) -> Range<usize> {
        self.0.clone()
    }
}

/// Memory made of several mappings side by side, as PyTorch's expandable segments are.
#[derive(Debug)]
pub(crate) struct Segments(Range<usize>);

impl Segments {
    pub(crate) const EACH_BYTES: usize = 2 << 20;

    pub(crate) fn new(_: Gpu, count: usize) -> Self {
        let (mut start, len) = (0, count * Self::EACH_BYTES);
        // SAFETY: the pointer is to a local.
        unsafe {
            call!(cuMemAddressReserve(&mut start => *mut usize, len => usize, 0 => usize, 0 => usize, 0 => u64))
        };
        let segments = Self(start..start + len);
        (0..count).for_each(|index| segments.map(index));
        segments
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.0.clone()
    }

    /// Frees one segment's memory, and puts new memory at its addresses.
    pub(crate) fn remap(&self, index: usize) {
        let start = self.0.start + index * Self::EACH_BYTES;
        // SAFETY: those addresses are one of our mappings.
        unsafe { call!(cuMemUnmap(start => usize, Self::EACH_BYTES => usize)) };
        self.map(index);
    }

    fn map(&self, index: usize) {
        const PINNED: c_int = 1;
        const ON_DEVICE: c_int = 1;
        const READ_WRITE: c_int = 3;
        /// `CUmemAllocationProp`.
        #[repr(C)]
        struct Properties {
            kinds: [c_int; 2],
            location: [c_int; 2],
            windows_only: usize,
            /// The second is `gpuDirectRDMACapable`.
            flags: [u8; 8],
        }
        let gpu = Setup::current().gpu;
        let properties = Properties {
            kinds: [PINNED, 0],
            location: [ON_DEVICE, gpu],
            windows_only: 0,
            flags: [0, 1, 0, 0, 0, 0, 0, 0],
        };
        let (start, len) = (self.0.start + index * Self::EACH_BYTES, Self::EACH_BYTES);
        let (mut handle, access) = (0, [ON_DEVICE, gpu, READ_WRITE]);
        // SAFETY: the pointers are to locals, and the addresses are reserved and bare.
        unsafe {
            call!(cuMemCreate(&mut handle => *mut u64, len => usize, &properties => *const Properties, 0 => u64));
            call!(cuMemMap(start => usize, len => usize, 0 => usize, handle => u64, 0 => u64));
            call!(cuMemSetAccess(start => usize, len => usize, &access => *const [c_int; 3], 1 => usize));
            call!(cuMemRelease(handle => u64));
        }
    }
}

impl Drop for Segments {
    fn drop(&mut self) {
        // SAFETY: `new` reserved the addresses, and each segment is mapped.
        unsafe {
            for start in self.0.clone().step_by(Self::EACH_BYTES) {
                call!(cuMemUnmap(start => usize, Self::EACH_BYTES => usize));
            }
            call!(cuMemAddressFree(self.0.start => usize, self.0.len() => usize));
        }
    }
}
