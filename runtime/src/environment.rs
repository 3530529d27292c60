//! Reads the process's environment, and changes it while other threads may be reading it.
//!
//! # Trusted
//!
//! Nobody calls `setenv`, `unsetenv`, `putenv` or `clearenv` during the plugin's `init`.
//!
//! # Evidence
//!
//! Setting or removing a variable frees nothing that a `getenv` may be reading: the plugin's test
//! `init_adds_the_simple_protocol_while_other_threads_read_the_environment`.
#![allow(unsafe_code)]

use std::env;
use std::ffi::{CStr, CString, OsStr, OsString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::lock::lock;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Whether a variable with this value counts as unset.
pub(crate) fn is_blank(value: &OsStr) -> bool {
    value.to_string_lossy().trim().is_empty()
}

/// The variable's value. A blank value counts as unset.
pub(crate) fn get(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !is_blank(value))
}

/// Gives the variable that value, or with `None` removes it.
///
/// `setenv` may free the array that another thread's `getenv` is reading, and PyTorch has such
/// threads. So this publishes a changed copy instead, and never frees either array.
pub(crate) fn set(name: &str, value: Option<&OsStr>) {
    static WRITING: Mutex<()> = Mutex::new(());
    let _only_writer = lock(&WRITING);
    let prefix = [name.as_bytes(), b"="].concat();
    let assignment =
        value.and_then(|value| CString::new([&prefix, value.as_bytes()].concat()).ok());

    // SAFETY: `environ` is an aligned pointer that lives for ever.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let old = current.load(Ordering::Acquire);
    let entry = |index| {
        // SAFETY: unless it is null, it points to an array that ends in a null, where we stop. As
        // for any `getenv`, nobody may be calling `setenv` just now.
        let entry = unsafe { NonNull::new(old)?.add(index).read() };
        (!entry.is_null()).then_some(entry)
    };
    let is_another = |&entry: &*mut c_char| {
        // SAFETY: each entry before the null is a C string.
        let entry = unsafe { CStr::from_ptr(entry) };
        !entry.to_bytes().starts_with(&prefix)
    };
    let kept = (0..).map_while(entry).filter(is_another);
    let added = assignment.map(CString::into_raw);
    let new: Vec<_> = kept.chain(added).chain([ptr::null_mut()]).collect();
    current.store(new.leak().as_mut_ptr(), Ordering::Release);
}
