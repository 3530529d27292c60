//! The objects that one-sided operations need, from the table down to a set of contexts.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use super::Table;
use crate::client::plugin::{LIFE_CYCLE, count_devices, read_name, read_properties};
use crate::client::{Error, GARBAGE_BYTE, GARBAGE_PTR, Handle, Opaque, Plugin, Result, lock};
use crate::rma::{RmaPropertiesV16, Version};
use crate::{HANDLE_BYTES, Properties, PropertiesV12};

/// A plugin's one-sided operations, seen through one table.
#[derive(Clone, Debug)]
pub struct RmaPlugin {
    table: Table,
    _library: Plugin,
}

impl Plugin {
    /// Takes the table of `version` from the same library, or else the newest.
    pub fn rma(&self, version: Option<Version>) -> Result<RmaPlugin> {
        let find = |version: Version| {
            let table = self.symbol(version.symbol())?;
            // SAFETY: whoever loaded the library vouched for the layouts of its tables.
            Some(unsafe {
                match version {
                    Version::Gin13 => Table::Gin13(*table.cast()),
                    Version::V14 => Table::V14(*table.cast()),
                    Version::V15 => Table::V15(*table.cast()),
                    Version::V16 => Table::V16(*table.cast()),
                }
            })
        };
        let table = match version {
            Some(version) => find(version),
            None => Version::ALL.into_iter().rev().find_map(find),
        };
        let call = "such table of one-sided operations";
        Ok(RmaPlugin {
            table: table.ok_or(Error::Missing { call })?,
            _library: self.clone(),
        })
    }
}

impl RmaPlugin {
    /// The table's name.
    pub fn name(&self) -> &CStr {
        // SAFETY: `self` keeps the library loaded.
        unsafe { read_name(self.table.name()) }
    }

    /// The raw table.
    pub fn table(&self) -> &Table {
        &self.table
    }

    /// Calls `init`, for one rank of the communicator `comm_id`. NCCL calls the net table's first.
    pub fn init(&self, comm_id: u64) -> Result<Instance> {
        let mut raw = null_mut();
        let exclusive = lock(&LIFE_CYCLE);
        // SAFETY: rule 2 holds, and the pointer is to a local.
        unsafe { self.table.init(&mut raw, comm_id) }?;
        drop(exclusive);
        let finalize: Close = |table, raw| {
            let _exclusive = lock(&LIFE_CYCLE);
            // SAFETY: as for any `Close`.
            unsafe { table.finalize(raw) }
        };
        Ok(Instance(Arc::new(Owned {
            table: self.table,
            raw: Opaque(raw),
            close: Some(finalize),
            parent: self.clone(),
        })))
    }
}

/// Ends an object. By rule 1 nothing made from it is left, and it is not used again.
type Close = unsafe fn(&Table, *mut c_void) -> Result<()>;

/// An object of the plugin's, which is closed before its `parent` is let go.
#[derive(Debug)]
pub(super) struct Owned<Parent> {
    pub(super) table: Table,
    pub(super) raw: Opaque,
    /// `None` once closed.
    close: Option<Close>,
    pub(super) parent: Parent,
}

impl<Parent> Owned<Parent> {
    /// Has `make` fill in the object's pointer.
    fn new(
        (call, output): (&'static str, &'static str),
        (table, parent): (Table, Parent),
        make: impl FnOnce(&Table, *mut *mut c_void) -> Result<()>,
        close: Close,
    ) -> Result<Self> {
        let mut raw = GARBAGE_PTR;
        make(&table, &raw mut raw)?;
        if raw.is_null() || raw == GARBAGE_PTR {
            return Err(Error::BadOutput { call, output });
        }
        Ok(Self {
            table,
            raw: Opaque(raw),
            close: Some(close),
            parent,
        })
    }

    fn close(&mut self) -> Result<()> {
        // SAFETY: this is the object's one owner, which closes it once.
        (self.close.take()).map_or(Ok(()), |close| unsafe { close(&self.table, self.raw.0) })
    }

    fn close_shared(this: Arc<Self>) -> Result<()> {
        Arc::into_inner(this)
            .expect("the object is still in use")
            .close()
    }
}

impl<Parent> Drop for Owned<Parent> {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

/// What `init` makes.
#[derive(Clone, Debug)]
pub struct Instance(Arc<Owned<RmaPlugin>>);

impl Instance {
    /// Calls `devices`.
    pub fn devices(&self) -> Result<c_int> {
        // SAFETY: rule 1 holds, and the pointer is to a local.
        count_devices(|count| unsafe { self.0.table.devices(count) })
    }

    /// Calls `getProperties`.
    pub fn properties(&self, device: c_int) -> Result<Properties<'_>> {
        // SAFETY: rule 1 holds, and the plugin keeps its strings while it has an instance.
        unsafe { read_properties::<PropertiesV12>(|out| self.0.table.get_properties(device, out)) }
    }

    /// Calls `listen`.
    pub fn listen(&self, device: c_int) -> Result<Listener> {
        let mut handle = Handle([0; HANDLE_BYTES]);
        let owned = Owned::new(
            ("listen", "listener"),
            (self.0.table, self.clone()),
            // SAFETY: rule 1 holds, and the other pointers are to locals.
            |table, out| unsafe {
                table.listen(self.as_ptr(), device, (&raw mut handle).cast(), out)
            },
            Table::close_listen,
        )?;
        Ok(Listener { owned, handle })
    }

    /// Calls `finalize`.
    ///
    /// # Panics
    ///
    /// If a clone of the instance, or anything made from it, is still alive.
    pub fn finalize(self) -> Result<()> {
        Owned::close_shared(self.0)
    }

    /// The plugin's pointer, for calls through [`Table`].
    pub fn as_ptr(&self) -> *mut c_void {
        self.0.raw.0
    }
}

/// One rank's place in a group that is being made. Dropping it calls `closeListen`.
#[derive(Debug)]
pub struct Listener {
    owned: Owned<Instance>,
    handle: Handle,
}

impl Listener {
    /// What every rank needs in order to connect.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    pub(super) fn connect_comm(&self, handles: &[Handle], rank: usize) -> Result<CollComm> {
        let mut handles = handles.to_vec();
        let mut pointers: Vec<_> = handles.iter_mut().map(|it| (&raw mut *it).cast()).collect();
        let (instance, listener) = (&self.owned.parent, self.as_ptr());
        let (ranks, rank) = (pointers.len() as c_int, rank as c_int);
        let pointers = pointers.as_mut_ptr();
        let owned = Owned::new(
            ("connect", "collComm"),
            (self.owned.table, (instance.clone(), Mutex::new(()))),
            // SAFETY: rule 1 holds, and the other pointers are to locals.
            |table, out| unsafe {
                table.connect(instance.as_ptr(), pointers, ranks, rank, listener, out)
            },
            Table::close_coll,
        )?;
        Ok(CollComm(Arc::new(owned)))
    }

    /// The plugin's pointer, for calls through [`Table`].
    pub fn as_ptr(&self) -> *mut c_void {
        self.owned.raw.0
    }
}

/// One rank of a group, as the threads that set things up see it.
#[derive(Clone, Debug)]
pub struct CollComm(pub(super) Arc<Owned<(Instance, Mutex<()>)>>);

impl CollComm {
    /// Calls `createContext`, for `contexts` independent orders.
    pub fn create_context(&self, contexts: c_int) -> Result<Context> {
        Owned::new(
            ("createContext", "context"),
            (self.0.table, self.clone()),
            // SAFETY: rules 1 and 2 hold.
            |table, out| self.set_up(|comm| unsafe { table.create_context(comm, contexts, out) }),
            Table::destroy_context,
        )
        .map(Context)
    }

    /// Calls `getRmaProperties`, which is missing before v16.
    pub fn properties(&self) -> Result<RmaPropertiesV16> {
        let mut properties = RmaPropertiesV16 {
            flushes_all_puts_on_any_signal: GARBAGE_BYTE,
        };
        // SAFETY: rules 1 and 2 hold, and the other pointer is to a local.
        self.set_up(|comm| unsafe { self.table().get_rma_properties(comm, &mut properties) })?;
        Ok(properties)
    }

    /// Calls `closeColl`.
    ///
    /// # Panics
    ///
    /// If a clone, the proxy, a context or a window is still alive.
    pub fn close(self) -> Result<()> {
        Owned::close_shared(self.0)
    }

    /// The raw table.
    pub fn table(&self) -> &Table {
        &self.0.table
    }

    /// The plugin's pointer, for calls through [`Table`].
    pub fn as_ptr(&self) -> *mut c_void {
        self.0.raw.0
    }

    /// Makes a call that NCCL makes on one thread at a time, beside the data calls.
    pub(super) fn set_up<T>(&self, call: impl FnOnce(*mut c_void) -> T) -> T {
        let _exclusive = lock(&self.0.parent.1);
        call(self.as_ptr())
    }

    #[inline(always)]
    pub(super) fn assert_is(&self, other: &Self) {
        assert!(Arc::ptr_eq(&self.0, &other.0), "it is another collComm's");
    }
}

/// What `createContext` makes: a set of contexts. Dropping it calls `destroyContext`.
#[derive(Debug)]
pub struct Context(pub(super) Owned<CollComm>);

impl Context {
    /// Calls `queryLastError`.
    pub fn has_error(&self) -> Result<bool> {
        let mut has_error = false;
        // SAFETY: rule 1 holds, any thread may ask, and the other pointer is to a local.
        unsafe { self.0.table.query_last_error(self.as_ptr(), &mut has_error) }?;
        Ok(has_error)
    }

    /// The plugin's pointer, for calls through [`Table`].
    pub fn as_ptr(&self) -> *mut c_void {
        self.0.raw.0
    }
}
