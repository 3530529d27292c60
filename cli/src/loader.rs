//! Asking the dynamic loader. That runs a library's code, so only child processes do it.
//!
//! It trusts that `link_map` starts as `<link.h>` says, and that `fi_version` has the same type in
//! every release of libfabric.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{self, NonNull};
use std::{fmt, mem};

use serde::{Deserialize, Serialize};

/// A shared library that stays loaded.
#[derive(Debug)]
pub(crate) struct Library(NonNull<c_void>);

/// The public start of the loader's `struct link_map`.
#[repr(C)]
struct LinkMap {
    base: usize,
    name: *const c_char,
}

impl Library {
    /// Loads `name` as NCCL would, or gives the loader's error.
    pub(crate) fn open(name: &OsStr) -> Result<Self, String> {
        let name = CString::new(name.as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: the user's environment chose this library to be run, as it does for NCCL. After a
        // failure, `dlerror` gives this thread a string.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            NonNull::new(handle)
                .map(Self)
                .ok_or_else(|| text(libc::dlerror()))
        }
    }

    /// The file that the loader found.
    pub(crate) fn path(&self) -> String {
        let mut map: *const LinkMap = ptr::null();
        // SAFETY: the handle is open, and this request writes one pointer, to a map that lives as
        // long as the library does.
        unsafe {
            libc::dlinfo(
                self.0.as_ptr(),
                libc::RTLD_DI_LINKMAP,
                (&raw mut map).cast(),
            );
            map.as_ref().map_or_else(String::new, |map| text(map.name))
        }
    }

    /// Whether it has this symbol, or a library that it needs has.
    pub(crate) fn has(&self, symbol: &CStr) -> bool {
        self.address_of(symbol).is_some()
    }

    fn address_of(&self, symbol: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open, and the name is a C string.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), symbol.as_ptr()) })
    }
}

/// # Safety
///
/// `string` is null or a C string.
unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into()
}

/// A copy of libfabric.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Libfabric {
    pub(crate) path: String,
    pub(crate) version: (u16, u16),
    /// Whether it links to the library that its `efa` provider needs.
    pub(crate) built_for_efa: bool,
}

impl Libfabric {
    /// The one that this process has loaded, or else the first that the loader finds.
    pub fn of_this_process() -> Option<Self> {
        let library = Library::open("libfabric.so.1".as_ref()).ok()?;
        let address = library.address_of(c"fi_version")?;
        // SAFETY: this is that function's type in every release.
        let fi_version: extern "C" fn() -> u32 = unsafe { mem::transmute(address) };
        let version = fi_version();
        Some(Self {
            path: library.path(),
            version: ((version >> 16) as u16, version as u16),
            built_for_efa: library.has(c"efadv_query_device"),
        })
    }
}

impl fmt::Display for Libfabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = self.version;
        write!(f, "{} is libfabric {major}.{minor}", self.path)
    }
}
