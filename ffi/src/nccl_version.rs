//! Asks the NCCL that has loaded us which it is.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem;

use multirail_nccl_abi::ResultCode;

type GetVersion = unsafe extern "C" fn(*mut c_int) -> ResultCode;

/// Such as 21805 for 2.18.5. `None` if its symbols are hidden, as when it is linked statically.
pub(crate) fn loaded() -> Option<c_int> {
    let mut version = 0;
    // SAFETY: the symbol is null or has the signature in `nccl.h`, and writes only its argument.
    let outcome = unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"ncclGetVersion".as_ptr());
        mem::transmute::<*mut c_void, Option<GetVersion>>(symbol)?(&raw mut version)
    };
    (outcome == ResultCode::SUCCESS).then_some(version)
}
