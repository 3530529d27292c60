//! The two calls of `libcudart.so` through which some plugins find the driver.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;

use super::Failure;
use super::cuda::{CUresult, Out, cuDriverGetVersion, cuInit};

#[unsafe(no_mangle)]
extern "C" fn cudaRuntimeGetVersion(version: Out<'_, c_int>) -> CUresult {
    cuDriverGetVersion(version)
}

/// A call that the pretend driver lacks is found too, and fails when it is made.
#[unsafe(no_mangle)]
unsafe extern "C" fn cudaGetDriverEntryPoint(
    name: *const c_char,
    function: &mut MaybeUninit<*const c_void>,
    _flags: u64,
    status: Out<'_, c_uint>,
) -> CUresult {
    extern "C" fn missing() -> CUresult {
        Failure::NotSupported as CUresult
    }
    // SAFETY: the caller's contract.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    let found = [&b"_v2"[..], b""].into_iter().find_map(|suffix| {
        let symbol = CString::new([name, suffix].concat()).ok()?;
        // SAFETY: it is a C string. The search covers the calling library.
        let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()) };
        (!address.is_null()).then_some(address.cast_const())
    });
    function.write(found.unwrap_or(missing as *const c_void));
    status.map(|it| it.write(0));
    cuInit(0)
}
