//! Steers NCCL and libfabric through their own variables.
#![allow(unsafe_code)]

use std::env;
use std::ffi::{CStr, c_char};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// LL and LL128 poll flags inside the data, which is right only if the fabric places each aligned
/// block in order and once. This is for a fabric that does not promise it.
pub(crate) fn steer_to_simple_protocol() {
    match env::var_os("NCCL_PROTO") {
        None => {
            log::info!(
                "Setting NCCL_PROTO=simple, as the fabric does not promise the order that LL and LL128 need"
            );
            add(c"NCCL_PROTO=simple");
        }
        Some(value) if allows_only_simple(&value.to_string_lossy()) => {}
        Some(value) => log::warn!(
            "NCCL_PROTO={value:?} lets NCCL use LL or LL128, whose results can be wrong on this fabric: unset it, or set it to simple"
        ),
    }
}

/// On an old kernel or rdma-core, EFA aborts a process that forks, unless it is told beforehand.
pub(crate) fn allow_fork() {
    if env::var_os("FI_EFA_FORK_SAFE").is_none() {
        add(c"FI_EFA_FORK_SAFE=1");
    }
}

/// NCCL takes a list of protocols, or after `^` a list of those to leave out.
fn allows_only_simple(value: &str) -> bool {
    let value = value.trim().to_ascii_lowercase();
    match value.strip_prefix('^') {
        Some(left_out) => ["ll", "ll128"]
            .iter()
            .all(|protocol| left_out.split(',').any(|name| name == *protocol)),
        None => value == "simple",
    }
}

/// Adds `NAME=value` to the environment.
///
/// `setenv` may free the array that another thread's `getenv` is reading, and PyTorch has such
/// threads. So this publishes a longer copy instead, and never frees either array.
fn add(assignment: &'static CStr) {
    // SAFETY: `environ` is an aligned pointer that lives for ever.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let old = current.load(Ordering::Acquire);
    let entry = |index| {
        // SAFETY: unless it is null, it points to an array that ends in a null, where we stop. As
        // for any `getenv`, nobody may be calling `setenv` just now.
        let entry = unsafe { NonNull::new(old)?.add(index).read() };
        (!entry.is_null()).then_some(entry)
    };
    let added = [assignment.as_ptr().cast_mut(), ptr::null_mut()];
    let new: Vec<_> = (0..).map_while(entry).chain(added).collect();
    current.store(new.leak().as_mut_ptr(), Ordering::Release);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_value_that_rules_out_both_ll_protocols_is_safe() {
        for safe in ["simple", "Simple", " SIMPLE\r", "^LL,LL128", "^ll128,ll"] {
            assert!(allows_only_simple(safe), "{safe}");
        }
        for risky in ["", "LL", "LL128", "simple,LL", "^LL", "^LL128", "^simple"] {
            assert!(!allows_only_simple(risky), "{risky}");
        }
    }
}
