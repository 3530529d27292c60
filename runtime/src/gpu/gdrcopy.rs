//! GDRCopy, loaded at run time, which maps GPU memory for the CPU. It needs no CUDA context.
//!
//! # Access rules
//!
//! 1. The library is never unloaded once it works, and its session is never closed.
//! 2. The session keeps a list of its pins, so pinning, mapping and their undoing hold its mutex.
//! 3. A copy names a mapping that is still open, and a word that lies within it.
//!
//! # Evidence
//!
//! The simulator's GDRCopy aborts if rule 3 is broken, and the plugin's `rma` tests run on it.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong, c_void};
use std::ops::Range;
use std::sync::{LazyLock, Mutex};
use std::{fmt, io, ptr};

use libloading::Library;

use crate::lock::lock;

/// The unit in which GPU memory is pinned.
const PAGE_BYTES: usize = 64 << 10;
/// Only from this version can a pin ask for PCIe. Where the CPU has a link of its own to the GPU, a
/// signal would otherwise overtake the data that a NIC wrote.
const OLDEST: Version = Version(2, 5);
const PIN_FORCE_PCIE: u32 = 1;

/// A `gdr_t`, which only the library follows.
type Session = usize;
/// A `gdr_mh_t`.
type Pin = c_ulong;

/// A release of GDRCopy's library or driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(c_int, c_int);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// Why the CPU cannot reach GPU memory.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoGdrCopy {
    /// `dlopen` or `dlsym` failed, for this reason.
    #[error("GDRCopy's library cannot be loaded: {0}")]
    Library(String),
    /// `gdr_open` failed.
    #[error("GDRCopy cannot open /dev/gdrdrv")]
    Driver,
    /// The library or the driver is too old.
    #[error("GDRCopy's {0} is version {1}, and {OLDEST} is needed")]
    TooOld(&'static str, Version),
}

#[derive(Debug)]
pub(super) struct GdrCopy {
    session: Mutex<Session>,
    pin: unsafe extern "C" fn(Session, c_ulong, usize, u32, *mut Pin) -> c_int,
    unpin: unsafe extern "C" fn(Session, Pin) -> c_int,
    map: unsafe extern "C" fn(Session, Pin, *mut *mut c_void, usize) -> c_int,
    unmap: unsafe extern "C" fn(Session, Pin, *mut c_void, usize) -> c_int,
    copy_to: unsafe extern "C" fn(Pin, *mut c_void, *const c_void, usize) -> c_int,
    copy_from: unsafe extern "C" fn(Pin, *mut c_void, *const c_void, usize) -> c_int,
    _library: Library,
}

impl GdrCopy {
    /// GDRCopy, or why there is none that works.
    pub(super) fn get() -> Result<&'static Self, NoGdrCopy> {
        static GDRCOPY: LazyLock<Result<GdrCopy, NoGdrCopy>> = LazyLock::new(GdrCopy::load);
        GDRCOPY.as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self, NoGdrCopy> {
        type GetVersion = unsafe extern "C" fn(*mut c_int, *mut c_int);
        type GetDriverVersion = unsafe extern "C" fn(Session, *mut c_int, *mut c_int) -> c_int;
        let missing = |error: libloading::Error| NoGdrCopy::Library(error.to_string());
        let check = |part, version| match version < OLDEST {
            true => Err(NoGdrCopy::TooOld(part, version)),
            false => Ok(()),
        };
        // SAFETY: the library may be loaded at any time. These are the signatures in `gdrapi.h`, the
        // library is kept beside them, and each call writes only to locals.
        unsafe {
            let library = Library::new("libgdrapi.so.2").map_err(missing)?;
            macro_rules! find {
                ($name:literal $(as $type:ty)?) => {
                    *library.get$(::<$type>)?($name).map_err(missing)?
                };
            }
            let mut version = Version(0, 0);
            find!(b"gdr_runtime_get_version" as GetVersion)(&raw mut version.0, &raw mut version.1);
            check("library", version)?;
            let session = find!(b"gdr_open" as unsafe extern "C" fn() -> Session)();
            let get_driver_version = find!(b"gdr_driver_get_version" as GetDriverVersion);
            if session == 0
                || get_driver_version(session, &raw mut version.0, &raw mut version.1) != 0
            {
                return Err(NoGdrCopy::Driver);
            }
            if let Err(too_old) = check("driver", version) {
                find!(b"gdr_close" as unsafe extern "C" fn(Session) -> c_int)(session);
                return Err(too_old);
            }
            Ok(Self {
                session: Mutex::new(session),
                pin: find!(b"gdr_pin_buffer_v2"),
                unpin: find!(b"gdr_unpin_buffer"),
                map: find!(b"gdr_map"),
                unmap: find!(b"gdr_unmap"),
                copy_to: find!(b"gdr_copy_to_mapping"),
                copy_from: find!(b"gdr_copy_from_mapping"),
                _library: library,
            })
        }
    }

    /// Pins and maps the pages that hold `addresses`, which are those of one allocation.
    pub(super) fn map(&'static self, addresses: &Range<usize>) -> io::Result<Mapping> {
        let start = addresses.start - addresses.start % PAGE_BYTES;
        let len = (addresses.end - start).next_multiple_of(PAGE_BYTES);
        let (session, mut pin, mut mapped) = (lock(&self.session), 0, ptr::null_mut());
        // SAFETY: rules 1 and 2 hold. The driver checks the range, and the results go to locals.
        unsafe {
            let mut pin_with = |flags| (self.pin)(*session, start as _, len, flags, &raw mut pin);
            // The flag is refused where PCIe is the only way.
            check(pin_with(PIN_FORCE_PCIE)).or_else(|_| check(pin_with(0)))?;
            check((self.map)(*session, pin, &raw mut mapped, len))
                .inspect_err(|_| _ = (self.unpin)(*session, pin))?;
        }
        Ok(Mapping {
            library: self,
            pin,
            pages: start..start + len,
            mapped: mapped.expose_provenance(),
        })
    }
}

/// GDRCopy's calls return an `errno`.
fn check(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(io::Error::from_raw_os_error(status)),
    }
}

/// Pages of GPU memory that the CPU can read and write.
#[derive(Debug)]
pub(super) struct Mapping {
    library: &'static GdrCopy,
    pin: Pin,
    /// The GPU's addresses.
    pages: Range<usize>,
    /// The CPU's address for the first page.
    mapped: usize,
}

impl Mapping {
    /// The word at the GPU's `address`. It takes a round trip over PCIe.
    pub(super) fn read(&self, address: usize) -> io::Result<u64> {
        let (mut word, from) = (0_u64, self.locate(address));
        // SAFETY: rule 3 holds, and the word goes to a local.
        check(unsafe { (self.library.copy_from)(self.pin, (&raw mut word).cast(), from, 8) })?;
        Ok(word)
    }

    /// Stores `word` at the GPU's `address`, after all of this thread's earlier stores.
    pub(super) fn write(&self, address: usize, word: u64) -> io::Result<()> {
        let to = self.locate(address);
        // SAFETY: rule 3 holds, and the word comes from a local.
        check(unsafe { (self.library.copy_to)(self.pin, to, (&raw const word).cast(), 8) })
    }

    fn locate(&self, address: usize) -> *mut c_void {
        assert!(self.pages.contains(&address) && address.is_multiple_of(8));
        ptr::with_exposed_provenance_mut(self.mapped + (address - self.pages.start))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (library, mapped) = (self.library, self.locate(self.pages.start));
        let session = lock(&library.session);
        // SAFETY: rules 1 and 2 hold, and the mapping is not used again.
        unsafe {
            (library.unmap)(*session, self.pin, mapped, self.pages.len());
            (library.unpin)(*session, self.pin);
        }
    }
}
