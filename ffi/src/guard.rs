//! Turns the outcome of an entry point, or its panic, into a result code.
//!
//! # Evidence
//!
//! No panic unwinds into NCCL: unit test `a_panic_becomes_an_internal_error`.

use multirail::nccl::{self, Code, Failure, Result};
use multirail_nccl_abi::ResultCode;

/// Runs the body of the entry point named `call`. No panic gets past it.
#[inline(always)]
pub(crate) fn guard(call: &'static str, work: impl FnOnce() -> Result) -> ResultCode {
    match nccl::catch_panic(work) {
        Ok(()) => ResultCode::SUCCESS,
        Err(failure) => report(call, failure),
    }
}

#[cold]
#[inline(never)]
fn report(call: &str, failure: Failure) -> ResultCode {
    match nccl::report(call, failure) {
        Code::UnhandledCudaError => ResultCode::UNHANDLED_CUDA_ERROR,
        Code::SystemError => ResultCode::SYSTEM_ERROR,
        Code::InternalError => ResultCode::INTERNAL_ERROR,
        Code::InvalidArgument => ResultCode::INVALID_ARGUMENT,
        Code::InvalidUsage => ResultCode::INVALID_USAGE,
        Code::RemoteError => ResultCode::REMOTE_ERROR,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert_eq!(guard("test", || panic!("oops")), ResultCode::INTERNAL_ERROR);
    }
}
