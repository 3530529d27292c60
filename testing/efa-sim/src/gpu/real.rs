//! A real GPU's memory, which the NICs and the pretend GDRCopy reach by the real driver's copies.
//!
//! The copies have a stream and a pinned buffer of their own. Anything that they shared with the client
//! could be held by a kernel that waits for them.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use libloading::Library;

use super::Ordinal;

const STAGE_BYTES: usize = 64 << 10;
const POINTER_MEMORY_TYPE: c_int = 2;
const POINTER_DEVICE_ORDINAL: c_int = 9;
const MEMORY_TYPE_DEVICE: c_uint = 2;
const STREAM_NON_BLOCKING: c_uint = 1;
const CAPTURE_MODE_RELAXED: c_int = 2;

/// Calls a function of the driver, whose `CUresult` it gives. The arguments' types make its signature.
macro_rules! call {
    ($gpu:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> c_int;
        let function = $gpu.driver.get::<Function>(stringify!($name).as_bytes());
        function.expect(concat!("the CUDA driver has no ", stringify!($name)))($($argument),*)
    }};
}

/// The same, for a call that must succeed.
macro_rules! must {
    ($gpu:expr, $name:ident $arguments:tt) => {
        assert_eq!(call!($gpu, $name $arguments), 0, "{} failed", stringify!($name))
    };
}

/// The first GPU.
#[derive(Debug)]
pub(super) struct RealGpu {
    driver: Library,
    context: usize,
    stream: usize,
    stage: usize,
}

impl RealGpu {
    pub(super) fn open() -> Self {
        // SAFETY: the driver may be loaded at any time. Each call has the signature in `cuda.h`, and
        // writes only to a local.
        unsafe {
            let driver = Library::new("libcuda.so.1").expect("EFA_SIM_REAL_GPU needs CUDA");
            let (mut context, mut stream, mut stage) = (0, 0, 0);
            let mut gpu = Self {
                driver,
                context,
                stream,
                stage,
            };
            must!(gpu, cuInit(0 => c_uint));
            must!(gpu, cuDevicePrimaryCtxRetain(&raw mut context => *mut usize, 0 => c_int));
            gpu.context = context;
            gpu.in_context(|| {
                must!(gpu, cuStreamCreate(&raw mut stream => *mut usize, STREAM_NON_BLOCKING => c_uint));
                must!(gpu, cuMemAllocHost_v2(&raw mut stage => *mut usize, STAGE_BYTES => usize));
            });
            Self {
                stream,
                stage,
                ..gpu
            }
        }
    }

    /// The GPU whose memory is at `address`, if it is any GPU's.
    pub(super) fn owner_of(&self, address: usize) -> Option<Ordinal> {
        let attribute = |attribute| {
            let mut value: c_uint = 0;
            // SAFETY: both attributes are 32 bits wide, and the address is only looked up.
            let status = unsafe {
                call!(self, cuPointerGetAttribute(&raw mut value => *mut c_uint, attribute => c_int, address => usize))
            };
            (status == 0).then_some(value)
        };
        attribute(POINTER_MEMORY_TYPE).filter(|&it| it == MEMORY_TYPE_DEVICE)?;
        attribute(POINTER_DEVICE_ORDINAL).map(|it| it as Ordinal)
    }

    pub(super) fn read(&mut self, address: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        for (from, part) in (address..)
            .step_by(STAGE_BYTES)
            .zip(bytes.chunks_mut(STAGE_BYTES))
        {
            self.copy(self.stage, from, part.len());
            // SAFETY: the stage has that many bytes, and `&mut self` keeps other copies off it.
            unsafe { self.stage().copy_to(part.as_mut_ptr(), part.len()) };
        }
        bytes
    }

    pub(super) fn write(&mut self, address: usize, bytes: &[u8]) {
        for (to, part) in (address..)
            .step_by(STAGE_BYTES)
            .zip(bytes.chunks(STAGE_BYTES))
        {
            // SAFETY: as in `read`.
            unsafe { self.stage().copy_from(part.as_ptr(), part.len()) };
            self.copy(to, self.stage, part.len());
        }
    }

    fn stage(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.stage)
    }

    fn copy(&self, to: usize, from: usize, len: usize) {
        // SAFETY: one side is the stage, and the driver refuses the other unless it is its own memory.
        self.in_context(|| unsafe {
            must!(self, cuMemcpyAsync(to => usize, from => usize, len => usize, self.stream => usize));
            must!(self, cuStreamSynchronize(self.stream => usize));
        });
    }

    /// Runs `work` with the GPU's context current, in a mode that disturbs no stream capture.
    fn in_context(&self, work: impl FnOnce()) {
        let (mut mode, mut popped) = (CAPTURE_MODE_RELAXED, ptr::null_mut());
        // SAFETY: the context is retained for good, and each call writes only to a local.
        unsafe {
            must!(self, cuThreadExchangeStreamCaptureMode(&raw mut mode => *mut c_int));
            must!(self, cuCtxPushCurrent_v2(self.context => usize));
            work();
            must!(self, cuCtxPopCurrent_v2(&raw mut popped => *mut *mut c_void));
            must!(self, cuThreadExchangeStreamCaptureMode(&raw mut mode => *mut c_int));
        }
    }
}
