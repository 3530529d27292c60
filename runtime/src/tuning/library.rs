//! Asks the dynamic loader about libraries that may hold a tuner.
//!
//! # Trusted
//!
//! A library that has one of the names that NCCL or aws-ofi-nccl use is safe to load, and its symbols
//! `ncclTunerPlugin_vN` are NCCL's tables. None is ever unloaded.
//!
//! # Evidence
//!
//! The plugin's tests in `tuner/loading.rs`.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;

use libloading::os::unix;
use multirail_nccl_abi::tuner::{TunerV3, TunerV6};

/// The name in our own tuner's tables.
pub const NAME: &CStr = c"multirail";

/// A library that stays loaded.
pub(crate) struct Library(ManuallyDrop<unix::Library>);

impl Library {
    /// Loads it as NCCL would, or gives the loader's error.
    pub(crate) fn open(name: impl AsRef<OsStr>) -> Result<Self, String> {
        Self::with_flags(name.as_ref(), 0)
    }

    /// The library, if the process has it already.
    pub(crate) fn loaded(name: impl AsRef<OsStr>) -> Option<Self> {
        Self::with_flags(name.as_ref(), libc::RTLD_NOLOAD).ok()
    }

    fn with_flags(name: &OsStr, flags: c_int) -> Result<Self, String> {
        let flags = flags | libc::RTLD_NOW | libc::RTLD_LOCAL;
        // SAFETY: trusted, as NCCL trusts it.
        let library = unsafe { unix::Library::open(Some(name), flags) };
        (library.map(ManuallyDrop::new).map(Self)).map_err(|error| error.to_string())
    }

    /// Both our library and AWS's have this version.
    pub(super) fn v3(&self) -> Option<TunerV3> {
        // SAFETY: the symbol is that table.
        Some(unsafe { self.symbol(c"ncclTunerPlugin_v3")?.cast().read() })
    }

    pub(super) fn v6(&self) -> Option<TunerV6> {
        // SAFETY: the symbol is that table.
        Some(unsafe { self.symbol(c"ncclTunerPlugin_v6")?.cast().read() })
    }

    /// Whether its tuner is that of any copy of multirail.
    pub(crate) fn is_multirail(&self) -> bool {
        let name = self.v3().map(|table| table.name.as_ptr());
        // SAFETY: a table's name is null or a C string.
        name.is_some_and(|name| !name.is_null() && unsafe { CStr::from_ptr(name) } == NAME)
    }

    /// Whether its tuner is in the copy of multirail that is asking.
    pub(crate) fn is_this_copy(&self) -> bool {
        let here = Self::is_this_copy as *const c_void;
        let base = |address| image_of(address).map(|image| image.dli_fbase);
        let table = self.symbol(c"ncclTunerPlugin_v3");
        table.is_some_and(|table| base(table.as_ptr()) == base(here))
    }

    /// The file that has its tuner.
    pub(super) fn path(&self) -> Option<PathBuf> {
        let image = image_of(self.symbol(c"ncclTunerPlugin_v3")?.as_ptr())?;
        // SAFETY: the loader keeps this C string for as long as the library is loaded.
        let path = unsafe { CStr::from_ptr(image.dli_fname) };
        Some(OsStr::from_bytes(path.to_bytes()).into())
    }

    fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: any symbol's address is a valid raw pointer.
        NonNull::new(*unsafe { self.0.get::<*mut c_void>(name.to_bytes_with_nul()) }.ok()?)
    }
}

fn image_of(address: *const c_void) -> Option<libc::Dl_info> {
    let mut image = MaybeUninit::uninit();
    // SAFETY: `dladdr` only looks the address up, and fills `image` unless it returns 0.
    unsafe { (libc::dladdr(address, image.as_mut_ptr()) != 0).then(|| image.assume_init()) }
}
