//! One NCCL context: its engines, its connects under way, and all that it has given to NCCL.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use multirail::Handle;
use multirail::raw::{Connecting, Context, Engine, Sender};
use slab::Slab;

use crate::fault::Result;
use crate::lock;
use crate::plugin::Plugin;
use crate::pointers::Owned;

pub(crate) struct Session {
    /// What NCCL holds pointers to. It never closes half-made connections, so `finalize` must.
    objects: Mutex<Slab<Owned>>,
    /// By device and listener. NCCL polls with the same handle until it has a connection.
    connecting: Mutex<HashMap<(usize, Handle), Connecting>>,
    context: Context,
    plugin: Arc<Plugin>,
}

impl Session {
    pub(crate) fn new(plugin: Arc<Plugin>) -> Arc<Self> {
        let context = plugin.runtime.context();
        Arc::new(Self {
            objects: Mutex::default(),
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
    pub(crate) fn connect(&self, device: usize, handle: Handle) -> Result<Option<Sender>> {
        let under_way = lock(&self.connecting).remove(&(device, handle));
        let mut connecting = match under_way {
            Some(connecting) => connecting,
            None => self.context.connect(device, &handle)?,
        };
        let sender = connecting.poll()?;
        if sender.is_none() {
            lock(&self.connecting).insert((device, handle), connecting);
        }
        Ok(sender)
    }

    /// Keeps the object that `make` builds around the key that it is given.
    pub(crate) fn keep(&self, make: impl FnOnce(usize) -> Owned) {
        let mut objects = lock(&self.objects);
        let place = objects.vacant_entry();
        let object = make(place.key());
        place.insert(object);
    }

    /// Drops the object with `key`, outside the lock: that may be an abort.
    pub(crate) fn release(&self, key: usize) {
        let object = lock(&self.objects).try_remove(key);
        drop(object);
    }

    /// Drops every object. Each holds its session, which could not end otherwise.
    pub(crate) fn release_all(&self) {
        let objects = std::mem::take(&mut *lock(&self.objects));
        drop(objects);
    }
}
