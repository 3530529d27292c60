//! Memory of the simulator's pretend GPU, which a worker finds as `libcuda.so.1`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use libloading::Library;
use multirail_nccl_abi::client::GpuMemory;

use crate::calls::leak;

/// An allocation on the first GPU. It is never freed.
#[derive(Debug)]
pub(crate) struct Allocation(Range<usize>);

// SAFETY: the driver gave these addresses to this value alone.
unsafe impl GpuMemory for Allocation {
    fn addresses(&self) -> Range<usize> {
        self.0.clone()
    }
}

impl Allocation {
    pub(crate) fn new(len: usize) -> Result<Self> {
        type Init = unsafe extern "C" fn(c_uint) -> c_int;
        type Retain = unsafe extern "C" fn(*mut *mut c_void, c_int) -> c_int;
        type SetCurrent = unsafe extern "C" fn(*mut c_void) -> c_int;
        type Allocate = unsafe extern "C" fn(*mut usize, usize) -> c_int;
        let (mut context, mut start) = (null_mut(), 0);
        // SAFETY: these are the signatures of CUDA's driver, which stays loaded.
        let statuses = unsafe {
            let driver = leak(Library::new("libcuda.so.1")?);
            [
                driver.get::<Init>(b"cuInit")?(0),
                driver.get::<Retain>(b"cuDevicePrimaryCtxRetain")?(&raw mut context, 0),
                driver.get::<SetCurrent>(b"cuCtxSetCurrent")?(context),
                driver.get::<Allocate>(b"cuMemAlloc_v2")?(&raw mut start, len),
            ]
        };
        ensure!(
            statuses == [0; 4],
            "allocating GPU memory gave {statuses:?}"
        );
        Ok(Self(start..start + len))
    }
}
