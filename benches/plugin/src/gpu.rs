//! Memory of the simulator's pretend GPU, which a worker finds as `libcuda.so.1`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use libloading::Library;
use multirail_nccl_abi::client::GpuMemory;

use crate::calls::leak;

type Download = unsafe extern "C" fn(*mut u64, usize, usize) -> c_int;

/// An allocation on the first GPU. It starts as zeroes, and is never freed.
#[derive(Debug)]
pub(crate) struct Allocation(Range<usize>);

// SAFETY: the driver gave these addresses to this value alone.
unsafe impl GpuMemory for Allocation {
    fn addresses(&self) -> Range<usize> {
        self.0.clone()
    }
}

/// Makes the first GPU's context current on this thread, and returns the driver.
pub(crate) fn enter() -> Result<&'static Library> {
    type Init = unsafe extern "C" fn(c_uint) -> c_int;
    type Retain = unsafe extern "C" fn(*mut *mut c_void, c_int) -> c_int;
    type SetCurrent = unsafe extern "C" fn(*mut c_void) -> c_int;
    let mut context = null_mut();
    // SAFETY: these are the signatures of CUDA's driver, which stays loaded.
    unsafe {
        let driver = leak(Library::new("libcuda.so.1")?);
        let statuses = [
            driver.get::<Init>(b"cuInit")?(0),
            driver.get::<Retain>(b"cuDevicePrimaryCtxRetain")?(&raw mut context, 0),
            driver.get::<SetCurrent>(b"cuCtxSetCurrent")?(context),
        ];
        ensure!(statuses == [0; 3], "opening the GPU gave {statuses:?}");
        Ok(driver)
    }
}

impl Allocation {
    pub(crate) fn new(len: usize) -> Result<Self> {
        type Allocate = unsafe extern "C" fn(*mut usize, usize) -> c_int;
        let mut start = 0;
        // SAFETY: this is its signature.
        let status = unsafe { enter()?.get::<Allocate>(b"cuMemAlloc_v2")?(&raw mut start, len) };
        ensure!(status == 0, "allocating GPU memory gave {status}");
        Ok(Self(start..start + len))
    }

    pub(crate) fn words(&self) -> Result<Words> {
        // SAFETY: this is its signature.
        let download = unsafe { *enter()?.get(b"cuMemcpyDtoH_v2")? };
        Ok(Words {
            start: self.0.start,
            download,
        })
    }
}

/// Reads an allocation's 64-bit words, as the GPU sees them.
pub(crate) struct Words {
    start: usize,
    download: Download,
}

impl Words {
    pub(crate) fn read(&self, index: usize) -> Result<u64> {
        let (mut word, len) = (0, size_of::<u64>());
        // SAFETY: `word` has that length, and the driver checks the GPU's address.
        let status = unsafe { (self.download)(&raw mut word, self.start + index * len, len) };
        ensure!(status == 0, "reading GPU memory gave {status}");
        Ok(word)
    }
}
