//! libfabric's provider interface. It translates, and leaves decisions to the device.
//!
//! # Invariants
//!
//! 1. Callers keep libfabric's contract: each pointer is valid for what its manual page says. That
//!    is the safety condition of every `unsafe extern "C"` function here.
//! 2. Every object that we hand out is a boxed [`Object`], and its tables hold only functions for
//!    that kind of object. Closing it frees the box.
//! 3. A panic does not unwind out of an `extern "C"` function: it ends the process, as a bug in a
//!    simulator should. So does one on the NICs' thread.
//!
//! So a closed object or a wild pointer is followed, not caught. It also trusts that later releases
//! of libfabric only append to the structures that libfabric allocates.
#![allow(unsafe_code)]

/// Defines a table of operations. Entries left out are those that libfabric checks for null.
macro_rules! table {
    ($name:ident: $type:ident { $($entry:ident: $function:expr),* $(,)? }) => {
        static $name: sys::$type = {
            // SAFETY: a table is a size and optional functions.
            let mut table: sys::$type = unsafe { std::mem::zeroed() };
            table.size = size_of::<sys::$type>();
            $(table.$entry = Some($function);)*
            table
        };
    };
}

/// Defines the operations of an object that can only be closed.
macro_rules! closed_by {
    ($name:ident, $close:expr) => {
        table!($name: fi_ops {
            close: $close,
            bind: unsupported::of3,
            control: unsupported::of3,
            ops_open: unsupported::of5,
        });
    };
}

mod addresses;
mod calls;
mod domain;
mod endpoint;
mod info;
mod messages;
mod nic;
mod options;
mod queues;
mod regions;
mod rma;
mod tagged;
mod unsupported;

use std::ffi::{c_int, c_void};
use std::sync::{LazyLock, MutexGuard, OnceLock};
use std::time::Duration;
use std::{ptr, slice, thread};

use libfabric_sys::bindgen as sys;

use crate::cards;
use crate::device::{Device, Id, Race, Result};
use crate::instant::InstantPath;
use crate::network::Network;
use crate::settings::{Release, Settings};

/// The API version reported for every imitated release, since clients choose their API by the
/// libfabric that loads us.
const NEWEST_API: u32 = 2 << 16 | 6;

static NETWORK: OnceLock<Option<Network>> = OnceLock::new();
/// Set under `EFA_SIM_INSTANT`, where it replaces the device's data path.
static INSTANT: OnceLock<InstantPath> = OnceLock::new();

/// What libfabric looks for in a provider's library.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut sys::fi_provider {
    let release = match settings().map(|settings| settings.release) {
        Ok(Release::V1_22) => 122,
        Ok(Release::V2_1) => 201,
        Ok(Release::V2_4) => 204,
        _ => 206,
    };
    // libfabric writes to it, and keeps it until the process ends.
    Box::into_raw(Box::new(sys::fi_provider {
        version: release << 16,
        fi_version: NEWEST_API,
        name: c"efa".as_ptr(),
        getinfo: Some(info::get),
        fabric: Some(domain::open_fabric),
        cleanup: Some(clean_up),
        ..Default::default()
    }))
}

extern "C" fn clean_up() {
    if let Some(Some(network)) = NETWORK.get() {
        network.remove_socket();
    }
}

/// With wrong settings, the provider says so once and offers nothing.
fn settings() -> Result<&'static Settings> {
    static SETTINGS: LazyLock<Option<Settings>> = LazyLock::new(|| {
        let settings = Settings::from_environment().and_then(|settings| {
            let written = cards::write_sysfs(&settings);
            written.map_err(|error| format!("cannot write in EFA_SIM_DIR: {error}"))?;
            Ok(settings)
        });
        settings.map_err(|why| eprintln!("efa-sim: {why}")).ok()
    });
    SETTINGS.as_ref().ok_or(sys::FI_ENODATA)
}

fn start_network() -> Result<()> {
    let settings = settings()?;
    let network = NETWORK.get_or_init(|| {
        let (folder, seed) = (settings.folder.display(), settings.seed);
        eprintln!("efa-sim: this EFA is simulated, with seed {seed}");
        if settings.instant {
            INSTANT
                .get_or_init(|| InstantPath::new(settings))
                .land_unpolled();
        }
        let complain = |error| eprintln!("efa-sim: cannot listen in {folder}: {error}");
        Network::start(settings).map_err(complain).ok()
    });
    network.as_ref().map(drop).ok_or(sys::FI_EIO)
}

fn network() -> &'static Network {
    let network = NETWORK.get().and_then(Option::as_ref);
    network.expect("opening a fabric starts the network")
}

fn device() -> MutexGuard<'static, Device> {
    network().device()
}

/// Locks the device for `call`, and then wakes the NICs' thread if that gave it work.
fn with_device<T>(call: impl FnOnce(&mut Device) -> T) -> T {
    let mut device = device();
    let (result, has_new_work) = (call(&mut device), device.take_new_work());
    drop(device);
    if has_new_work {
        network().wake();
    }
    result
}

/// Keeps the window of a race open for long enough that another thread's call can fall into it.
fn hold_race_open(race: Option<Race>) {
    if let Some(race) = race {
        thread::sleep(Duration::from_micros(500));
        device().end_race(race);
    }
}

/// What the client holds. `T` is one of libfabric's structures that start with a `struct fid`.
#[repr(C)]
struct Object<T> {
    public: T,
    id: Id,
}

/// Hands the client an object.
///
/// # Safety
///
/// `out` can be written.
unsafe fn publish<T>(out: *mut *mut T, id: Id, public: T) {
    // SAFETY: the caller's promise. An `Object` starts with its `T`.
    unsafe { out.write(Box::into_raw(Box::new(Object { public, id })).cast()) }
}

/// # Safety
///
/// `object` came from [`publish`] as a `T`, and is open.
unsafe fn id_of<T>(object: *mut T) -> Id {
    // SAFETY: the caller's promise.
    unsafe { (*object.cast::<Object<T>>()).id }
}

/// Frees an object, unless the device refuses to `release` it.
///
/// # Safety
///
/// As for [`id_of`].
unsafe fn close<T>(object: *mut T, release: impl FnOnce(&mut Device, Id) -> Result<()>) -> c_int {
    // SAFETY: the caller's promise. A closed object is not used again.
    status(|| unsafe {
        release(&mut device(), id_of(object))?;
        drop(Box::from_raw(object.cast::<Object<T>>()));
        Ok(())
    })
}

fn fid(class: u32, context: *mut c_void, operations: &'static sys::fi_ops) -> sys::fid {
    sys::fid {
        fclass: class as usize,
        context,
        ops: shared(operations),
    }
}

/// libfabric's structures point to their tables mutably, though nothing writes to them.
fn shared<T>(table: &'static T) -> *mut T {
    ptr::from_ref(table).cast_mut()
}

#[inline(always)]
fn status(call: impl FnOnce() -> Result<()>) -> c_int {
    count(|| call().map(|()| 0)) as c_int
}

#[inline(always)]
fn count(call: impl FnOnce() -> Result<usize>) -> isize {
    call().map_or_else(|error| -(error as isize), usize::cast_signed)
}

/// # Safety
///
/// `start` is null, or has `len` items that outlive the result.
unsafe fn items<'a, T>(start: *const T, len: usize) -> &'a [T] {
    if start.is_null() {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(start, len) }
}

/// Copies `bytes` to the client's `destination`, whose size is in `len`, and leaves their count
/// there.
///
/// # Safety
///
/// Both can be written.
unsafe fn give(bytes: &[u8], destination: *mut c_void, len: *mut usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        crate::device::ensure(len.replace(bytes.len()) >= bytes.len(), sys::FI_ETOOSMALL)?;
        destination.copy_from(bytes.as_ptr().cast(), bytes.len());
    }
    Ok(())
}
