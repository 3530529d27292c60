//! Pretend GPUs, which the pretend CUDA driver, GDRCopy and the NICs share (point 17).
//!
//! They work without the provider. Whoever holds both locks takes the device's first.

mod arena;
mod contexts;
mod cuda;
mod dmabuf;
mod gdrcopy;
mod mappings;
mod memory;
mod real;
mod runtime;
mod streams;

use std::sync::{LazyLock, Mutex, MutexGuard};

pub(crate) use self::arena::is_gpu_address;
pub(crate) use self::dmabuf::Export;
pub(crate) use self::memory::{Flush, Memory, Pin};

const DEVICES: usize = 8;
/// No two allocations share such a page.
const GPU_PAGE_BYTES: usize = 64 << 10;

/// A GPU's ordinal, which also stands for its primary context.
pub(crate) type Ordinal = usize;

pub(crate) fn memory() -> MutexGuard<'static, Memory> {
    static MEMORY: LazyLock<Mutex<Memory>> = LazyLock::new(|| Mutex::new(Memory::new()));
    MEMORY.lock().expect("the pretend GPU has panicked")
}

macro_rules! failures {
    ($($variant:ident = $number:literal $name:literal,)*) => {
        /// A `CUresult` other than success.
        #[derive(Clone, Copy, Debug)]
        enum Failure {
            $($variant = $number,)*
        }

        fn result_name(number: u32) -> Option<&'static std::ffi::CStr> {
            match number {
                0 => Some(c"CUDA_SUCCESS"),
                $($number => Some($name),)*
                _ => None,
            }
        }
    };
}

failures! {
    InvalidValue = 1 c"CUDA_ERROR_INVALID_VALUE",
    OutOfMemory = 2 c"CUDA_ERROR_OUT_OF_MEMORY",
    NotInitialized = 3 c"CUDA_ERROR_NOT_INITIALIZED",
    NoDevice = 100 c"CUDA_ERROR_NO_DEVICE",
    InvalidDevice = 101 c"CUDA_ERROR_INVALID_DEVICE",
    InvalidContext = 201 c"CUDA_ERROR_INVALID_CONTEXT",
    OperatingSystem = 304 c"CUDA_ERROR_OPERATING_SYSTEM",
    IllegalState = 401 c"CUDA_ERROR_ILLEGAL_STATE",
    ContextIsDestroyed = 709 c"CUDA_ERROR_CONTEXT_IS_DESTROYED",
    NotSupported = 801 c"CUDA_ERROR_NOT_SUPPORTED",
    CaptureWrongThread = 908 c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD",
}

type Result<T> = std::result::Result<T, Failure>;

fn check(condition: bool) -> Result<()> {
    condition.then_some(()).ok_or(Failure::InvalidValue)
}
