//! The library, and the contexts that `init` makes in it.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::{Error, GARBAGE_BYTE, GARBAGE_INT, GARBAGE_PTR, Opaque, Result, Table, lock};
use crate::{
    PluginName, Properties, PropertiesV6, PropertiesV7, PropertiesV8, PropertiesV9, PropertiesV11,
    PropertiesV12, Version, VersionedProperties,
};

/// NCCL holds one lock for the whole process around `init` and `finalize`.
pub(super) static LIFE_CYCLE: Mutex<()> = Mutex::new(());

/// A loaded plugin, seen through one version. It is unloaded with its last clone and context.
#[derive(Clone, Debug)]
pub struct Plugin {
    table: Table,
    /// `None` if the plugin is part of this program.
    library: Option<Arc<Library>>,
}

impl Plugin {
    /// Loads `path` as `dlopen` finds it, and takes the table of `version`, or else the newest.
    ///
    /// # Safety
    ///
    /// This runs the library's code. Its tables must have NCCL's layouts, and it must be sound for
    /// every caller that keeps [this module's rules](super#what-a-plugin-can-count-on).
    pub unsafe fn load(path: impl AsRef<Path>, version: Option<Version>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        // SAFETY: the caller trusts the library.
        let library = unsafe { Library::open(Some(&path), RTLD_NOW | RTLD_LOCAL) };
        let library = library.map_err(Error::Load)?;
        // SAFETY: the caller vouches for the layouts.
        let find = |version| unsafe { read_table(&library, version) };
        let table = match version {
            Some(version) => find(version).ok_or(Error::VersionNotExported { path, version }),
            None => Version::ALL
                .into_iter()
                .rev()
                .find_map(find)
                .ok_or(Error::NotAPlugin { path }),
        }?;
        Ok(Self {
            table,
            library: Some(Arc::new(library)),
        })
    }

    /// A plugin that is linked into this program.
    ///
    /// # Safety
    ///
    /// The table's functions and name live for ever, and are as sound as [`Self::load`] requires.
    pub unsafe fn linked(table: Table) -> Self {
        Self {
            table,
            library: None,
        }
    }

    /// The name by which `NCCL_NET` selects the plugin.
    pub fn name(&self) -> &CStr {
        // SAFETY: `self` keeps the library loaded.
        unsafe { read_name(self.table.name()) }
    }

    /// The address of one of the library's symbols.
    pub(super) fn symbol(&self, name: &CStr) -> Option<*const c_void> {
        find_symbol(self.library.as_deref()?, name)
    }

    /// The version in use.
    pub fn version(&self) -> Version {
        self.table.version()
    }

    /// The raw table.
    pub fn table(&self) -> &Table {
        &self.table
    }

    /// Calls `init`, for one rank of the communicator `comm_id`.
    pub fn init(&self, comm_id: u64) -> Result<Context> {
        let mut context = null_mut();
        let _exclusive = lock(&LIFE_CYCLE);
        // SAFETY: rule 2 holds, and the pointer is to a local.
        unsafe { self.table.init(&mut context, comm_id) }?;
        Ok(Context(Arc::new(SharedContext {
            plugin: self.clone(),
            raw: Opaque(context),
            finalized: false,
            service: Mutex::new(()),
            progress: Mutex::new(()),
        })))
    }
}

fn find_symbol(library: &Library, name: &CStr) -> Option<*const c_void> {
    // SAFETY: the address of any symbol is a valid raw pointer.
    let symbol = unsafe { library.get::<*const c_void>(name.to_bytes_with_nul()) };
    symbol.ok().map(|symbol| *symbol)
}

/// # Safety
///
/// `name` is that of a table whose library stays loaded for `'a`.
pub(super) unsafe fn read_name<'a>(name: PluginName) -> &'a CStr {
    if name.as_ptr().is_null() {
        return c"";
    }
    // SAFETY: a table's name is a C string in its library.
    unsafe { CStr::from_ptr(name.as_ptr()) }
}

/// Checks what `devices` writes.
pub(super) fn count_devices(devices: impl FnOnce(*mut c_int) -> Result<()>) -> Result<c_int> {
    let mut count = GARBAGE_INT;
    devices(&raw mut count)?;
    if count < 0 {
        return Err(Error::BadOutput {
            call: "devices",
            output: "count",
        });
    }
    Ok(count)
}

/// Checks what `get_properties` writes.
///
/// # Safety
///
/// It writes a `P`, whose strings last for `'a`.
pub(super) unsafe fn read_properties<'a, P: VersionedProperties>(
    get_properties: impl FnOnce(*mut P) -> Result<()>,
) -> Result<Properties<'a>> {
    let mut properties = MaybeUninit::<P>::uninit();
    // SAFETY: any bytes are a valid `P`.
    let properties = unsafe {
        properties.as_mut_ptr().write_bytes(GARBAGE_BYTE, 1);
        get_properties(properties.as_mut_ptr())?;
        properties.assume_init()
    };
    if properties
        .strings()
        .contains(&GARBAGE_PTR.cast_const().cast())
    {
        return Err(Error::BadOutput {
            call: "getProperties",
            output: "name and PCI path",
        });
    }
    // SAFETY: the plugin wrote both pointers, and the caller vouches for their strings.
    Ok(unsafe { properties.to_neutral() })
}

/// # Safety
///
/// If the library has the symbol of `version`, that is a table of that version.
unsafe fn read_table(library: &Library, version: Version) -> Option<Table> {
    let table = find_symbol(library, version.symbol())?;
    // SAFETY: the caller's promise.
    Some(unsafe {
        match version {
            Version::V6 => Table::V6(*table.cast()),
            Version::V7 => Table::V7(*table.cast()),
            Version::V8 => Table::V8(*table.cast()),
            Version::V9 => Table::V9(*table.cast()),
            Version::V10 => Table::V10(*table.cast()),
            Version::V11 => Table::V11(*table.cast()),
            Version::V12 => Table::V12(*table.cast()),
        }
    })
}

/// What one rank of one communicator holds of a plugin. Before v11 the plugin cannot see it.
#[derive(Clone, Debug)]
pub struct Context(Arc<SharedContext>);

#[derive(Debug)]
struct SharedContext {
    plugin: Plugin,
    raw: Opaque,
    finalized: bool,
    service: Mutex<()>,
    progress: Mutex<()>,
}

impl Context {
    /// Calls `devices`.
    pub fn devices(&self) -> Result<c_int> {
        let _service = self.lock_service();
        // SAFETY: rules 1 and 2 hold, and the pointer is to a local.
        count_devices(|count| unsafe { self.table().devices(count) })
    }

    /// Calls `getProperties`.
    pub fn properties(&self, device: c_int) -> Result<Properties<'_>> {
        match self.table().version() {
            Version::V6 => self.properties_as::<PropertiesV6>(device),
            Version::V7 => self.properties_as::<PropertiesV7>(device),
            Version::V8 => self.properties_as::<PropertiesV8>(device),
            Version::V9 | Version::V10 => self.properties_as::<PropertiesV9>(device),
            Version::V11 => self.properties_as::<PropertiesV11>(device),
            Version::V12 => self.properties_as::<PropertiesV12>(device),
        }
    }

    fn properties_as<P: VersionedProperties>(&self, device: c_int) -> Result<Properties<'_>> {
        let _service = self.lock_service();
        // SAFETY: rules 1 and 2 hold, `P` is this version's layout, and the plugin keeps its strings
        // while it has a context.
        unsafe { read_properties::<P>(|out| self.table().get_properties(device, out.cast())) }
    }

    /// Calls `finalize`, in the versions that have it.
    ///
    /// # Panics
    ///
    /// If a clone of the context, or anything made from it, is still alive.
    pub fn finalize(self) -> Result<()> {
        Arc::into_inner(self.0)
            .expect("the context is still in use")
            .finalize()
    }

    /// The plugin's pointer, for calls through [`Table`].
    pub fn as_ptr(&self) -> *mut c_void {
        self.0.raw.0
    }

    pub(super) fn table(&self) -> &Table {
        &self.0.plugin.table
    }

    /// Locks out the other calls of NCCL's service thread: those that connect, register and close.
    pub(super) fn lock_service(&self) -> MutexGuard<'_, ()> {
        lock(&self.0.service)
    }

    /// Locks out the other calls of NCCL's progress thread: those that send, receive, flush and
    /// test.
    pub(super) fn lock_progress(&self) -> MutexGuard<'_, ()> {
        lock(&self.0.progress)
    }
}

impl SharedContext {
    fn finalize(&mut self) -> Result<()> {
        if mem::replace(&mut self.finalized, true) {
            return Ok(());
        }
        let _exclusive = lock(&LIFE_CYCLE);
        // SAFETY: rule 2 holds, and by rule 1 nothing made from the context is left.
        unsafe { self.plugin.table.finalize(self.raw.0) }
    }
}

impl Drop for SharedContext {
    fn drop(&mut self) {
        let _ = self.finalize();
    }
}
