//! One NCCL context: its engines, its connects under way, and all that it has given to NCCL.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use multirail::raw::{Connecting, Context, Engine, Sender};
use multirail::{Handle, TransferError};
use slab::Slab;
use spin::mutex::SpinMutex;
use spin::relax::Yield;

use crate::fault::Result;
use crate::lock;
use crate::plugin::Plugin;
use crate::pointers::Owned;

pub(crate) struct Session {
    /// What NCCL holds pointers to. It never closes half-made connections, so `finalize` must.
    /// No object is made or dropped under this lock, which costs a cache hit half as much as a `Mutex`.
    objects: SpinMutex<Slab<Owned>, Yield>,
    /// By device and listener. NCCL polls with the same handle until it has a connection.
    connecting: Mutex<BTreeMap<(usize, [u8; Handle::LEN]), Connecting>>,
    context: Context,
    plugin: Arc<Plugin>,
}

impl Session {
    pub(crate) fn new(plugin: Arc<Plugin>) -> Arc<Self> {
        let context = plugin.runtime.context();
        Arc::new(Self {
            objects: SpinMutex::default(),
            connecting: Mutex::default(),
            context,
            plugin,
        })
    }

    pub(crate) fn plugin(&self) -> &Arc<Plugin> {
        &self.plugin
    }

    pub(crate) fn engine(&self, device: usize) -> Result<Engine> {
        Ok(self.context.engine(device)?)
    }

    /// Starts or polls the connection to `handle`.
    pub(crate) fn connect(
        &self,
        device: usize,
        handle: [u8; Handle::LEN],
    ) -> Result<Option<Sender>> {
        let under_way = lock(&self.connecting).remove(&(device, handle));
        let mut connecting = match under_way {
            Some(connecting) => connecting,
            None => {
                let handle = Handle::from_bytes(&handle).map_err(TransferError::from)?;
                self.context.connect(device, &handle)?
            }
        };
        let sender = connecting.poll()?;
        if sender.is_none() {
            lock(&self.connecting).insert((device, handle), connecting);
        }
        Ok(sender)
    }

    /// Keeps the object that `make` builds around the key that it is given.
    pub(crate) fn keep(&self, make: impl FnOnce(usize) -> Owned) {
        let mut objects = self.objects.lock();
        let place = objects.vacant_entry();
        let object = make(place.key());
        place.insert(object);
    }

    /// Gives up the object with `key`. Dropping it may be an abort, and may end this session.
    pub(crate) fn release(&self, key: usize) -> Option<Owned> {
        self.objects.lock().try_remove(key)
    }

    /// Drops every object. Each holds its session, which could not end otherwise.
    pub(crate) fn release_all(&self) {
        let objects = std::mem::take(&mut *self.objects.lock());
        drop(objects);
    }
}
