//! The CUDA driver, for the commands that put a GPU's memory to use.
//!
//! # Access rules
//!
//! The driver is never unloaded, and is called with the signatures of `cuda.h`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use libloading::Library;

/// `CUdevice_attribute`s: the domain, bus and device of a PCI address.
const PCI_ATTRIBUTES: [c_int; 3] = [50, 33, 34];

/// Calls the driver's function of that name, and gives an error that names it. It is unsafe: the types
/// must be those of `cuda.h`, and the function must be given only places that it may use.
#[macro_export]
macro_rules! cuda_call {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> std::ffi::c_int;
        let name = stringify!($name);
        $crate::cuda::driver().and_then(|it| match it.get::<Function>(name.as_bytes())?($($argument),*) {
            0 => Ok(()),
            code => Err(anyhow::anyhow!("{name} gave CUDA error {code}")),
        })
    }};
}

/// The driver's library, which is loaded at the first call.
pub fn driver() -> Result<&'static Library> {
    static DRIVER: LazyLock<Result<Library, libloading::Error>> =
        // SAFETY: the driver may be loaded at any time.
        LazyLock::new(|| unsafe { Library::new("libcuda.so.1") });
    DRIVER.as_ref().map_err(|error| anyhow!("{error}"))
}

/// A `CUdevice`.
#[derive(Clone, Copy, Debug)]
pub struct Device(pub c_int);

impl Device {
    /// Each GPU that CUDA shows, with its PCI address as sysfs writes it.
    pub fn all() -> Result<Vec<(Self, String)>> {
        let mut count = 0;
        // SAFETY: it fills a local.
        unsafe {
            cuda_call!(cuInit(0 => c_uint))?;
            cuda_call!(cuDeviceGetCount(&raw mut count => *mut c_int))?;
        }
        let describe = |ordinal| {
            let mut gpu = Self(0);
            // SAFETY: it fills a local.
            unsafe { cuda_call!(cuDeviceGet(&raw mut gpu.0 => *mut c_int, ordinal => c_int)) }?;
            let [domain, bus, device] = PCI_ATTRIBUTES.map(|which| gpu.attribute(which));
            Ok((
                gpu,
                format!("{:04x}:{:02x}:{:02x}.0", domain?, bus?, device?),
            ))
        };
        (0..count).map(describe).collect()
    }

    /// The value of a `CUdevice_attribute`.
    pub fn attribute(self, which: c_int) -> Result<c_int> {
        let mut value = 0;
        // SAFETY: it fills a local.
        unsafe {
            cuda_call!(cuDeviceGetAttribute(&raw mut value => *mut c_int, which => c_int, self.0 => c_int))
        }?;
        Ok(value)
    }

    /// Makes its primary context current on this thread. That is never released.
    pub fn enter(self) -> Result<()> {
        let mut context = ptr::null_mut();
        // SAFETY: the first call fills a local, with the context that the second takes.
        unsafe {
            cuda_call!(cuDevicePrimaryCtxRetain(&raw mut context => *mut *mut c_void, self.0 => c_int))?;
            cuda_call!(cuCtxSetCurrent(context => *mut c_void))
        }
    }
}
