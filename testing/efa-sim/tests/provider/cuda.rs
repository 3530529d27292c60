//! A client of the pretend CUDA driver, which it finds as a plugin does.

use std::sync::LazyLock;

use libloading::Library;

pub(crate) static DRIVER: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: it is the library under test, which runs nothing as it loads.
    unsafe { Library::new("libcuda.so.1") }.unwrap()
});

/// Calls the driver, and returns its `CUresult`.
macro_rules! cu {
    ($name:ident($($argument:expr),*)) => {{
        // SAFETY: each use passes the types of `cuda.h`, and valid pointers.
        let function = unsafe {
            $crate::cuda::DRIVER.get::<extern "C" fn($(cu!(@infer $argument)),*) -> u32>(
                stringify!($name).as_bytes(),
            )
        };
        function.unwrap()($($argument),*)
    }};
    (@infer $argument:expr) => { _ };
}

/// Calls a function of the driver whose first argument takes a result, and returns that.
macro_rules! cu_get {
    ($name:ident::<$type:ty>($($argument:expr),*)) => {{
        let mut value = <$type>::default();
        match cu!($name(&raw mut value $(, $argument)*)) {
            0 => Ok(value),
            failure => Err(failure),
        }
    }};
}

pub(crate) use {cu, cu_get};

/// Makes a device's primary context current, and returns it.
pub(crate) fn enter(device: i32) -> usize {
    assert_eq!(cu!(cuInit(0)), 0);
    let context = cu_get!(cuDevicePrimaryCtxRetain::<usize>(device)).unwrap();
    assert_eq!(cu!(cuCtxSetCurrent(context)), 0);
    context
}

pub(crate) fn allocate(len: usize) -> Result<*mut u8, u32> {
    cu_get!(cuMemAlloc_v2::<*mut u8>(len))
}

pub(crate) fn upload(start: *mut u8, bytes: &[u8]) {
    assert_eq!(cu!(cuMemcpyHtoD_v2(start, bytes.as_ptr(), bytes.len())), 0);
}

pub(crate) fn download(start: *mut u8, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    assert_eq!(cu!(cuMemcpyDtoH_v2(bytes.as_mut_ptr(), start, len)), 0);
    bytes
}

pub(crate) fn export(start: *mut u8, len: usize) -> Result<i32, u32> {
    cu_get!(cuMemGetHandleForAddressRange::<i32>(start, len, 1, 0_u64))
}
