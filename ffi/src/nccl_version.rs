//! Asks the NCCL that has loaded us which release it is.
//!
//! # Evidence
//!
//! `ncclGetVersion`, if the process has it, has the signature in `nccl.h`:
//! `nvls_is_switched_off_for_an_nccl_that_gets_it_wrong`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem;

use multirail_nccl_abi::ResultCode;

type GetVersion = unsafe extern "C" fn(*mut c_int) -> ResultCode;

/// `None` if NCCL's symbols are hidden, as when it is linked statically.
pub(crate) fn release() -> Option<c_int> {
    let mut release = 0;
    // SAFETY: the symbol is null or has the signature in `nccl.h`, and writes only its argument.
    let outcome = unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"ncclGetVersion".as_ptr());
        mem::transmute::<*mut c_void, Option<GetVersion>>(symbol)?(&raw mut release)
    };
    (outcome == ResultCode::SUCCESS).then_some(release)
}
